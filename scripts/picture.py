"""A picture of a run: for a few frames, what the sensor saw, the labels, and what was reused."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from spacecache.engines.files import atomic_path
from spacecache.runtime.result import Result, Status
from spacecache.runtime.streams.frame import NO_LABEL, Cloud, Frame

_CLASS_COLORS = (
    "#aec7e8 #98df8a #1f77b4 #ffbb78 #bcbd22 #8c564b #ff9896 #d62728 #c5b0d5 #9467bd #c49c94 #17becf #f7b6d2 "
    "#dbdb8d #ff7f0e #9edae5 #2ca02c #708090 #e377c2 #5254a3 #e7ba52 #637939 #843c39 #ce6dbd #f0f0f0"
)
STATUS_COLORS = np.array([(0, 0, 0), (240, 130, 30), (60, 110, 170), (250, 235, 90)], np.uint8)
_WIDTH, _GAP, _LINE = 400, 8, 24


def class_colors() -> NDArray[np.uint8]:
    """(256, 3), by label; black for no label."""
    colors = np.resize(np.array([ImageColor.getrgb(name) for name in _CLASS_COLORS.split()], np.uint8), (256, 3))
    colors[NO_LABEL] = 0
    return colors


def write_picture(path: Path, samples: Sequence[tuple[Frame, Result]], class_names: Sequence[str]) -> None:
    rows = [_panels(frame, result) for frame, result in samples]
    present = np.unique(np.concatenate([result.labels.ravel() for _, result in samples]))
    legend = [(class_names[label], class_colors()[label]) for label in present if label != NO_LABEL]
    legend += [(status.name.lower(), STATUS_COLORS[status]) for status in Status if status]
    captions = [(f"frame {frame.name}", "labels", f"{result.gflops:.2f} GFLOP") for frame, result in samples]
    write_sheet(path, rows, captions, legend)


def write_sheet(
    path: Path,
    rows: Sequence[Sequence[Image.Image]],
    captions: Sequence[Sequence[str]],
    legend: Sequence[tuple[str, NDArray[np.uint8]]],
) -> None:
    """Captioned panels of one width, with a legend below."""
    pitch, font = rows[0][0].width + _GAP, _font()
    width = len(rows[0]) * pitch + _GAP
    columns = max(1, width // 150)
    height = sum(row[0].height + _LINE + _GAP for row in rows) + -(-len(legend) // columns) * _LINE + 2 * _GAP
    sheet = Image.new("RGB", (width, height), "white")
    draw, top = ImageDraw.Draw(sheet), _GAP
    for panels, texts in zip(rows, captions, strict=True):
        for column, (panel, text) in enumerate(zip(panels, texts, strict=True)):
            draw.text((_GAP + column * pitch, top), text, "black", font)
            sheet.paste(panel, (_GAP + column * pitch, top + _LINE))
        top += panels[0].height + _LINE + _GAP
    for number, (name, color) in enumerate(legend):
        x, y = _GAP + number % columns * 150, top + number // columns * _LINE
        draw.rectangle((x, y + 2, x + 14, y + 16), tuple(color.tolist()), "gray")
        draw.text((x + 20, y), name[:18], "black", font)
    with atomic_path(path) as partial:
        sheet.save(partial, "PNG")


def from_above(points: NDArray[np.floating], colors: NDArray[np.uint8], size: int) -> Image.Image:
    """A square view down the z axis, where the highest point of each pixel shows. Far outliers are left out."""
    low, high = np.percentile(points[:, :2], [0.5, 99.5], axis=0)
    pixels = np.floor(((points[:, :2] - (low + high) / 2) / (1.1 * (high - low).max() + 1e-6) + 0.5) * size).astype(int)
    order = np.argsort(points[:, 2])
    order = order[((pixels >= 0) & (pixels < size)).all(1)[order]]
    image = np.zeros((size, size, 3), np.uint8)
    image[size - 1 - pixels[order, 1], pixels[order, 0]] = colors[order]
    return Image.fromarray(image)


def _font() -> ImageFont.FreeTypeFont:
    """Pillow's own has no accents."""
    from matplotlib import get_data_path

    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", 13)


def _panels(frame: Frame, result: Result) -> list[Image.Image]:
    sensor = frame.sensor
    layers = [_appearance(frame), class_colors()[result.labels], STATUS_COLORS[result.status]]
    if isinstance(sensor, Cloud):
        return [from_above(sensor.points[sensor.valid], layer[sensor.valid], _WIDTH) for layer in layers]
    size = _WIDTH, max(1, min(2 * _WIDTH, round(_WIDTH * frame.shape[0] / frame.shape[1])))
    return [Image.fromarray(layer).resize(size, Image.Resampling.NEAREST) for layer in layers]


def _appearance(frame: Frame) -> NDArray[np.uint8]:
    """Colour, or else shades of intensity or depth."""
    sensor = frame.sensor
    if sensor.color is not None:
        return sensor.color
    if isinstance(sensor, Cloud):
        shade = np.ones(frame.shape) if sensor.intensity is None else 0.3 + sensor.intensity
    else:
        shade = sensor.depth / sensor.depth.max()
    return np.asarray(shade.clip(0, 1)[..., None].repeat(3, -1) * 255, np.uint8)
