"""PLY clouds and meshes, with every vertex property and in the file's own order."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError


def read_ply(path: Path) -> tuple[dict[str, NDArray[Any]], NDArray[Any] | None]:
    """The vertices' properties by name, and the faces if there are any."""
    from trimesh.exchange.ply import load_ply

    # PCL declares an element without properties, which trimesh cannot read.
    header, end, body = path.read_bytes().partition(b"end_header")
    header = re.sub(rb"element face 0\s+(?=element|$)", b"", header)
    loaded = load_ply(io.BytesIO(header + end + body), fix_texture=False, skip_materials=True)
    vertex = loaded["metadata"]["_ply_raw"]["vertex"]
    count, names = vertex["length"], vertex["properties"]
    fields = {name: np.reshape(vertex["data"][name], -1) if count else np.zeros(0) for name in names}
    if any(len(column) != count or column.dtype == object for column in fields.values()):
        raise InputError(f"it does not hold the {count:,} vertices that its header states; it may be cut short")
    return fields, loaded.get("faces")
