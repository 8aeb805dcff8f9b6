"""The part that `profile` and `benchmark` share: setting up, one trial, and the tables of trials side by side."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from spacecache.engines.errors import InputError
from spacecache.engines.replay import Replay
from spacecache.runtime.cache.settings import ReuseSettings
from spacecache.runtime.measure.footage import Footage
from spacecache.runtime.measure.memory import PeakMemory
from spacecache.runtime.measure.trial import Trial
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.stream import Stream
from spacecache.scripts.model_options import model_from_arguments
from spacecache.scripts.stream_sets import settings_for
from spacecache.scripts.summary import describe

Summary = dict[str, Any]
Table = list[list[object]]
# A row's name, and the keys that lead to its figure in a summary.
Row = tuple[str | int, ...]

COST_ROWS: Sequence[Row] = (
    ("Frames labelled", "frames"),
    ("Frames that ran the network", "network_frames"),
    ("Latency, mean (ms)", "latency_ms", "mean"),
    ("Latency, median (ms)", "latency_ms", "p50"),
    ("Latency, 95th percentile (ms)", "latency_ms", "p95"),
    ("Latency, 99th percentile (ms)", "latency_ms", "p99"),
    ("Latency, longest (ms)", "latency_ms", "max"),
    ("Processor time a frame (ms)", "host_cpu_ms"),
    ("GFLOP a frame", "gflops_per_frame"),
    ("Peak host memory (MiB)", "memory_mib", "host"),
    ("Peak GPU memory (MiB)", "memory_mib", "gpu_reserved"),
)


class Bench:
    """Loads the model and labels one frame, so that what cannot run fails before anything is measured or written."""

    def __init__(self, args: argparse.Namespace, stream: Stream) -> None:
        self.settings, self.footage = settings_for([stream], args), Footage(stream)
        started = time.perf_counter()
        self.model = model_from_arguments(args)
        segmenter = Segmenter(self.model, self.settings, args.device, args.backend)
        # Without its graphs, whose memory would count in every trial.
        self.backend = replace(segmenter.backend, replay=Replay())
        self.modes = [self.settings] if segmenter.settings.mode == "off" else [self.settings, ReuseSettings("off")]
        # Without decoding, which a live sensor does not need.
        self.first_labels_seconds = time.perf_counter() - started
        for frame in self.footage.frames():
            if (result := segmenter(frame)).skipped is None:
                self.first_frame = frame
                self.first_labels_seconds += result.latency_ms / 1e3
                return
        raise InputError(f"no frame of {stream.name} can be labelled: {result.skipped}")

    def segmenter(self, settings: ReuseSettings, backend: str) -> Segmenter:
        return Segmenter(self.model, settings, str(self.backend.device), backend)

    def measure(
        self, settings: ReuseSettings, backend: str, seconds: float, pace: bool = False
    ) -> tuple[Trial, Summary]:
        memory = PeakMemory(self.backend.device)
        segmenter = self.segmenter(settings, backend)
        trial = Trial.run(segmenter, self.footage, pace, seconds)
        memory_mib = memory.mebibytes(self.footage.most_bytes)
        return trial, {**describe(segmenter), **trial.summary(), "memory_mib": memory_mib}


def side_by_side(summaries: Sequence[Summary], rows: Sequence[Row], title: str = "") -> Table:
    """A column for each trial. A row that none of them has is left out."""
    one_backend = len({summary["backend"] for summary in summaries}) == 1
    names = [
        f"{'reuse' if one_backend else summary['backend'] + ','} {summary['reuse']['mode']}" for summary in summaries
    ]
    body = [[name, *(_find(summary, keys) for summary in summaries)] for name, *keys in rows]
    return [[title, *names], *(row for row in body if any(value is not None for value in row[1:]))]


def named_rows(summaries: Sequence[Summary], *keys: str, then: Sequence[str] = (), unit: str = "") -> list[Row]:
    """A row for each name that any trial has under `keys`."""
    found = sorted((_find(summary, keys) or {} for summary in summaries), key=len, reverse=True)
    return [(f"{name}{unit}", *keys, name, *then) for name in dict.fromkeys(name for part in found for name in part)]


def step_table(summaries: Sequence[Summary]) -> Table:
    return side_by_side(summaries, named_rows(summaries, "steps_ms"), "Step (ms a frame)")


def hardware(machine: dict[str, Any]) -> str:
    parts = [
        machine["board"],
        machine["l4t"] and f"L4T {machine['l4t']}",
        machine["power_mode"] and f"power mode {machine['power_mode']}",
        machine["gpu"] and f"{machine['gpu']} with {machine['sm_count']} SMs",
        f"{machine['cpu']} (threads: {machine['threads']})",
        f"PyTorch {machine['torch']}",
    ]
    return ", ".join(filter(None, parts))


def _find(value: Any, keys: Sequence[str | int]) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else value and value[key]
    return value
