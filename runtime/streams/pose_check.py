"""Do the poses fit the data, or does a known mistake explain it better?

Wrong poses would fetch cached features from the wrong places, and nothing later would notice.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.frame import DepthImage, Frame
from spacecache.runtime.streams.overlap import Fix, Floats, Overlap

Pair = tuple[Frame, Frame]

# Long enough for a sensor to move, and short enough for its views to overlap.
PAIR_SECONDS = 0.5
# A sensor that stands still keeps more than this in view, even with people and traffic passing.
STILL_OVERLAP = 0.6
# Where frames overlap by x as given, a correction must reach the first plus x times the second. Jittery poses
# fit badly under every reading, and then one may win a little by chance.
_LEAST_CORRECTED, _GAIN = 0.35, 0.67
_AGREEING = 0.9
_TOP_SPEED = 60.0  # metres per second

logger = logging.getLogger(__name__)


class Fault(NamedTuple):
    evidence: str
    remedy: str | None = None  # on the command line; None when the cause is not known


def _scaled(pose: Floats, factor: float) -> Floats:
    pose = pose.copy()
    pose[:3, 3] *= factor
    return pose


# What poses can be by mistake: how to describe that, and how to put it right.
_MISTAKES: dict[str, tuple[str, Fix]] = {
    "inverted": ("inverted (world to sensor)", lambda pose: np.linalg.inv(pose).astype(np.float64)),
    "millimetres": ("in millimetres", partial(_scaled, factor=1e-3)),
    "centimetres": ("in centimetres", partial(_scaled, factor=1e-2)),
    "opengl": ("for OpenGL's camera axes (y up, z backwards)", lambda pose: pose * (1, -1, -1, 1)),
}
# Depth in the wrong unit disagrees with the poses in scale. Assumed and actual units per metre: 5000 is TUM's,
# 256 KITTI's, 4000 the RealSense L515's and 10000 the D405's.
_DEPTH_MIX_UPS = ((5000, 1000), (1000, 100), (1000, 256), (1000, 4000), (1000, 5000), (1000, 10000))


def corrected(frame: Frame, poses_are: str | None) -> Frame:
    if frame.pose is None or frame.lost or poses_are not in _MISTAKES:
        return frame
    return replace(frame, pose=_MISTAKES[poses_are][1](frame.pose))


def check_poses(name: str, pairs: Sequence[Pair]) -> None:
    """Raises for a fault whose cause is known, and warns of any other."""
    fault = find_fault(pairs) if pairs else None
    if fault and fault.remedy:
        raise InputError(
            f"{name}: {fault.evidence}; {fault.remedy}, or pass --poses-are correct to take the stream as it is"
        )
    if fault:
        logger.warning("%s: %s. They must be sensor to world (not inverted), in metres", name, fault.evidence)


def find_fault(pairs: Sequence[Pair]) -> Fault | None:
    start = pairs[0][0]
    if all(np.array_equal(_pose(frame), _pose(start)) for pair in pairs for frame in pair):
        given = Overlap([(start, later) for _, later in pairs[len(pairs) // 2 :]])(roughly=True)
        evidence = f"the poses are frozen while the view changes (frames overlap by {given:.0%})"
        return Fault(evidence, "pass --poses-are unusable to run without them") if given < STILL_OVERLAP else None
    overlap = Overlap(pairs)
    given = overlap()
    needed = _LEAST_CORRECTED + _GAIN * given
    if needed > 1:
        return None
    score, cause, remedy = max((overlap(fix), cause, remedy) for fix, cause, remedy in _explanations(start))
    # Along a bare wall, less motion always fits better. So a correction must also beat leaving the motion out,
    # unless the motion as given is impossible.
    still = max(overlap(lambda _: np.eye(4)), overlap(partial(_scaled, factor=0)))
    impossible = np.median([_speed(*pair) for pair in pairs]) > _TOP_SPEED
    if score > needed and (impossible or score > still + 0.02):
        return Fault(
            f"{cause}: nearby frames overlap by {given:.0%} as given, and by {score:.0%} read that way", remedy
        )
    given = overlap(roughly=True)
    # A corridor looks the same from further on, so there the poses are wrong only if what stays in view disagrees.
    if given < 0.1 or (still > given + 0.3 and overlap(roughly=True, in_view=True) < _AGREEING):
        return Fault(
            f"nearby frames overlap by only {given:.0%}: unless the sensor moves that fast, the poses are wrong"
        )
    return None


def _explanations(frame: Frame) -> list[tuple[Fix, str, str]]:
    """Each is a correction of the poses, the cause that it stands for, and the remedy."""
    of_poses = [
        (fix, f"the poses seem to be {what}", f"pass --poses-are {mistake}")
        for mistake, (what, fix) in _MISTAKES.items()
    ]
    of_depth = [
        (
            partial(_scaled, factor=actual / assumed),
            f"the depth seems to have {actual / assumed:g} times as many units per metre as assumed",
            f"set --depth-scale ({actual} if it is {assumed} now)",
        )
        for assumed, actual in _DEPTH_MIX_UPS
    ]
    return [*of_poses, *of_depth] if isinstance(frame.sensor, DepthImage) else of_poses


def seconds_between(first: Frame, second: Frame) -> float:
    return (second.timestamp or 0) - (first.timestamp or 0)


def _pose(frame: Frame) -> Floats:
    assert frame.pose is not None
    return frame.pose


def _speed(first: Frame, second: Frame) -> float:
    seconds = seconds_between(first, second)
    return float(np.linalg.norm((_pose(second) - _pose(first))[:3, 3]) / seconds) if seconds > 0 else 0
