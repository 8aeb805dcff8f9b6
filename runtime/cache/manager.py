"""The cache manager: looks a frame up, says what to compute, and commits the outcome."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spacecache.engines.backend import Backend
from spacecache.engines.indexing import positions
from spacecache.runtime.cache.features import FeatureCache
from spacecache.runtime.cache.keys import Places
from spacecache.runtime.cache.regions import Choice, RegionScheduler
from spacecache.runtime.cache.settings import Policy
from spacecache.runtime.geometry.pyramid import Level, Pyramid
from spacecache.runtime.model.forward import Output
from spacecache.runtime.model.network import Network
from spacecache.runtime.model.work import Selection, Work
from spacecache.runtime.scene.belief import Belief, Observation

# A table has room for this many frames' tokens, and is made anew for a frame that would half fill it.
_VIEWS = 6


@dataclass(frozen=True)
class Plan:
    work: Work | None  # None: the scene memory answers the whole frame
    reused: Tensor | None = None  # (voxels,) bool
    provisional: Tensor | None = None  # (voxels,) bool
    guessed: Tensor | None = None  # the provisional voxels as a list

    @classmethod
    def from_memory(cls, provisional: Tensor) -> "Plan":
        return cls(None, torch.ones_like(provisional), provisional, positions([provisional])[0])


class CacheManager:
    def __init__(self, network: Network, policy: Policy, backend: Backend) -> None:
        self.policy, self.backend = policy, backend
        self.widths = {number: network.stages[number].entry_widths for number in policy.stages}
        if policy.mode == "paper":  # its misses cannot see the hits
            self.widths = {number: (output, down, 0) for number, (output, down, _) in self.widths.items()}
        if policy.mode == "regions":  # a hit below the regions is only ever the context of other tokens
            self.widths.update({n: (0, 0, self.widths[n][2]) for n in policy.stages[:-2]})
        self.features: FeatureCache | None = None
        self.regions = RegionScheduler(network.spec, policy, backend) if policy.mode == "regions" else None
        self._sized_for: dict[int, int] = dict.fromkeys(self.widths, 0)

    @property
    def nbytes(self) -> int:
        return sum(entries.nbytes for entries in self.features.entries.values()) if self.features else 0

    def clear(self) -> None:
        if self.features is not None:
            self.features.table.clear()
        if self.regions is not None:
            self.regions.clear()

    def plan(self, places: Places, belief: Belief | None, interval: float) -> Plan:
        """`interval` is the usual time between frames."""
        if not self.widths:
            return Plan(Work.whole(places.scan.pyramid))
        if self.regions is None:
            return self._plan_stages(places)
        assert belief is not None
        survey = self.regions.survey(belief)
        if not self.regions.should_run(survey, places.time, interval):
            return Plan.from_memory(survey.provisional)
        rows, ages = self._lookup(places)
        return self._plan_regions(places.scan.pyramid, rows, self.regions.choose(belief, survey, rows, ages, interval))

    def commit(self, places: Places, work: Work, output: Output, observation: Observation) -> None:
        if self.features is None:
            return
        keys = {number: places.token_keys(number) for number in self.widths}
        if self.regions is None:
            surplus = observation.confidence[:, None] - self.policy.confidence
            doubtful = {n: places.scan.pyramid[n].sum_voxels(surplus)[:, 0] <= 0 for n in keys}
            self.features.remove(torch.cat([keys[n] * doubtful[n] for n in keys]))
            keys = {n: keys[n].masked_fill(doubtful[n], -1) for n in keys}
        keys = {n: work.encoder[n].of_computed(keys[n]) for n in keys if len(work.encoder[n].computed)}
        if keys:
            self.features.commit(keys, output.entries, places.now, shared_keys=not places.scan.in_world)

    def report(self, plan: Plan, milliseconds: float) -> None:
        """Tells the latency budget how long a frame took."""
        if self.regions is not None and plan.work is not None:
            voxels = plan.work.decoder[0]
            self.regions.report(len(voxels.computed) / len(voxels.level), milliseconds)

    def _plan_stages(self, places: Places) -> Plan:
        """The cached stages compute their misses, and the others everything."""
        pyramid, (rows, _) = places.scan.pyramid, self._lookup(places)
        is_hit = {n: found > 0 for n, found in rows.items()}
        tokens = positions([mask for hit in is_hit.values() for mask in (~hit, hit)])
        whole = Work.whole(pyramid).decoder
        encoder = list(whole)
        for n, misses, hits in zip(rows, tokens[::2], tokens[1::2], strict=True):
            encoder[n] = self._selection(pyramid[n], misses, hits, rows[n])
        first = min(rows)
        return Plan(Work(encoder, whole), is_hit[first].index_select(0, pyramid[first].of_voxel))

    def _plan_regions(self, pyramid: Pyramid, rows: dict[int, Tensor], choice: Choice) -> Plan:
        """Turns the masks into lists of tokens, with one read of their sizes."""
        masks = [choice.provisional, choice.inputs, choice.blocks, *choice.encoded, *choice.hits]
        guessed, inputs, blocks, *tokens = positions(masks)
        misses, hits = tokens[: len(pyramid)], tokens[len(pyramid) :]
        encoder = [Selection(pyramid[0], misses[0])]
        encoder += [self._selection(pyramid[n], misses[n], hits[n - 1], rows[n]) for n in rows]
        decoder = [Selection(level, own) for level, own in zip(pyramid, [*misses[:-1], blocks], strict=True)]
        # On a GPU, picking the inputs costs more than making them all.
        is_picked = inputs.is_cpu and len(inputs) < len(pyramid[0])
        work = Work(encoder, decoder, inputs if is_picked else None) if len(blocks) else None
        return Plan(work, ~choice.encoded[0], choice.provisional, guessed)

    def _selection(self, level: Level, misses: Tensor, hits: Tensor, rows: Tensor) -> Selection:
        assert self.features is not None
        return Selection(level, misses, self.features.gather(level.number, hits, rows), save=True)

    def _lookup(self, places: Places) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        return self._fitted(places.scan.pyramid).lookup({n: places.token_keys(n) for n in self.widths}, places.now)

    def _fitted(self, pyramid: Pyramid) -> FeatureCache:
        """Sizes the tables from the stream, within the memory cap."""
        tokens = {n: len(pyramid[n]) for n in self.widths}
        if self.features is not None:
            if all(2 * count <= _VIEWS * self._sized_for[n] for n, count in tokens.items()):
                return self.features
            self.features.release()
        self.features = None
        self._sized_for = {n: max(count, self._sized_for[n], _least_tokens(n)) for n, count in tokens.items()}
        view_bytes = sum(self._sized_for[n] * sum(w) for n, w in self.widths.items()) * self.backend.dtype.itemsize
        views = min(_VIEWS, self.policy.cache_mb * 2**20 / view_bytes)
        capacities = {n: int(views * count) for n, count in self._sized_for.items()}
        # Regions expire together with their neighbours, so that what a run computes hangs together.
        together = None if self.regions is None else len(pyramid)
        self.features = FeatureCache(self.widths, capacities, self.policy.lifetime, together, self.backend)
        return self.features


def _least_tokens(stage: int) -> int:
    """Those of an ordinary indoor frame, so that a stream that starts close to a wall need not start over."""
    return 24_000 >> 2 * stage
