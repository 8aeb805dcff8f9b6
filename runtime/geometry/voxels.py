"""Groups points into voxels with one sort."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spacecache.engines.backend import Backend
from spacecache.engines.indexing import run_starts, stable_sort
from spacecache.engines.kernels import TorchKernels
from spacecache.runtime.geometry.pyramid import Pyramid

# Beyond this, a frame's coarse levels no longer shrink with its voxels, so their buffers would be far too large.
_MOST_GROWTH = 8


@dataclass(frozen=True)
class Voxels:
    pyramid: Pyramid
    corner: Tensor  # (3,) int32: the cell that the pyramid calls (0, 0, 0); a multiple of its total stride
    source: Tensor  # (voxels,) int64: the point that stands for each voxel
    of_point: Tensor  # (points,) int64, -1 for a point that is not valid
    sizes: Tensor  # (voxels,) int64 points


def voxelise_depth(
    depth: Tensor, rays: Tensor, offset: Tensor, levels: int, usual: int, backend: Backend
) -> Voxels | None:
    """An (H, W) depth image whose pixel (v, u) lies at `offset + depth * (rays[:, v] + rays[:, H + u])` voxels.

    A stream that starts close to a wall is expected to reach the `usual` number of voxels later.
    """
    options = [depth, rays, offset, levels, backend.kernels]
    return _collect(backend.replay(_sort_pixels, [], options=options), levels, backend, min(usual, depth.numel() // 2))


def voxelise_points(points: Tensor, valid: Tensor, levels: int, backend: Backend) -> Voxels | None:
    """(3, N) float32 points in voxel units. Those beyond REACH are left out. None if no point is left."""
    return _collect(_sort_cells(*backend.kernels.point_cells(points, valid, levels)), levels, backend)


def _collect(grouped: tuple[Tensor, ...], levels: int, backend: Backend, usual: int = 0) -> Voxels | None:
    cells, corner, codes, order, holder, of_point = grouped
    count = int(holder[-1]) + 1
    if not count:
        return None
    backend.replay.growth = min(max(usual / count, 1), _MOST_GROWTH)
    bounds = functional.pad(run_starts(holder, 0, count), (0, 1), value=len(holder))
    # The middle of a voxel's pixels is likelier than the first to lie on its main surface.
    middle = (bounds[:-1] + bounds[1:]) >> 1
    source = order.index_select(0, middle)
    pyramid = Pyramid(codes.index_select(0, middle), cells.index_select(1, source).T.contiguous(), levels, backend)
    return Voxels(pyramid, corner.clone(), source, of_point.clone(), bounds.diff())


def _sort_pixels(depth: Tensor, rays: Tensor, offset: Tensor, levels: int, kernels: TorchKernels) -> tuple[Tensor, ...]:
    return _sort_cells(*kernels.pixel_cells(depth, rays, offset, levels))


def _sort_cells(cells: Tensor, corner: Tensor, codes: Tensor) -> tuple[Tensor, ...]:
    # The points that are not valid have code 0, and so come first.
    codes, order = stable_sort(codes)
    holder = (codes != functional.pad(codes[:-1], (1, 0))).cumsum(0) - 1
    return cells, corner, codes - 1, order, holder, torch.empty_like(holder).scatter_(0, order, holder)
