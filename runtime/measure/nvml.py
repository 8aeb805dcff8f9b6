"""A discrete GPU's power, temperature, clocks and throttling, through NVML."""

from collections.abc import Callable
from typing import Any

import pynvml
import torch

from spacecache.engines.errors import BackendError
from spacecache.runtime.measure.board import State

_THROTTLES = {
    "gpu power cap": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "gpu temperature": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown,
    "gpu hardware slowdown": pynvml.nvmlClocksThrottleReasonHwSlowdown,
}


class Nvml:
    name = "nvml"

    def __init__(self, device: torch.device) -> None:
        # NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        try:
            pynvml.nvmlInit()
            self._gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError as error:
            raise BackendError(f"NVML cannot open the GPU ({error})") from error

    def watts(self) -> dict[str, float]:
        return {name: value / 1e3 for name, value in self._ask("GPU", pynvml.nvmlDeviceGetPowerUsage).items()}

    def state(self) -> State:
        reasons = self._ask("mask", pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return State(
            celsius=self._ask("gpu", pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            megahertz=self._ask("gpu", pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            throttled={name: bool(mask & bit) for mask in reasons.values() for name, bit in _THROTTLES.items()},
        )

    def close(self) -> None:
        pynvml.nvmlShutdown()

    def _ask(self, name: str, query: Callable[..., int], *arguments: int) -> dict[str, Any]:
        try:
            return {name: query(self._gpu, *arguments)}
        except pynvml.NVMLError:  # not every GPU supports every query
            return {}
