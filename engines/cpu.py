"""The operations that are quicker another way on a CPU, where reading a count back costs nothing."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from spacecache.engines.kernels import Affine, PatchIndex, TorchKernels
from spacecache.engines.replay import bucket_for

# oneDNN's products use the widest vectors on any x86 processor; PyTorch's default library does so only on Intel's.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
# Below this many multiply-adds, a call's overhead outweighs that.
_ONEDNN_WORK = 1 << 21
# Below this many for each tap, one product over all taps, empty ones included, beats a product for each.
_SPARSE_WORK = 10_000_000 if _HAS_ONEDNN else 1_000_000


class Pairs(NamedTuple):
    """The occupied taps of a neighbour map, grouped by tap. Each group is padded to a bucket's size."""

    sources: tuple[Tensor, ...]
    # The pairs again in the order of their output rows, and where each row's begin.
    by_row: Tensor
    row_starts: Tensor


class Taps:
    def __init__(self, neighbours: Tensor) -> None:
        self.neighbours = neighbours

    @cached_property
    def pairs(self) -> Pairs:
        neighbours = self.neighbours
        by_tap = neighbours.T.contiguous()
        occupied = by_tap >= 0
        rank = occupied.cumsum(1, dtype=torch.int32)
        sizes = [_bucket(count) for count in rank[:, -1].tolist()]
        rank += torch.tensor([-1, *sizes[:-1]]).cumsum(0, dtype=torch.int32)[:, None]
        pairs = torch.from_numpy(np.flatnonzero((neighbours >= 0).numpy()))
        by_row = rank.T.flatten().index_select(0, pairs)
        sources = np.zeros(sum(sizes), np.int32)
        sources[by_row.numpy()] = neighbours.flatten().index_select(0, pairs).numpy()
        per_row = occupied.sum(0, dtype=torch.int32)
        return Pairs(torch.from_numpy(sources).split(sizes), by_row, per_row.cumsum(0, dtype=torch.int32) - per_row)


class CpuKernels(TorchKernels):
    """For inference only."""

    name = "cpu"
    gather_limit = 1 << 19

    def __init__(self) -> None:
        self._packed: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        self._flattened: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
        # Kept between calls: a fresh block this large costs more in page faults than its products do.
        self._scratch = torch.empty(0)

    def finish(self, x: Tensor, norm: Affine | None, gelu: bool, residual: Tensor | None = None) -> Tensor:
        x = super().finish(x, norm, gelu=False)
        if gelu:  # PyTorch's own compiles a routine for each new shape
            x = (x * 0.5**0.5).erf_().add_(1).mul_(x).mul_(0.5)
        return x if residual is None else x + residual

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _onednn(x, weight, bias) if _is_large(x, weight) else functional.linear(x, weight, bias)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor, norm: Affine | None, gelu: bool, residual: Tensor | None
    ) -> Tensor:
        if not _is_large(x, weight):
            return super().linear(x, weight, bias, norm, gelu, residual)
        if weight not in self._packed:
            self._packed[weight] = _pack(weight)
        fused = gelu and norm is None
        return self.finish(_onednn(x, self._packed[weight], bias, fused), norm, gelu and not fused, residual)

    def index_taps(self, neighbours: Tensor) -> Any:
        return Taps(neighbours)

    def multiply_taps(self, gathered: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if weight not in self._flattened:
            self._flattened[weight] = weight.detach().flatten(0, 1).T.contiguous()
        return self.linear(gathered, self._flattened[weight], bias, None, False, None)

    def convolve(
        self,
        table: Tensor,
        taps: Any,
        weight: Tensor,
        bias: Tensor,
        norm: Affine | None,
        gelu: bool,
        residual: Tensor | None,
    ) -> Tensor:
        (count, reach), tap_work = taps.neighbours.shape, weight[0].numel()
        # A stem has so few channels that multiplying its empty taps is always cheaper.
        if reach > 27 or count * tap_work < _SPARSE_WORK:
            return super().convolve(table, taps.neighbours, weight, bias, norm, gelu, residual)
        return self.finish(self._multiply_pairs(table, taps.pairs, weight).add_(bias), norm, gelu, residual)

    def _multiply_pairs(self, table: Tensor, taps: Pairs, weight: Tensor) -> Tensor:
        sizes, width = [len(rows) for rows in taps.sources], weight.shape[2]
        if len(self._scratch) < sum(sizes) * width:
            with torch.inference_mode(False):
                self._scratch = torch.empty(2 * sum(sizes) * width)
        products = self._scratch[: sum(sizes) * width].view(-1, width)
        if _HAS_ONEDNN and weight not in self._packed:
            self._packed[weight] = [_pack(matrix.T) for matrix in weight]
        for tap, (rows, matrix, out) in enumerate(zip(taps.sources, weight, products.split(sizes), strict=True)):
            gathered = table.index_select(0, rows)
            if _is_large(gathered, matrix):
                out.copy_(_onednn(gathered, self._packed[weight][tap], None))
            else:
                torch.mm(gathered, matrix, out=out)
        return functional.embedding_bag(taps.by_row, products, taps.row_starts, mode="sum")

    def attend_patches(
        self, query: Tensor, key: Tensor, value: Tensor, patches: PatchIndex | None, visible: Tensor | None
    ) -> Tensor:
        """One patch at a time, so that none is padded to the most misses that any has."""
        if patches is None:
            return super().attend_patches(query, key, value, patches, visible)
        queries, keys, restore = patches
        counts = torch.bincount(restore // queries.shape[1], minlength=len(queries)).tolist()
        mixed = query.new_empty(query.shape)
        for own, seen, count in zip(queries, keys, counts, strict=True):
            if count:
                parts = query.index_select(0, own[:count]), key.index_select(0, seen), value.index_select(0, seen)
                mixed.index_copy_(0, own[:count], self.attend(parts[0][None], parts[1][None], parts[2][None], None)[0])
        return mixed.flatten(1)

    def neighbours(self, around: Tensor, children: Tensor, parent: Tensor, octant: Tensor, size: int) -> Tensor:
        """Unfolds the surroundings of only those parents that occur."""
        occurring, parent = parent.clamp(min=0).unique_consecutive(return_inverse=True)
        return super().neighbours(around.index_select(0, occurring), children, parent, octant, size)

    def rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.view_as_complex(rope)[:, None]
        return torch.view_as_real(turned).flatten(-2)


def _is_large(x: Tensor, weight: Tensor) -> bool:
    return _HAS_ONEDNN and x.shape[0] * weight.numel() >= _ONEDNN_WORK


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    return packed


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    rows, width = x.shape
    if _bucket(rows) > rows:
        x = torch.cat([x, x.new_zeros(_bucket(rows) - rows, width)])
    activation, approximation = ("gelu", "none") if gelu else ("none", "")
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], approximation)
    return out[:rows]


def _bucket(rows: int) -> int:
    """oneDNN compiles a routine for each shape, so row counts are rounded up."""
    return bucket_for(rows, 8)
