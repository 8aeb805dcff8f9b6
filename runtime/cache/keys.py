"""Region keys: one positive int64 for each cell of each level of the world lattice."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spacecache.engines.indexing import stable_sort
from spacecache.runtime.geometry.scan import Scan

AXIS_BITS = 20
_HALF = 1 << AXIS_BITS - 1
_EACH_AXIS = (1 << 2 * AXIS_BITS) + (1 << AXIS_BITS) + 1
# How many voxels the sensor may be from the anchor, so that no point within its reach leaves the keys' range.
TRAVEL = _HALF - (1 << 16)


def pack(voxels: Tensor) -> Tensor:
    """Level-0 keys of (N, 3) int64 voxels, counted from the anchor and within 2^19 of it."""
    x, y, z = voxels.unbind(1)
    return z.add(y, alpha=1 << AXIS_BITS).add_(x, alpha=1 << 2 * AXIS_BITS).add_(_HALF * _EACH_AXIS)


def coarsen(keys: Tensor, level: int | Tensor) -> Tensor:
    """The keys of the cells at `level` that hold some voxels: their lowest corner, with the level in the top bits."""
    low_bits = ((1 << level) - 1) * _EACH_AXIS
    return (keys & ~low_bits) | (level << 3 * AXIS_BITS)


def level_of(keys: Tensor) -> Tensor:
    return keys >> 3 * AXIS_BITS


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The (N, 3) lowest voxels and the (N,) levels of cells."""
    voxels = torch.stack([keys >> 2 * AXIS_BITS, keys >> AXIS_BITS, keys], 1) & (1 << AXIS_BITS) - 1
    return voxels - _HALF, level_of(keys)


class Places:
    """Where and when a scan's cells and tokens are. `anchor` is the lattice voxel that keys count from."""

    def __init__(self, scan: Scan, anchor: NDArray[np.int64], now: float) -> None:
        self.scan, self.world = scan, scan.world.pyramid
        self.time = now
        self.now = scan.backend.upload(np.array([now]))  # the time again, as a (1,) float64 tensor
        self._corner = scan.world.corner + scan.backend.upload(scan.placement.base - anchor)

    @cached_property
    def keys(self) -> Tensor:
        """The keys of all the world pyramid's cells, finest level first."""
        voxel_keys = pack(self.world[0].coord + self._corner)
        coarse = coarsen(voxel_keys.index_select(0, self.world.first_voxels), self.world.coarse_levels)
        return torch.cat([voxel_keys, coarse])

    def token_keys(self, level: int) -> Tensor:
        """The region of each of the network's tokens. Where it sees the sensor's frame, tokens can share one."""
        if self.scan.in_world:
            return self.world[level].of_cells(self.keys)
        return coarsen(pack(self._token_centres[level].long() + self._corner), level)

    def at_voxels(self, values: Tensor) -> Tensor:
        """Values of the world pyramid's voxels, for each of the network's."""
        return values if self.scan.in_world else values.index_select(0, self.scan.world.of_point.clamp(min=0))

    def cell_of_voxel(self, level: int) -> Tensor:
        """For each of the network's voxels, the world pyramid's token at a level."""
        return self.at_voxels(self.world[level].of_voxel)

    def to_world(self, voxels: Tensor) -> tuple[Tensor, Tensor]:
        """The world pyramid's voxels for some of the network's, ascending, and which of the given ones each is."""
        if self.scan.in_world:
            return voxels, self.world[0].tokens[: len(voxels)]
        return stable_sort(self.scan.world.of_point.index_select(0, voxels).clamp(min=0))

    @cached_property
    def _token_centres(self) -> list[Tensor]:
        return self.scan.pyramid.mean_positions(self.at_voxels(self.world[0].coord) + 0.5)
