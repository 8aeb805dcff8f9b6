"""Finds TensorRT, and describes the machine that its engines are tied to."""

import logging
from collections import deque
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from spacecache.engines.errors import BackendError

logger = logging.getLogger(__name__)

# TensorRT-RTX has the same API and builds without a GPU, but does not support Jetson or data-centre GPUs.
FULL, RTX = "tensorrt", "tensorrt_rtx"


@dataclass(frozen=True)
class Platform:
    tensorrt: str  # the module's name and version
    gpu: str | None  # its name and compute capability
    sm_count: int | None


class TensorRT:
    """The Python bindings as `api`, with the logger and the runtime that must outlive every engine."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.api = import_bindings(name)
        self._errors: deque[str] = deque(maxlen=3)
        api, errors = self.api, self._errors

        class Logger(api.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, message: str) -> None:
                logger.debug("TensorRT: %s", message)
                if int(severity) <= int(api.ILogger.Severity.ERROR):
                    errors.append(" ".join(message.split()))

        self.logger = Logger()

    @cached_property
    def runtime(self) -> Any:
        return self.create(self.api.Runtime)

    def create(self, builder_or_runtime: Any) -> Any:
        try:
            return builder_or_runtime(self.logger)
        except TypeError as error:  # how the bindings report a null pointer
            raise self.failure("start") from error

    def platform(self, device: torch.device) -> Platform:
        return Platform(f"{self.name} {self.api.__version__}", *describe_gpu(device))

    def failure(self, action: str) -> BackendError:
        """TensorRT returns None or False, and gives the reason only to its logger."""
        reason = "; ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return BackendError(f"TensorRT could not {action}: {reason}")


def describe_gpu(device: torch.device) -> tuple[str | None, int | None]:
    if device.type != "cuda":
        return None, None
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor})", gpu.multi_processor_count


def is_installed() -> bool:
    return any(map(is_package, (FULL, RTX)))


def is_package(name: str) -> bool:
    """A plain folder of that name on the path is found too, but has no origin."""
    spec = find_spec(name)
    return spec is not None and spec.origin is not None


def import_bindings(name: str) -> Any:
    try:
        api = import_module(name)
    except (ImportError, OSError) as error:
        fix = "use the TensorRT, or the image, that is made for this system"
        if "libnvdla_compiler" in str(error):  # JetPack 6 often comes without it, and containers take the host's
            fix = f"on JetPack 6, run `sudo apt install nvidia-l4t-dla-compiler` on the host; else {fix}"
        raise BackendError(f"{name} is installed but does not load ({error}): {fix}") from error
    if name == FULL and tuple(map(int, api.__version__.split(".")[:2])) < (10, 3):
        raise BackendError(f"TensorRT {api.__version__} is older than 10.3: upgrade it; on a Jetson, to JetPack 6.1")
    return api


def find_tensorrt(device: torch.device) -> TensorRT:
    for name in (FULL, RTX) if device.type == "cuda" else (RTX,):
        if is_package(name):
            return _load(name)
    if device.type != "cuda":
        raise BackendError("TensorRT needs a GPU, and PyTorch sees none; only tensorrt-rtx builds engines without one")
    raise BackendError(
        "TensorRT is not installed. On a Jetson it comes with JetPack, and a virtual environment needs "
        "--system-site-packages to see it; elsewhere install spacecache's tensorrt extra"
    )


@cache
def _load(name: str) -> TensorRT:
    return TensorRT(name)
