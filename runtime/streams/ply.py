"""PLY clouds and meshes, with every vertex property and in the file's own order."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError

_ELEMENT = re.compile(rb"^element\s+(\w+)\s+(\d+)", re.MULTILINE)


def read_ply(path: Path) -> tuple[dict[str, NDArray[Any]], NDArray[Any] | None]:
    """The vertices' properties by name, and the faces if there are any."""
    header, end, body = path.read_bytes().partition(b"end_header")
    # PCL declares an element without properties, which trimesh cannot read.
    header = re.sub(rb"element face 0\s+(?=element|$)", b"", header) + end
    counts = {name: int(count) for name, count in _ELEMENT.findall(header)}
    count = counts.get(b"vertex", 0)
    # NumPy reads a text cloud's rows several times faster than trimesh, which is then given the header alone.
    is_text_cloud = b"format ascii" in header and count and next(iter(counts)) == b"vertex" and not counts.get(b"face")
    vertex, faces = _load(_ELEMENT.sub(rb"element \1 0", header) if is_text_cloud else header + body)
    types = vertex["properties"]
    if is_text_cloud:
        table = np.loadtxt(body.lstrip().splitlines()[:count], ndmin=2)
        if table.shape[1] != len(types):
            raise InputError(f"its rows have {table.shape[1]} numbers, but its header states {len(types)} properties")
        fields = {name: column.astype(types[name]) for name, column in zip(types, table.T, strict=True)}
    else:
        fields = {name: np.reshape(vertex["data"][name], -1) if count else np.zeros(0) for name in types}
    if any(len(column) != count or column.dtype == object for column in fields.values()):
        raise InputError(f"it does not hold the {count:,} vertices that its header states; it may be cut short")
    return fields, faces


def _load(data: bytes) -> tuple[dict[str, Any], NDArray[Any] | None]:
    from trimesh.exchange.ply import load_ply

    loaded = load_ply(io.BytesIO(data), fix_texture=False, skip_materials=True)
    return loaded["metadata"]["_ply_raw"]["vertex"], loaded.get("faces")
