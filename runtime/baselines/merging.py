"""A pass that takes each block's steps one by one, so that a method can merge tokens between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn

from spacecache.runtime.baselines.matching import Merge
from spacecache.runtime.baselines.tokens import Tokens
from spacecache.runtime.cache.settings import ReuseSettings
from spacecache.runtime.geometry.patches import Patches, cut_patches
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.model.attention import AttentionBlock, AttentionRun
from spacecache.runtime.model.flops import FlopCounter
from spacecache.runtime.model.forward import Forward, Output
from spacecache.runtime.model.layers import Convolution, Linear
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.network import Blocks, DecoderStage
from spacecache.runtime.model.spec import StageSpec
from spacecache.runtime.model.work import Selection, Work
from spacecache.runtime.segmenter import Segmenter

# The name under which `on_step` hears of matching, merging and unmerging.
MERGE_STEP = "merge"


class MergingFlops(FlopCounter):
    """Counts layer by layer, since the tokens change within a stage. `scoring` is the matching's part of the total."""

    scoring = 0

    def add_stem(self, sources: Tensor) -> None:
        self._add_taps(sources, self.spec.in_channels * self.spec.encoder[0].width)

    def add_convolution(self, stage: StageSpec, neighbours: Tensor) -> None:
        self.add_blocks(replace(stage, blocks=1, attention=False), len(neighbours), neighbours, 0)

    def add_linear(self, rows: int, *layers: nn.Module) -> None:
        self.dense += sum(2 * rows * layer.weight.numel() for layer in layers if isinstance(layer, Linear))

    def add_scoring(self, flops: int) -> None:
        self.scoring += flops
        self.dense += flops


@dataclass(frozen=True)
class Site:
    """A block, after its attention or, if it has none, after its convolution."""

    blocks: Blocks
    number: int
    tokens: Tokens
    x: Tensor  # (M, C), the residual stream
    key: Tensor | None  # (M, heads, D), after RoPE


class MergingForward(Forward):
    """The plain network, until a subclass overrides `choose` or `attend`. `setting` is the method's one parameter."""

    # Whether a decoder stage's blocks see their level's tokens unmerged again.
    unmerges_for_decoder = False

    def __init__(self, segmenter: Segmenter, scan: Scan, setting: float) -> None:
        coord = scan.coord if segmenter.network.spec.rope_input == "coord" else None
        super().__init__(segmenter.network, segmenter.backend, scan.pyramid, scan.features(), coord, segmenter.on_step)
        self.setting = setting
        self.flops: MergingFlops = MergingFlops(self.network.spec)
        # By level: the tokens that entered the encoder stage, and those that are left.
        self._entered: list[Tokens] = []
        self._left: list[Tokens] = []
        self._curves: dict[tuple[int, int], Tensor] = {}

    def choose(self, site: Site) -> Tensor | None:
        """The target of each row, for a merge that lasts until the decoder."""
        return None

    def attend(self, block: AttentionBlock, query: Tensor, key: Tensor, value: Tensor, patches: Patches) -> Tensor:
        self.flops.dense += 4 * query.numel() * patches.keys.shape[1]
        return block.attend(query, key, value, patches if len(patches.keys) > 1 else None)

    def encode(self, table: Tensor, selection: Selection, finer: Selection | None) -> tuple[Tensor, ...]:
        stage = self.network.stages[selection.level.number]
        if finer is None:
            tokens, sources = Tokens(selection.level, selection.computed), self.sources(selection)
            self.flops.add_stem(sources)
        else:
            tokens = self._left[-1].parents()
            sources = self._left[-1].selection.rows(self.sources(tokens.selection))
        self._entered.append(tokens)
        x = stage.enter(table, sources)
        x, tokens = self._run(stage.blocks, x, x, tokens)
        self._left.append(tokens)
        return x, x[:, :0] if stage.down is None else self._project(stage.down, x)

    def decode(self, encoded: Tensor, coarse: Tensor | None, work: Work, number: int) -> Tensor:
        tokens, up = self._left[number], self.network.up[number]
        if coarse is not None:
            coarse = coarse[self._left[number + 1].row[tokens.level.parent[tokens.kept]]]
        stage = self.network.decoder[number] if number < len(self.network.decoder) else None
        if isinstance(stage, DecoderStage) and coarse is not None:
            self.flops.add_linear(len(tokens), stage.skip)
            x, branch = stage.enter(encoded, coarse)
            if self.unmerges_for_decoder and stage.blocks.spec.blocks:
                rows, tokens = tokens.row[self._entered[number].kept], self._entered[number]
                x, branch = x[rows], branch[rows]
            x, tokens = self._run(stage.blocks, x, branch, tokens)
            self._left[number], x = tokens, self._project(up, x)
        else:
            self.flops.add_decoder(number, len(tokens), None)
            x = up(encoded, coarse)
        return x if number else x[tokens.row]

    def cut(self, blocks: Blocks, number: int, tokens: Tokens) -> Patches:
        """The patches of a stage's block."""
        level, order, size = tokens.level.number, number % len(self.network.spec.orders), blocks.spec.patch_size
        if (level, order) not in self._curves:
            self._curves[level, order] = self.curve(level, order)
        if (order, size) not in tokens.patches:
            tokens.patches[order, size] = cut_patches(self._curves[level, order][tokens.kept], len(tokens), size)
        return tokens.patches[order, size]

    def along_curve(self, site: Site) -> Tensor:
        """The rows in the block's own order."""
        return self.cut(site.blocks, site.number, site.tokens).queries.flatten()[: len(site.tokens)]

    def _run(self, blocks: Blocks, x: Tensor, branch: Tensor, tokens: Tokens) -> tuple[Tensor, Tokens]:
        has_rope = blocks.spec.attention and blocks.spec.rope_base is not None
        rope = blocks.rope(self.positions[tokens.level.number] if has_rope else None)
        for place, unit in enumerate(blocks.units):
            if isinstance(unit, Convolution):
                self.flops.add_convolution(blocks.spec, tokens.neighbours)
                x = unit(branch, tokens.taps, x)
                if not blocks.spec.attention:
                    x, tokens = self._merge(Site(blocks, place, tokens, x, None))
                branch = x
                continue
            assert isinstance(unit, AttentionRun)
            for number, block in enumerate(unit.blocks, unit.first_block):
                assert isinstance(block, AttentionBlock)
                self.flops.add_linear(len(x), block.qkv)
                x, qkv = block.project(x)
                turn = None if rope is None else tokens.selection.of_computed(rope).to(x.dtype)
                query, key = block.rotate(qkv[:, 0], turn), block.rotate(qkv[:, 1], turn)
                mixed = self.attend(block, query, key, qkv[:, 2], self.cut(blocks, number, tokens))
                x, tokens = self._merge(Site(blocks, number, tokens, self._project(block.proj, mixed, x), key))
                self.flops.add_linear(len(x), block.fc1, block.fc2)
                branch = block.feed_forward(x, None if unit.branch_is_mlp else x)
                x = x + branch if unit.branch_is_mlp else branch
        return x, tokens

    def _merge(self, site: Site) -> tuple[Tensor, Tokens]:
        self.on_step("blocks")
        x, tokens, target = site.x, site.tokens, self.choose(site)
        if target is not None:
            merge = Merge(target)
            x, tokens = merge.mean(x), tokens.merged(merge)
        self.on_step(MERGE_STEP)
        return x, tokens

    def _project(self, layer: nn.Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.flops.add_linear(len(x), layer)
        out: Tensor = layer(x, residual)
        return out


class MergingSegmenter(Segmenter):
    """`off` with a merging pass. `backend` must be an eager one: an engine has no steps to merge between."""

    def __init__(
        self,
        model: Model,
        method: Callable[[Segmenter, Scan, float], MergingForward],
        setting: float,
        device: str = "auto",
        backend: str = "torch",
        memory: bool = False,
    ) -> None:
        super().__init__(model, ReuseSettings("off", memory=memory), device, backend)
        self.method, self.setting = method, setting
        self.scoring_flops = 0  # over all frames so far

    def compute(self, scan: Scan, work: Work) -> Output:
        forward = self.method(self, scan, self.setting)
        output = forward(work)
        self.scoring_flops += forward.flops.scoring
        return output
