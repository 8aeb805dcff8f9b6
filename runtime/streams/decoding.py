"""Images and arrays from files, with errors that name the file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from spacecache.engines.errors import InputError
from spacecache.runtime.streams import checks

COLOR_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".tif", ".tiff")
DEPTH_SUFFIXES = (".png", ".pgm", ".tif", ".tiff", ".npy")
# Sixteen float32 fields for each of the most points that a frame may have.
MAX_FILE_BYTES = checks.MAX_POINTS * 64

_IMAGE_FORMATS = ("PNG", "JPEG", "PPM", "TIFF", "BMP")


@contextmanager
def reading(what: Path | str) -> Iterator[None]:
    """Names `what` in any failure. Decoders raise almost every kind of exception on damaged bytes."""
    try:
        yield
    except InputError as error:
        if str(what) in str(error):
            raise
        raise InputError(f"{what}: {error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{what}: not UTF-8 text; save it as UTF-8") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{what}: damaged, or not an image") from error
    except Exception as error:
        detail = " ".join(str(error).splitlines()[:2])
        raise InputError(f"{what}: damaged or unreadable ({type(error).__name__}: {detail})") from error


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{size:,} bytes is over the limit of {MAX_FILE_BYTES:,} for one frame")


def _open_image(file: Path | bytes) -> Image.Image:
    image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_IMAGE_FORMATS)
    checks.image_size(*image.size, "the image")
    return image


def read_values(file: Path | bytes) -> NDArray[Any]:
    """A depth or label image's stored numbers."""
    if isinstance(file, Path) and file.suffix.lower() == ".npy":
        return read_array(file)
    with _open_image(file) as image:
        return np.asarray(image)


def read_color(file: Path | bytes, shape: tuple[int, ...]) -> NDArray[Any]:
    """At least as large as `shape`: a JPEG decodes several times faster at a half or a quarter of its size."""
    with _open_image(file) as image:
        if len(shape) >= 2:
            image.draft("RGB", (shape[1], shape[0]))
        return np.array(image if image.mode in ("RGB", "I", "I;16", "F") else image.convert("RGB"))


def read_array(path: Path) -> NDArray[Any]:
    check_file_size(path.stat().st_size)
    # Mapping first means that a header which lies about the shape allocates nothing.
    return np.array(np.load(path, mmap_mode="r", allow_pickle=False))


def read_records(path: Path, dtype: str, width: int) -> NDArray[Any]:
    """(N, width) from a file with no header."""
    size, record = path.stat().st_size, np.dtype(dtype).itemsize * width
    checks.point_count(size // record)
    if size % record:
        raise InputError(f"{size:,} bytes is not a whole number of {record}-byte points; the file may be cut short")
    return np.fromfile(path, dtype).reshape(-1, width)


def read_point_labels(path: Path, dtype: str, count: int) -> NDArray[Any]:
    with reading(path):
        ids = read_records(path, dtype, 1)[:, 0]
        if len(ids) != count:
            raise InputError(f"it has {len(ids):,} labels for a scan of {count:,} points")
        return ids
