"""Which tokens of each stage a frame computes, and which it takes from the cache."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from spacecache.engines.indexing import rows_of
from spacecache.runtime.geometry.pyramid import Level, Pyramid


@dataclass(frozen=True)
class Hits:
    tokens: Tensor  # (H,) int64
    outputs: tuple[Tensor, Tensor] | None  # the stage's output and its pooling projection, if anything reads them
    context: Tensor | None  # (H, saved width); None hides the hits from the computed tokens


@dataclass(frozen=True)
class Selection:
    """Some tokens of a level. Their features lie in a table of the computed tokens followed by the hits."""

    level: Level
    computed: Tensor  # (M,) int64, ascending
    hits: Hits | None = None
    save: bool = False

    @classmethod
    def whole(cls, level: Level) -> "Selection":
        return cls(level, level.tokens)

    @property
    def is_whole(self) -> bool:
        return len(self.computed) == len(self.level)

    @property
    def context(self) -> Tensor | None:
        return None if self.hits is None else self.hits.context

    @cached_property
    def with_outputs(self) -> Tensor:
        """The tokens that the stage's output has rows for."""
        return self.computed if self.hits is None or self.hits.outputs is None else self._with_hits

    @cached_property
    def visible(self) -> Tensor:
        """The tokens that the computed ones can see: themselves, then the hits that have context."""
        return self.computed if self.context is None else self._with_hits

    @property
    def visible_count(self) -> int:
        return len(self.computed) + (0 if self.context is None else len(self.context))

    def of_computed(self, values: Tensor) -> Tensor:
        return self.level.pick(values, self.computed)

    def rows(self, tokens: Tensor) -> Tensor:
        """The output's rows for `tokens`, int32; -1 for -1 and for tokens that have none."""
        return tokens.int() if self.is_whole else rows_of(tokens, self.with_outputs, len(self.level))

    @cached_property
    def _with_hits(self) -> Tensor:
        assert self.hits is not None
        return torch.cat([self.computed, self.hits.tokens])


@dataclass(frozen=True)
class Work:
    """A selection for each level, finest first. The decoder's holds the parent of each of its own tokens."""

    encoder: list[Selection]
    decoder: list[Selection]
    # The voxels whose input features the stem reads, if not all.
    inputs: Tensor | None = None

    @classmethod
    def whole(cls, pyramid: Pyramid) -> "Work":
        selections = [Selection.whole(level) for level in pyramid]
        return cls(selections, selections)
