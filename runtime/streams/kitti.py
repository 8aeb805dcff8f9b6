"""SemanticKITTI sequences, and labels in the benchmark's own format."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.engines.files import atomic_path
from spacecache.runtime.streams.classes import SEMANTIC_KITTI, SEMANTIC_KITTI_IDS
from spacecache.runtime.streams.decoding import read_point_labels
from spacecache.runtime.streams.frame import NO_LABEL, Frame
from spacecache.runtime.streams.listing import Folder, clock
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.scan_folders import read_lidar_to_camera, read_times, scan_source
from spacecache.runtime.streams.source import Source

_FIRST_MOVING_ID, _LAST_MOVING_ID = 252, 259

logger = logging.getLogger(__name__)


def open_kitti(folder: Folder, options: Options) -> Source | None:
    if folder.name.lower() == "velodyne":
        folder = folder.parent
    scans = folder.child("velodyne").numbered((".bin",))
    if not scans:
        return None
    numbers, truth = list(scans), folder.child("labels").numbered((".label",))
    # KITTI's own odometry archive keeps the poses apart from the sequences.
    pose_file = folder.find("poses.txt") or folder.parent.parent.child("poses").find(f"{folder.name}.txt")
    pose_file = pose_file if options.poses else None
    to_camera = None
    if pose_file:
        if not (calibration := folder.find("calib.txt")):
            raise InputError(
                f"{folder.path} has no calib.txt, whose Tr line relates the camera's poses to the LiDAR; "
                "if the poses are the LiDAR's own, write Tr: 1 0 0 0 0 1 0 0 0 0 1 0"
            )
        to_camera = read_lidar_to_camera(calibration)
    indices, times = clock(numbers)
    times = read_times(folder, indices, len(scans)) if times is None else times
    source = scan_source(folder.name, list(scans.values()), indices, times, pose_file, to_camera, options)

    def read_labelled(position: int) -> Frame:
        frame = source.read(position)
        if path := truth.get(numbers[position]):
            ids = read_point_labels(path, "<u4", frame.shape[0]) & 0xFFFF
        else:
            logger.warning("%s has no labels for scan %s, so that scan is not scored", folder.path, numbers[position])
            ids = np.zeros(frame.shape, np.uint32)
        moving = (ids >= _FIRST_MOVING_ID) & (ids <= _LAST_MOVING_ID)
        return replace(frame, labels=SEMANTIC_KITTI_IDS.to_classes(ids), moving=moving)

    return replace(
        source,
        read=read_labelled if options.labels else source.read,
        class_names=SEMANTIC_KITTI if truth else (),
        no_labels="there is no labels folder (sequences 11 to 21 have none)",
        iou_rule="zero",
    )


def write_kitti_labels(path: Path, labels: NDArray[np.uint8], class_names: Sequence[str] = SEMANTIC_KITTI) -> None:
    """A `.label` file of raw ids, with 0 for no label. `labels` index `class_names`, which may be in any order."""
    with atomic_path(path) as partial:
        partial.write_bytes(SEMANTIC_KITTI_IDS.to_ids(kitti_classes(class_names)[labels]).astype("<u4").tobytes())


def kitti_classes(class_names: Sequence[str]) -> NDArray[np.uint8]:
    """(256,): SemanticKITTI's class for each label."""
    spelled = [name.lower().replace("_", "-").replace(" ", "-") for name in class_names]
    if unknown := [name for name in spelled if name not in SEMANTIC_KITTI]:
        raise InputError(f"SemanticKITTI's format has no id for the classes {', '.join(unknown)}")
    order = np.full(NO_LABEL + 1, NO_LABEL, np.uint8)
    order[: len(spelled)] = [SEMANTIC_KITTI.index(name) for name in spelled]
    return order
