"""What the scene memory holds about one frame's cells, and how a new prediction joins it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spacecache.engines.indexing import segment_sum
from spacecache.runtime.cache.keys import Places
from spacecache.runtime.geometry.scan import Scan

# The columns of a memory row: the means of the class probabilities, of their squared norm (which gives the variance)
# and of the colour, then the weight of the evidence behind them.
CLASSES, SQUARE, COLOR, WEIGHT = slice(-5), -5, slice(-4, -1), -1
# Seconds in which evidence falls to 1 / e.
DECAY = 3.0
# How much a voxel's own cell and its parent count towards its scores, and the cells around it where it is new.
LEVEL_SHARES, NEARBY_LEVEL, NEARBY_SHARE = (1.0, 0.3), 2, 0.01
# Evidence counts half for a surface whose colour is this far from the remembered one, summed over RGB in 0..1.
LIKENESS = 0.25
# A prediction counts in full only this many metres inside the image's border, where it has context on all sides.
FULL_CONTEXT = 1.2


def faded(age: Tensor) -> Tensor:
    return (age / -DECAY).exp()


def color_distance(remembered: Tensor, color: Tensor) -> Tensor:
    """Of colours that have red, green and blue along their first axis: a CPU is slow along a short last one."""
    return (remembered.contiguous() - color.contiguous()).abs_().sum(0)


def likeness(distance: Tensor) -> Tensor:
    return (distance / LIKENESS).square_().square_().add_(1).reciprocal_()


def merged(old: Tensor, sums: Tensor, replace: bool) -> Tensor:
    """Memory rows after an observation's `sums` have joined them, or replaced them."""
    weight = sums[:, WEIGHT, None]
    new = sums / weight
    kept = old[:, WEIGHT] * likeness(color_distance(old.T[COLOR], new.T[COLOR]))
    total = weight if replace else weight + kept[:, None]
    rows = torch.lerp(old, new, weight / total)
    rows[:, WEIGHT, None] = total
    return rows


def view_quality(margin: Tensor) -> Tensor:
    """Above 0 and up to 1, for metres from the image's border."""
    return (margin / FULL_CONTEXT).square_().clamp_(0.01, 1)


class Reading(NamedTuple):
    scores: Tensor  # (voxels, classes): class probabilities times the weight of their evidence; zero without any
    # (voxels, 2), for each voxel's own cell and its parent: the weight of their evidence, and how far their colours
    # are from the voxel's.
    evidence: Tensor
    distance: Tensor


@dataclass(frozen=True)
class Belief:
    """`rows` and `age` (seconds, infinite where unknown) follow `places.keys`. Weights have faded with age."""

    places: Places
    rows: Tensor
    age: Tensor

    @property
    def scores(self) -> Tensor:
        return self.reading.scores

    @cached_property
    def reading(self) -> Reading:
        places, scan = self.places, self.places.scan
        cells = places.at_voxels(places.world.holders[: len(LEVEL_SHARES)].T)
        return Reading(*scan.backend.replay(_read, [cells, scan.color], [self.rows], [LEVEL_SHARES]))

    def guess(self, scores: Tensor, voxels: Tensor) -> Tensor:
        """`scores`, where some voxels borrow from cells of their colour around them.

        With nothing known around a voxel, it takes the nearest known block's class.
        """
        places, scan = self.places, self.places.scan
        nearby, blocks = places.world[min(NEARBY_LEVEL, len(places.world) - 1)], scan.pyramid[-1]
        tables = [places.cell_of_voxel(nearby.number), blocks.of_voxel, scan.color, nearby.around]
        tables += [nearby.of_cells(self.rows), blocks.sum_voxels(scores), blocks.coord]
        (borrowed,) = scan.backend.replay(_borrow, [voxels], tables)
        return scores.index_put((voxels,), scores.index_select(0, voxels) + borrowed)

    def of_voxels(self, values: Tensor, level: int) -> Tensor:
        """From values that follow `places.keys`, those of each voxel's cell at one level."""
        return values.index_select(0, self.places.at_voxels(self.places.world.holders[level]))


def _borrow(
    voxels: Tensor,
    cell: Tensor,
    block: Tensor,
    color: Tensor | None,
    around: Tensor,
    rows: Tensor,
    sums: Tensor,
    centres: Tensor,
) -> tuple[Tensor]:
    voxels = voxels.clamp(min=0)
    cells = around.index_select(0, cell.index_select(0, voxels))
    borrowed = _read(cells, None if color is None else color.index_select(0, voxels), rows, (NEARBY_SHARE,)).scores
    distance = torch.cdist(centres.float(), centres.float()).masked_fill_(sums.amax(1) <= 0, torch.inf)
    nearest = functional.normalize(sums, 1, eps=1e-30)[distance.argmin(1)]
    return (borrowed.add(nearest.index_select(0, block.index_select(0, voxels)), alpha=1e-12),)


def _read(cells: Tensor, color: Tensor | None, rows: Tensor, shares: tuple[float, ...]) -> Reading:
    """Sums the evidence of each voxel's (N, K) `cells`, -1 for none, by their shares and their likeness to it."""
    found = cells.clamp(min=0).contiguous()
    looks = rows[:, COLOR.start :].T.contiguous().index_select(1, found.T.flatten()).unflatten(1, cells.T.shape)
    evidence = looks[WEIGHT].masked_fill_(cells.T < 0, 0)
    distance = torch.zeros_like(evidence) if color is None else color_distance(looks[COLOR], color.T[:, None])
    weight = likeness(distance).mul_(evidence)
    for part, share in zip(weight.chunk(len(shares)), shares, strict=True):
        part *= share
    scores = functional.embedding_bag(found, rows, per_sample_weights=weight.T.contiguous(), mode="sum")
    return Reading(scores[:, CLASSES], evidence.T, distance.T)


@dataclass(frozen=True)
class Observation:
    """The network's prediction for the voxels that it computed."""

    scan: Scan
    voxels: Tensor  # (M,) int64, ascending
    probabilities: Tensor  # (M, classes) float32

    @cached_property
    def confidence(self) -> Tensor:
        return self.probabilities.amax(1)

    @cached_property
    def weight(self) -> Tensor:
        return view_quality(self.scan.margin.index_select(0, self.voxels)) * self.confidence.square()

    def by_cell(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The observed cells, as places in `places.keys`, and the mean of weight * memory row over their voxels."""
        places, color = belief.places, self.scan.color
        color = (
            self.probabilities.new_zeros(len(self.voxels), 3) if color is None else color.index_select(0, self.voxels)
        )
        square = self.probabilities.square().sum(1, keepdim=True)
        evidence = (
            functional.pad(torch.cat([self.probabilities, square, color], 1), (0, 1), value=1) * self.weight[:, None]
        )
        world_voxels, order = places.to_world(self.voxels)
        holders = places.world.holders.index_select(1, world_voxels).flatten()
        cells, counts = holders.unique_consecutive(return_counts=True)
        sums = segment_sum(evidence, counts.cumsum(0) - counts, order.repeat(len(places.world)))
        return cells, sums / counts[:, None]
