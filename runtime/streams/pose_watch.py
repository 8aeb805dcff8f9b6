"""Checks on poses that see the frames one at a time, and can only warn."""

import logging
from dataclasses import replace

import numpy as np

from spacecache.runtime.streams.frame import Cloud, Frame
from spacecache.runtime.streams.overlap import SURFACE_POINTS, Floats, Overlap
from spacecache.runtime.streams.pose_check import PAIR_SECONDS, STILL_OVERLAP, Pair, find_fault, seconds_between
from spacecache.runtime.streams.source import seconds_since

_PAIRS = 3
# How many frames to keep, in all, in the hope of those pairs.
_MOST_KEPT = 12
# Metres or radians. Less than this tells one reading of the poses from another no better than noise does.
_LEAST_MOTION = 0.04
# A tracker that is slower than its camera repeats each pose, but for less than this.
_FIRST_LOOK_SECONDS = 0.25

logger = logging.getLogger(__name__)


class FreezeWatcher:
    """Warns once when a tracker repeats its last pose while the view keeps changing."""

    def __init__(self) -> None:
        self.has_warned = False
        self._start: Frame | None = None  # the first frame with the current pose
        self._due = _FIRST_LOOK_SECONDS
        self._views: list[Frame] = []  # seen since then, and all different

    def see(self, frame: Frame) -> None:
        """`frame` has a timestamp."""
        if self.has_warned or frame.pose is None or frame.problem:
            return
        if self._start is None or (frame.pose != self._start.pose).any():
            self._start, self._due, self._views = frame, _FIRST_LOOK_SECONDS, []
        elif seconds_between(self._start, frame) >= self._due:
            # Ever rarer looks keep this free for a sensor that does stand still.
            self._due *= 2
            if all(Overlap([(view, frame)])(roughly=True) < STILL_OVERLAP for view in self._views):
                self._views.append(_kept(frame))
            # A second view may be no more than someone in front of the sensor.
            if len(self._views) == 3:
                self.has_warned = True
                span = f" from frame {self._start.name} to {frame.name}" if frame.name else ""
                logger.warning("the pose is frozen%s while the view changes, so labels may be reused wrongly", span)


class PoseWatcher:
    """Checks the poses of one live sequence over its first moments of motion, and warns at most once."""

    def __init__(self) -> None:
        self._freezes = FreezeWatcher()
        self._now, self._kept_frames, self._is_done = 0.0, 0, False
        self._timestamp: float | None = None
        self._resting_pose: Floats | None = None
        self._first: Frame | None = None  # of the next pair
        self._pairs: list[Pair] = []

    def see(self, frame: Frame) -> None:
        if self._is_done or frame.pose_checked or frame.pose is None or frame.problem:
            return
        frame = replace(frame, timestamp=self._advance(frame))
        self._freezes.see(frame)
        self._collect(frame)
        if self._freezes.has_warned or len(self._pairs) == _PAIRS or self._kept_frames == _MOST_KEPT:
            if self._pairs and not self._freezes.has_warned and (fault := find_fault(self._pairs)):
                logger.warning(
                    "%s. A pose must map the sensor (a camera's x right, y down, z forward) to the world, in metres, "
                    "and depth_scale must be the depth's units in a metre", fault.evidence,
                )  # fmt: skip
            self._is_done, self._first, self._pairs = True, None, []

    def _advance(self, frame: Frame) -> float:
        """Seconds on a clock that runs forwards, with or without timestamps."""
        step, self._timestamp = seconds_since(self._timestamp, frame), frame.timestamp
        self._now += step if step > 0 else seconds_since(None, frame)
        return self._now

    def _collect(self, frame: Frame) -> None:
        """Keeps frames a moment apart while the sensor moves, and none while it rests."""
        assert frame.pose is not None
        if self._resting_pose is None:
            self._resting_pose = frame.pose
        if self._first and seconds_between(self._first, frame) < PAIR_SECONDS:
            return
        if np.abs(frame.pose - self._resting_pose).max() < _LEAST_MOTION:
            self._first = None
            return
        frame = _kept(frame)
        if self._first:
            self._pairs.append((self._first, frame))
        self._first, self._resting_pose, self._kept_frames = frame, frame.pose, self._kept_frames + 1


def _kept(frame: Frame) -> Frame:
    """A cloud's points may be the caller's buffer, which the next scan overwrites."""
    return (
        replace(frame, sensor=Cloud(frame.sensor.thinned(SURFACE_POINTS))) if isinstance(frame.sensor, Cloud) else frame
    )
