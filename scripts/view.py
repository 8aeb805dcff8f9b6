"""The live view of `run --view`, through Rerun: in a window, or into a file."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.engines.files import atomic_path
from spacecache.runtime.geometry.lattice import upright
from spacecache.runtime.result import Result, Status
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.frame import NO_LABEL, DepthImage, Frame
from spacecache.scripts.picture import STATUS_COLORS, class_colors

try:
    import rerun as rr
    import rerun.blueprint as rrb
except ImportError as error:
    raise InputError(f"--view needs Rerun: pip install rerun-sdk ({error})") from error

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 60
_MAP_POINTS = 200_000
# The map is drawn again after so many seconds of the stream, if drawing it then takes at most this share of the run.
_MAP_PERIOD, _MAP_SHARE = 2.0, 0.1


def require_display() -> None:
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise InputError("there is no display for --view: record with --view FILE.rrd, and open that elsewhere")


@contextmanager
def open_view(segmenter: Segmenter, file: Path | None) -> Iterator["View"]:
    """A run that is stopped keeps its recording."""
    recording, stopped_by = rr.RecordingStream("spacecache"), None
    with ExitStack() as stack:
        try:
            if file is None:
                recording.spawn()
            else:
                recording.save(stack.enter_context(atomic_path(file)))
        except RuntimeError as error:
            raise InputError(f"Rerun could not start: {error}") from error
        stack.callback(recording.disconnect)
        view = View(recording, segmenter)
        try:
            yield view
        except BaseException as error:
            stopped_by = error  # raised below, once the file is in place
        view.draw_map()
        try:
            recording.flush(timeout_sec=_FLUSH_SECONDS)
        except RuntimeError as error:
            if file is not None:
                raise OSError(f"{file} could not be written: {error}") from error
            logger.warning("the viewer did not get the end of the run: %s", error)
    if stopped_by is not None:
        raise stopped_by


class View:
    """Rerun works in float32, so the world is drawn upright and from the sensor's first position."""

    def __init__(self, recording: Any, segmenter: Segmenter) -> None:
        self.recording, self.segmenter = recording, segmenter
        self._frames, self._start = 0, 0.0
        self._from_world: NDArray[np.float64] | None = None  # (3, 4)
        self._map_due = self._map_affordable = 0.0

    def __call__(self, frame: Frame, result: Result) -> None:
        self._frames += 1
        if result.skipped is not None:
            return
        pose = np.eye(4) if frame.pose is None else frame.pose
        if self._from_world is None:
            self._from_world = upright(frame.up) @ np.column_stack([np.eye(3), -pose[:3, 3]])
            self._start = frame.timestamp or 0.0
            self._lay_out(frame)
        seconds, log = (frame.timestamp or 0.0) - self._start, self.recording.log
        self.recording.set_time("frame", sequence=self._frames - 1)
        self.recording.set_time("time", duration=seconds)
        placed, sensor = self._from_world @ pose, frame.sensor
        log("world/sensor", rr.Transform3D(translation=placed[:, 3], mat3x3=placed[:, :3]))
        if isinstance(sensor, DepthImage):
            focal, centre, size = sensor.intrinsics[:2], sensor.intrinsics[2:], frame.shape[::-1]
            log("world/sensor/camera", rr.Pinhole(focal_length=focal, principal_point=centre, resolution=size))
            image = rr.DepthImage(sensor.depth, meter=1) if sensor.color is None else rr.Image(sensor.color).compress()
            log("world/sensor/camera/image", image)
            log("labels", rr.SegmentationImage(result.labels))
            log("reuse", rr.SegmentationImage(result.status))
        else:
            shown = result.labels != NO_LABEL
            points = sensor.points[shown] @ placed[:, :3].T + placed[:, 3]
            log("labels", rr.Points3D(points, class_ids=result.labels[shown], show_labels=False))
            log("reuse", rr.Points3D(points, class_ids=result.status[shown], show_labels=False))
        log("latency_ms", rr.Scalars(result.latency_ms))
        if seconds >= self._map_due and (started := time.monotonic()) >= self._map_affordable:
            self.draw_map()
            self._map_due = seconds + _MAP_PERIOD
            self._map_affordable = started + (time.monotonic() - started) / _MAP_SHARE

    def draw_map(self) -> None:
        if not self.segmenter.map or self._from_world is None:
            return
        surface = self.segmenter.scene.surface()
        shown = np.random.default_rng(0).permutation(len(surface.points))[:_MAP_POINTS]
        points = surface.points[shown] @ self._from_world[:, :3].T + self._from_world[:, 3]
        radius = self.segmenter.scene.voxel_size / 2
        self.recording.log(
            "world/map", rr.Points3D(points, class_ids=surface.labels[shown], radii=radius, show_labels=False)
        )

    def _lay_out(self, frame: Frame) -> None:
        names = [*enumerate(self.segmenter.model.class_names), (NO_LABEL, "no label")]
        classes = [(label, name, class_colors()[label].tolist()) for label, name in names]
        statuses = [(status.value, status.name.lower(), STATUS_COLORS[status].tolist()) for status in Status]
        self.recording.log("/", rr.AnnotationContext(classes), rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        self.recording.log("reuse", rr.AnnotationContext(statuses), static=True)
        is_image = isinstance(frame.sensor, DepthImage)
        panel = rrb.Spatial2DView if is_image else rrb.Spatial3DView
        panels = [panel(origin="labels", name="labels"), panel(origin="reuse", name="computed and reused")]
        if is_image:
            panels.insert(0, panel(origin="world/sensor/camera", name="camera"))
        whole = rrb.Spatial3DView(origin="world", name="map")
        latency = rrb.TimeSeriesView(origin="latency_ms", name="latency, ms")
        layout = rrb.Horizontal(rrb.Vertical(whole, latency, row_shares=[3, 1]), rrb.Vertical(*panels))
        self.recording.send_blueprint(rrb.Blueprint(layout, collapse_panels=True))
