"""One stage as a step for `backend.replay`: it turns tokens into rows inside the recording, and runs the stage."""

import torch
from torch import Tensor, nn

from spacecache.engines.indexing import rows_of
from spacecache.runtime.geometry.patches import Patches
from spacecache.runtime.model.network import Blocks, DecoderStage, EncoderStage, Geometry


def encoder_step(
    sources: Tensor,
    computed: Tensor,
    around: Tensor | None,
    table: Tensor,
    listed: Tensor | None,
    position: Tensor,
    hits: Tensor | None,
    context: Tensor | None,
    patches: tuple[Patches, ...] | None,
    is_padded: bool,
    stage: EncoderStage,
    save: bool,
) -> tuple[Tensor, ...]:
    """The neighbour map that the stage used, and its entry. `listed` has the tokens of `table`'s rows, if not all."""
    if listed is not None:
        sources = rows_of(sources, listed, 8 * len(position))
    geometry = _geometry(stage.blocks, computed, around, position, hits, context, patches, is_padded)
    return _neighbours(geometry, computed), *stage(table, sources, geometry, save)


def decoder_step(
    x: Tensor,
    parent: Tensor | None,
    computed: Tensor,
    around: Tensor | None,
    coarse: Tensor | None,
    position: Tensor,
    patches: tuple[Patches, ...] | None,
    is_padded: bool,
    stage: DecoderStage | None,
    up: nn.Module,
) -> tuple[Tensor, Tensor]:
    """The neighbour map that the stage used, and what it hands to the next finer level."""
    if coarse is not None and parent is not None:
        coarse = coarse.index_select(0, parent.clamp(min=0))
    if stage is None:
        return _neighbours(None, computed), up(x, coarse)
    geometry = _geometry(stage.blocks, computed, around, position, None, None, patches, is_padded)
    return _neighbours(geometry, computed), up(stage(x, coarse, geometry))


def _geometry(
    blocks: Blocks,
    computed: Tensor,
    around: Tensor | None,
    position: Tensor,
    hits: Tensor | None,
    context: Tensor | None,
    patches: tuple[Patches, ...] | None,
    is_padded: bool,
) -> Geometry:
    """From a level's tokens to the rows of its stage. `position` has a row for every token of the level."""
    tokens = computed if hits is None else torch.cat([computed, hits])
    if around is not None and (is_padded or len(computed) < len(position)):
        around = rows_of(around, tokens, len(position))
    if not blocks.spec.attention:
        return Geometry(around, None, None, context, None)
    turned = None if blocks.spec.rope_base is None else position.index_select(0, tokens.clamp(min=0))
    return Geometry(around, turned, tokens >= 0 if is_padded else None, context, patches)


def _neighbours(geometry: Geometry | None, computed: Tensor) -> Tensor:
    """A step's results must be tensors, so a stage without convolutions has a map without columns."""
    return computed[:, None][:, :0] if geometry is None or geometry.neighbours is None else geometry.neighbours
