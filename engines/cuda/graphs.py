"""Runs the steps of a frame from recordings over static buffers, one recording for each bucket of row counts."""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from spacecache.engines.replay import Replay, Step, bucket_for

# Records a function without running it, and returns what runs the recording.
Recorder = Callable[[Callable[[], None]], Callable[[], None]]

_SMALLEST_BUCKET = 32
_FINE_BUCKETS, _COARSE_BUCKETS = 16, 4
# Outgrowing a buffer means recording again, so buffers have room for twice what was seen.
_LEAST_ROWS, _HEADROOM, _LEAST_HEADROOM = 1024, 2, 1.5
_MOST_PROGRAMS = 96
# A shared launch gives each 65,536 elements to one block of threads, which leaves the GPU idle for a large tensor.
_MOST_SHARED = 1 << 15


def round_up(count: int) -> int:
    return bucket_for(max(1, count), _SMALLEST_BUCKET)


def ladder(capacity: int, fine: bool) -> list[int]:
    """Ascending buckets, each half the next. In a fine ladder, the largest are at most a quarter apart."""
    if not fine:
        return [capacity >> halvings for halvings in reversed(range(_COARSE_BUCKETS))]
    buckets = [_SMALLEST_BUCKET]
    while buckets[-1] < capacity:
        buckets.append(round_up(buckets[-1] + 1))
    return [size for size in buckets[:-_FINE_BUCKETS] if size.bit_count() == 1] + buckets[-_FINE_BUCKETS:]


class _Buffer:
    def __init__(self, like: Tensor, shape: Sequence[int]) -> None:
        self.tensor = _blank(like, shape)
        self.filled = 0  # the rows from here on are padding


@dataclass(frozen=True)
class _Program:
    """One step with one kind of arguments. All its buckets share the beginnings of the same buffers."""

    name: Hashable
    lengths: list[int]  # of the buffers for rows and tables
    arguments: list[_Buffer | None]
    # Outside the recordings' common pool, where any other step's temporaries could overwrite them.
    results: list[_Buffer]
    buckets: list[int]
    record: Callable[[int | None], Callable[[], None]]
    recordings: dict[int | None, Callable[[], None]] = field(default_factory=dict)


class GraphReplay(Replay):
    """A step's first call runs directly and records every bucket, so that no later count waits for a recording.

    One that outgrows its buffers does so in the middle of a stream, so it then records one bucket at a time.
    Steps get copies of their tensor arguments, and must not write to them.
    """

    pads = True

    def __init__(self, record: Recorder) -> None:
        self._record = record
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        # Calls with the same step and options share buffers, even if one lacks a table that the other has.
        self._buffers: WeakValueDictionary[Hashable, _Buffer] = WeakValueDictionary()
        self._padding: dict[torch.dtype, Tensor] = {}

    def __call__(
        self,
        step: Step,
        rows: Sequence[Tensor | None],
        tables: Sequence[Tensor | None] = (),
        options: Sequence[object] = (),
        costly: bool = False,
    ) -> tuple[Tensor, ...]:
        varying = [*rows, *tables]
        name = (step, len(rows), len(tables), *[(x.dtype, x.shape) if isinstance(x, Tensor) else x for x in options])
        key = (name, *[None if x is None else (x.dtype, x.shape[1:]) for x in varying])
        count = next((x.shape[0] for x in rows if x is not None), None)
        if any(x is not None and x.shape[0] != count for x in rows):
            raise ValueError("the rows of a step must share their length")
        program = self._programs.get(key)
        if program and all(x is None or x.shape[0] <= most for x, most in zip(varying, program.lengths, strict=True)):
            self._load(program.arguments, varying, options)
            if (bucket := _bucket(program.buckets, count)) not in program.recordings:
                self.delays += 1
                program.recordings[bucket] = program.record(bucket)
            program.recordings[bucket]()
        else:
            self.delays += 1
            is_first, program = program is None, self._run_directly(name, step, count, rows, tables, options, costly)
            if is_first:
                # Largest first, so that the others fit into the memory it leaves in the pool.
                sizes: Sequence[int | None] = program.buckets[::-1] or [None]
                program.recordings.update({size: program.record(size) for size in sizes})
            self._programs[key] = program
        self._programs.move_to_end(key)
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.popitem(last=False)
        return _beginnings(program.results, count)

    def _run_directly(
        self,
        name: Hashable,
        step: Step,
        count: int | None,
        rows: Sequence[Tensor | None],
        tables: Sequence[Tensor | None],
        options: Sequence[object],
        costly: bool,
    ) -> _Program:
        """The direct run also does what a recording cannot: it uploads constant tables and packs weights."""
        given, lengths = [*rows, *tables, *options], self._lengths(name, count or 0, len(rows), tables, costly)
        arguments = [
            self._buffer((name, "argument", place), x, length) if isinstance(x, Tensor) else None
            for place, (x, length) in enumerate(zip_longest(given, lengths))
        ]
        whole = [x if buffer is None else buffer.tensor for x, buffer in zip(given, arguments, strict=True)]

        in_rows, others = whole[: len(rows)], whole[len(rows) :]

        def inputs(size: int | None) -> list[object]:
            return [*(x[:size] if isinstance(x, Tensor) else x for x in in_rows), *others]

        capacity = None if count is None else lengths[0]
        buckets = [] if capacity is None else ladder(capacity, fine=costly)
        self._load(arguments, [*rows, *tables], options)
        computed = step(*inputs(bucket := _bucket(buckets, count)))
        results = [self._buffer((name, "result", place), x, capacity) for place, x in enumerate(computed)]
        _copy_all(zip(_beginnings(results, bucket), computed, strict=True))
        recorder = self._record

        def record(size: int | None) -> Callable[[], None]:
            return recorder(partial(_run_into, step, inputs(size), _beginnings(results, size)))

        return _Program(name, lengths, arguments, results, buckets, record)

    def _lengths(
        self, name: Hashable, count: int, rows: int, tables: Sequence[Tensor | None], costly: bool
    ) -> list[int]:
        """A stage's first frame with hits has few rows and may have few hits, but its frames without hits have shown
        how many of both may come. So every kind of call to a step starts from the lengths of the others.
        """
        others = [program.lengths for program in self._programs.values() if program.name == name]

        def length(place: int, needed: int, least: int) -> int:
            known, needed = max([least, *(lengths[place] for lengths in others)]), round(needed * self.growth)
            return known if needed * _LEAST_HEADROOM <= known else round_up(_HEADROOM * needed)

        capacity = length(0, count, _LEAST_ROWS) if rows else _LEAST_ROWS
        # Only a stage's tables follow its rows. Another step may pair every row of a short table with every other.
        least = (capacity if costly else _LEAST_ROWS) // _HEADROOM
        return [capacity] * rows + [
            length(place, 0 if table is None else len(table), least) for place, table in enumerate(tables, rows)
        ]

    def _buffer(self, role: Hashable, like: Tensor, length: int | None) -> _Buffer:
        shape = tuple(like.shape) if length is None else (length, *like.shape[1:])
        buffer = self._buffers.get((role, like.dtype, shape))
        if buffer is None:
            buffer = self._buffers[role, like.dtype, shape] = _Buffer(like, shape)
        return buffer

    def _load(
        self, buffers: Sequence[_Buffer | None], varying: Sequence[Tensor | None], options: Sequence[object]
    ) -> None:
        copies = []
        for place, (buffer, value) in enumerate(zip(buffers, [*varying, *options], strict=True)):
            if buffer is None or not isinstance(value, Tensor):
                continue
            if place >= len(varying):
                copies.append((buffer.tensor, value))
                continue
            length = value.shape[0]
            copies.append((buffer.tensor[:length], value))
            if length < buffer.filled:
                stale = buffer.tensor[length : buffer.filled].view(-1)
                copies.append((stale, self._padding_like(stale)))
            buffer.filled = max(buffer.filled, length)
        _copy_all(copies)
        # Only now, so that an interrupted call leaves no stale rows that pass for padding.
        for buffer, table in zip(buffers, varying, strict=False):
            if buffer is not None and table is not None:
                buffer.filled = table.shape[0]

    def _padding_like(self, flat: Tensor) -> Tensor:
        """As a tensor, padding goes in the same launch as the arguments."""
        padding = self._padding.get(flat.dtype)
        if padding is None or padding.numel() < flat.numel():
            padding = self._padding[flat.dtype] = _blank(flat, (round_up(flat.numel()),))
        return padding[: flat.numel()]


def _bucket(buckets: list[int], count: int | None) -> int | None:
    return None if count is None else buckets[bisect_left(buckets, count)]


def _beginnings(buffers: Sequence[_Buffer], length: int | None) -> tuple[Tensor, ...]:
    return tuple(buffer.tensor if length is None else buffer.tensor[:length] for buffer in buffers)


def _run_into(step: Step, inputs: Sequence[object], outputs: Sequence[Tensor]) -> None:
    _copy_all(zip(outputs, step(*inputs), strict=True))


def _copy_all(copies: Iterable[tuple[Tensor, Tensor]]) -> None:
    """One launch for all small contiguous tensors of a type."""
    groups: defaultdict[Hashable, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in copies:
        if target.shape != source.shape:
            raise ValueError(f"a step's results must be as long as its rows: {source.shape} is not {target.shape}")
        if target.numel() > _MOST_SHARED:
            target.copy_(source)
        elif target.numel():
            targets, sources = groups[target.dtype, source.is_contiguous()]
            targets.append(target)
            sources.append(source)
    for targets, sources in groups.values():
        torch._foreach_copy_(targets, sources)


def _blank(like: Tensor, shape: Sequence[int]) -> Tensor:
    is_index = like.dtype.is_signed and not like.dtype.is_floating_point
    with torch.inference_mode(False):  # later calls may come from outside inference mode
        return torch.full(tuple(shape), -1 if is_index else 0, dtype=like.dtype, device=like.device)
