"""The cache's clock and the keys' anchor, and the events after which nothing cached can be trusted."""

import logging
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.runtime.cache.keys import TRAVEL, Places
from spacecache.runtime.cache.settings import Policy
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.streams.frame import DepthImage, Frame, pixels
from spacecache.runtime.streams.source import seconds_since

logger = logging.getLogger(__name__)

# A flush moves the clock this many seconds on: everything expires at no cost, and the map keeps what it had.
_FLUSH = 1e4
# Seconds. Timestamps in milliseconds make any sensor look slower than this.
_SLOWEST_INTERVAL = 8.0
_LEAST_OVERLAP = 0.05
# Faster than this, in metres and radians a second, the pose has jumped. The slack is for jitter.
_INDOOR_SPEED, _OUTDOOR_SPEED, _TURN_RATE, _SLACK = 5.0, 70.0, 6.0, 0.1
# So has it if this share of the last depth image lies more than a tolerance (metres, and per square metre of range)
# from where the new one sees it.
_CONTRADICTED, _TOLERANCE, _TOLERANCE_PER_SQUARE_METRE = 0.35, 0.05, 0.01


class _View(NamedTuple):
    timestamp: float | None
    pose: NDArray[np.float64]
    up: NDArray[np.float64]
    points: NDArray[np.float32]  # (N, 3), sensor frame


class Timeline:
    """`now` is in seconds and never runs backwards."""

    def __init__(self, policy: Policy) -> None:
        self.lifetime, self.least_step, self.now = policy.lifetime, policy.lifetime / policy.lifetime_frames, 0.0
        # How many frames in a row have had nothing in common with the one before.
        self.breaks = 0
        self.anchor: NDArray[np.int64] | None = None
        self._last: _View | None = None
        self._steps: deque[float] = deque(maxlen=5)
        self._has_warned = False

    @property
    def interval(self) -> float:
        """The usual time between frames."""
        return median(self._steps) if self._steps else 0.0

    def reaches(self, scan: Scan) -> bool:
        """Whether all the scan's cells have keys."""
        return self.anchor is None or bool(np.abs(scan.placement.base - self.anchor).max() < TRAVEL)

    def flush(self) -> None:
        self.now += _FLUSH

    def advance(self, scan: Scan) -> Places:
        frame = scan.frame
        assert frame.pose is not None
        if self.anchor is None:
            self.anchor = scan.placement.base
        if self._last is not None:
            self.breaks = 0 if self._follow(self._last, scan) else self.breaks + 1
        self._last = _View(frame.timestamp, frame.pose.copy(), frame.up.copy(), _sample(frame))
        return Places(scan, self.anchor, self.now)

    def _follow(self, last: _View, scan: Scan) -> bool:
        """Moves the clock to the scan, and says whether anything of the last frame could serve it."""
        frame = scan.frame
        assert frame.pose is not None
        if np.abs(frame.up - last.up).max() > 1e-9:
            raise InputError(
                f"up has changed from {last.up} to {frame.up}. It is the world's, not the sensor's, so it must stay "
                "the same until reset()"
            )
        step, speed = seconds_since(last.timestamp, frame), _INDOOR_SPEED if scan.in_world else _OUTDOOR_SPEED
        overlap, contradicted = _compare(last, frame)
        if step < 0 or _is_too_fast(last.pose, frame.pose, step, speed) or contradicted > _CONTRADICTED:
            logger.debug("frame %s: time ran backwards or the pose jumped, so nothing is reused", frame.name)
            self.flush()
            return False
        self._steps.append(min(max(step, self.least_step), _FLUSH))
        self.now += self._steps[-1]
        self._check_unit()
        return step < self.lifetime and overlap > _LEAST_OVERLAP

    def _check_unit(self) -> None:
        if not self._has_warned and len(self._steps) == self._steps.maxlen and self.interval > _SLOWEST_INTERVAL:
            self._has_warned = True
            logger.warning(
                "frames are %.0f s apart, so little or nothing is reused: are the timestamps in seconds?", self.interval
            )


def _is_too_fast(before: NDArray[np.float64], after: NDArray[np.float64], seconds: float, speed: float) -> bool:
    turn = np.arccos(np.clip(((before[:3, :3] * after[:3, :3]).sum() - 1) / 2, -1, 1))
    distance = np.linalg.norm(after[:3, 3] - before[:3, 3])
    return bool(distance > speed * seconds + _SLACK or turn > _TURN_RATE * seconds + _SLACK)


def _sample(frame: Frame) -> NDArray[np.float32]:
    """Some hundreds of a depth image's points: few enough to check on the host."""
    if not isinstance(frame.sensor, DepthImage):
        return np.zeros((0, 3), np.float32)
    points = frame.sensor.sample(max(1, frame.shape[1] // 32)).reshape(-1, 3)
    valid: NDArray[np.float32] = points[points[:, 2] > 0]
    return valid


def _compare(last: _View, frame: Frame) -> tuple[float, float]:
    """The share of the last view that is still in view, and the share of that which the new depth contradicts.

    The second catches the jumps that are small enough to pass for motion.
    """
    if not isinstance(frame.sensor, DepthImage) or frame.pose is None or not len(last.points):
        return 1.0, 0.0
    relative = np.linalg.solve(frame.pose, last.pose)
    points = last.points @ relative[:3, :3].T + relative[:3, 3]
    rows, columns, inside = pixels(points, frame.sensor.intrinsics, frame.shape)
    z, reading = points[inside, 2], frame.sensor.depth[rows[inside], columns[inside]]
    differs = (np.abs(reading - z) > _TOLERANCE + _TOLERANCE_PER_SQUARE_METRE * z * z)[reading > 0]
    return len(z) / len(last.points), float(differs.mean()) if len(differs) >= 50 else 0.0
