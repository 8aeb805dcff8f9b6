"""The network's operations in plain PyTorch: the reference for every faster version, and their base class.

They run on any device, can be differentiated and exported, and never read a value back to the host.
"""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spacecache.engines.cells import Cells, pixel_cells, point_cells
from spacecache.engines.indexing import take
from spacecache.engines.normals import depth_normals

NORM_EPS = 1e-5
# The (patches, Q) queries and (patches, K) keys of each patch, and each query's place among the former; int64.
PatchIndex = tuple[Tensor, Tensor, Tensor]


class Affine(NamedTuple):
    scale: Tensor
    shift: Tensor


class TorchKernels:
    name = "torch"
    # Elements of the gathered matrix that a convolution holds at once.
    gather_limit = 1 << 24

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchKernels":
        """Copies of a layer share its kernels, with their packed weights and device handles."""
        return self

    def finish(self, x: Tensor, norm: Affine | None, gelu: bool, residual: Tensor | None = None) -> Tensor:
        """The epilogue of every layer: LayerNorm, GELU, residual, each if asked for."""
        if norm is not None:
            x = functional.layer_norm(x, x.shape[-1:], norm.scale, norm.shift, NORM_EPS)
        if gelu:
            x = functional.gelu(x)
        return x if residual is None else x + residual

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor, norm: Affine | None, gelu: bool, residual: Tensor | None
    ) -> Tensor:
        """(N, in) by a (out, in) weight."""
        return self.finish(self.product(x, weight, bias), norm, gelu, residual)

    def index_taps(self, neighbours: Tensor) -> Any:
        """A (N, taps) int32 neighbour map in the form that `convolve` takes; a stage's blocks share it."""
        return neighbours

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
        """Row i sums `table[neighbours[i, t]] @ weight[t]` over its occupied taps; `weight` is (taps, in, out)."""
        width = weight.shape[0] * weight.shape[1]
        padded = functional.pad(table, (0, 0, 1, 0))
        parts = [
            self.multiply_taps(padded.index_select(0, rows.flatten() + 1).view(len(rows), width), weight, bias)
            for rows in taps.split(1 << (self.gather_limit // width).bit_length())
        ]
        return self.finish(torch.cat(parts), norm, gelu, residual)

    def multiply_taps(self, gathered: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """(N, taps * in) by a convolution's weight."""
        return self.product(gathered, weight.flatten(0, 1).T, bias)

    def pool(self, table: Tensor, children: Tensor, affine: Affine, layer_norm: bool) -> Tensor:
        """The maximum over each row's (N, 8) int32 `children`, then LayerNorm or just the affine map, then GELU."""
        # An absent child repeats a present one, which leaves the maximum as it is.
        present = torch.where(children < 0, children.amax(1, keepdim=True), children).clamp(min=0)
        x = table.index_select(0, present.flatten()).view(*children.shape, table.shape[1]).amax(1)
        if layer_norm:
            return self.finish(x, affine, gelu=True)
        return self.finish(torch.addcmul(affine.shift, x, affine.scale), None, gelu=True)

    def rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        """Turns adjacent channel pairs of (N, heads, D) by the (N, D / 2, 2) cosines and sines in `rope`."""
        u, v = x.unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = rope[:, None].unbind(-1)
        return torch.stack([u * cos - v * sin, v * cos + u * sin], -1).flatten(-2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        """Attention within each patch; all are (patches, tokens, heads, D). `visible` (keys,) hides padding."""
        size = query.shape[-1]
        parts = [query, key, value]
        if query.is_cuda:  # fused attention needs a head size that is a multiple of 8
            parts = [functional.pad(part, (0, -size % 8)) for part in parts]
        query, key, value = (part.transpose(1, 2) for part in parts)
        mask = None if visible is None else visible.view(1, 1, 1, -1)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=size**-0.5)
        return mixed.transpose(1, 2)[..., :size]

    def attend_patches(
        self, query: Tensor, key: Tensor, value: Tensor, patches: PatchIndex | None, visible: Tensor | None
    ) -> Tensor:
        """(queries, C) from (tokens, heads, D) inputs. Without patches, every query sees every visible key."""
        if patches is None:
            return self.attend(query[None], key[None], value[None], visible)[0].flatten(1)
        queries, keys, restore = patches
        mixed = self.attend(_gather(query, queries), _gather(key, keys), _gather(value, keys), None)
        return mixed.flatten(2).flatten(0, 1).index_select(0, restore)

    def attend_tokens(
        self,
        qkv: Tensor,
        cached: Tensor | None,
        rope: Tensor | None,
        patches: PatchIndex | None,
        visible: Tensor | None,
    ) -> Tensor:
        """From M tokens' (M, 3, heads, D) projections to their (M, C) attention, as one step that a kernel can fuse.

        They also see H tokens whose keys and values are `cached` (H, 2 C). `rope` covers all M + H.
        """
        query, key_value = qkv[:, 0], qkv[:, 1:]
        if cached is not None:
            key_value = torch.cat([key_value, cached.unflatten(1, (2, int(qkv.shape[2]), -1))])
        key = key_value[:, 0]
        if rope is not None:
            query, key = self.rotate(query, rope[: qkv.shape[0]]), self.rotate(key, rope)
        return self.attend_patches(query, key, key_value[:, 1], patches, visible)

    def neighbours(self, around: Tensor, children: Tensor, parent: Tensor, octant: Tensor, size: int) -> Tensor:
        """(N, size³) int32 neighbours of tokens, found among the children of their parents' neighbours.

        `around` is the parent level's (P, 27) int32 map and `children` its (P, 8) int32 children; `parent` and
        `octant` are (N,) int64. `size` is 3 or 5, and taps run with x slowest.
        """
        block = take(children, around, -1).flatten()
        index = tap_places(size, around.device).index_select(0, octant.clamp(min=0))
        index += parent.clamp(min=0).int()[:, None] * 216
        return block.index_select(0, index.flatten()).view(index.shape)

    def pixel_cells(self, depth: Tensor, rays: Tensor, offset: Tensor, levels: int) -> Cells:
        return pixel_cells(depth, rays, offset, levels)

    def point_cells(self, points: Tensor, valid: Tensor, levels: int) -> Cells:
        return point_cells(points, valid, levels)

    def depth_normals(self, pixels: Tensor, depth: Tensor, camera: Tensor, step: int) -> tuple[Tensor]:
        return depth_normals(pixels, depth, camera, step)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    gathered: Tensor = x.index_select(0, index.flatten()).unflatten(0, (index.shape[0], index.shape[1]))
    return gathered


@cache
def tap_places(size: int, device: torch.device) -> Tensor:
    """(8, size³) int32: by octant and tap, 8 * (which of the parent's 27 neighbours) + (which of its children)."""
    octants = torch.tensor(list(product((0, 1), repeat=3)))
    offsets = torch.tensor(list(product(range(-(size // 2), size // 2 + 1), repeat=3)))
    cell = octants[:, None] + offsets
    neighbour = (((cell >> 1) + 1) * torch.tensor([9, 3, 1])).sum(-1)
    return (neighbour * 8 + ((cell & 1) * torch.tensor([4, 2, 1])).sum(-1)).to(device, torch.int32)
