"""A file per scan, with one pose file: plain folders of clouds, and the part of KITTI's layout that is the same."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spacecache.engines.errors import InputError
from spacecache.runtime.streams import checks
from spacecache.runtime.streams.decoding import reading
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.listing import Folder, clock, frame_name, frame_numbers, series
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.scans import SCAN_SUFFIXES, intensity_scale, read_scan
from spacecache.runtime.streams.source import LIDAR_RATE, Source
from spacecache.runtime.streams.text import parse_table, read_entry, read_rows
from spacecache.runtime.streams.trajectory import Floats, Trajectory, read_poses

_SUBFOLDERS = ("clouds", "points", "scans", "lidar", "velodyne", "pcd", "ply", "npy")
_POSE_FILE = re.compile(r".*(pose|traj|groundtruth|odom).*\.(txt|csv|tum|kitti)", re.IGNORECASE)

logger = logging.getLogger(__name__)


def open_scan(path: Path, options: Options) -> Source:
    """One cloud on its own."""
    source = scan_source(frame_name(path), [path], None, None, None, None, options)
    return replace(source, no_poses="it is a single cloud")


def open_scans(folder: Folder, options: Options) -> Source | None:
    scans = folder.child(*_SUBFOLDERS)
    if not scans.ending(*SCAN_SUFFIXES):
        scans = folder
    files = scans.ending(*SCAN_SUFFIXES)
    if not files:
        return None
    found, indices, times = series(scans.names, SCAN_SUFFIXES), None, None
    # Where most of the names follow no pattern, their alphabetical order is all that we have.
    if 2 * len(found) >= len(files):
        files = [scans.path / name for name in found.values()]
        if numbers := frame_numbers(found):
            indices, times = clock(numbers)
    if folder.name.lower() in _SUBFOLDERS and not _pose_file(folder):
        folder = folder.parent
    pose_file = _pose_file(folder) if options.poses else None
    calibration = folder.find("calib.txt") if pose_file else None
    to_camera = read_lidar_to_camera(calibration) if calibration else None
    times = read_times(folder, indices, len(files)) if times is None else times
    return scan_source(folder.name, files, indices, times, pose_file, to_camera, options)


def scan_source(
    name: str,
    files: Sequence[Path],
    indices: Sequence[int] | None,
    times: Floats | None,
    pose_file: Path | None,
    to_camera: Floats | None,
    options: Options,
) -> Source:
    """`to_camera` takes the scanner's frame to that of a camera, where the poses are the camera's."""
    poses = None
    if pose_file:
        with reading(pose_file):
            poses, times = _poses_of_scans(pose_file, indices, times, len(files), options.span)
        if to_camera is not None:
            poses = np.linalg.inv(to_camera) @ poses @ to_camera
    scale = intensity_scale(options.intensity_scale, lambda position: read_scan(files[position]), len(files))

    def read(position: int) -> Frame:
        with reading(pose_file or name):
            pose = None if poses is None else checks.pose(poses[position])
        scan = read_scan(files[position])
        with reading(files[position]):
            return Frame.from_points(scan.points, pose, None, scan.intensity, scan.color, intensity_scale=scale)

    names = [frame_name(file) for file in files]
    if len(set(names)) < len(names):
        names = [file.name for file in files]
    no_poses = None if pose_file else "there is no poses.txt"
    return Source(name, names, read, LIDAR_RATE, indices, times, usual_up="z", no_poses=no_poses)


def read_lidar_to_camera(calibration: Path) -> Floats:
    with reading(calibration):
        numbers = read_entry(calibration, "Tr", "Tr_velo_to_cam")
        if numbers is None:
            raise InputError(
                "it has no Tr line (LiDAR to camera), as in KITTI's image archives; "
                "use the calib.txt of KITTI's odometry calibration archive"
            )
        to_camera = checks.pose(numbers)
        if np.isnan(to_camera).any():
            raise InputError("its Tr line is zero or not finite")
        return to_camera


def read_times(folder: Folder, indices: Sequence[int] | None, count: int) -> Floats | None:
    path = folder.find("times.txt")
    if not path:
        return None
    with reading(path):
        table = parse_table(read_rows(path))
    rows = _rows_of_scans(len(table), indices, count)
    if rows is None or table.shape[1] != 1:
        logger.warning("%s is not used, as it does not hold one time for each of the %d scans", path, count)
        return None
    return table[rows, 0]


def _pose_file(folder: Folder) -> Path | None:
    names = [name for name in folder.names if _POSE_FILE.fullmatch(name)]
    if len(names) > 1 and not folder.find("poses.txt"):
        raise InputError(f"{folder.path} has several pose files ({', '.join(names[:4])}); name one of them poses.txt")
    return folder.find("poses.txt", *names)


def _rows_of_scans(rows: int, indices: Sequence[int] | None, count: int) -> list[int] | None:
    """A row per scan, or else a row per frame number of which only some scans are here."""
    if rows == count:
        return list(range(count))
    return list(indices) if indices and indices[-1] < rows else None


def _poses_of_scans(
    path: Path, indices: Sequence[int] | None, times: Floats | None, count: int, span: int | None
) -> tuple[Floats, Floats | None]:
    poses, pose_times = read_poses(path)
    if pose_times is not None:
        if times is not None and np.isfinite(timed := Trajectory(pose_times, poses).at(times)).any():
            return timed, times
        if len(poses) == count:
            return poses, pose_times
        raise InputError(
            f"it has {len(poses)} poses for {count} scans, and their times do not match; "
            "give a pose per scan, or the scans' times in their names or in times.txt"
        )
    if (rows := _rows_of_scans(len(poses), indices, count)) is not None:
        return poses[rows], times
    wanted = np.array(range(count) if indices is None else indices)
    if span and wanted[:span][-1] < len(poses) < count:
        return np.concatenate([poses, np.full((1, 4, 4), np.nan)])[wanted.clip(max=len(poses))], times
    raise InputError(
        f"it has {len(poses)} poses for {count} scans, so we cannot tell whose they are; give a line for every scan "
        "(nan where the pose is unknown), or --limit if only the last are missing"
    )
