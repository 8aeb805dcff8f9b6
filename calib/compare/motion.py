"""Sorts a labelled stream's points into static and dynamic regions (the paper's C.3)."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from spacecache.calib.compare.probe import Inspection, RegionTable
from spacecache.calib.compare.truth import Labels
from spacecache.engines.indexing import take

NEITHER, STATIC, DYNAMIC = range(3)

# The paper's classes, SemanticKITTI's names for them, and the furniture that gets moved indoors.
_MOVABLE = re.compile(
    r"car|truck|bus|trailer|(other|construction).vehicle|(bi|motor)cycl(e|ist)|pedestrian|person|chair|otherfurniture",
    re.IGNORECASE,
)


class MotionSorter:
    """A region is static if it kept its commonest label, and dynamic if a movable class came or went."""

    def __init__(self, class_names: Sequence[str], stage: int) -> None:
        self.stage = stage
        self.movable = torch.tensor([bool(_MOVABLE.fullmatch(name)) for name in class_names])
        self._before: RegionTable | None = None

    def sort(self, frame: Inspection, labels: Labels, moving: NDArray[np.bool_] | None) -> NDArray[np.uint8]:
        """A kind for each point. Points that the truth marks as `moving` are dynamic wherever they are."""
        keys, counts = frame.keys(self.stage), frame.count_classes(self.stage, labels, len(self.movable))
        table, kind = RegionTable(keys, counts), torch.full((len(keys),), NEITHER, dtype=torch.uint8)
        if self._before is not None:
            (was_seen, before), (_, now) = self._before.find(keys), table.find(keys)
            known, old, new = was_seen & before.any(1) & now.any(1), before.argmax(1), now.argmax(1)
            kind[known & (old == new)] = STATIC
            kind[known & (old != new) & (self.movable[old] | self.movable[new])] = DYNAMIC
        self._before = table
        kinds: NDArray[np.uint8] = take(kind, frame.token_of_point(self.stage), NEITHER).numpy().reshape(labels.shape)
        return kinds if moving is None else np.where(moving, np.uint8(DYNAMIC), kinds)
