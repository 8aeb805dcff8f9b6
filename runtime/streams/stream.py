"""A sequence of frames that is decoded ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.pose_watch import FreezeWatcher
from spacecache.runtime.streams.source import Source

# Decoders release the interpreter's lock, and one alone is barely faster than the network on a GPU.
_WORKERS = 2
_FRAMES_AHEAD = 4


class Stream:
    """Can be iterated any number of times. `steps` finish each decoded frame, in order, on the decoding thread."""

    def __init__(self, source: Source, options: Options, steps: Sequence[Callable[[Frame], Frame]] = ()) -> None:
        self.name = source.name
        self.class_names = source.class_names
        self.iou_rule = source.iou_rule
        self.mesh = source.mesh
        self._source = source
        self._steps = steps
        self._times = source.timestamps(options.fps)
        self._positions = range(len(source.frame_names))[: options.span : options.stride]
        self._damage = None if len(self._positions) == options.limit else source.damage

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Frame:
        position = self._positions[index]
        name = self._source.frame_names[position]
        try:
            frame = self._source.read(position)
        except InputError as error:
            raise InputError(f"frame {name}: {error}") from error
        frame = replace(frame, name=name, timestamp=float(self._times[position]), pose_checked=True)
        for step in self._steps:
            frame = step(frame)
        return frame

    def __iter__(self) -> Generator[Frame, None, None]:
        pool, freezes = ThreadPoolExecutor(_WORKERS, "spacecache-decode"), FreezeWatcher()
        ahead: deque[Future[Frame]] = deque()
        try:
            for index in range(len(self)):
                while len(ahead) < min(_FRAMES_AHEAD, len(self) - index):
                    ahead.append(pool.submit(self.__getitem__, index + len(ahead)))
                frame = ahead.popleft().result()
                freezes.see(frame)
                yield frame
        finally:
            pool.shutdown(cancel_futures=True)
        if self._damage:
            raise InputError(self._damage)
