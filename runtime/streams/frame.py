"""One frame of a stream. `from_rgbd` and `from_points` validate; everything downstream trusts the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spacecache.runtime.streams import checks

NO_LABEL = 255

Up = str | Sequence[float] | NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class DepthImage:
    """A pinhole depth camera: x right, y down, z forward, with pixel centres at whole numbers."""

    depth: NDArray[np.float32]  # (H, W), metres along z, C-contiguous; 0 is no reading
    color: NDArray[np.uint8] | None  # (H, W, 3) RGB
    intrinsics: tuple[float, float, float, float]  # fx, fy, cx, cy

    @property
    def valid(self) -> NDArray[np.bool_]:
        return self.depth > 0

    def sample(self, step: int = 1) -> NDArray[np.float32]:
        """(H / step, W / step, 3) metres, sensor frame; zero where there is no reading."""
        fx, fy, cx, cy = self.intrinsics
        z = self.depth[::step, ::step]
        v, u = np.ogrid[: self.depth.shape[0] : step, : self.depth.shape[1] : step]
        return np.stack([((u - cx) / fx).astype(np.float32) * z, ((v - cy) / fy).astype(np.float32) * z, z], -1)

    def thinned(self, count: int) -> NDArray[np.float32]:
        """About `count` of the valid points, spread over the image."""
        points = self.sample(max(1, round((self.depth.size / count) ** 0.5)))
        return points[points[..., 2] > 0]


@dataclass(frozen=True, eq=False)
class Cloud:
    points: NDArray[np.float32]  # (N, 3), metres, sensor frame; non-finite and all-zero rows are missing returns
    intensity: NDArray[np.float32] | None = None  # (N,) in 0..1
    color: NDArray[np.uint8] | None = None  # (N, 3) RGB

    @property
    def valid(self) -> NDArray[np.bool_]:
        x, y, z = np.abs(self.points).T
        size = x + y + z
        valid: NDArray[np.bool_] = (size > 0) & (size < np.inf)
        return valid

    def thinned(self, count: int) -> NDArray[np.float32]:
        """At most `count` of the valid points. Every Nth would keep only a few of a LiDAR's rings."""
        rows = np.flatnonzero(self.valid)
        if len(rows) > count:
            rows = np.random.default_rng(0).choice(rows, count, replace=False, shuffle=False)
        return self.points.take(rows, 0)


@dataclass(frozen=True, eq=False)
class Frame:
    sensor: DepthImage | Cloud
    pose: NDArray[np.float64] | None  # (4, 4) sensor to world; None when the stream has no poses at all
    timestamp: float | None  # seconds
    up: NDArray[np.float64]  # (3,) unit vector in the world, or in the sensor frame when there is no pose
    name: str = ""  # the source's own
    normals: NDArray[np.float32] | None = None  # (*shape, 3), world frame; zero where unknown
    labels: NDArray[np.uint8] | None = None  # `shape`; indices into the stream's class names, or NO_LABEL
    moving: NDArray[np.bool_] | None = None  # `shape`; the truth marks these points as moving
    mounting: NDArray[np.float64] | None = None  # (4, 4) sensor to vehicle, where the two differ and it is known
    problem: str | None = None  # why the frame cannot be labelled; it is then skipped and counted
    pose_checked: bool = False  # its stream answers for the pose, so a PoseWatcher need not

    @property
    def lost(self) -> bool:
        """Tracking was lost, or this frame's pose is missing."""
        return self.pose is not None and not np.isfinite(self.pose).all()

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W) or (N,): the shape of the frame's labels."""
        return tuple(self.sensor.depth.shape if isinstance(self.sensor, DepthImage) else self.sensor.points.shape[:1])

    @classmethod
    def from_rgbd(
        cls,
        depth: ArrayLike,
        color: ArrayLike | None,
        intrinsics: ArrayLike,
        pose: ArrayLike | None,
        timestamp: float | None = None,
        depth_scale: float | None = None,
        up: Up | None = None,
        *,
        name: str = "",
        normals: ArrayLike | None = None,
        labels: ArrayLike | None = None,
    ) -> "Frame":
        """A depth image, with colour registered to it at any resolution.

        `depth_scale` is units per metre: by default 1000 for integers and 1 for floats. `intrinsics` are the depth
        image's, as (fx, fy, cx, cy) or a matrix. `up` is "z" by default, or "-y" (a level camera) without a pose.
        """
        metres = checks.depth(depth, depth_scale)
        shape = metres.shape
        rgb = None if color is None else checks.color_image(color, shape)
        sensor = DepthImage(metres, rgb, checks.intrinsics(intrinsics, shape))
        matrix = None if pose is None else checks.pose(pose)
        return cls(
            sensor,
            matrix,
            checks.timestamp(timestamp),
            checks.direction(up if up is not None else "-y" if pose is None else "z"),
            name,
            None if normals is None else checks.normals(normals, shape),
            None if labels is None else checks.labels(labels, shape),
            problem=_pose_problem(matrix) or (None if metres.max() > 0 else "no depth readings"),
        )

    @classmethod
    def from_points(
        cls,
        points: ArrayLike,
        pose: ArrayLike | None,
        timestamp: float | None = None,
        intensity: ArrayLike | None = None,
        color: ArrayLike | None = None,
        up: Up = "z",
        *,
        intensity_scale: float | None = None,
        name: str = "",
        normals: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        moving: ArrayLike | None = None,
        mounting: ArrayLike | None = None,
    ) -> "Frame":
        """An (N, 3) cloud in metres, in the sensor's own frame.

        `intensity_scale` is the intensity that counts as 1: by default 1 for floats up to 1, and otherwise 255.
        `mounting` maps the sensor to the vehicle, for models that were trained in the vehicle's frame.
        """
        xyz = checks.points(points)
        shape = xyz.shape[:1]
        sensor = Cloud(
            xyz,
            None if intensity is None else checks.intensity(intensity, len(xyz), intensity_scale),
            None if color is None else checks.point_colors(color, len(xyz)),
        )
        matrix = None if pose is None else checks.pose(pose)
        return cls(
            sensor,
            matrix,
            checks.timestamp(timestamp),
            checks.direction(up),
            name,
            None if normals is None else checks.normals(normals, shape),
            None if labels is None else checks.labels(labels, shape),
            None if moving is None else checks.shaped(moving, "moving", shape).astype(np.bool_),
            None if mounting is None else checks.pose(mounting),
            _pose_problem(matrix) or (None if sensor.valid.any() else "no valid points"),
        )


def pixels(
    points: NDArray[Any], intrinsics: Sequence[float], shape: Sequence[int]
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
    """The row and column at which a camera sees each of (..., 3) points, and whether it does; else both are 0."""
    (fx, fy, cx, cy), (x, y, z) = intrinsics, np.moveaxis(points, -1, 0)
    with np.errstate(all="ignore"):
        columns, rows = np.rint(x / z * fx + cx), np.rint(y / z * fy + cy)
    seen = (z > 0) & (columns >= 0) & (columns < shape[1]) & (rows >= 0) & (rows < shape[0])
    return np.where(seen, rows, 0).astype(np.intp), np.where(seen, columns, 0).astype(np.intp), seen


def _pose_problem(pose: NDArray[np.float64] | None) -> str | None:
    return None if pose is None or np.isfinite(pose).all() else "lost pose"
