"""Putting one RGB-D frame together from its depth and colour images."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spacecache.runtime.streams import checks
from spacecache.runtime.streams.decoding import read_color, read_values, reading
from spacecache.runtime.streams.frame import DepthImage, Frame, pixels
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.text import read_matrix

INTRINSICS_FILES = ("intrinsic_depth.txt", "intrinsics_depth.txt", "camera-intrinsics.txt", "intrinsics.txt")

logger = logging.getLogger(__name__)


class Lens(NamedTuple):
    intrinsics: ArrayLike
    origin: Path | str  # to blame for a fault


def stated_lens(options: Options, file: Path | None) -> Lens | None:
    if options.intrinsics is not None:
        return Lens(options.intrinsics, "--intrinsics")
    return Lens(read_matrix(file), file) if file else None


def fit_to_images(lens: Lens, depth_file: Path, color_file: Path | None) -> tuple[float, float, float, float]:
    """The intrinsics, checked on opening against one of the stream's depth images, as is the colour's shape."""
    with reading(depth_file):
        height, width = read_values(depth_file).shape[:2]
    if color_file:
        with reading(color_file):
            color_height, color_width = read_values(color_file).shape[:2]
        if not 0.95 < color_width * height / (color_height * width) < 1.05:
            logger.warning(
                "%s is %dx%d and its depth %dx%d. We stretch it to fit, which is right only if the colour is "
                "registered to the depth", color_file, color_width, color_height, width, height,
            )  # fmt: skip
    with reading(lens.origin):
        return checks.intrinsics(lens.intrinsics, (height, width))


def read_rgbd(
    depth_file: Path,
    color_file: Path | None,
    has_color: bool,
    intrinsics: ArrayLike,
    pose: NDArray[np.float64] | None,
    depth_scale: float | None,
    integer_scale: float | None = None,
    labels: NDArray[np.uint8] | None = None,
) -> Frame:
    """`integer_scale` is the format's own unit, which does not apply to depth that was saved again as floats."""
    with reading(depth_file):
        depth = read_values(depth_file)
    color = None
    if color_file:
        with reading(color_file):
            color = read_color(color_file, depth.shape)
    scale = depth_scale or (None if depth.dtype.kind == "f" else integer_scale)
    with reading(depth_file):
        frame = Frame.from_rgbd(depth, color, intrinsics, pose, depth_scale=scale, labels=labels)
    return without_color(frame) if has_color and color is None else frame


def without_color(frame: Frame) -> Frame:
    """For a frame that lacks the colour which the rest of its stream has."""
    return replace(frame, problem=frame.problem or "no colour image")


def registered(frame: Frame, color: NDArray[Any], lens: tuple[float, ...], to_color: NDArray[np.float64]) -> Frame:
    """With colour from a separate camera. Readings outside its view are dropped, as drivers drop them in aligning."""
    assert isinstance(frame.sensor, DepthImage)
    motion = to_color.astype(np.float32)
    # Not `@`, whose threads go on spinning beside the network.
    points = (np.einsum("ij,jn->in", motion[:3, :3], frame.sensor.sample().reshape(-1, 3).T.copy()) + motion[:3, 3:]).T
    rows, columns, seen = pixels(points, lens, color.shape)
    picked = color.reshape(color.shape[0] * color.shape[1], -1).take(rows * color.shape[1] + columns, 0)
    depth = frame.sensor.depth * seen.reshape(frame.shape)
    return Frame.from_rgbd(depth, picked.reshape(*frame.shape, -1), frame.sensor.intrinsics, frame.pose)
