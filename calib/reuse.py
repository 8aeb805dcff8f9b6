"""Finds the cheapest reuse settings that stay within a loss, on a user's own model and streams."""

import gc
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from spacecache.calib.blend import BlendRecorder
from spacecache.engines.errors import InputError
from spacecache.runtime.baselines.shifted import ShiftedLattice
from spacecache.runtime.cache.settings import ReuseSettings
from spacecache.runtime.measure.accuracy import Scorer
from spacecache.runtime.measure.tally import Tally
from spacecache.runtime.model.model import Model
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.frame import NO_LABEL, Frame
from spacecache.runtime.streams.stream import Stream

_LEAST_FRAMES = 6


@dataclass(frozen=True)
class Clip:
    stream: Stream
    frames: range

    def __iter__(self) -> "islice[Frame]":
        return islice(self.stream, self.frames.start, self.frames.stop)


@dataclass(frozen=True)
class Outcome:
    drop: float  # points below the reference; negative is better than it
    saving: float  # times fewer FLOPs than the plain network


Progress = Callable[[Iterable[Frame], str], Iterable[Frame]]


class Judge:
    """Scores settings on some clips: by mIoU against the plain network's, or without labels by agreement with the
    plain network, against the agreement that merely shifting its lattice leaves."""

    def __init__(self, model: Model, clips: Sequence[Clip], labelled: bool, device: str, progress: Progress) -> None:
        self.model, self.clips, self.labelled, self.device, self.progress = model, clips, labelled, device, progress
        self._plain_labels: list[bytes] = []
        self.reference, self.plain_gflops = self.run(Segmenter(model, "off", device), "plain network")
        if not labelled:
            self.reference = self.run(ShiftedLattice(model, device), "shifted lattice")[0]

    def __call__(self, settings: ReuseSettings) -> Outcome:
        scores, gflops = self.run(Segmenter(self.model, settings, self.device), settings.mode)
        return Outcome(float((self.reference - scores).max()), self.plain_gflops / gflops)

    def run(self, segmenter: Segmenter, title: str) -> tuple[NDArray[np.float64], float]:
        """The scores and the GFLOPs. The first run's labels are those that later ones should agree with."""
        gc.collect()  # a GPU backend's recordings hold the last segmenter in a cycle
        scorer = Scorer(self.model.class_names, self.clips[0].stream) if self.labelled else None
        tally, agreed, compared = Tally(), 0, 0
        for clip in self.clips:
            segmenter.reset()
            for frame in self.progress(clip, f"{title}: {clip.stream.name}"):
                result = segmenter(frame)
                tally.add(result)
                if scorer is not None:
                    scorer.add(frame, result)
                elif result.skipped is None:
                    if len(self._plain_labels) < tally.frames:
                        self._plain_labels.append(zlib.compress(result.labels.tobytes(), 1))
                    plain = np.frombuffer(zlib.decompress(self._plain_labels[tally.frames - 1]), np.uint8)
                    agreed += int(((plain == result.labels.ravel()) & (plain != NO_LABEL)).sum())
                    compared += int((plain != NO_LABEL).sum())
        if not (compared if scorer is None else scorer.all.counts.any()):
            raise InputError("no frame of these streams could be scored")
        return np.array([100 * agreed / compared] if scorer is None else mious(scorer)), tally.gflops


def mious(scorer: Scorer) -> list[float | None]:
    """The benchmark's mean, and the mean over the classes that the truth holds.

    On short streams the first leaps when a stray prediction of an absent class goes, which would hide a real loss.
    """
    return [scorer.miou, float(scorer.all.iou[scorer.all.counts.any(1)].mean())]


@dataclass(frozen=True)
class Calibration:
    settings: ReuseSettings
    tuned: Outcome
    checked: Outcome
    # The first choice failed on the frames that were held out, so they had a say in this one.
    stepped_back: bool


def split(streams: Sequence[Stream]) -> tuple[list[Clip], list[Clip]]:
    """Clips to tune on and clips to check on: every third stream, or with fewer the last third of each."""
    if len(streams) >= 3:
        clips = [Clip(stream, range(len(stream))) for stream in streams]
        return [clip for number, clip in enumerate(clips) if number % 3 != 2], clips[2::3]
    if min(map(len, streams)) < _LEAST_FRAMES:
        raise InputError(f"calibration needs three streams, or at least {_LEAST_FRAMES} frames in each")
    cuts = [(stream, len(stream) * 2 // 3) for stream in streams]
    return [Clip(s, range(cut)) for s, cut in cuts], [Clip(s, range(cut, len(s))) for s, cut in cuts]


def ladder(model: Model, mode: str) -> tuple[list[ReuseSettings], int]:
    """Settings from the cheapest to the plain network, and the place of the defaults among them."""

    def spelled_out(name: str) -> ReuseSettings:
        """With every value written down, so that the file means the same when later defaults differ."""
        policy = ReuseSettings(name, memory=True if name == "off" else None).resolve(model.spec)
        return ReuseSettings(**{field.name: getattr(policy, field.name) for field in fields(ReuseSettings)})

    usual, steps = spelled_out(mode), []
    assert usual.lifetime is not None and usual.refresh is not None and usual.gate is not None
    if usual.mode == "regions":
        for care, coverage in ((0, 0.5), (0.25, 0.6), (0.5, 0.7), (1, usual.coverage), (2, 0.85), (4, 0.9)):
            gate = usual.gate / max(care, 0.25)
            steps.append(replace(usual, refresh=usual.refresh * care, gate=gate, coverage=coverage))
    elif usual.mode != "off":
        steps = [replace(usual, lifetime=usual.lifetime * times, confidence=0.0) for times in (4, 2)]
        steps += [usual, replace(usual, lifetime=usual.lifetime / 2, confidence=0.95)]
    if mode == "auto" and usual.mode == "regions":
        steps.append(spelled_out("context"))
    steps += [spelled_out("off"), ReuseSettings("off")]
    return steps, steps.index(usual)


def calibrate(tuning: Judge, checking: Judge, mode: str, max_drop: float) -> Calibration:
    steps, place = ladder(tuning.model, mode)
    outcomes: dict[int, Outcome] = {}

    def passes(number: int) -> bool:
        if number not in outcomes:
            outcomes[number] = tuning(steps[number])
        return outcomes[number].drop <= max_drop or number == len(steps) - 1

    while not passes(place):
        place += 1
    # Bolder settings that save nothing more on these streams have not been put to the test by them.
    while place and passes(place - 1) and outcomes[place - 1].saving > outcomes[place].saving:
        place -= 1
    first_choice = place
    while (checked := checking(steps[place])).drop > max_drop and place < len(steps) - 1:
        place += 1
        while not passes(place):
            place += 1
    calibration = Calibration(steps[place], outcomes[place], checked, place != first_choice)
    return _with_blend(calibration, tuning, checking) if tuning.labelled and steps[place].memory else calibration


def record_blend(judge: Judge, settings: ReuseSettings) -> BlendRecorder:
    segmenter = Segmenter(judge.model, settings, judge.device)
    to_true = torch.from_numpy(Scorer(judge.model.class_names, judge.clips[0].stream).to_true).long()
    to_model = torch.full((256,), NO_LABEL).index_copy_(0, to_true, torch.arange(256))
    to_model[NO_LABEL] = NO_LABEL
    recorder = BlendRecorder(segmenter, to_model)
    judge.run(segmenter, "fitting the blend")
    return recorder


def _with_blend(calibration: Calibration, tuning: Judge, checking: Judge) -> Calibration:
    """The fit is kept only if it beats the fixed rule on the frames that it has not seen."""
    blend = record_blend(tuning, calibration.settings).fit()
    settings = replace(calibration.settings, blend=blend)
    if blend is None or (checked := checking(settings)).drop >= calibration.checked.drop:
        return calibration
    return replace(calibration, settings=settings, checked=checked)
