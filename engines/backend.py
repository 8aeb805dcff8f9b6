"""Where and how a network runs, chosen once."""

import logging
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spacecache.engines.cpu import CpuKernels
from spacecache.engines.cuda.driver import open_gpu
from spacecache.engines.cuda.graphs import GraphReplay
from spacecache.engines.cuda.recorder import GraphRecorder
from spacecache.engines.cuda.selfcheck import checked_kernels
from spacecache.engines.errors import BackendError, InputError
from spacecache.engines.kernels import TorchKernels
from spacecache.engines.replay import Replay

BACKENDS = ("auto", "cuda", "torch", "cpu")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    name: str = "torch"
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    kernels: TorchKernels = field(default_factory=TorchKernels)
    replay: Replay = field(default_factory=Replay)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The array on the device, for reading only: on a CPU it shares the array's memory.

        A GPU is not waited for, and the array may be overwritten at once.
        """
        host = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        if self.device.type == "cpu":
            return host
        # PyTorch hands the pinned block out again only when the copy from it is done.
        return torch.empty_like(host, pin_memory=True).copy_(host).to(self.device, non_blocking=True)


def choose_backend(device: str | torch.device = "auto", name: str = "auto") -> Backend:
    """`device` is auto, cpu, cuda or cuda:N, and `name` one of BACKENDS. Only `auto` falls back to something slower."""
    device = str(device)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"unknown device {device!r}: choose auto, cpu, cuda or cuda:N")
    if name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}: choose {', '.join(BACKENDS)} or tensorrt")
    if (name, device.partition(":")[0]) in (("cuda", "cpu"), ("cpu", "cuda")):
        raise BackendError(f"the {name} backend does not run on the device {device}: leave one of them at auto")
    gpu = None
    if device.startswith("cuda") or name == "cuda":
        gpu = _working_gpu(device)
    elif "cpu" not in (device, name) and torch.cuda.is_available():
        try:
            gpu = _working_gpu(device)
        except BackendError as error:
            logger.warning("Running on the CPU, as %s", error)
    if gpu is None:
        return Backend() if name == "torch" else Backend("cpu", kernels=CpuKernels())
    if name == "torch":
        return Backend("torch", gpu, torch.float16)
    try:
        kernels = checked_kernels(gpu)
    except BackendError as error:
        if name == "cuda":
            raise
        try:
            _launch_one_kernel(gpu)
        except RuntimeError:  # CUDA lets nothing more run in a process after a kernel's fault
            raise BackendError(f"{error}. One of them crashed: start again to run without them") from error
        logger.warning("Running PyTorch's slower kernels in CUDA graphs, as %s", error)
        return Backend("torch-graphs", gpu, torch.float16, replay=GraphReplay(GraphRecorder(gpu)))
    return Backend("cuda", gpu, torch.float16, kernels, GraphReplay(GraphRecorder(gpu, open_gpu(gpu).capture_stream)))


def _working_gpu(device: str) -> torch.device:
    if not torch.cuda.is_available():
        cause = "is built without CUDA" if torch.version.cuda is None else "finds no GPU or no driver"
        raise BackendError(f"a GPU was asked for, but PyTorch {torch.__version__} {cause}: see `spacecache doctor`")
    number, count = device.partition(":")[2], torch.cuda.device_count()
    if number and int(number) >= count:
        raise BackendError(f"there is no device {device}: the last GPU is cuda:{count - 1}")
    try:
        gpu = torch.device("cuda", int(number) if number else torch.cuda.current_device())
        _launch_one_kernel(gpu)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise BackendError(
            f"PyTorch {torch.__version__} cannot run on the GPU ({reason}): see `spacecache doctor`"
        ) from error
    return gpu


def _launch_one_kernel(gpu: torch.device) -> None:
    """A PyTorch built for other GPUs finds this one, and fails only here."""
    torch.ones(1, device=gpu).add_(1).item()
