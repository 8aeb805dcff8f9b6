"""Which regions a run computes: the changed and the expired ones, and those where another look is worth most.

These are steps for `backend.replay`, so their tensors may be padded.
"""

import torch
from torch import Tensor

from spacecache.engines.indexing import any_of, count_by, take
from spacecache.runtime.scene.belief import view_quality

# So many unseen voxels change a region if they stand apart from all that was seen, which the sensor's noise does not.
DETACHED_VOXELS = 3
# So few new voxels beside known ones are mostly noise that spills over a region's edge, and not worth a whole token.
# Fewer count as that in a doubtful view, and where less than this share of each frame is new.
SLIVER, BUSY = 12, 0.08
# Even a certain prediction may be wrong.
LEAST_DOUBT = 0.003
# Stray unseen voxels are mostly noise, so they rank above certain voxels but below doubtful ones.
UNSEEN_GAIN = 0.05
# A frame earns its full share of refreshing at this mean doubt, in proportion to its own, and at most so many shares.
FULL_DOUBT, MOST_SHARES = 0.09, 2.5
# Gains are summed as whole multiples of this.
_UNIT = 2.0**-24


def assess(
    scores: Tensor,
    evidence: Tensor,
    margin: Tensor,
    points: Tensor,
    unseen: Tensor,
    cell: Tensor,
    region: Tensor,
    cell_age: Tensor,
    around: Tensor,
    sizes: Tensor,
    lifetime: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """By region, what another look would gain, and the detached voxels that count; then the view's mean doubt.

    A voxel's gain is how likely its label is wrong, how much that matters, and how much one more look would count.
    Things matter more than the walls and floor around them, so a class counts more the less of the view it fills.
    """
    total = scores.sum(1)
    is_known, scale = total > 0, total.clamp(min=1e-30).reciprocal()
    mass = scale @ scores
    rarity = scores @ (1 / (mass / mass.sum().clamp(min=1) + 0.005)) * scale
    doubt, quality = (1 - scores.amax(1) * scale).clamp_(min=0) * is_known, view_quality(margin)
    gain = (doubt * doubt.sqrt() + LEAST_DOUBT) * rarity**0.75 * quality / (evidence + quality) + UNSEEN_GAIN * unseen
    gain = count_by(region, gain * points.clamp(min=0).sqrt() / _UNIT, len(sizes)) * _UNIT

    stands_apart = ~any_of(cell_age < lifetime, around)
    detached = count_by(region, take(stands_apart, cell), len(sizes))
    return gain, detached * (detached >= sizes.clamp(max=DETACHED_VOXELS)), doubt.sum() / is_known.sum().clamp(min=1)


def most_urgent(
    sizes: Tensor,
    novelty: Tensor,
    is_recolored: Tensor,
    detached: Tensor,
    gain: Tensor,
    rows: Tensor,
    age: Tensor,
    block: Tensor,
    members: Tensor,
    limits: Tensor,
    doubt: Tensor,
) -> tuple[Tensor, Tensor]:
    """The misses, and the regions that should be among them: changed ones first, then expired, then doubtful."""
    share, frames, allowance, per_voxel, per_region = limits.unbind()
    # Never less than one share, because a model can be sure and wrong.
    shares = (frames * (doubt / FULL_DOUBT).clamp(max=MOST_SHARES)).clamp(min=1)
    is_real, sizes, novelty = sizes > 0, sizes.clamp(min=0), novelty.clamp(min=0)
    sliver = SLIVER / shares * (novelty.sum() * per_voxel / (frames * BUSY)).clamp(max=1)
    novelty = torch.maximum(novelty * ((novelty > sliver) | is_recolored), detached.clamp(min=0))
    # About half of the work follows the voxels, and half the regions.
    cost = (sizes * per_voxel + is_real * per_region) / 2
    overdue = (novelty > 0) | ((rows == 0) & (sizes > sliver))
    optional = cost * ~overdue
    # A sliver that was never computed counts as a second old.
    own = torch.stack([torch.where(overdue, 0, gain * age.nan_to_num(posinf=1).sqrt()), optional, novelty, sizes], 1)
    worth, price, new, size = take(take(own, members).sum(1), block).unbind(1)
    refresh = worth / (worth + price / per_voxel).clamp(min=1e-9)
    order = torch.where(overdue, 2 + (novelty > 0) * (1 + new / size.clamp(min=1)), refresh).argsort(
        descending=True, stable=True
    )
    spent = cost[order].cumsum(0) - cost[order]
    fits = (optional[order].cumsum(0) <= share * shares) & (spent <= allowance)
    return torch.empty_like(fits).scatter_(0, order, fits) & is_real, overdue
