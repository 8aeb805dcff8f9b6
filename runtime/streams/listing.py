"""Finding a stream's files among whatever else is in its folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.decoding import reading

Numbers = tuple[Decimal, ...]

# Tools that unpack ROS bags join a stamp's seconds and nanoseconds with an underscore.
_NUMBER = re.compile(r"(\d{10}_\d{9}(?!\d)|\d+(?:\.\d+)?)", re.ASCII)
_ENDING = re.compile(r"((?<=\d)([._-][a-z]+)*|\.pcd)?\.[a-z]+$", re.ASCII | re.IGNORECASE)


class Folder:
    """A folder listed once. Names match in any case, and hidden files are left out."""

    def __init__(self, path: Path, optional: bool = False) -> None:
        """A folder that is not there is empty; so is an `optional` one that we may not list."""
        self.path = path
        listed = path.is_dir() and (not optional or os.access(path, os.R_OK))
        self.names = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith(".")) if listed else []
        self._spelling = {name.lower(): name for name in self.names}

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def parent(self) -> "Folder":
        return Folder(self.path.resolve().parent, optional=True)

    def find(self, *names: str) -> Path | None:
        """The first of these that is here."""
        return next(
            (self.path / self._spelling[name.lower()] for name in names if name.lower() in self._spelling), None
        )

    def child(self, *names: str) -> "Folder":
        """The first of these subfolders; an empty one if there is none."""
        return Folder(self.find(*names) or self.path / names[0])

    def ending(self, *endings: str) -> list[Path]:
        return [self.path / name for name in self.names if name.lower().endswith(endings)]

    def numbered(self, suffixes: Sequence[str], tag: str | None = None) -> dict[Decimal, Path]:
        with reading(self.path):
            return {number: self.path / name for number, name in numbered(self.names, suffixes, tag).items()}


def series(names: Iterable[str], suffixes: Sequence[str], tag: str | None = None) -> dict[Numbers, str]:
    """Files such as `frame-12.depth.png` (whose tag is `.depth`), in order of the numbers in their names.

    Names that do not follow the commonest pattern are strays.
    """
    patterns: dict[tuple[str, ...], list[tuple[str, str, list[str]]]] = defaultdict(list)
    for name in names:
        stem, dot, extension = name.lower().rpartition(".")
        if dot + extension in suffixes and stem.endswith(tag or "") and len(parts := _NUMBER.split(stem)) > 1:
            patterns[tuple(parts[::2])].append((name, extension, parts[1::2]))
    if not patterns:
        return {}
    files = patterns[max(patterns, key=lambda words: (len(patterns[words]), -len("".join(words))))]
    extensions = Counter(extension for _, extension, _ in files)
    found: dict[Numbers, tuple[str, int]] = {}
    for name, extension, digits in sorted(files, key=lambda file: -extensions[file[1]]):
        numbers = tuple(Decimal(number.replace("_", ".")) for number in digits)
        rival, count = found.setdefault(numbers, (name, extensions[extension]))
        if rival != name and count == extensions[extension]:
            raise InputError(f"{rival} and {name} are both frame {digits[-1]}; remove one")
    return {numbers: found[numbers][0] for numbers in sorted(found)}


def frame_numbers(found: Collection[Numbers]) -> list[Decimal] | None:
    """Of each name's numbers, the one that counts the frames. None for names such as `12-59-59`, which have none."""
    columns = list(zip(*found, strict=True))
    rising = [column for column in columns if all(a < b for a, b in pairwise(column))]
    return list(rising[0 if len(found) > 1 else -1]) if rising else None


def numbered(names: Iterable[str], suffixes: Sequence[str], tag: str | None = None) -> dict[Decimal, str]:
    """A series by frame number, for pairing with another."""
    found = series(names, suffixes, tag)
    numbers = frame_numbers(found) if found else []
    if numbers is None:
        first, *_, last = found.values()
        raise InputError(f"no one number counts the frames from {first} to {last}; name them 0, 1, 2 and so on")
    return dict(zip(numbers, found.values(), strict=True))


def frame_name(path: Path) -> str:
    """`frame-000010` for `frame-000010.depth.png`."""
    return _ENDING.sub("", path.name)


def clock(numbers: Sequence[Decimal]) -> tuple[list[int] | None, NDArray[np.float64] | None]:
    """The frame indices or the seconds, whichever the numbers in the files' names are."""
    if numbers[-1] < 10**8 and all(number % 1 == 0 for number in numbers):
        return [int(number) for number in numbers], None
    # Seconds, or milli-, micro- or nanoseconds: Unix time tells them apart, and failing that the frame rate.
    step = sorted(b - a for a, b in pairwise(numbers))[len(numbers) // 2 - 1] if len(numbers) > 1 else 0
    units = [1, 10**3, 10**6, 10**9]
    unit = next((unit for unit in units if 9e8 < numbers[0] / unit < 5e9), None)
    unit = unit or next((unit for unit in units if step / unit < 5), 1)
    return None, np.array([float(number / unit) for number in numbers])
