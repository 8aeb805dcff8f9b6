"""Plays one stream through one candidate, and keeps sums that can be added to other streams'."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from spacecache.calib.compare.grid import PLAIN, SHIFTED, WITH_MEMORY, Candidate
from spacecache.calib.compare.motion import DYNAMIC, NEITHER, STATIC, MotionSorter
from spacecache.calib.compare.probe import Probe
from spacecache.calib.compare.truth import Labels, Truth
from spacecache.engines.backend import Backend
from spacecache.runtime.baselines.algm import Algm
from spacecache.runtime.baselines.every_nth import EveryNth
from spacecache.runtime.baselines.gitmerge import AdaptiveGitMerge, GitMerge
from spacecache.runtime.baselines.merging import MERGE_STEP, MergingSegmenter
from spacecache.runtime.baselines.shifted import ShiftedLattice
from spacecache.runtime.baselines.tome import ToMe
from spacecache.runtime.measure.accuracy import Confusion
from spacecache.runtime.measure.memory import PeakMemory
from spacecache.runtime.measure.steps import StepTimer
from spacecache.runtime.model.model import Model
from spacecache.runtime.result import Result
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.frame import NO_LABEL, Frame

_MERGING = {"tome": ToMe, "algm": Algm, "gitmerge3d": GitMerge, "gitmerge3d-adaptive": AdaptiveGitMerge}
# The steps that exist only for a method's own bookkeeping.
_OVERHEAD_STEPS = ("lookup", "commit", MERGE_STEP)
_WARM_UP_FRAMES = 2


@dataclass
class Measurement:
    confusion: list[list[int]] = field(default_factory=list)
    # For all scored points and for groups of them: their number, and how many of them were reused, right, right in
    # the plain network's prediction, and the same as that prediction.
    groups: dict[str, list[int]] = field(default_factory=dict)
    latencies_ms: list[float] = field(default_factory=list)
    skipped: int = 0
    # Sums over the frames.
    gflops: float = 0
    scoring_gflops: float = 0
    overhead_ms: float = 0
    peak_memory_mb: float | None = None
    cache_mb: float = 0


class Reference:
    """Each frame's plain labels and kinds of motion, filled in by the plain network's run. They are kept compressed."""

    def __init__(self, truth: Truth, model: Model) -> None:
        self._frames: list[bytes] = []
        stage = max(0, len(model.spec.network.encoder) - 2)
        self._motion = MotionSorter(truth.class_names, stage)

    def add(self, probe: Probe, frame: Frame, result: Result) -> None:
        seen, kinds = probe.inspect(), np.full_like(result.labels, NEITHER)
        if seen is not None and frame.labels is not None:
            kinds = self._motion.sort(seen, frame.labels, frame.moving)
        self._frames.append(zlib.compress(np.stack([result.labels, kinds]).tobytes(), 1))

    def read(self, number: int, frame: Frame) -> NDArray[np.uint8]:
        return np.frombuffer(zlib.decompress(self._frames[number]), np.uint8).reshape(2, *frame.shape)


def build_segmenter(candidate: Candidate, model: Model, backend: Backend) -> Segmenter:
    method, memory = candidate.method.removesuffix(WITH_MEMORY), candidate.method.endswith(WITH_MEMORY)
    where = str(backend.device), backend.name
    if method in _MERGING:
        return MergingSegmenter(model, _MERGING[method], candidate.value, *where, memory)
    if method == "every-nth":
        return EveryNth(model, int(candidate.value), memory, *where)
    if method == SHIFTED:
        return ShiftedLattice(model, *where)
    return (Probe if candidate.method == PLAIN else Segmenter)(model, candidate.reuse, *where)


def warm_up(segmenter: Segmenter, frames: Iterable[Frame]) -> None:
    for frame in islice(frames, _WARM_UP_FRAMES):
        segmenter(frame)


def measure(
    candidate: Candidate, model: Model, backend: Backend, frames: Iterable[Frame], truth: Truth, reference: Reference
) -> Measurement:
    peak = partial(_peak_memory, PeakMemory(backend.device), backend.device)
    floor, segmenter = peak(), build_segmenter(candidate, model, backend)
    segmenter.on_step = steps = StepTimer(backend.device)
    outcome, confusion = Measurement(), Confusion(truth.class_names)
    for number, frame in enumerate(frames):
        steps.start()
        result = segmenter(frame)
        if isinstance(segmenter, Probe):
            reference.add(segmenter, frame, result)
        if result.skipped is not None:
            outcome.skipped += 1
            continue
        steps.finish()
        outcome.latencies_ms.append(result.latency_ms)
        outcome.gflops += result.gflops
        plain, kinds = reference.read(number, frame)
        labels = truth.of(frame, plain)
        confusion.add(labels, truth.to_true[result.labels])
        for name, counts in _count_groups(result, labels, plain, kinds, truth):
            outcome.groups[name] = np.add(outcome.groups.get(name, 0), counts).tolist()
    outcome.confusion, outcome.cache_mb = confusion.counts.tolist(), segmenter.cache.nbytes / 2**20
    outcome.overhead_ms = len(outcome.latencies_ms) * sum(steps.milliseconds().get(s, 0) for s in _OVERHEAD_STEPS)
    if isinstance(segmenter, MergingSegmenter):
        outcome.scoring_gflops = segmenter.scoring_flops / 1e9
    if floor is not None and (most := peak()) is not None:
        outcome.peak_memory_mb = most - floor
    return outcome


def _count_groups(
    result: Result, labels: Labels, plain: Labels, kinds: Labels, truth: Truth
) -> Iterator[tuple[str, list[int]]]:
    scored, reused = labels != NO_LABEL, result.reused
    right, plain_right = (truth.to_true[each] == labels for each in (result.labels, plain))
    facts = scored, reused, right, plain_right, result.labels == plain
    groups = {"all": scored, "reused": reused, "static": kinds == STATIC, "dynamic": kinds == DYNAMIC}
    for name, members in groups.items():
        yield name, [int(np.count_nonzero(fact & members & scored)) for fact in facts]


def _peak_memory(memory: PeakMemory, device: torch.device) -> float | None:
    return memory.mebibytes()["gpu_tensors" if device.type == "cuda" else "host"]
