"""The tokens of a level that merging has left, and their geometry."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from spacecache.engines.indexing import take
from spacecache.runtime.baselines.matching import Merge
from spacecache.runtime.geometry.patches import Patches
from spacecache.runtime.geometry.pyramid import Level
from spacecache.runtime.model.work import Selection


class Tokens:
    """A merged token stays where its destination was. The others leave holes, which convolutions and pooling skip."""

    def __init__(self, level: Level, kept: Tensor, row: Tensor | None = None) -> None:
        self.level, self.kept, self.selection = level, kept, Selection(level, kept)
        # For every token of the level, the row that stands for it; -1 if all its children were merged away.
        self.row = self.selection.rows(level.tokens).long() if row is None else row
        self.patches: dict[tuple[int, int], Patches] = {}  # by order and size

    def __len__(self) -> int:
        return len(self.kept)

    def merged(self, merge: Merge) -> "Tokens":
        return Tokens(self.level, self.kept[merge.kept], take(merge.row, self.row, -1))

    def parents(self) -> "Tokens":
        coarser = self.level.pyramid[self.level.number + 1]
        if self.selection.is_whole:
            return Tokens(coarser, coarser.tokens)
        return Tokens(coarser, torch.unique_consecutive(self.level.parent[self.kept]))

    @cached_property
    def neighbours(self) -> Tensor:
        return self.selection.rows(self.selection.of_computed(self.level.around))

    @cached_property
    def taps(self) -> Any:
        return self.level.pyramid.backend.kernels.index_taps(self.neighbours)
