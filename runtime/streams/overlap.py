"""How well pairs of frames agree under their poses: with the right ones, their surfaces coincide."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from spacecache.runtime.streams.frame import DepthImage, Frame, pixels

Floats = NDArray[np.float64]
Fix = Callable[[Floats], Floats]

# As many of a cloud's points as it takes to show its surfaces.
SURFACE_POINTS = 30000
_TESTED_POINTS = 600
_FEWEST_POINTS = 80
# Shares of the depth at which a reading stops counting. The wider one allows for a stereo camera's noise.
_DEPTH_TOLERANCE, _WIDE_DEPTH_TOLERANCE = 0.02, 0.1


class Overlap:
    """The share of the first frames' points that lie on the second frames' surfaces."""

    def __init__(self, pairs: Sequence[tuple[Frame, Frame]]) -> None:
        self._pairs = []
        for first, second in pairs:
            assert first.pose is not None and second.pose is not None
            points = first.sensor.thinned(_TESTED_POINTS)
            if isinstance(second.sensor, DepthImage):
                fit = partial(_fit_to_image, second.sensor)
            else:
                tree = KDTree(second.sensor.thinned(SURFACE_POINTS), 64, compact_nodes=False, balanced_tree=False)
                fit = partial(_fit_to_cloud, tree)
            self._pairs.append((points, first.pose, second.pose, fit))

    def __call__(self, fix: Fix = lambda pose: pose, roughly: bool = False, in_view: bool = False) -> float:
        """With `fix` applied to the poses. Too few points are no evidence against them.

        With `in_view`, only the points count that the second frame could have seen.
        """
        shares = []
        for points, first, second, fit in self._pairs:
            motion = np.linalg.solve(fix(second), fix(first))
            fits = fit(points @ motion[:3, :3].T + motion[:3, 3], roughly)
            fits = fits[~np.isnan(fits)] if in_view else np.nan_to_num(fits)
            if len(fits) >= _FEWEST_POINTS:
                shares.append(fits.mean())
        return float(np.mean(shares or [1]))


def _fit_to_image(image: DepthImage, points: Floats, roughly: bool) -> Floats:
    """0 to 1 for each point, or NaN out of view, except those that fall on a hole. Depth's unit does not matter."""
    rows, columns, seen = pixels(points, image.intrinsics, image.depth.shape)
    readings = np.where(seen, image.depth[rows, columns], np.nan)
    errors = points[readings != 0, 2] / readings[readings != 0] - 1
    fits: Floats = (1 - (errors / (_WIDE_DEPTH_TOLERANCE if roughly else _DEPTH_TOLERANCE)) ** 2).clip(0)
    return fits


def _fit_to_cloud(tree: KDTree, points: Floats, roughly: bool) -> Floats:
    """The gaps between a cloud's points make this rough in any case."""
    if tree.n < _FEWEST_POINTS or not len(points):
        return np.zeros(0)
    tolerances = 0.02 + 0.015 * np.linalg.norm(points, axis=1)
    fits: Floats = 1.0 * (tree.query(points, distance_upper_bound=tolerances.max())[0] < tolerances)
    return fits
