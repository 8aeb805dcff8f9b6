"""Opens the streams that a command scores together, and says whether they have poses and labels."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spacecache.engines.errors import InputError
from spacecache.runtime.cache.settings import ReuseSettings
from spacecache.scripts.model_options import settings_from_arguments
from spacecache.scripts.stream_options import open_from_arguments

if TYPE_CHECKING:
    from spacecache.runtime.streams.frame import Frame
    from spacecache.runtime.streams.stream import Stream


def open_streams(args: argparse.Namespace, labels: bool = True, if_unlabelled: str | None = None) -> list["Stream"]:
    """With their labels where they have any. `--scene` may list several scenes of a nuScenes root.

    With the advice `if_unlabelled`, a stream without labels is refused.
    """

    def open_one(path: Path, scene: str | None) -> "Stream":
        options = argparse.Namespace(**vars(args) | {"scene": scene})
        try:
            return open_from_arguments(path, options, labels)
        except InputError as error:
            if not labels or (stream := open_from_arguments(path, options)).class_names:
                raise
            if if_unlabelled:
                raise InputError(f"{error}. {if_unlabelled}") from error
            return stream

    scenes: Sequence[str | None] = (args.scene or "").replace(",", " ").split() or [None]
    return [open_one(path, scene) for path in args.streams for scene in scenes]


def require_same_classes(streams: Sequence["Stream"]) -> None:
    first = streams[0]
    for stream in streams:
        if stream.class_names != first.class_names:
            cause = "have different classes" if stream.class_names and first.class_names else "are not both labelled"
            raise InputError(f"{first.name} and {stream.name} {cause}: score them in separate runs")


def first_usable(stream: "Stream") -> "Frame | None":
    frames = (stream[index] for index in range(len(stream)))
    return next((frame for frame in frames if frame.problem is None), None)


def has_poses(stream: "Stream") -> bool:
    first = first_usable(stream)
    return first is None or first.pose is not None


def require_poses(streams: Sequence["Stream"], purpose: str) -> None:
    for stream in streams:
        if not has_poses(stream):
            raise InputError(f"{purpose} needs the sensor's poses, and {stream.name} has none")


def settings_for(streams: Sequence["Stream"], args: argparse.Namespace) -> ReuseSettings:
    """Without poses nothing is carried between frames, so the plain network runs and is reported as such."""
    settings = settings_from_arguments(args)
    if settings.budget_ms is not None:
        require_poses(streams, "a latency budget")
    return settings if any(map(has_poses, streams)) else ReuseSettings("off")
