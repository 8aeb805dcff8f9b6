"""Opens a preset, a Pointcept experiment or a checkpoint file as a Model."""

import os
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from spacecache.engines.errors import InputError
from spacecache.runtime.model.backbones import UTONIA, network_spec
from spacecache.runtime.model.checkpoint import read_checkpoint
from spacecache.runtime.model.config import Section
from spacecache.runtime.model.experiment import experiment_spec
from spacecache.runtime.model.folding import build_network
from spacecache.runtime.model.hub import download
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.network import Network
from spacecache.runtime.model.presets import (
    DEFAULT_MODEL,
    DEMO,
    DEMO_WEIGHTS,
    PRESETS,
    PTV3_QUESTION,
    Preset,
    find_preset,
)
from spacecache.runtime.model.spec import ModelSpec

# Where a folder's weights are looked for; the first pattern that matches decides.
_WEIGHT_PATTERNS = ("model/model_best.pth", "model_best.pth", "model/model_last.pth", "model/*.pth", "*.pth")


def load_model(source: str | os.PathLike[str] = DEFAULT_MODEL, preset: str | None = None) -> Model:
    """Loads a model, on the CPU. No code from a checkpoint or a config is ever run.

    `source` is a preset's name (its weights are downloaded once), a Pointcept experiment folder, a checkpoint file,
    or a folder of published files. A name wins over a folder of that name: write `./name` for the folder.
    `preset` describes weights that have no config.py, or says which release trained a PTv3 model.
    """
    chosen = None if preset is None else find_preset(preset)
    if isinstance(source, str) and source in PRESETS:
        if preset not in (None, source):
            raise InputError(f"{source} is a preset already, so --preset {preset} has nothing to describe.")
        return _demo(DEMO_WEIGHTS) if source == DEMO.name else _load_published(PRESETS[source])
    path = absolute_path(source)
    if not source or not path.exists():
        raise InputError(f"'{source}' is no file, folder or preset. The presets are {', '.join(PRESETS)}.")
    return _load_path(path.parent if path.name == "config.py" else path, chosen)


def absolute_path(source: str | os.PathLike[str]) -> Path:
    """Links stay as they are: the Hugging Face cache links file names to nameless blobs."""
    return Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100


def _load_published(preset: Preset) -> Model:
    files = download(preset)
    try:
        return _build(files, preset.spec)
    except InputError as error:
        cached = " and ".join(str(file.resolve()) for file in files)
        raise InputError(f"{error}\nFor a fresh download, delete {cached}.") from error


def _load_path(path: Path, preset: Preset | None) -> Model:
    if preset and (files := _published_files(path, preset)):
        return _build(files, preset.spec)
    if preset is None and not _find_config(path):
        published = [p for p in PRESETS.values() if _published_files(path, p)]
        if len(published) > 1:
            names = ", ".join(p.spec.name for p in published)
            raise InputError(f"{path} holds several published models. Choose one with --preset: {names}.")
        if published:
            return _load_path(path, published[0])
    file = _find_weights(path)
    if preset and preset.spec is DEMO:
        return _demo(file)
    if config := _find_config(file) or _find_config(file.resolve()):
        return _build([file], experiment_spec(config, preset))
    if preset:
        return _build([file], preset.spec)
    raise InputError(f"{file} has no config.py beside it or beside its model/ folder. {_what_to_add(file)}")


def _published_files(path: Path, preset: Preset) -> list[Path]:
    """The preset's files, if `path` is one of them or a folder above them in a copy of their repository."""
    for root in (path, *path.parents):
        files = [root / file for file in preset.files]
        found = [file for file in files if file.is_file()]
        if any(file.is_relative_to(path) for file in found):
            if missing := [file for file in files if file not in found]:
                raise InputError(f"{preset.spec.name} also needs {missing[0]}, from {preset.repository}.")
            return files
    return []


def _find_weights(path: Path) -> Path:
    if not path.is_dir():
        return path
    for pattern in _WEIGHT_PATTERNS:
        files = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(files) > 1:
            raise InputError(f"{path} holds several checkpoints. Pass one of {', '.join(map(str, files))}.")
        if files:
            return files[0]
    raise InputError(f"{path} holds no model/model_best.pth and no other .pth file.")


def _find_config(path: Path) -> Path | None:
    folder = path if path.is_dir() else path.parent
    folders = (folder, folder.parent) if folder.name == "model" else (folder,)
    return next((config for parent in folders if (config := parent / "config.py").is_file()), None)


def _what_to_add(file: Path) -> str:
    keys = read_checkpoint(file).weights
    if "embedding.stem.conv.weight" in keys and any(".cpe." in key for key in keys):
        return f"It is a PTv3 model. {PTV3_QUESTION} These presets assume ScanNet; otherwise add the config.py too."
    return (
        "Weights do not say how points were prepared or what the classes are: add the experiment's config.py, "
        "or name a matching model with --preset (`spacecache models` lists them)."
    )


def _build(files: list[Path], spec: ModelSpec) -> Model:
    checkpoints = [read_checkpoint(file) for file in files]
    weights: dict[str, Tensor] = {key: tensor for part in checkpoints for key, tensor in part.weights.items()}
    try:
        head = weights.get("seg_head.bias")
        if head is None:
            raise InputError("it has no seg_head: it is a backbone alone, or of another architecture.")
        if head.numel() != spec.network.classes:
            raise InputError(
                f"it has {head.numel()} classes, not {spec.network.classes}. "
                "For your own classes, keep the experiment's config.py beside its model/ folder."
            )
        # Utonia's encoder file carries its own constructor arguments, which outrank the preset's.
        if len(files) > 1 and (arguments := checkpoints[0].config):
            backbone = Section(arguments | {"type": UTONIA}, "config")
            spec = replace(spec, network=network_spec(backbone, spec.network.classes))
        return Model(spec, build_network(spec.network, weights))
    except InputError as error:
        raise InputError(f"{files[0]} does not fit {spec.name}: {error}") from error


def _demo(file: Path) -> Model:
    """The demo model was trained as our own Network, so there is nothing to fold."""
    network = Network(DEMO.network)
    try:
        network.load_state_dict(read_checkpoint(file).weights)
    except RuntimeError as error:
        raise InputError(f"{file} does not hold weights of the demo model. Leave out --preset demo.") from error
    return Model(DEMO, network)
