"""A stream as clips of decoded frames, so that decoding is never part of a measurement."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecache.runtime.streams.frame import Frame

CLIP_BYTES = 512 << 20


class Footage:
    """Can be iterated any number of times. A stream that fits in one clip is decoded only once."""

    def __init__(self, stream: Iterable[Frame]) -> None:
        self._stream = stream
        self._whole: list[Frame] | None = None
        self.most_bytes = 0  # that have been held at once

    def __iter__(self) -> Iterator[list[Frame]]:
        """A clip is valid until the next is asked for."""
        if self._whole is not None:
            yield self._whole
            return
        clip, size, is_whole = list[Frame](), 0, True
        for frame in self._stream:
            if size >= CLIP_BYTES:
                yield clip
                clip.clear()
                size, is_whole = 0, False
            clip.append(frame)
            size += sum(array.nbytes for array in arrays_of(frame))
            self.most_bytes = max(self.most_bytes, size)
        self._whole = clip if is_whole else None
        yield clip

    def frames(self) -> Iterator[Frame]:
        for clip in self:
            yield from clip


def arrays_of(frame: Frame) -> list[NDArray[Any]]:
    parts = [*vars(frame).values(), *vars(frame.sensor).values()]
    return [part for part in parts if isinstance(part, np.ndarray)]
