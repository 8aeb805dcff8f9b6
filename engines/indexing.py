"""Index arithmetic that seldom waits for the device. An index of -1 means "no row"."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def take(table: Tensor, index: Tensor, fill: float = 0) -> Tensor:
    """`table[index]` for an index of any shape, with `fill` where it is -1."""
    padded = torch.cat([table.new_full((1, *table.shape[1:]), fill), table])
    return padded.index_select(0, index.flatten() + 1).view(*index.shape, *table.shape[1:])


def any_of(mask: Tensor, index: Tensor) -> Tensor:
    """For each row of (N, K) `index`, whether `mask` is set at one of its places."""
    return take(mask, index).view(torch.uint8).amax(1) > 0  # quicker on a CPU than `any`


def rows_of(wanted: Tensor, listed: Tensor, bound: int) -> Tensor:
    """Where each of `wanted` is among the distinct (N,) int64 `listed`, as int32, or -1. All are below `bound`."""
    places = torch.arange(len(listed), dtype=torch.int32, device=listed.device).masked_fill_(listed < 0, -1)
    rows = places.new_full((bound + 1,), -1).index_copy_(0, listed + 1, places)
    return rows.index_select(0, wanted.flatten() + 1).view(wanted.shape)


def run_starts(runs: Tensor, first: int, end: int) -> Tensor:
    """Where each number from `first` to before `end` begins in ascending `runs`, which may also start with -1s."""
    if runs.is_cpu:
        values = runs.numpy()
        return torch.from_numpy(np.flatnonzero(np.r_[values[:1] >= first, values[1:] != values[:-1]]))
    return torch.searchsorted(runs, torch.arange(first, end, device=runs.device))


def count_by(group: Tensor, values: Tensor, groups: int) -> Tensor:
    """Sums of (N,) integers or booleans by `group`. Padding must be zero. Integer atomics are repeatable."""
    return group.new_zeros(groups).scatter_add_(0, group.clamp(min=0), values.long())


def positions(masks: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Where each of some (N,) masks is set. Unlike `nonzero` on each, it takes a few launches and one read for all."""
    if masks[0].is_cpu:
        return tuple(mask.nonzero()[:, 0] for mask in masks)
    width = max(map(len, masks))
    blank = masks[0].new_zeros(width)
    grid = torch.cat([part for mask in masks for part in (mask, blank[len(mask) :])]).view(len(masks), width)
    counts = grid.sum(1).tolist()
    flat = torch.searchsorted(grid.flatten().cumsum(0), torch.arange(1, sum(counts) + 1, device=grid.device))
    return torch.split(flat % width, counts)


def segment_sum(values: Tensor, starts: Tensor, order: Tensor | None = None) -> Tensor:
    """Sums of the runs of (N, C) `values[order]` that begin at `starts`; repeatable, unlike float atomics."""
    if order is None:
        order = torch.arange(len(values), device=values.device)
    return functional.embedding_bag(order, values, starts, mode="sum")


def stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Non-negative (N,) int64 keys in ascending order, and where each came from."""
    bits = len(keys).bit_length()
    if keys.is_cpu and len(keys) and int(keys.max()).bit_length() + bits < 64:
        # NumPy's vectorised sort is several times quicker, and carries the positions in the low bits.
        packed = torch.arange(len(keys)).add_(keys, alpha=1 << bits)
        packed.numpy().sort()
        return packed >> bits, packed & ((1 << bits) - 1)
    ordered, order = keys.sort(stable=True)
    return ordered, order
