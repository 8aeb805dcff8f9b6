"""Every pooling level of a set of voxels, from their sorted Morton codes."""

import weakref
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import pairwise, product

import torch
from torch import Tensor
from torch.nn import functional

from spacecache.engines.backend import Backend
from spacecache.engines.cells import GRID_BITS, morton
from spacecache.engines.indexing import run_starts, segment_sum


class Level:
    """The tokens of one stage, in Morton order. Each table is worked out when it is first needed."""

    def __init__(self, pyramid: "Pyramid", number: int) -> None:
        self.pyramid, self.number = pyramid, number
        self.start, self.end = pyramid.starts[number : number + 2]

    def __len__(self) -> int:
        return self.end - self.start

    @cached_property
    def tokens(self) -> Tensor:
        return self.pyramid.counting[: len(self)]

    @cached_property
    def of_voxel(self) -> Tensor:
        """(voxels,) int64: the token that holds each voxel."""
        return self.pyramid.holders[self.number] - self.start if self.number else self.tokens

    @cached_property
    def first_voxel(self) -> Tensor:
        return self._share(self.pyramid.first_voxels) if self.number else self.tokens

    @cached_property
    def codes(self) -> Tensor:
        return self.of_cells(self.pyramid.cell_codes)

    @cached_property
    def coord(self) -> Tensor:
        """(N, 3) int32, in this level's cells."""
        return self._share(self.pyramid.coarse_coord) if self.number else self.pyramid.coord

    @cached_property
    def parent(self) -> Tensor:
        return self.of_cells(self.pyramid.parents)

    @cached_property
    def children(self) -> Tensor:
        """(N, 8) int32 tokens of the finer level by octant, -1 where there is none."""
        return self._share(self.pyramid.children)

    @cached_property
    def around(self) -> Tensor:
        """The 3x3x3 neighbour map of all tokens."""
        return self.neighbours(self.tokens, 3)

    def sum_voxels(self, values: Tensor) -> Tensor:
        """(voxels, C) floats summed over each token."""
        return segment_sum(values, self.first_voxel, self.pyramid[0].tokens) if self.number else values

    def neighbours(self, tokens: Tensor, size: int) -> Tensor:
        """(len(tokens), size³) int32 for ascending tokens, -1 at empty taps."""
        backend = self.pyramid.backend
        if self.number + 1 == len(self.pyramid):
            (found,) = backend.replay(_search_neighbours, [self.pick(self.coord, tokens)], [self.codes], [size])
            return found.clone()
        coarser, octants = self.pyramid[self.number + 1], self.of_cells(self.pyramid.octants)
        parent, octant = self.pick(self.parent, tokens), self.pick(octants, tokens)
        return backend.kernels.neighbours(coarser.around, coarser.children, parent, octant, size)

    def pick(self, values: Tensor, tokens: Tensor) -> Tensor:
        """The rows of `values` for some ascending tokens."""
        return values if len(tokens) == len(self) else values.index_select(0, tokens)

    def of_cells(self, values: Tensor) -> Tensor:
        """This level's part of values that are in the order of the pyramid's cells."""
        return values[self.start : self.end]

    def of_first_voxel(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.first_voxel) if self.number else values

    def _share(self, coarse: Tensor) -> Tensor:
        voxels = self.pyramid.starts[1]
        return coarse[self.start - voxels : self.end - voxels]


class Pyramid:
    """`codes` (N,) are distinct and ascending, and `coord` (N, 3) int32 their cells; N is at least 1.

    The tokens of all levels in a row, finest first, are the *cells*, and those above the voxels the *coarse* cells.
    A table is made for all of them at once, which takes as few launches as for one level.
    """

    def __init__(self, codes: Tensor, coord: Tensor, levels: int, backend: Backend) -> None:
        self.codes, self.coord, self.backend = codes, coord, backend
        (holders,) = backend.replay(_find_holders, [codes], options=[levels])
        # (levels, voxels) int64: the cells that hold each voxel.
        self.holders = holders.T.clone(memory_format=torch.contiguous_format)
        self.starts: list[int] = [0, *(last + 1 for last in self.holders[:, -1].tolist())]
        self.counting = torch.arange(self.starts[-1], device=codes.device)
        # The levels point back through a weak proxy, so that a frame's tables are freed without the cycle collector.
        self._levels = [Level(weakref.proxy(self), number) for number in range(levels)]

    def __len__(self) -> int:
        return len(self._levels)

    def __getitem__(self, number: int) -> Level:
        return self._levels[number]

    def __iter__(self) -> Iterator[Level]:
        return iter(self._levels)

    @cached_property
    def coarse_levels(self) -> Tensor:
        return self._places // len(self.codes) + 1

    @cached_property
    def first_voxels(self) -> Tensor:
        """Of the coarse cells."""
        return self._places % len(self.codes)

    @cached_property
    def coarse_coord(self) -> Tensor:
        return self.coord.index_select(0, self.first_voxels).bitwise_right_shift_(self.coarse_levels[:, None].int())

    @cached_property
    def cell_codes(self) -> Tensor:
        return torch.cat([self.codes, self.codes.index_select(0, self.first_voxels) >> 3 * self.coarse_levels])

    @cached_property
    def octants(self) -> Tensor:
        return self.cell_codes & 7

    @cached_property
    def parents(self) -> Tensor:
        """For the cells below the top level, as tokens of the next."""
        return self._tokens.index_select(0, self._parent_cells)

    @cached_property
    def children(self) -> Tensor:
        """Of the coarse cells."""
        below, voxels = len(self._parent_cells), len(self.codes)
        table = self.coord.new_full((self.starts[-1] - voxels, 8), -1)
        places = self.octants[:below].add(self._parent_cells, alpha=8).sub_(8 * voxels)
        table.view(-1).index_copy_(0, places, self._tokens[:below].int())
        return table

    @cached_property
    def _places(self) -> Tensor:
        """Where each coarse cell begins in the flattened rows of `holders` after the first."""
        return run_starts(self.holders[1:].flatten(), self.starts[1], self.starts[-1])

    @cached_property
    def _parent_cells(self) -> Tensor:
        above = self.holders[2:].flatten().index_select(0, self._places[: self.starts[-2] - self.starts[1]])
        return torch.cat([self.holders[1], above])

    @cached_property
    def _tokens(self) -> Tensor:
        return torch.cat([level.tokens for level in self._levels])

    def mean_positions(self, position: Tensor) -> list[Tensor]:
        """(voxels, 3) positions at every level, each the plain mean of its direct children."""
        means = [position]
        for finer, level in pairwise(self._levels):
            sums = segment_sum(functional.pad(means[-1], (0, 1), value=1), finer.of_voxel[level.first_voxel])
            means.append(sums[:, :3] / sums[:, 3:])
        return means


def _find_holders(codes: Tensor, levels: int) -> tuple[Tensor]:
    # Padding never begins a cell: against it, the difference is negative or 0.
    changed = functional.pad(codes[1:] ^ codes[:-1], (1, 0), value=8**levels)
    begins = torch.stack([changed >= 8**number for number in range(levels)])
    return (begins.flatten().cumsum(0).sub_(1).view(levels, -1).T,)


def _search_neighbours(coord: Tensor, codes: Tensor, size: int) -> tuple[Tensor]:
    cells = coord.T[:, :, None] + _offsets(size, coord.device)[:, None]
    inside = cells.clamp(0, (1 << GRID_BITS) - 1)
    wanted = morton(inside)
    # The mask makes padding the largest code.
    place = torch.searchsorted(codes & (1 << 62) - 1, wanted).clamp(max=len(codes) - 1)
    return (torch.where((codes[place] == wanted) & (inside == cells).all(0), place, -1).int(),)


@cache
def _offsets(size: int, device: torch.device) -> Tensor:
    reach = range(-(size // 2), size // 2 + 1)
    return torch.tensor(list(product(reach, repeat=3)), dtype=torch.int32, device=device).T
