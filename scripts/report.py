"""One self-contained HTML page of text, tables and plots."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment
from matplotlib.figure import Figure

from spacecache.engines.files import atomic_path
from spacecache.scripts.terminal import format_cell


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: Sequence[Sequence[object]] = ()  # the first row is the header
    figure: Figure | None = None


def write_report(path: Path, title: str, sections: Sequence[Section]) -> None:
    environment = Environment(autoescape=True)
    environment.filters.update(cell=format_cell, png=_png)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    with atomic_path(path) as partial:
        partial.write_text(template.render(title=title, sections=sections), "utf-8", "replace")


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return base64.b64encode(buffer.getvalue()).decode()
