"""Counts a pass's FLOPs: 2 per multiply-add of the linear layers, attention and occupied convolution taps.

The count is of the network as published, before folding and padding, over every token that is computed.
"""

import torch
from torch import Tensor

from spacecache.runtime.model.spec import NetworkSpec, StageSpec


class FlopCounter:
    """Tap counts stay on the device until `total` is asked for."""

    def __init__(self, spec: NetworkSpec) -> None:
        self.spec, self.dense = spec, 0
        self._empty_taps: list[tuple[Tensor, int]] = []

    def add_encoder(self, number: int, sources: Tensor, neighbours: Tensor | None, visible: int) -> None:
        """`sources` has a row per computed token: at stage 0, the stem's neighbour map."""
        stages, tokens = self.spec.encoder, len(sources)
        if number == 0:
            self._add_taps(sources, self.spec.in_channels * stages[0].width)
        self.add_blocks(stages[number], tokens, neighbours, visible)
        if number + 1 < len(stages):
            self.dense += 2 * tokens * stages[number].width * stages[number + 1].width

    def add_decoder(self, number: int, tokens: int, neighbours: Tensor | None) -> None:
        spec = self.spec
        width = spec.encoder[number].width
        if not spec.decoder:
            self.dense += 0 if number else 2 * tokens * sum(stage.width for stage in spec.encoder) * spec.classes
            return
        if number < len(spec.decoder):
            self.dense += 2 * tokens * width * spec.decoder[number].width
            self.add_blocks(spec.decoder[number], tokens, neighbours, tokens)
            width = spec.decoder[number].width
        self.dense += 2 * tokens * width * (spec.decoder[number - 1].width if number else spec.classes)

    def add_blocks(self, stage: StageSpec, tokens: int, neighbours: Tensor | None, visible: int) -> None:
        width, per_token = stage.width, 0
        if neighbours is not None and neighbours.shape[1]:
            self._add_taps(neighbours, stage.blocks * width * width)
            per_token += width * width
        if stage.attention:
            per_token += width * (4 * width + 2 * int(width * self.spec.mlp_ratio) + 2 * min(visible, stage.patch_size))
        self.dense += 2 * tokens * stage.blocks * per_token

    def total(self) -> int:
        counts = torch.stack([count for count, _ in self._empty_taps]).tolist() if self._empty_taps else []
        return self.dense + sum(2 * int(n) * cost for n, (_, cost) in zip(counts, self._empty_taps, strict=True))

    def _add_taps(self, neighbours: Tensor, multiply_adds: int) -> None:
        """Counts all taps, and each empty one as -1. A sum of another type would first copy the whole map."""
        self.dense += 2 * neighbours.numel() * multiply_adds
        self._empty_taps.append((neighbours.clamp(max=0).sum(dtype=neighbours.dtype), multiply_adds))
