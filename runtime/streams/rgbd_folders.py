"""Folders with a depth image, a colour image and a pose file per frame: ScanNet's three exports and 7-Scenes."""

import logging
from decimal import Decimal
from pathlib import Path

from spacecache.engines.errors import InputError
from spacecache.runtime.streams import checks, scannet
from spacecache.runtime.streams.classes import SCANNET
from spacecache.runtime.streams.decoding import COLOR_SUFFIXES, DEPTH_SUFFIXES, reading
from spacecache.runtime.streams.frame import Frame, Up
from spacecache.runtime.streams.listing import Folder, clock, frame_name
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.rgbd import INTRINSICS_FILES, Lens, fit_to_images, read_rgbd, stated_lens
from spacecache.runtime.streams.source import CAMERA_RATE, LOST_POSE, Source, absent_frame
from spacecache.runtime.streams.text import read_entry, read_matrix, read_pose

_SEVEN_SCENES_INTRINSICS = (585.0, 585.0, 320.0, 240.0)

Series = dict[Decimal, Path]
logger = logging.getLogger(__name__)


def open_subfolders(folder: Folder, options: Options) -> Source | None:
    """`depth/`, `color/` and `pose/`: ScanNet's Python export and scannet_frames_25k."""
    depths = folder.child("depth").numbered(DEPTH_SUFFIXES)
    if not depths:
        return None
    colors = folder.child("color", "colour", "rgb").numbered(COLOR_SUFFIXES)
    poses = folder.child("pose", "poses").numbered((".txt",))
    file = folder.child("intrinsic", "intrinsics").find(*INTRINSICS_FILES) or folder.find(*INTRINSICS_FILES)
    if not (lens := stated_lens(options, file)):
        raise InputError(f"{folder.path} has no intrinsic/intrinsic_depth.txt; add it or give --intrinsics fx,fy,cx,cy")
    return _source(folder, options, depths, colors, poses, lens, usual_up="z")


def open_flat(folder: Folder, options: Options) -> Source | None:
    """`frame-000000.depth.png` and its kin: 7-Scenes, 3DMatch and ScanNet's C++ export."""
    depths = folder.numbered(DEPTH_SUFFIXES, ".depth")
    if not depths:
        return None
    colors, poses = folder.numbered(COLOR_SUFFIXES, ".color"), folder.numbered((".txt",), ".pose")
    info = folder.find("_info.txt")
    lens = _flat_lens(folder, info, options)
    if info:
        with reading(info):
            shift = read_entry(info, "m_depthShift")
            scale = None if shift is None else checks.positive(shift.item(), "m_depthShift")
        return _source(folder, options, depths, colors, poses, lens, usual_up="z", integer_scale=scale)
    up = None
    if gravity := folder.find("gravity-direction.txt") or folder.parent.find("gravity-direction.txt"):
        with reading(gravity):
            up = checks.direction(-read_matrix(gravity))
    return _source(folder, options, depths, colors, poses, lens, up=up)


def _flat_lens(folder: Folder, info: Path | None, options: Options) -> Lens:
    if info and options.intrinsics is None:
        matrix = read_entry(info, "m_calibrationDepthIntrinsic")
        if matrix is None:
            raise InputError(f"{info} has no m_calibrationDepthIntrinsic; give --intrinsics fx,fy,cx,cy")
        return Lens(matrix, info)
    if lens := stated_lens(options, folder.find(*INTRINSICS_FILES) or folder.parent.find("camera-intrinsics.txt")):
        return lens
    logger.warning("%s has no camera-intrinsics.txt; using 7-Scenes' 585,585,320,240 (see --intrinsics)", folder.path)
    return Lens(_SEVEN_SCENES_INTRINSICS, "7-Scenes' intrinsics")


def _source(
    folder: Folder,
    options: Options,
    depths: Series,
    colors: Series,
    poses: Series,
    lens: Lens,
    up: Up | None = None,
    usual_up: Up | None = None,
    integer_scale: float | None = None,
) -> Source:
    for kind, series in (("colour image", colors), ("pose file", poses if options.poses else {})):
        if series and not series.keys() & depths.keys():
            raise InputError(f"{folder.path}: no {kind} has the same number as a depth image")
    intrinsics = fit_to_images(lens, next(iter(depths.values())), next(iter(colors.values()), None))
    numbers = sorted(depths.keys() | (colors.keys() & poses.keys()))
    has_poses = bool(poses) and options.poses
    found = scannet.find_labels(folder, folder.name)
    truth = scannet.LabelImages(*found, options.label_ids) if found and options.labels else None

    def read(position: int) -> Frame:
        number = numbers[position]
        if number not in depths:
            return absent_frame("no depth image")
        pose = None if not has_poses else read_pose(poses[number]) if number in poses else LOST_POSE
        labels = truth.read(number) if truth else None
        color = colors.get(number)
        return read_rgbd(
            depths[number], color, bool(colors), intrinsics, pose, options.depth_scale, integer_scale, labels
        )

    indices, times = clock(numbers)
    return Source(
        folder.name,
        [frame_name(depths.get(number) or colors[number]) for number in numbers],
        read,
        CAMERA_RATE,
        indices,
        times,
        up=up if has_poses else None,
        usual_up=usual_up,
        no_poses=None if poses else "there are no pose files (pose/0.txt or frame-000000.pose.txt, and so on)",
        class_names=SCANNET if found else (),
        no_labels=scannet.NO_LABELS,
        mesh=scannet.find_mesh(folder, folder.name),
    )
