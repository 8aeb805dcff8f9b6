"""What every reader returns: an index of the frames, and a way to decode any one of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from spacecache.runtime.streams.frame import Cloud, Frame, Up

# What a class that is neither in the truth nor predicted adds to the mean IoU.
IouRule = Literal["skip", "zero"]

CAMERA_RATE = 30.0
LIDAR_RATE = 10.0
LOST_POSE = np.full((4, 4), np.nan)


@dataclass(frozen=True)
class Source:
    name: str
    frame_names: Sequence[str]
    read: Callable[[int], Frame]  # by position, from any thread; the stream adds name, time and up
    rate: float  # frames per second, for want of timestamps
    indices: Sequence[int] | None = None  # the source's own frame numbers, where they can have gaps
    times: NDArray[np.float64] | None = None  # seconds; may be junk
    up: Up | None = None  # where the data states it
    usual_up: Up | None = None  # the layout's custom, which people who borrow the layout may not follow
    no_poses: str | None = None  # why the frames have none
    class_names: tuple[str, ...] = ()
    no_labels: str = "this format has none"  # why `class_names` is empty
    iou_rule: IouRule = "skip"
    mesh: Path | None = None
    damage: str | None = None  # why the frames end early

    def timestamps(self, fps: float | None) -> NDArray[np.float64]:
        if self.times is not None and sane_times(self.times):
            return self.times
        indices = range(len(self.frame_names)) if self.indices is None else self.indices
        return np.array(indices, np.float64) / (fps or self.rate)


def sane_times(seconds: NDArray[np.float64]) -> bool:
    """They run forwards at a rate that a sensor could have."""
    if not (np.abs(seconds) < 1e11).all():
        return False
    steps = np.diff(seconds)
    return not steps.size or bool(steps.min() >= 0 and 1e-3 <= np.median(steps) <= 60 and steps.max() < 86400)


def absent_frame(problem: str) -> Frame:
    """Stands in for a frame whose measurements are not there, so that it is counted."""
    return Frame(Cloud(np.zeros((0, 3), np.float32)), None, None, np.array([0, 0, 1.0]), problem=problem)


def seconds_since(timestamp: float | None, frame: Frame) -> float:
    """Without two different timestamps, the usual step of the frame's kind of sensor."""
    if timestamp is None or frame.timestamp is None or timestamp == frame.timestamp:
        return 1 / (LIDAR_RATE if isinstance(frame.sensor, Cloud) else CAMERA_RATE)
    return frame.timestamp - timestamp
