"""Surface normals from one frame, facing the sensor. A depth image's are the kernels' `depth_normals`."""

import torch
from torch import Tensor
from torch.nn import functional

from spacecache.engines.indexing import take
from spacecache.runtime.geometry.pyramid import Pyramid

# Radians between the samples of its 5x5 window. Depth noise is blotchy, so adjacent pixels would add little.
SAMPLE_ANGLE = 0.007


def cloud_normals(points: Tensor, pyramid: Pyramid) -> Tensor:
    """(voxels, 3) normals of an unorganised cloud, from its voxels' (voxels, 3) points relative to the sensor.

    Each is that of the plane through the 3x3x3 cells around it, at the finest level where they spread in two
    directions: a LiDAR's rings are lines until the cells are large enough to hold two of them.
    """
    normals = -functional.normalize(points, dim=1)
    means = pyramid.mean_positions(points)
    for level in reversed(list(pyramid)[1:]):
        present = (level.around >= 0)[..., None]
        spread = (take(means[level.number], level.around) - means[level.number][:, None]) * present
        spread = (spread - spread.sum(1, keepdim=True) / present.sum(1, keepdim=True)) * present
        scatter = spread.mT @ spread
        scatter = scatter / scatter.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-20)[:, None, None]
        # The adjugate's largest eigenvector is the scatter's smallest, and its trace the product of the other two.
        adjugate = torch.linalg.cross(scatter.roll(-1, 1), scatter.roll(-2, 1))
        strength = adjugate.diagonal(dim1=1, dim2=2)
        direction = adjugate[level.tokens, strength.argmax(1)]
        for _ in range(3):
            direction = functional.normalize((adjugate * direction[:, None]).sum(2), dim=1, eps=1e-30)
        is_flat = (strength.sum(1) > 0.08) & (present.sum((1, 2)) >= 5)
        normals = torch.where(is_flat[level.of_voxel, None], direction[level.of_voxel], normals)
    return torch.where((normals * points).sum(1, keepdim=True) > 0, -normals, normals)
