"""One network for LitePT, PTv3 and Utonia. Geometry comes in as arguments; `forward.py` walks the stages."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spacecache.engines.backend import Backend
from spacecache.engines.indexing import take
from spacecache.runtime.geometry.patches import Patches
from spacecache.runtime.model.attention import AttentionBlock, AttentionRun, rope_table
from spacecache.runtime.model.layers import Convolution, Layer, Linear, Pooling
from spacecache.runtime.model.spec import NetworkSpec, StageSpec


class Geometry(NamedTuple):
    """What a stage's blocks know of their M computed tokens and of the H cached ones that they can see."""

    neighbours: Tensor | None  # (M, 27) int32 rows among the M + H, -1 at an empty tap
    position: Tensor | None  # (M + H, 3), for RoPE
    visible: Tensor | None  # (M + H,) bool, false in padding
    context: Tensor | None  # (H, saved_width)
    patches: Sequence[Patches] | None


class Blocks(Layer):
    """A stage's blocks, as a sequence of convolutions and attention runs."""

    def __init__(self, spec: StageSpec, network: NetworkSpec) -> None:
        super().__init__()
        self.spec, self.units = spec, nn.ModuleList()
        # What each unit must remember of a token to serve it as context: a convolution's input, or keys and values.
        self.saved_widths: list[int] = []
        for number in range(spec.blocks):
            if spec.conv:
                self.units.append(Convolution(spec.width, spec.width))
                self.saved_widths.append(spec.width)
            if spec.attention and (spec.conv or number == 0):
                length, hidden = 1 if spec.conv else spec.blocks, int(spec.width * network.mlp_ratio)
                blocks = [AttentionBlock(spec.width, spec.heads, hidden, not spec.conv) for _ in range(length)]
                self.units.append(AttentionRun(blocks, number, network.conv_reads_mlp))
                self.saved_widths.append(2 * spec.width * length)

    def rope(self, position: Tensor | None) -> Tensor | None:
        if position is None or self.spec.rope_base is None:
            return None
        return rope_table(position, self.spec.width // self.spec.heads, self.spec.rope_base)

    def forward(self, x: Tensor, branch: Tensor, geometry: Geometry) -> tuple[Tensor, list[Tensor]]:
        """The output and the tensors to save. `branch` is what the first convolution reads."""
        neighbours, context = geometry.neighbours, geometry.context
        taps = None if neighbours is None else self.kernels.index_taps(neighbours)
        rope = self.rope(geometry.position)
        rope = None if rope is None else rope.to(x.dtype)
        contexts = [None] * len(self.units) if context is None else context.split(self.saved_widths, 1)
        saved: list[Tensor] = []
        for unit, cached in zip(self.units, contexts, strict=True):
            if isinstance(unit, Convolution):
                saved.append(branch)
                x = branch = unit(branch if cached is None else torch.cat([branch, cached]), taps, x)
            else:
                x, branch, keys_and_values = unit(x, rope, cached, geometry.patches, geometry.visible)
                saved += keys_and_values
        return x, saved


class EncoderStage(nn.Module):
    def __init__(self, spec: NetworkSpec, number: int) -> None:
        super().__init__()
        width, layer_norm = spec.encoder[number].width, spec.norm == "layer"
        self.entry: Pooling | Convolution | Linear
        if number:
            self.entry = Pooling(width, layer_norm)
        elif spec.stem_size > 1:
            self.entry = Convolution(spec.in_channels, width, spec.stem_size, layer_norm, gelu=True)
        else:
            self.entry = Linear(spec.in_channels, width, layer_norm, gelu=True)
        self.blocks = Blocks(spec.encoder[number], spec)
        # The next stage's pooling projection runs here, so that a stage depends on one token count.
        self.down = Linear(width, spec.encoder[number + 1].width) if number + 1 < len(spec.encoder) else None

    @property
    def entry_widths(self) -> tuple[int, int, int]:
        """The widths of a cache entry's parts: the output, its pooling projection, and the blocks' context."""
        return self.blocks.spec.width, 0 if self.down is None else len(self.down.bias), sum(self.blocks.saved_widths)

    def enter(self, table: Tensor, sources: Tensor) -> Tensor:
        """The blocks' input: the stem over input features, or pooling over the finer stage's projections."""
        inputs = [table, sources]
        if isinstance(self.entry, Convolution):
            inputs = [table, self.entry.kernels.index_taps(sources)]
        elif isinstance(self.entry, Linear):
            inputs = [take(table, sources[:, 0])]
        x: Tensor = self.entry(*inputs)
        return x

    def forward(self, table: Tensor, sources: Tensor, geometry: Geometry, save: bool) -> tuple[Tensor, ...]:
        """The output and its pooling projection; with `save`, the context for later frames as well."""
        x = self.enter(table, sources)
        x, saved = self.blocks(x, x, geometry)
        down = x[:, :0] if self.down is None else self.down(x)
        return (x, down, *saved) if save else (x, down)


class DecoderStage(nn.Module):
    def __init__(self, spec: NetworkSpec, number: int) -> None:
        super().__init__()
        width, layer_norm = spec.decoder[number].width, spec.norm == "layer"
        self.conv_reads_skip = spec.decoder_conv_reads_skip
        self.skip = Linear(spec.encoder[number].width, width, layer_norm, gelu=True)
        self.blocks = Blocks(spec.decoder[number], spec)

    def enter(self, encoded: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """The blocks' input, and what their first convolution reads."""
        if self.conv_reads_skip:
            branch: Tensor = self.skip(encoded)
            return branch + coarse, branch
        x = self.skip(encoded, coarse)
        return x, x

    def forward(self, encoded: Tensor, coarse: Tensor, geometry: Geometry) -> Tensor:
        """`coarse` is the coarser stage's unpooling projection, already at each token's parent."""
        out: Tensor = self.blocks(*self.enter(encoded, coarse), geometry)[0]
        return out


class Network(nn.Module):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = nn.ModuleList(EncoderStage(spec, number) for number in range(len(spec.encoder)))
        self.decoder = nn.ModuleList(DecoderStage(spec, number) for number in range(len(spec.decoder)))
        # What each level hands to the next finer one; level 0's is the head. A linear head on all stages is a sum
        # of one product per stage, which is taken before the tokens are repeated for their voxels.
        if spec.decoder:
            widths = [stage.width for stage in (*spec.decoder, spec.encoder[-1])]
            ups = [Linear(coarse, fine, spec.norm == "layer", gelu=True) for fine, coarse in pairwise(widths)]
            self.up = nn.ModuleList([Linear(widths[0], spec.classes), *ups])
        else:
            self.up = nn.ModuleList(Linear(stage.width, spec.classes) for stage in spec.encoder)

    @property
    def stages(self) -> list[EncoderStage]:
        return [stage for stage in self.encoder if isinstance(stage, EncoderStage)]

    def bound_to(self, backend: Backend) -> "Network":
        """A copy on the backend's device that uses its kernels. Weights already in place are shared."""
        moved = {id(p): nn.Parameter(p.to(backend.device, backend.dtype), False) for p in self.parameters()}
        network = copy.deepcopy(self, moved)
        for layer in network.modules():
            if isinstance(layer, Layer):
                layer.kernels = backend.kernels
        return network
