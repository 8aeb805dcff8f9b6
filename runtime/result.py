"""What the segmenter returns for a frame. It lives in host memory and shares nothing with later frames."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spacecache.engines.indexing import take
from spacecache.runtime.streams.frame import NO_LABEL

# Four bytes a point, so that one gather and one copy bring everything from the device.
_POINT = np.dtype([("label", np.uint8), ("status", np.uint8), ("confidence", np.float16)])


class Status(IntEnum):
    NONE = 0
    COMPUTED = 1
    REUSED = 2
    PROVISIONAL = 3


@dataclass(frozen=True)
class StageCount:
    """An encoder stage's tokens: all of them, those computed, and those read from the cache."""

    tokens: int
    computed: int
    hits: int


@dataclass(frozen=True, eq=False)
class Result:
    """The arrays have the frame's shape: (H, W) for a depth image, (N,) for a cloud."""

    points: NDArray[np.void]
    stages: tuple[StageCount, ...] = ()
    gflops: float = 0.0
    latency_ms: float = 0.0
    skipped: str | None = None  # why the frame has no labels

    @classmethod
    def unlabelled(cls, shape: tuple[int, ...], why: str) -> "Result":
        return cls(np.full(shape, NO_LABEL, np.int32).view(_POINT), skipped=why)

    @cached_property
    def labels(self) -> NDArray[np.uint8]:
        """Class indices, with 255 for no label."""
        return np.ascontiguousarray(self.points["label"])

    @cached_property
    def confidence(self) -> NDArray[np.float32]:
        """The label's probability; 0 where there is none."""
        return self.points["confidence"].astype(np.float32)

    @cached_property
    def status(self) -> NDArray[np.uint8]:
        """A `Status` for each point."""
        return np.ascontiguousarray(self.points["status"])

    @property
    def reused(self) -> NDArray[np.bool_]:
        """The label rests on features or scores from earlier frames."""
        return self.status >= Status.REUSED.value

    @property
    def provisional(self) -> NDArray[np.bool_]:
        """The surface is new or has changed, and its label is a guess from the surroundings until it is computed."""
        return self.status >= Status.PROVISIONAL.value


def pack_voxels(scores: Tensor, reused: Tensor | None, provisional: Tensor | None) -> tuple[Tensor]:
    """(voxels,) int32 records from (voxels, classes) scores. A voxel without any score gets no label."""
    best, label = scores.max(1)
    known = best > 0
    confidence = torch.where(known, best / scores.sum(1), 0).half().view(torch.int16).int()
    status = torch.full_like(confidence, Status.COMPUTED.value)
    for mask, value in ((reused, Status.REUSED), (provisional, Status.PROVISIONAL)):
        status = status if mask is None else status.masked_fill(mask, value.value)
    return (torch.where(known, label.int(), NO_LABEL).add_(status, alpha=1 << 8).add_(confidence, alpha=1 << 16),)


def unpack_points(records: Tensor, of_point: Tensor, shape: tuple[int, ...]) -> NDArray[np.void]:
    points: NDArray[np.void] = take(records, of_point, NO_LABEL).cpu().numpy().reshape(shape).view(_POINT)
    return points
