"""Samples power and the board's state on a thread of its own."""

import logging
import threading
import time
from contextlib import ExitStack, closing, suppress

import torch

from spacecache.engines.errors import BackendError
from spacecache.runtime.measure.board import Board
from spacecache.runtime.measure.nvml import Nvml
from spacecache.runtime.measure.power import Ina3221, Jtop, PowerSensor, counted_rails
from spacecache.runtime.measure.samples import TOTAL, Sample

logger = logging.getLogger(__name__)

INTERVAL = 0.1


class Monitor:
    """A context manager. `sensor` is the first of jtop, the INA3221 and NVML that gives a reading, or None."""

    def __init__(self, device: torch.device) -> None:
        self.board, self.samples = Board(), list[Sample]()
        self.sensor: PowerSensor | None = None
        self.counted: list[str] = []
        self._device, self._opened = device, ExitStack()
        self._nvml: Nvml | None = None
        self._stop, self._sampling = threading.Event(), threading.Lock()

    def __enter__(self) -> "Monitor":
        jtop = None
        if self.board.is_jetson:
            try:
                jtop = self._opened.enter_context(closing(Jtop()))
            except BackendError as error:
                logger.info("Reading power without jtop: %s", error)
        elif self._device.type == "cuda":
            with suppress(BackendError):
                self._nvml = self._opened.enter_context(closing(Nvml(self._device)))
        for sensor in (jtop, Ina3221(self.board), self._nvml):
            if sensor is not None and (counted := counted_rails(sensor.watts())):
                self.sensor, self.counted = sensor, counted
                break
        self.sample()
        thread = threading.Thread(target=self._run, name="spacecache-monitor", daemon=True)
        thread.start()
        self._opened.callback(thread.join)
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._opened.close()

    def sample(self) -> None:
        """Takes one now, so that the samples reach past what has just been measured."""
        with self._sampling:
            now, watts = time.perf_counter(), self.sensor.watts() if self.sensor else {}
            if self.counted and all(rail in watts for rail in self.counted):
                watts[TOTAL] = sum(watts[rail] for rail in self.counted)
            state = self.board.state()
            self.samples.append(Sample(now, watts, state | self._nvml.state() if self._nvml else state))

    def _run(self) -> None:
        while not self._stop.wait(INTERVAL):
            self.sample()
