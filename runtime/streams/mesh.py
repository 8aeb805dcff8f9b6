"""ScanNet's reconstructed mesh: its vertices' labels, and the normals that the paper takes from it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.classes import NYU40_IDS
from spacecache.runtime.streams.decoding import reading
from spacecache.runtime.streams.frame import DepthImage, Frame
from spacecache.runtime.streams.ply import read_ply


def read_labelled_mesh(path: Path) -> tuple[NDArray[np.float64], NDArray[np.uint8]]:
    """(V, 3) world positions, and (V,) indices into SCANNET or NO_LABEL."""
    with reading(path):
        fields, _ = read_ply(path)
        if "label" not in fields:
            raise InputError("its vertices have no labels; ScanNet keeps them in <scene>_vh_clean_2.labels.ply")
        return _vertices(fields), NYU40_IDS.to_classes(fields["label"].astype(np.int64))


class MeshNormals:
    """Gives each pixel the normal of the nearest vertex: the area-weighted mean of its faces' normals."""

    def __init__(self, path: Path) -> None:
        with reading(path):
            fields, faces = read_ply(path)
            if faces is None or not len(faces):
                raise InputError("it has no faces to take normals from")
            vertices = _vertices(fields)
            a, b, c = (vertices[faces[:, corner]] for corner in range(3))
            normals = np.zeros_like(vertices)
            np.add.at(normals, faces, np.cross(b - a, c - a)[:, None])
            lengths = np.linalg.norm(normals, axis=1)
            used = lengths > 0
            self._normals = (normals[used] / lengths[used, None]).astype(np.float32)
            self._tree = KDTree(vertices[used])

    def __call__(self, frame: Frame) -> Frame:
        if frame.problem or frame.pose is None or not isinstance(frame.sensor, DepthImage):
            return frame
        valid = frame.sensor.valid
        world = frame.sensor.sample()[valid] @ frame.pose[:3, :3].T + frame.pose[:3, 3]
        normals = np.zeros((*frame.shape, 3), np.float32)
        normals[valid] = self._normals[self._tree.query(world)[1]]
        return replace(frame, normals=normals)


def _vertices(fields: dict[str, NDArray[Any]]) -> NDArray[np.float64]:
    return np.stack([fields[axis] for axis in "xyz"], 1).astype(np.float64)
