"""One point cloud, from a file or from named fields."""

import io
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.runtime.streams import checks
from spacecache.runtime.streams.decoding import check_file_size, read_array, read_records, reading
from spacecache.runtime.streams.ply import read_ply

SCAN_SUFFIXES = (".bin", ".pcd", ".ply", ".npy")
# Ouster's `reflectivity` is calibrated to 0..255, as the training sets' intensity is; its `intensity` counts photons.
_INTENSITY_FIELDS = ("reflectivity", "intensity", "scalar_intensity", "remission", "reflectance", "strength", "i")

logger = logging.getLogger(__name__)


class Scan(NamedTuple):
    points: NDArray[Any]
    intensity: NDArray[Any] | None = None  # in the source's own unit
    color: NDArray[Any] | None = None


def read_scan(path: Path) -> Scan:
    name = path.name.lower()
    with reading(path):
        check_file_size(path.stat().st_size)
        if name.endswith(".bin"):
            return _read_bin(path, 5 if name.endswith(".pcd.bin") else 4)
        if name.endswith(".ply"):
            return scan_from_fields(read_ply(path)[0])
        array = _read_pcd(path) if name.endswith(".pcd") else read_array(path)
        if array.dtype.names:
            return scan_from_fields({field: array[field] for field in array.dtype.names})
        return _scan_from_columns(array)


def scan_from_fields(fields: Mapping[str, NDArray[Any]]) -> Scan:
    columns = {name.lower(): column.reshape(-1) for name, column in fields.items()}
    if not columns.keys() >= {"x", "y", "z"}:
        raise InputError(f"the cloud needs fields x, y and z, but has {', '.join(fields) or 'none'}")
    present = [columns[name] for name in _INTENSITY_FIELDS if name in columns]
    color = None
    for names in (("red", "green", "blue"), ("r", "g", "b")):
        if columns.keys() >= set(names):
            color = np.stack([columns[name] for name in names], 1)
    if (packed := columns.get("rgb", columns.get("rgba"))) is not None and packed.itemsize == 4:
        # 0x00RRGGBB, whichever type the field claims to have.
        color = np.ascontiguousarray(packed, packed.dtype.newbyteorder("<")).view(np.uint8).reshape(-1, 4)[:, 2::-1]
    return Scan(np.stack([columns[axis] for axis in "xyz"], 1), present[0] if present else None, color)


def _scan_from_columns(array: NDArray[Any]) -> Scan:
    if array.shape == (0,):
        return Scan(array)
    if array.ndim not in (2, 3) or array.shape[-1] not in (3, 4, 5, 6):
        raise InputError(f"its shape is {array.shape}; rows must be x y z, then intensity (and ring) or r g b")
    table = array.reshape(-1, array.shape[-1])
    if table.shape[1] == 6:
        if (table[:, 3:] < 0).any():
            raise InputError("columns 4 to 6 have negative values, so they are not r g b; save x y z alone")
        return Scan(table[:, :3], color=table[:, 3:])
    return Scan(table[:, :3], table[:, 3] if table.shape[1] > 3 else None)


def _read_bin(path: Path, width: int) -> Scan:
    table = read_records(path, "<f4", width)
    # Nothing states the width. Read at a wrong one, coordinates land among the intensities, which are never
    # negative, except for the -1 that some drivers give a missing return.
    intensities = table[:, 3]
    if np.count_nonzero((intensities < 0) & (intensities != -1)) > 0.02 * len(intensities):
        raise InputError(
            f"it does not hold {width} float32 for each point: a .bin file has x, y, z and intensity, and a .pcd.bin "
            "file also the ring; save any other layout as .npy"
        )
    return Scan(table[:, :3], table[:, 3])


def _read_pcd(path: Path) -> NDArray[Any]:
    from pypcd4.pypcd4 import PointCloud

    data = path.read_bytes()
    if not (last_line := re.search(rb"^DATA +(\w+)", data, re.MULTILINE)):
        raise InputError("it has no PCD header that ends in a DATA line")
    # The library allocates whatever the header asks for.
    for line in data[: last_line.start()].upper().splitlines():
        if line.startswith(b"POINTS"):
            checks.point_count(int(line.split()[1]))
        if line.startswith(b"COUNT") and sum(map(int, line.split()[1:])) > 64:
            raise InputError("it has over 64 values per point; save x, y, z, intensity and rgb alone")
    if last_line[1] == b"ascii":
        # It also takes a space at the end of a line for another value.
        data = b"\n".join(map(bytes.strip, data.splitlines()))
    cloud = PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(data)))
    if cloud.pc_data.size != cloud.metadata.points:
        raise InputError(f"it has {cloud.pc_data.size} of its {cloud.metadata.points} points; it may be cut short")
    return np.atleast_1d(cloud.pc_data)


def intensity_scale(given: float | None, read: Callable[[int], Scan], count: int) -> float:
    """The intensity that counts as 1. It is settled once, so that a dark scan is not brightened."""
    if given is not None:
        return given
    for position in range(min(count, 10)):
        with suppress(InputError):
            values = read(position).intensity
            if values is None:
                break
            values = values[np.isfinite(values) & (values > 0)]
            if not values.size:
                continue
            # Some LiDARs report a few retroreflectors far above their usual range.
            top = float(np.percentile(values, 99))
            if top <= 256:
                return 1.0 if top <= 1.001 and values.dtype.kind == "f" else 255.0
            logger.warning("intensity is not in 0..1 or 0..255; counting %g as 1 (see --intensity-scale)", top)
            return top
    return 255.0
