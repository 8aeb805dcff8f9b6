"""Reads the tensors of a `torch.save` file without running any code from it."""

import pickle
import re
import zipfile
import zlib
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from spacecache.engines.errors import InputError

# Added by DistributedDataParallel, torch.compile, a Lightning module and Pointcept's segmentor.
_WRAPPERS = re.compile(r"^((module|_orig_mod|model|backbone)\.)+")
# Where training scripts put the weights in a snapshot.
_STATE_KEYS = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, torch.Tensor]
    # The constructor's arguments, which Utonia's published files hold.
    config: dict[str, Any] | None


class _Inert:
    """Stands in for every function, class and object that is not a tensor or a plain container."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _TensorUnpickler(pickle.Unpickler):
    """Imports nothing that the file names.

    `weights_only=True` will not do: training snapshots hold NumPy scalars, schedulers and bound methods, which it
    rejects, and before torch 2.6 it could be made to run code (CVE-2025-32434).
    """

    def find_class(self, module: str, name: str) -> Any:
        # Fresh lambdas, because a pickle can set attributes on whatever it is handed.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: torch._utils._rebuild_tensor(
                    storage, offset, size, stride
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        return _Inert


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a training snapshot or a bare state dict. The tensors map the file, so optimiser state costs no memory."""
    _check_archive(path)
    tensors_only = SimpleNamespace(__name__=__name__, Unpickler=_TensorUnpickler)
    try:
        content = torch.load(str(path), map_location="cpu", pickle_module=tensors_only, weights_only=False, mmap=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} cannot be read as a checkpoint ({error}). Copy or download it again.") from error
    container = content if isinstance(content, dict) else {}
    state = next((container[key] for key in _STATE_KEYS if key in container), container)
    if not isinstance(state, dict) or not state or not all(isinstance(v, torch.Tensor) for v in state.values()):
        raise InputError(
            f"{path} holds no state dict. Save the model with torch.save({{'state_dict': model.state_dict()}}, path)."
        )
    config = container.get("config")
    return Checkpoint(
        weights={_WRAPPERS.sub("", str(key)): tensor for key, tensor in state.items()},
        config=config if isinstance(config, dict) else None,
    )


def _check_archive(path: Path) -> None:
    """Lets only whole zip archives without TorchScript through: torch.load takes other routes for the rest."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if not start.startswith(b"PK\x03\x04"):
        found = "is not a checkpoint written by torch.save (PyTorch 1.6 or later)" if start else "is empty"
        raise InputError(f"{path} {found}. Pass a Pointcept experiment folder or its model_best.pth.")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            # torch.load does not compare checksums, and torch.save can be told to write none.
            damaged = any(member.CRC for member in members) and archive.testzip() is not None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
        damaged = True
    if damaged:
        raise InputError(f"{path} is cut short or damaged. Copy or download it again.")
    if not any(member.filename.endswith("/data.pkl") for member in members):
        raise InputError(f"{path} is a zip archive of other files, not a checkpoint. Unpack it, and pass the folder.")
    if any("constants.pkl" in member.filename.lower() for member in members):
        raise InputError(f"{path} is a TorchScript program, which is never run. Pass the training checkpoint.")
