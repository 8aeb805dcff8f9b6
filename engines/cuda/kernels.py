"""A frame's operations as launches of our kernels. What a kernel was not compiled for goes to its twin.

Features are fp16, in rows padded to 16 bytes, which the next kernel reads fastest. Inputs may have any strides.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from spacecache.engines.cells import Cells
from spacecache.engines.cuda.compiler import ATTENTION_WARPS, HEAD_SIZES, NEIGHBOURHOODS
from spacecache.engines.cuda.driver import Argument
from spacecache.engines.cuda.tiles import MOST_TAPS, Tile, choose_tile
from spacecache.engines.kernels import Affine, PatchIndex, TorchKernels

_THREADS = 256


class Launcher(Protocol):
    device: torch.device
    processors: int

    def launch(self, name: str, blocks: int, threads: int, *arguments: Argument) -> None: ...


class CudaKernels(TorchKernels):
    """For inference only: a weight is packed at its first use, and must not change afterwards."""

    name = "cuda"

    def __init__(self, gpu: Launcher) -> None:
        self.gpu = gpu
        self._packed = WeakIdKeyDictionary()

    def finish(self, x: Tensor, norm: Affine | None, gelu: bool, residual: Tensor | None = None) -> Tensor:
        if x.ndim != 2 or x.dtype != torch.float16:
            return super().finish(x, norm, gelu, residual)
        (rows, width), out = x.shape, _new_rows(x, *x.shape)
        lanes = _lanes(width)
        arguments = (*_rows(x), *_affine(norm), gelu, *_rows(residual), out, rows, width, lanes)
        self._for_each("finish", rows * lanes, *arguments)
        return out

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor, norm: Affine | None, gelu: bool, residual: Tensor | None
    ) -> Tensor:
        if x.ndim != 2 or x.dtype != torch.float16:
            return super().linear(x, weight, bias, norm, gelu, residual)
        return self._multiply(x, None, weight, bias, norm, gelu, residual)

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
        if taps.shape[1] > MOST_TAPS or table.dtype != torch.float16:
            return super().convolve(table, taps, weight, bias, norm, gelu, residual)
        # Each row is read many times, which repays a copy that lets it be read in 16-byte pieces.
        return self._multiply(_aligned(table, 8), taps.int().contiguous(), weight, bias, norm, gelu, residual)

    def pool(self, table: Tensor, children: Tensor, affine: Affine, layer_norm: bool) -> Tensor:
        if table.dtype != torch.float16:
            return super().pool(table, children, affine, layer_norm)
        rows, width = children.shape[0], table.shape[1]
        out, lanes = _new_rows(table, rows, width), _lanes(width)
        arguments = (*_rows(table), children.int().contiguous(), *_affine(affine), layer_norm, out, rows, width, lanes)
        self._for_each("pool", rows * lanes, *arguments)
        return out

    def rotate(self, x: Tensor, rope: Tensor) -> Tensor:
        if x.dtype != torch.float16:
            return super().rotate(x, rope)
        (rows, heads, size), out = x.shape, x.new_empty(x.shape)
        self._for_each("rotate", x.numel() // 2, *_rows(x.flatten(1)), _rope(rope), out, rows, heads, size // 2)
        return out

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        patches, queries, heads, size = query.shape
        if size not in HEAD_SIZES or query.dtype != torch.float16:
            return super().attend(query, key, value, visible)
        out = _new_rows(query, patches * queries, heads * size)
        parts = [argument for x in (query, key, value) for argument in _rows(x.flatten(2).flatten(0, 1))]
        arguments = (*parts, None, 0, patches * key.shape[1], None, _dense(visible), None, None, None, out)
        self._attend(size, patches, queries, key.shape[1], heads, *arguments)
        return out.view(query.shape)

    def attend_tokens(
        self,
        qkv: Tensor,
        cached: Tensor | None,
        rope: Tensor | None,
        patches: PatchIndex | None,
        visible: Tensor | None,
    ) -> Tensor:
        count, _, heads, size = qkv.shape
        if size not in HEAD_SIZES or qkv.dtype != torch.float16:
            return super().attend_tokens(qkv, cached, rope, patches, visible)
        out = _new_rows(qkv, count, heads * size)
        parts = [argument for x in qkv.flatten(2).unbind(1) for argument in _rows(x)]
        tokens = (*parts, *_rows(cached), count, None if rope is None else _rope(rope))
        if patches is None:
            keys = count + (0 if cached is None else cached.shape[0])
            self._attend(size, 1, count, keys, heads, *tokens, _dense(visible), None, None, None, out)
        else:
            (number, queries), keys = patches[0].shape, patches[1].shape[1]
            self._attend(size, number, queries, keys, heads, *tokens, None, *(_dense(x.long()) for x in patches), out)
        return out

    def neighbours(self, around: Tensor, children: Tensor, parent: Tensor, octant: Tensor, size: int) -> Tensor:
        if size not in NEIGHBOURHOODS:
            return super().neighbours(around, children, parent, octant, size)
        out = around.new_empty((parent.shape[0], size**3), dtype=torch.int32)
        tables = map(_dense, (around.int(), children.int(), parent.long(), octant.long()))
        self._for_each(f"neighbours_{size}", out.numel(), *tables, out, parent.shape[0])
        return out

    def pixel_cells(self, depth: Tensor, rays: Tensor, offset: Tensor, levels: int) -> Cells:
        return self._cells("pixel_cells", depth.numel(), levels, *map(_floats, (depth, rays, offset)), *depth.shape)

    def point_cells(self, points: Tensor, valid: Tensor, levels: int) -> Cells:
        return self._cells("point_cells", valid.numel(), levels, _floats(points), _dense(valid))

    def depth_normals(self, pixels: Tensor, depth: Tensor, camera: Tensor, step: int) -> tuple[Tensor]:
        count = pixels.shape[0]
        out = depth.new_empty((count, 3), dtype=torch.float32)
        image = (_floats(depth), *depth.shape, _floats(camera), step)
        self._for_each("depth_normals", count, _dense(pixels.long()), *image, out, count)
        return (out,)

    def tile_for(self, rows: int, outputs: int, depth: int, normalise: bool) -> Tile:
        return choose_tile(rows, outputs, depth, normalise, self.gpu.processors)

    def _multiply(
        self,
        table: Tensor,
        neighbours: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        norm: Affine | None,
        gelu: bool,
        residual: Tensor | None,
    ) -> Tensor:
        rows, taps = (table.shape[0], 1) if neighbours is None else neighbours.shape
        inputs, outputs = table.shape[1], bias.shape[0]
        out = _new_rows(table, rows, outputs)
        if not rows:
            return out
        tile = self.tile_for(rows, outputs, taps * (inputs + -inputs % 8), norm is not None)
        is_fused = norm is None or outputs <= tile.columns
        product = (*_rows(table), inputs, neighbours, taps, self._pack(weight), bias.contiguous())
        epilogue = (*_affine(norm), gelu, *_rows(residual)) if is_fused else (None, None, False, None, 0)
        self.gpu.launch(tile.name, tile.blocks(rows, outputs), tile.threads, *product, *epilogue, out, rows, outputs)
        return out if is_fused else self.finish(out, norm, gelu, residual)

    def _pack(self, weight: Tensor) -> Tensor:
        """(out, taps, in padded to 8) from (taps, in, out) or (out, in). Most linear weights are so already."""
        if weight.ndim == 2 and weight.shape[1] % 8 == 0 and weight.is_contiguous() and weight.data_ptr() % 16 == 0:
            return weight
        packed: Tensor | None = self._packed.get(weight)
        if packed is None:
            by_output = weight.detach() if weight.ndim == 2 else weight.detach().permute(2, 0, 1)
            packed = self._packed[weight] = functional.pad(by_output, (0, -by_output.shape[-1] % 8)).contiguous()
        return packed

    def _attend(self, size: int, patches: int, queries: int, keys: int, heads: int, *arguments: Argument) -> None:
        if blocks := patches * heads * -(-queries // (16 * ATTENTION_WARPS)):
            self.gpu.launch(f"attend_{size}", blocks, 32 * ATTENTION_WARPS, *arguments, queries, keys, heads)

    def _cells(self, name: str, count: int, levels: int, *source: Argument) -> Cells:
        """The first launch finds each block's lowest cell. A block of the second reads those with a thread each."""
        blocks = min(-(-count // (4 * _THREADS)), 4 * self.gpu.processors, _THREADS)
        lowest, cells, corner = (
            torch.empty(shape, dtype=torch.int32, device=self.gpu.device) for shape in ((3, blocks), (3, count), (3,))
        )
        codes = cells.new_empty(count, dtype=torch.int64)
        for out in (None, codes):
            self.gpu.launch(name, blocks, _THREADS, *source, count, 1 << levels - 1, lowest, cells, corner, out)
        return Cells(cells, corner, codes)

    def _for_each(self, name: str, threads: int, *arguments: Argument) -> None:
        if threads:
            self.gpu.launch(name, -(-threads // _THREADS), _THREADS, *arguments)


def _new_rows(like: Tensor, rows: int, width: int) -> Tensor:
    padded = like.new_empty((rows, width + -width % 8))
    return padded[:, :width] if width % 8 else padded


def _aligned(x: Tensor, halves: int) -> Tensor:
    """`x`, or a copy, whose rows are unbroken and begin at multiples of `halves`."""
    row_stride, stride = x.stride()
    if stride == 1 and row_stride % halves == 0 and x.data_ptr() % (2 * halves) == 0 and x.dtype == torch.float16:
        return x
    return _new_rows(x.new_empty(0, dtype=torch.float16), *x.shape).copy_(x)


def _rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    if x is None:
        return None, 0
    x = _aligned(x, 2)
    return x, x.stride(0)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _rope(rope: Tensor) -> Tensor:
    rope = rope.half().contiguous()
    return rope.clone() if rope.data_ptr() % 4 else rope


def _affine(norm: Affine | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if norm is None else (norm.scale.contiguous(), norm.shift.contiguous())


def _lanes(width: int) -> int:
    """How many threads share a row: a power of two up to a warp, with about one chunk of 8 each."""
    return min(32, 1 << (max(width - 1, 0) // 8).bit_length())
