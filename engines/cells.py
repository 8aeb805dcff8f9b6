"""Which voxel each pixel or point lies in, and the code that sorts it there."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

GRID_BITS = 16
# How many voxels from the sensor a point may lie along an axis.
REACH = (1 << GRID_BITS - 1) - 256


class Cells(NamedTuple):
    cells: Tensor  # (3, N) int32, from the corner; 0 for a point that is not valid
    corner: Tensor  # (3,) int32: the lowest valid cell, rounded down to a multiple of the coarsest level's stride
    codes: Tensor  # (N,) int64: 1 + the cell's Morton code, and 0 for a point that is not valid


def pixel_cells(depth: Tensor, rays: Tensor, offset: Tensor, levels: int) -> Cells:
    """Of an (H, W) depth image whose pixel (v, u) lies at `offset + depth * (rays[:, v] + rays[:, H + u])` voxels."""
    directions = rays[:, : len(depth), None] + rays[:, None, len(depth) :]
    valid = (depth > 0) & (depth < REACH / (2 * rays.abs().max()))
    return _encode(directions.mul_(depth).flatten(1).add_(offset[:, None]), valid.flatten(), levels)


def point_cells(points: Tensor, valid: Tensor, levels: int) -> Cells:
    """Of (3, N) float32 points in voxel units. Those beyond REACH are not valid either."""
    valid = valid & (points.abs().amax(0) < REACH)
    return _encode(torch.where(valid, points, 0), valid, levels)


def _encode(points: Tensor, valid: Tensor, levels: int) -> Cells:
    cells = points.floor().int()
    corner = torch.where(valid, cells, REACH).amin(1) & -(1 << levels - 1)
    cells = (cells - corner[:, None]) * valid
    return Cells(cells, corner, (morton(cells) + 1) * valid)


@cache
def _spread(device: torch.device) -> Tensor:
    """For each 16-bit number, its bits three places apart."""
    numbers, bits = torch.arange(1 << GRID_BITS), torch.arange(GRID_BITS)
    return (((numbers[:, None] >> bits) & 1) << (3 * bits)).sum(1).to(device)


def morton(cells: Tensor) -> Tensor:
    """(N,) int64 z-order codes of (3, N) cells, x highest in each triple. A parent's code is its child's >> 3."""
    x, y, z = _spread(cells.device).index_select(0, cells.flatten()).view(cells.shape)
    return torch.add(z, y, alpha=2).add_(x, alpha=4)
