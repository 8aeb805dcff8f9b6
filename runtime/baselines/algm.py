"""ALGM (Norouzi et al., 2024) as the paper adapts it (B.3): a local merge at stage 0, and a global one at stage 3."""

import torch
from torch import Tensor
from torch.nn import functional

from spacecache.engines.cells import GRID_BITS
from spacecache.runtime.baselines.matching import Merge, best_matches
from spacecache.runtime.baselines.merging import MergingForward, Site

# A window's side in voxels. Windows straddle the pooling cells, which would otherwise absorb the merges.
WINDOW, WINDOW_OFFSET = 4, 2


class Algm(MergingForward):
    """The setting is the local merge's threshold. At 1 only the global merge is left, and above 1 neither."""

    unmerges_for_decoder = True

    def choose(self, site: Site) -> Tensor | None:
        stages, number, x = self.network.stages, site.tokens.level.number, site.x
        if site.number or site.blocks is not stages[number].blocks or self.setting > 1:
            return None
        if number == 0:
            self.flops.add_scoring(2 * x.numel())
            return match_windows(x, site.tokens.level.coord, self.setting)
        if number != len(stages) - 2 or len(x) < 4:
            return None
        self.flops.add_scoring(2 * (len(x) // 2) * ((len(x) + 1) // 2) * x.shape[1])
        depth = 1 + sum(stage.blocks.spec.blocks for stage in stages[:number])
        return match_globally(x, self.along_curve(site), depth)


def match_windows(x: Tensor, coord: Tensor, threshold: float) -> Tensor:
    """Targets: a window becomes its last token if the mean cosine similarity of its pairs is above `threshold`."""
    rows, cells = torch.arange(len(x), device=x.device), (coord.long() + WINDOW_OFFSET) // WINDOW
    _, window = ((cells[:, 0] << 2 * GRID_BITS) + (cells[:, 1] << GRID_BITS) + cells[:, 2]).unique(return_inverse=True)
    last = torch.zeros_like(rows).scatter_reduce_(0, window, rows, "amax")[window]
    windows = Merge(last)
    # The similarities of n unit vectors, each with itself too, add up to the squared length of their sum.
    count, mean = windows.sizes, windows.mean(functional.normalize(x.float(), dim=1))
    similarity = (count * mean.square().sum(1) - 1) / (count - 1).clamp(min=1)
    return torch.where((similarity.clamp(max=1) > threshold)[windows.row], last, rows)


def match_globally(x: Tensor, order: Tensor, depth: int) -> Tensor:
    """Targets: even places of `order` join their best odd one, if that is 1 / `depth` deviations above the mean."""
    sources = order[::2]
    (similarity,), (match,) = best_matches(x, sources[None], order[None, 1::2])
    joins = similarity >= similarity.mean() + similarity.std() / depth
    return torch.arange(len(x), device=x.device).index_copy_(0, sources, torch.where(joins, match, sources))
