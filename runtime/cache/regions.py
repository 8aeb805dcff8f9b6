"""The regions mode: which parts of a frame are worth computing, and when."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spacecache.engines.backend import Backend
from spacecache.engines.indexing import any_of, count_by, take
from spacecache.runtime.cache import urgency
from spacecache.runtime.cache.settings import Policy
from spacecache.runtime.model.spec import NetworkSpec
from spacecache.runtime.scene.belief import Belief

# Seconds that a change may wait for the network.
PERIOD = 1 / 3
# The level whose cells say whether a surface was seen before: coarse enough to hold the sensor's noise.
COVERAGE_LEVEL = 1
# A voxel whose colour is this far from its cell's, summed over red, green and blue in 0..1, shows something else.
COLOR_CHANGE = 0.6
# So many unseen voxels change a region however large it is, and so many that have another colour than they had.
CHANGED_VOXELS, RECOLORED_VOXELS = 24, 8
# After a pause, a refresh spends the credit of at most this many frames.
MOST_FRAMES_SAVED = 10
# One slow frame leaves the budget at least this much of its share, so that a stall does not starve those after it.
_LEAST_KEPT = 0.25


class Survey(NamedTuple):
    """How a frame differs from the memory. Valid until the next survey."""

    unseen: Tensor  # (voxels,) bool
    provisional: Tensor  # (voxels,) bool: unseen, or in a changed region
    sizes: Tensor  # (regions,) voxels
    novelty: Tensor  # (regions,) unseen voxels; 0 where they are too few to count
    is_recolored: Tensor  # (regions,)


@dataclass(frozen=True)
class Choice:
    """Masks. Below the top level, the encoder and the decoder compute the same tokens."""

    provisional: Tensor  # (voxels,)
    inputs: Tensor  # (voxels,): those that the stem may read
    blocks: Tensor  # the top level's tokens that the decoder needs
    encoded: list[Tensor]  # by level
    hits: list[Tensor]  # by level, from 1


class RegionScheduler:
    """A region is a token of the last stage but one, and a block is a token of the last."""

    def __init__(self, network: NetworkSpec, policy: Policy, backend: Backend) -> None:
        self.policy, self.backend = policy, backend
        # The stages below the regions that only convolve.
        self._local = [number for number, stage in enumerate(network.encoder[:-2]) if not stage.attention]
        self.clear()

    def clear(self) -> None:
        self._last_refresh, self._frames_waited = -math.inf, 0
        # The share of a frame that the latency budget has room for.
        self.allowance, self._delays = math.inf, self.backend.replay.delays

    def survey(self, belief: Belief) -> Survey:
        places, regions = belief.places, belief.places.scan.pyramid[-2]
        cell, cells = places.cell_of_voxel(COVERAGE_LEVEL), places.world[COVERAGE_LEVEL]
        tables = [cell, regions.of_voxel, *belief.reading[1:], cells.of_cells(belief.age), regions.tokens]
        found = self.backend.replay(self._survey, [], tables)
        return Survey(*(x[: len(cell)] for x in found[:2]), *(x[: len(regions)] for x in found[2:]))

    def should_run(self, survey: Survey, time: float, interval: float) -> bool:
        """Many small updates cost more and see less than a few larger ones, so changes are gathered for a while."""
        self._frames_waited += 1
        least = min(self.policy.gate, 0.9) * len(survey.unseen)
        return self._is_due(time, interval) or int(survey.novelty.sum()) >= least

    def choose(
        self, belief: Belief, survey: Survey, rows: dict[int, Tensor], ages: dict[int, Tensor], interval: float
    ) -> Choice:
        """`rows` and `ages` are the feature cache's, by stage."""
        places, scan, replay = belief.places, belief.places.scan, self.backend.replay
        *_, regions, blocks = levels = list(scan.pyramid)
        share, frames = 0.0, min(self._frames_waited, MOST_FRAMES_SAVED)
        if self._is_due(places.time, interval):
            share, self._last_refresh, self._frames_waited = self.policy.refresh, places.time, 0

        cells = places.world[COVERAGE_LEVEL]
        scores, evidence, _ = belief.reading
        voxels = [scores, evidence[:, COVERAGE_LEVEL], scan.margin, scan.voxels.sizes, survey.unseen]
        voxels += [places.cell_of_voxel(COVERAGE_LEVEL), regions.of_voxel]
        others = [cells.of_cells(belief.age), cells.around, survey.sizes]
        gain, detached, doubt = replay(urgency.assess, [], [*voxels, *others], [self.policy.lifetime])

        count, number = len(regions), regions.number
        found = [survey.sizes, survey.novelty, survey.is_recolored, detached[:count], gain[:count]]
        found += [rows[number], ages[number], regions.parent]
        limits = scan.floats([share, frames, self.allowance, 1 / len(survey.unseen), 1 / count])
        misses, overdue = replay(urgency.most_urgent, found, [blocks.children], [limits, doubt])

        tables: list[Tensor | None] = [misses, overdue, blocks.children, survey.unseen, regions.of_voxel]
        for finer, level in pairwise(levels):
            tables += [finer.parent, rows[level.number], level.around if level.number in self._local else None]
        lengths = map(len, [levels[0], levels[0], blocks, *levels, *levels[1:]])
        masks = [mask[:length] for mask, length in zip(replay(_spread, [], tables), lengths, strict=True)]
        return Choice(masks[0], masks[1], masks[2], masks[3 : 3 + len(levels)], masks[3 + len(levels) :])

    def report(self, share: float, milliseconds: float) -> None:
        """Learns from a frame that computed `share` of its voxels how much the budget has room for."""
        delays, self._delays = self._delays, self.backend.replay.delays
        if self.policy.budget_ms is None or not share or delays != self._delays:
            return
        fits = share * max(0.9 * self.policy.budget_ms / milliseconds, _LEAST_KEPT)
        self.allowance = fits if fits < share else min(max(self.allowance, fits), 2.0)

    def _is_due(self, time: float, interval: float) -> bool:
        """Whether the next frame would come too late."""
        return time + 0.85 * interval - self._last_refresh > PERIOD

    def _survey(
        self, cell: Tensor, region: Tensor, evidence: Tensor, distance: Tensor, age: Tensor, regions: Tensor
    ) -> tuple[Tensor, ...]:
        def count(mask: Tensor) -> Tensor:
            return count_by(region, mask, len(regions))

        (own_differs, differs), own_is_known = (distance.T > COLOR_CHANGE).unbind(), evidence[:, 0] > 0
        # On the border between two colours, a voxel is always unlike its cell's mean, but not unlike its own past.
        unseen = take(age >= self.policy.lifetime, cell) | (differs & (own_differs | ~own_is_known))
        sizes, novelty = count(region >= 0), count(unseen)
        is_recolored = count(differs & own_differs & own_is_known) >= RECOLORED_VOXELS
        enough = (sizes * (1 - self.policy.coverage)).clamp(max=CHANGED_VOXELS)
        novelty *= (novelty >= enough) | is_recolored
        return unseen, unseen | take(novelty > 0, region), sizes, novelty, is_recolored


def _spread(
    misses: Tensor, overdue: Tensor, members: Tensor, unseen: Tensor, region: Tensor, *tables: Any
) -> tuple[Tensor, ...]:
    """From the missed regions to a `Choice`'s masks, in its order.

    `tables` has three for each level above the voxels: the finer level's parents, and its own cache rows and, if it
    reads only the hits beside its misses, its neighbours.
    """
    parents, rows, arounds = tables[::3], tables[1::3], tables[2::3]
    missed = take(misses, members).sum(1)
    # A block keeps its features while most of its regions do.
    encoded = [misses, (missed > 0) & ((rows[-1] == 0) | (missed > (members >= 0).sum(1) / 2))]
    for parent in parents[-2::-1]:
        encoded.insert(0, take(encoded[0], parent))
    read = [
        torch.ones_like(mask) if around is None else any_of(mask, around)
        for mask, around in zip(encoded[1:], arounds, strict=True)
    ]
    hits = [(found > 0) & ~mask & is_read for found, mask, is_read in zip(rows, encoded[1:], read, strict=True)]
    provisional = (unseen | take(overdue, region)) & ~encoded[0]
    # The stem reaches two voxels, which is one cell of the next level.
    return provisional, take(read[0], parents[0]), missed > 0, *encoded, *hits
