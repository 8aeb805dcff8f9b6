"""`open_stream`: tells the formats apart, and settles what their readers leave open."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from pathlib import Path

import numpy as np

from spacecache.engines.errors import InputError
from spacecache.runtime.streams import checks
from spacecache.runtime.streams.frame import DepthImage, Frame, Up
from spacecache.runtime.streams.kitti import open_kitti
from spacecache.runtime.streams.listing import Folder
from spacecache.runtime.streams.mesh import MeshNormals
from spacecache.runtime.streams.nuscenes import open_nuscenes
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.pose_check import PAIR_SECONDS, check_poses, corrected
from spacecache.runtime.streams.rgbd_folders import open_flat, open_subfolders
from spacecache.runtime.streams.ros.bag import BAG_SUFFIXES, open_bag, open_bag_folder
from spacecache.runtime.streams.scan_folders import open_scan, open_scans
from spacecache.runtime.streams.scans import SCAN_SUFFIXES
from spacecache.runtime.streams.sens import open_sens, open_sens_folder
from spacecache.runtime.streams.source import Source, sane_times
from spacecache.runtime.streams.stream import Stream as Stream
from spacecache.runtime.streams.tum import open_tum
from spacecache.runtime.streams.up import estimate_up
from spacecache.runtime.streams.waymo import open_waymo

Step = Callable[[Frame], Frame]

_FILE_READERS = {".sens": open_sens, **dict.fromkeys(BAG_SUFFIXES, open_bag), **dict.fromkeys(SCAN_SUFFIXES, open_scan)}
# Each returns None for a folder that is not its own. Loose clouds come last: other layouts hold .ply files too.
_FOLDER_READERS = (
    open_tum, open_subfolders, open_flat, open_sens_folder, open_kitti, open_nuscenes, open_waymo, open_bag_folder,
    open_scans,
)  # fmt: skip
_FORMATS = (
    "a ScanNet .sens file or exported folder, a 7-Scenes or TUM RGB-D folder, a SemanticKITTI sequence, "
    "a nuScenes root, a Waymo segment, a ROS 2 bag, or .ply, .pcd, .npy or .bin clouds"
)
_PROBED_PAIRS = 5

logger = logging.getLogger(__name__)


def open_stream(
    path: str | PathLike[str],
    stride: int = 1,
    up: Up | None = None,
    fps: float | None = None,
    labels: bool = False,
    normals: str = "depth",
    max_depth: float | None = None,
    limit: int | None = None,
    *,
    depth_scale: float | None = None,
    intrinsics: Sequence[float] | None = None,
    intensity_scale: float | None = None,
    label_ids: str | None = None,
    poses_are: str | None = None,
    scene: str | None = None,
    topics: Sequence[str] = (),
    world_frame: str | None = None,
) -> Stream:
    """The frames at `path`, in any format we read. Each option is the command line's of the same name.

    `labels` adds the truth to each frame. docs/streams.md describes the rest.
    """
    options = Options(
        stride, fps, labels, normals, max_depth, limit, depth_scale, intrinsics, intensity_scale, label_ids, poses_are,
        scene, [topics] if isinstance(topics, str) else topics, world_frame,
    )  # fmt: skip
    stated_up = None if up is None else checks.direction(up)
    source = _open(Path(path).expanduser(), options)
    if not source.frame_names:
        raise InputError(f"{path} has no frames")
    if labels and not source.class_names:
        raise InputError(f"{path} has no labels to score against: {source.no_labels}")
    no_poses = source.no_poses if options.poses else "they were marked unusable"
    if no_poses:
        logger.warning("%s has no poses, so nothing can be reused between frames: %s", source.name, no_poses)
        if up is not None:
            logger.warning("without poses, --up is in the sensor's own frame; for a level camera it is -y")
    if source.times is not None and not sane_times(source.times):
        logger.info("%s: its timestamps are not usable, so frames are timed by their number (see --fps)", source.name)

    correct = partial(corrected, poses_are=poses_are)
    pairs = _probe(source, options, correct)
    if poses_are is None and not no_poses:
        check_poses(str(path), [(pair[0], pair[1]) for pair in pairs if len(pair) == 2])
    probed = [frame for pair in pairs for frame in pair]
    steps: list[Step] = [correct, _orienting(source, source.up if stated_up is None else stated_up, probed)]
    if max_depth is not None:
        steps.append(partial(_within, metres=max_depth))
    if normals == "mesh":
        if source.mesh is None or no_poses:
            raise InputError(f"--normals mesh needs poses and ScanNet's <scene>_vh_clean_2.ply with {path}")
        steps.append(MeshNormals(source.mesh))
    return Stream(source, options, steps)


def _open(path: Path, options: Options) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        if path.suffix.lower() not in _FILE_READERS:
            raise InputError(f"{path} is not a stream; give its folder, or unpack it. We read {_FORMATS}")
        return _FILE_READERS[path.suffix.lower()](path, options)
    folder = Folder(path)
    for reader in _FOLDER_READERS:
        if source := reader(folder, options):
            return source
    inner = folder.child("sequences") if folder.find("sequences") else folder
    subfolders = [str(inner.path / name) for name in inner.names if (inner.path / name).is_dir()]
    hint = f" If it holds several streams, name one, such as {subfolders[0]}." if subfolders else ""
    raise InputError(f"found no stream in {path}.{hint} We read {_FORMATS}")


def _probe(source: Source, options: Options, correct: Step) -> list[list[Frame]]:
    """A few pairs of frames, each a moment apart. Unusable frames are left out; their turn will come."""
    times = source.timestamps(options.fps)
    last = len(times) - 1

    @cache
    def usable(position: int) -> Frame | None:
        with suppress(InputError):
            if not (frame := source.read(position)).problem:
                return correct(replace(frame, timestamp=float(times[position])))
        return None

    # The second, denser try is for streams in which tracking starts late or is mostly lost.
    for tries in (_PROBED_PAIRS, 10 * _PROBED_PAIRS):
        pairs: list[list[Frame]] = []
        for first in np.unique(np.linspace(0, last, tries, endpoint=False).astype(int)).tolist():
            second = min(last, int(np.searchsorted(times, times[first] + PAIR_SECONDS)))
            if len(pairs) < _PROBED_PAIRS and (pair := list(filter(None, map(usable, sorted({first, second}))))):
                pairs.append(pair)
        if pairs:
            break
    return pairs


def _orienting(source: Source, up: Up | None, probed: Sequence[Frame]) -> Step:
    usual = None if source.usual_up is None else checks.direction(source.usual_up)
    if up is None and probed and probed[0].pose is None and isinstance(probed[0].sensor, DepthImage):
        logger.info("%s: estimating up in each frame, as the camera has no poses (see --up)", source.name)
        return lambda frame: frame if frame.problem else replace(frame, up=estimate_up([frame]))
    if up is not None or not probed:
        vector = checks.direction("z" if up is None else up)
    elif (vector := estimate_up(probed, usual)) is not usual:
        custom = "" if usual is None else f"the data shows that up is not {source.usual_up}; "
        logger.warning("%s: %sestimated up as %.3f,%.3f,%.3f (see --up)", source.name, custom, *vector)
    return lambda frame: replace(frame, up=vector)


def _within(frame: Frame, metres: float) -> Frame:
    sensor = frame.sensor
    if isinstance(sensor, DepthImage):
        sensor = replace(sensor, depth=sensor.depth * (sensor.depth <= metres))
    else:
        far = np.linalg.norm(sensor.points, axis=1, keepdims=True) > metres
        sensor = replace(sensor, points=np.where(far, np.float32(0), sensor.points))
    problem = frame.problem or (None if sensor.valid.any() else "no readings within the maximum depth")
    return replace(frame, sensor=sensor, problem=problem)
