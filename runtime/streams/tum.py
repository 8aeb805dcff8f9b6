"""TUM RGB-D: lists of depth and colour images and a trajectory, each with its own times."""

import logging
import re
from pathlib import Path

import numpy as np

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.decoding import reading
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.listing import Folder
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.rgbd import INTRINSICS_FILES, Lens, fit_to_images, read_rgbd, stated_lens
from spacecache.runtime.streams.source import CAMERA_RATE, Source, absent_frame
from spacecache.runtime.streams.text import read_rows
from spacecache.runtime.streams.trajectory import SAME_TIME, Floats, Trajectory, nearest, read_poses

# The dataset's authors recommend these over each camera's own calibration, as the depth is not undistorted.
_INTRINSICS = (525.0, 525.0, 319.5, 239.5)
_DEPTH_SCALE = 5000.0
_ENTRY = re.compile(r"""["']?(\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)["'\s,;]+([^"'\s,;\d].*?|\d+[^\d\s,;].*?)["'\s,;]*""")

logger = logging.getLogger(__name__)


def open_tum(folder: Folder, options: Options) -> Source | None:
    depth_list, color_list = folder.find("depth.txt"), folder.find("rgb.txt")
    if not depth_list:
        return None
    times, depths = _read_list(depth_list)
    colors: list[Path | None] = [None] * len(depths)
    if color_list:
        color_times, files = _read_list(color_list)
        pairs = zip(nearest(color_times, times), times, strict=True)
        colors = [files[index] if abs(color_times[index] - time) <= SAME_TIME else None for index, time in pairs]
        if not any(colors):
            raise InputError(f"{color_list}: no colour image is within {SAME_TIME} s of a depth image")
    trajectory = folder.find("groundtruth.txt")
    poses = _poses_at(trajectory, times) if trajectory and options.poses else None
    if not (depth_file := next(filter(None, map(_on_disk, depths[:: len(depths) // 20 + 1])), None)):
        raise InputError(f"{depth_list} lists images that are not there, such as {depths[0]}")
    if not (lens := stated_lens(options, folder.find(*INTRINSICS_FILES))):
        logger.info("%s: using TUM's recommended intrinsics, 525,525,319.5,239.5 (see --intrinsics)", folder.name)
        lens = Lens(_INTRINSICS, "TUM's recommended intrinsics")
    intrinsics = fit_to_images(lens, depth_file, _on_disk(next(filter(None, colors), None)))

    def read(position: int) -> Frame:
        depth, color = _on_disk(depths[position]), _on_disk(colors[position])
        if depth is None:
            return absent_frame("no depth image")
        pose = None if poses is None else poses[position]
        return read_rgbd(depth, color, bool(color_list), intrinsics, pose, options.depth_scale, _DEPTH_SCALE)

    no_poses = None if trajectory else "there is no groundtruth.txt"
    names = [path.stem for path in depths]
    return Source(folder.name, names, read, CAMERA_RATE, times=times, usual_up="z", no_poses=no_poses)


def _read_list(path: Path) -> tuple[Floats, list[Path]]:
    entries: dict[Path, float] = {}
    with reading(path):
        for number, line in read_rows(path):
            if not (match := _ENTRY.fullmatch(line)):
                raise InputError(f"line {number} is {line[:60]!r}, not a timestamp and a file name")
            entries[path.parent / match[2].replace("\\", "/")] = float(match[1])
        if not entries:
            raise InputError("it lists no images")
    files = sorted(entries, key=entries.__getitem__)
    return np.array([entries[file] for file in files]), files


def _poses_at(path: Path, times: Floats) -> Floats:
    poses, pose_times = read_poses(path)
    if pose_times is None:
        raise InputError(f"{path}: each line must be timestamp x y z qx qy qz qw")
    poses = Trajectory(pose_times, poses).at(times, longest_gap=2 * SAME_TIME)
    if np.isnan(poses).all():
        raise InputError(f"{path}: no pose is within {SAME_TIME} s of a depth image; both must use one clock")
    return poses


def _on_disk(path: Path | None) -> Path | None:
    """A list written on Windows may spell a name in another case."""
    if path is None:
        return None
    with reading(path):
        return path if path.exists() else Folder(path.parent).find(path.name)
