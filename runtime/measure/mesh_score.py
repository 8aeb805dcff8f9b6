"""Scores maps on the vertices of ScanNet's meshes, as its 3D benchmark does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from spacecache.engines.errors import InputError
from spacecache.runtime.measure.accuracy import Confusion, match_classes
from spacecache.runtime.scene.scene import Scene
from spacecache.runtime.streams.classes import SCANNET
from spacecache.runtime.streams.frame import NO_LABEL
from spacecache.runtime.streams.mesh import read_labelled_mesh
from spacecache.runtime.streams.stream import Stream

Mesh = tuple[NDArray[np.float64], NDArray[np.uint8]]

# A vertex takes the label of the nearest voxel within so many metres. Without one it counts as wrong.
REACH = 0.1


def mesh_of(stream: Stream) -> Mesh:
    if stream.mesh is None:
        raise InputError(f"--mesh needs ScanNet's <scene>_vh_clean_2.labels.ply beside the frames of {stream.name}")
    return read_labelled_mesh(stream.mesh)


class MeshScorer:
    def __init__(self, model_classes: Sequence[str]) -> None:
        self.to_true = match_classes(model_classes, SCANNET, "ScanNet's meshes")
        self.all, self.reached = Confusion(SCANNET), Confusion(SCANNET)
        self.evicted = 0

    def add(self, scene: Scene, mesh: Mesh) -> None:
        (vertices, truth), surface = mesh, scene.surface()
        labelled = surface.labels != NO_LABEL
        distance, nearest = KDTree(surface.points[labelled]).query(vertices, distance_upper_bound=REACH)
        predicted = self.to_true[np.append(surface.labels[labelled], NO_LABEL)[nearest]]
        self.all.add(truth, predicted)
        self.reached.add(truth, predicted, np.isfinite(distance))
        self.evicted += scene.evicted or 0

    def summary(self) -> dict[str, Any]:
        count = self.all.counts.sum()
        return {
            "mesh_miou": self.all.miou(),
            "mesh_miou_reached": self.reached.miou(),
            "mesh_reached": float(100 * self.reached.counts.sum() / count) if count else None,
            "mesh_classes": int(np.isfinite(self.all.iou).sum()),
            "mesh_evicted": self.evicted,
        }
