"""Walks the network's stages over a frame's pyramid, computing what a `Work` selects."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from spacecache.engines.backend import Backend
from spacecache.engines.replay import Replay
from spacecache.runtime.geometry.curves import curve_codes
from spacecache.runtime.geometry.patches import Patches, cut_patches
from spacecache.runtime.geometry.pyramid import Pyramid
from spacecache.runtime.model.attention import AttentionRun
from spacecache.runtime.model.flops import FlopCounter
from spacecache.runtime.model.layers import Convolution
from spacecache.runtime.model.network import Blocks, DecoderStage, Network
from spacecache.runtime.model.stage_steps import decoder_step, encoder_step
from spacecache.runtime.model.work import Selection, Work


@dataclass(frozen=True)
class Output:
    logits: Tensor  # one row per computed token of the decoder's level 0
    # Per encoder stage, the parts of the computed tokens' cache entries, where the selection asks to save them.
    entries: list[tuple[Tensor, ...]]
    flops: FlopCounter


class _View(NamedTuple):
    """How a stage runs, and what its blocks need to know."""

    replay: Replay
    around: Tensor | None  # the computed tokens' neighbours, as tokens
    position: Tensor  # of all the level's tokens
    patches: tuple[Patches, ...] | None


class Forward:
    """One pass. `features` (voxels, in_channels) and `coord` (voxels, 3) are in the pyramid's order."""

    def __init__(
        self,
        network: Network,
        backend: Backend,
        pyramid: Pyramid,
        features: Tensor,
        coord: Tensor | None = None,
        on_step: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.network, self.backend, self.pyramid = network, backend, pyramid
        self.features, self.coord = features.to(backend.dtype), coord
        self.on_step = on_step
        self.flops = FlopCounter(network.spec)
        self._patches: dict[tuple[int, int, int], Patches] = {}

    def __call__(self, work: Work | None = None) -> Output:
        work = work or Work.whole(self.pyramid)
        table, encoded, entries = self.features, [], []
        for number, selection in enumerate(work.encoder):
            entry = self.encode(table, selection, work.encoder[number - 1] if number else None)
            (output, table), hits = entry[:2], selection.hits
            if hits is not None and hits.outputs is not None:
                table = torch.cat([table, hits.outputs[1]])
                if work.decoder[number].computed is not selection.computed:
                    output = torch.cat([output, hits.outputs[0]])
            encoded.append(output)
            entries.append(entry)
            self.on_step(f"stage {number}")
        coarse = None
        for number in reversed(range(len(self.pyramid))):
            coarse = self.decode(encoded[number], coarse, work, number)
        assert coarse is not None
        self.on_step("decoder")
        return Output(coarse, entries, self.flops)

    def encode(self, table: Tensor, selection: Selection, finer: Selection | None) -> tuple[Tensor, ...]:
        level, stage = selection.level, self.network.stages[selection.level.number]
        if not len(selection.computed):
            return tuple(table.new_zeros(0, width) for width in stage.entry_widths)
        sources = self.sources(selection)
        replay, around, position, patches = self._view(stage.blocks, selection, None if level.number else sources)
        hits = None if selection.hits is None or selection.context is None else selection.hits.tokens
        # A recording serves whole and partial frames alike, so that neither waits for a new one.
        listed = None if finer is None or (finer.is_whole and not replay.pads) else finer.with_outputs
        rows, tables = [sources, selection.computed, around], [table, listed, position, hits, selection.context]
        options = [patches, replay.pads, stage, selection.save]
        neighbours, *entry = replay(encoder_step, rows, tables, options, costly=True)
        self.flops.add_encoder(level.number, sources, neighbours, selection.visible_count)
        return tuple(entry)

    def decode(self, encoded: Tensor, coarse: Tensor | None, work: Work, number: int) -> Tensor:
        """What level `number` hands to the next finer one; from level 0, the logits."""
        selection, level = work.decoder[number], self.pyramid[number]
        if selection.computed is not work.encoder[number].computed:
            encoded = encoded.index_select(0, work.encoder[number].rows(selection.computed))
        parent = None if coarse is None else selection.of_computed(level.parent)
        if parent is not None and not work.decoder[number + 1].is_whole:
            parent = torch.searchsorted(work.decoder[number + 1].computed, parent)
        stage = self.network.decoder[number] if number < len(self.network.decoder) else None
        blocks = stage.blocks if isinstance(stage, DecoderStage) else None
        replay, around, position, patches = self._view(blocks, selection)
        rows = [encoded, parent, selection.computed, around]
        options = [patches, replay.pads, stage, self.network.up[number]]
        neighbours, out = replay(decoder_step, rows, [coarse, position], options, costly=True)
        self.flops.add_decoder(number, len(selection.computed), neighbours)
        return out

    def sources(self, selection: Selection) -> Tensor:
        """What each computed token enters its stage from: its children, or the voxels under the stem."""
        if selection.level.number:
            return selection.of_computed(selection.level.children)
        if self.network.spec.stem_size > 1:
            return selection.level.neighbours(selection.computed, self.network.spec.stem_size)
        return selection.computed[:, None]

    @cached_property
    def positions(self) -> list[Tensor]:
        """What RoPE takes at each level."""
        if self.network.spec.rope_input == "grid":
            return [level.coord for level in self.pyramid]
        assert self.coord is not None
        return self.pyramid.mean_positions(self.coord)

    def curve(self, number: int, order: int) -> Tensor:
        """The codes of a level's tokens in one of the network's orders."""
        spec, largest = self.network.spec, self._largest_coordinate
        depth = {
            "stage": ((largest >> number) + 1).bit_length(),
            "root": (largest + 1).bit_length() - number,
            "root-tight": largest.bit_length() - number,
        }[spec.curve_depth]
        return curve_codes(self.pyramid[number].codes, spec.orders[order], depth)

    @cached_property
    def _largest_coordinate(self) -> int:
        return int(self.pyramid.coord.max())

    def _cut(self, selection: Selection, order: int, size: int) -> Patches:
        key = (-1 - selection.level.number if selection.is_whole else id(selection), order, size)
        if key not in self._patches:  # a decoder stage shares its encoder stage's patches
            codes = self.curve(selection.level.number, order).index_select(0, selection.visible)
            self._patches[key] = cut_patches(codes, len(selection.computed), size)
        return self._patches[key]

    def _view(self, blocks: Blocks | None, selection: Selection, stem: Tensor | None = None) -> _View:
        level, replay = selection.level, self.backend.replay
        around, position, patches = None, level.coord, None
        if blocks is not None and blocks.spec.blocks:
            spec = blocks.spec
            if spec.conv:
                around = self._around(selection, stem)
            if spec.attention and spec.rope_base is not None:
                position = self.positions[level.number]
            if spec.attention and selection.visible_count > spec.patch_size:
                orders = range(min(spec.blocks, len(self.network.spec.orders)))
                patches = tuple(self._cut(selection, order, spec.patch_size) for order in orders)
            # Patches have counts of their own, and with so many tokens a launch costs little beside the work.
            # Engines take exact token counts.
            if patches or not all(isinstance(unit, Convolution | AttentionRun) for unit in blocks.units):
                replay = Replay()
        return _View(replay, around, position, patches)

    def _around(self, selection: Selection, stem: Tensor | None) -> Tensor:
        size = self.network.spec.stem_size
        if stem is not None and size > 1:
            middle = slice(size // 2 - 1, size // 2 + 2)
            return stem.view(-1, size, size, size)[:, middle, middle, middle].flatten(1)
        # Only the coarser levels' maps are needed whole, for the next finer one.
        if selection.level.number or selection.is_whole:
            return selection.of_computed(selection.level.around)
        return selection.level.neighbours(selection.computed, 3)
