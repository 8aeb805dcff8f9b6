"""Tables and progress on the terminal."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], description: str, unit: str = "frame") -> Iterable[T]:
    """Shown only on a terminal."""
    from tqdm import tqdm

    bar: Iterable[T] = tqdm(items, desc=description, unit=unit, leave=False, disable=None)
    return bar


def print_table(rows: Iterable[Iterable[object]]) -> None:
    """The first row is the header. Floats get two decimals, and None a dash."""
    cells = [[format_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print(
            first.ljust(widths[0]), *(text.rjust(width) for text, width in zip(rest, widths[1:], strict=True)), sep="  "
        )


def format_cell(value: object) -> str:
    return "-" if value is None or value != value else f"{value:.2f}" if isinstance(value, float) else str(value)
