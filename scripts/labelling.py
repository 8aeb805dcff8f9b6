"""Labels a stream into a folder: the part that `run` and `demo` share."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from spacecache.engines.files import atomic_path
from spacecache.runtime.measure.tally import Tally
from spacecache.runtime.result import Result
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.kitti import write_kitti_labels
from spacecache.runtime.streams.stream import Stream
from spacecache.scripts.map_files import write_map_files
from spacecache.scripts.outputs import write_json
from spacecache.scripts.picture import write_picture
from spacecache.scripts.summary import describe
from spacecache.scripts.terminal import progress

logger = logging.getLogger(__name__)

Listener = Callable[[Frame, Result], None]

_PICTURED_FRAMES = 3
_WRITES_BEHIND = 8


def label_stream(
    segmenter: Segmenter,
    stream: Stream,
    out: Path,
    kitti_labels: bool = False,
    listeners: Sequence[Listener] = (),
    write_map: bool = False,
) -> dict[str, Any]:
    """Returns the summary. Whatever stops the run, the files are whole and the summary says that it is partial."""
    tally, samples, summary_path = Tally(), [], out / "summary.json"
    class_names = segmenter.model.class_names
    due = deque(np.linspace(0, len(stream) - 1, _PICTURED_FRAMES).round())
    mapped: dict[str, Any] = {}

    def save_map() -> None:
        if write_map and not mapped:
            mapped["map"] = write_map_files(out, segmenter.scene, segmenter.model.spec.preprocessing.centred)

    def summarise(stopped_by: str | None) -> dict[str, Any]:
        return {
            "complete": stopped_by is None,
            "stopped_by": stopped_by,
            "stream": stream.name,
            **describe(segmenter),
            **tally.summary(),
            **mapped,
            "class_names": class_names,
        }

    write_json(summary_path, summarise("still running, or killed"))
    writes: deque[Future[None]] = deque()
    try:
        with ThreadPoolExecutor(1, "spacecache-write") as writer:
            for number, frame in enumerate(progress(stream, stream.name)):
                result = segmenter(frame)
                tally.add(result)
                if result.skipped is None:
                    writes.append(writer.submit(_write_labels, out, frame, result, class_names, kitti_labels))
                    if due and number >= due[0]:
                        due.popleft()
                        samples.append((frame, result))
                while len(writes) > _WRITES_BEHIND:
                    writes.popleft().result()
                for listener in listeners:
                    listener(frame, result)
        for write in writes:
            write.result()
        save_map()
        if samples:
            write_picture(out / "result.png", samples, class_names)
    except BaseException as error:
        try:
            save_map()
        except Exception as cause:  # the first error is the one to raise
            logger.error("the map could not be written: %s", cause)
        with suppress(OSError):  # on a full disk, the first summary stays
            write_json(summary_path, summarise(str(error) or type(error).__name__))
        raise
    summary = summarise(None)
    write_json(summary_path, summary)
    return summary


def _write_labels(out: Path, frame: Frame, result: Result, class_names: Sequence[str], kitti_labels: bool) -> None:
    if kitti_labels:
        write_kitti_labels(out / "predictions" / f"{frame.name}.label", result.labels, class_names)
    is_image = result.labels.ndim == 2
    with (
        atomic_path(out / "labels" / f"{frame.name}.{'png' if is_image else 'npy'}") as partial,
        partial.open("wb") as file,
    ):
        if is_image:
            Image.fromarray(result.labels).save(file, "PNG", compress_level=1)
        else:
            np.save(file, result.labels)
