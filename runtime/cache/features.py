"""The cached features of all stages, by region."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from spacecache.engines.backend import Backend
from spacecache.engines.indexing import segment_sum, stable_sort
from spacecache.runtime.cache.keys import coarsen, level_of
from spacecache.runtime.cache.table import WAYS, KeyTable, scatter
from spacecache.runtime.model.work import Hits

# Of a token's output, its pooling projection, and what it gives to others as context; 0 leaves the first two, or the
# last, out.
Widths = tuple[int, int, int]


class _StageTable(KeyTable):
    """Each stage has sets of its own, so that one search serves them all though their entries differ in size."""

    def __init__(self, sets: Sequence[int], backend: Backend) -> None:
        super().__init__(sum(sets) * WAYS, backend.device)
        self._spans = backend.upload(np.array([list(accumulate(sets[:-1], initial=0)), sets]).T)

    def rows_in_stage(self, keys: Tensor, slots: Tensor) -> Tensor:
        return slots.sub(self._span(keys)[0], alpha=WAYS).clamp_(min=0)

    def _home(self, keys: Tensor) -> Tensor:
        first, sets = self._span(keys)
        return (scatter(keys) * sets >> 31).add_(first)

    def _span(self, keys: Tensor) -> tuple[Tensor, ...]:
        return self._spans.index_select(0, level_of(keys).clamp_(min=0)).unbind(1)


class FeatureCache:
    """`widths` and `capacities` are by stage. With `together`, entries expire by blocks of that level."""

    def __init__(
        self,
        widths: Mapping[int, Widths],
        capacities: Mapping[int, int],
        lifetime: float,
        together: int | None,
        backend: Backend,
    ) -> None:
        self.widths, self.lifetime, self.together, self.backend = widths, lifetime, together, backend
        sets = [max(1, capacities[n] // WAYS) if n in widths else 0 for n in range(max(widths) + 1)]
        self.table = _StageTable(sets, backend)
        self.due = torch.full_like(self.table.written, -torch.inf)
        self.entries = {
            n: torch.empty(sets[n] * WAYS + 1, sum(widths[n]), dtype=backend.dtype, device=backend.device)
            for n in widths
        }

    def release(self) -> None:
        """Frees the entries for good, although a recording of a step may keep this object alive."""
        self.entries = {}

    def lookup(self, keys: Mapping[int, Tensor], now: Tensor) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """By stage: each key's row, 0 unless it is there and not yet due, and the seconds since it was computed."""
        sizes = [len(part) for part in keys.values()]
        found = self.backend.replay(self._lookup, [torch.cat(list(keys.values()))], options=[now])
        rows, ages = (dict(zip(keys, values.split_with_sizes(sizes), strict=True)) for values in found)
        return rows, ages

    def gather(self, stage: int, tokens: Tensor, rows: Tensor) -> Hits:
        """`rows` has one for every token of the level."""
        widths = self.widths[stage]
        output, down, context = self.entries[stage].index_select(0, rows.index_select(0, tokens)).split(widths, 1)
        return Hits(tokens, (output, down) if widths[0] else None, context if widths[2] else None)

    def remove(self, keys: Tensor) -> None:
        self.backend.replay(self._remove, [keys])

    def commit(
        self, keys: Mapping[int, Tensor], parts: Sequence[Sequence[Tensor]], now: Tensor, shared_keys: bool
    ) -> None:
        """Stores each stage's `parts` under its `keys`, -1 for none. With `shared_keys`, a region's are averaged."""
        all_keys, entries = [], []
        for stage, own in keys.items():
            widths, given = self.widths[stage], parts[stage]
            # A GPU copies the discards sooner than it could report their number.
            if own.is_cpu and 2 * len(wanted := (own > 0).nonzero()[:, 0]) < len(own):
                own, given = own[wanted], [part.index_select(0, wanted) for part in given]
            kept = [*(given[:2] if widths[0] else ()), *(given[2:] if widths[2] else ())]
            entry = torch.cat(kept or [given[0][:, :0]], 1)  # a stage without blocks has no context to keep
            if shared_keys:
                own, entry = _average_by_key(own, entry)
            all_keys.append(own)
            entries.append(entry)
        sums = torch.cat([entry.sum(1, dtype=torch.float32) for entry in entries])
        (rows,) = self.backend.replay(self._claim, [torch.cat(all_keys), sums], options=[now])
        for stage, entry, own in zip(keys, entries, rows.split_with_sizes([len(x) for x in entries]), strict=True):
            self.entries[stage].index_copy_(0, own, entry)

    def _lookup(self, keys: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        slots = self.table.find(keys)
        slots = slots * (self.due.index_select(0, slots) > now)
        return self.table.rows_in_stage(keys, slots), (now - self.table.written.index_select(0, slots)).float()

    def _remove(self, keys: Tensor) -> tuple[()]:
        self.table.remove(self.table.find(keys))
        return ()

    def _claim(self, keys: Tensor, sums: Tensor, now: Tensor) -> tuple[Tensor]:
        slots = self.table.claim(torch.where(sums.isfinite(), keys, -1), now)
        self.due.index_copy_(0, slots, self._due(keys, now))
        return (self.table.rows_in_stage(keys, slots),)

    def _due(self, keys: Tensor, now: Tensor) -> Tensor:
        """Entries expire in turn, so that no frame has to compute them all."""
        if self.together is not None:
            phase = scatter(coarsen(keys, self.together) << 4).double() / 2**31
            return now + self.lifetime * (1 - phase / 2)
        # Each region has its own beat, as in the paper (B.1).
        return now + (scatter(keys << 1).double() / 2**31 * self.lifetime - now).remainder(self.lifetime)


def _average_by_key(keys: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
    """As many rows as before: the first of each key holds the mean, and the others get the key -1."""
    ordered, order = stable_sort(keys.clamp(min=0))
    first = torch.searchsorted(ordered, ordered)
    end = torch.searchsorted(ordered, ordered, right=True)
    is_first = first == torch.arange(len(keys), device=keys.device)
    sums = segment_sum(entries, torch.where(is_first, first, end), order)
    return torch.where(is_first, ordered, -1), sums / (end - first)[:, None]
