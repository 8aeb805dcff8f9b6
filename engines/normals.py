"""Surface normals of a depth image: smooth on surfaces, sharp at their edges, and facing the camera."""

from functools import cache
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

# A triangulating sensor's noise is about constant in inverse depth, in 1 / metres.
NOISE = 0.007
# Eight more samples lie this many steps out. Where they are on one plane to within FLAT, they give its slope.
RING, FLAT = 5, 0.0015


def depth_normals(pixels: Tensor, depth: Tensor, camera: Tensor, step: int) -> tuple[Tensor]:
    """(N, 3) normals in the camera's frame at flat pixel indices. `camera` holds fx, fy, cx and cy.

    On a plane, inverse depth is linear in the pixel. Of the window's four quadrants, the flattest gives a first
    plane that does not straddle an edge; it is then fitted again to all samples that agree with it.
    """
    width, margin = depth.shape[1], RING * step
    offsets, basis, moments, quadrant_fit, quadrant_residual, ring_fit, ring_residual = _window(depth.device)
    inverse = functional.pad(torch.where(depth > 0, 1 / depth, -1), (margin,) * 4, value=-1).flatten()
    pixels = pixels.clamp(min=0).int()
    v = pixels // width
    u = pixels - v * width
    pitch = width + 2 * margin
    index = (offsets[:, :1] * (step * pitch) + offsets[:, 1:] * step + (margin * pitch + margin)) + (v * pitch + u)
    samples = inverse.index_select(0, index.flatten()).view(index.shape)
    centre = samples[12]
    rise, ring = ((samples - centre) / NOISE).split([25, 8])

    roughness = (quadrant_residual @ rise).square_().view(4, 6, -1).sum(1)
    # A soft choice needs no gather, and is as good.
    share = (roughness.amin(0) + 1).div(roughness + 1).square_().square_()
    plane = ((quadrant_fit @ rise).view(4, 3, -1) * share[:, None]).sum(0) / share.sum(0)
    # Where no quadrant is flat, as on a thin leg, start from a plane that faces the camera.
    plane = plane * (roughness.amin(0) < 40)
    for _ in range(2):
        weight = torch.addmm(rise, basis, plane, alpha=-1).square_().add_(1).square_().reciprocal_()
        plane = _solve(moments @ weight, basis.T @ weight.mul_(rise))
    ring = torch.cat([ring, plane[2:]])
    is_flat = (ring_residual @ ring).square_().mean(0) < (FLAT / NOISE) ** 2
    plane = torch.where(is_flat, ring_fit @ ring, plane)

    fx, fy, cx, cy = camera.unbind()
    per_u, per_v = plane[1] * (NOISE / step), plane[0] * (NOISE / step)
    away = torch.stack([per_u * fx, per_v * fy, centre + plane[2] * NOISE - per_u * (u - cx) - per_v * (v - cy)])
    return ((away / -away.square().sum(0).sqrt().clamp(min=1e-12)).T,)


def _solve(moments: Tensor, right: Tensor) -> Tensor:
    """The weighted least-squares slopes along v and u, and the offset."""
    vv, uu, vu, v, u, total = moments.unbind()
    total = total + 1e-6
    mean_v, mean_u, mean = v / total, u / total, right[2] / total
    # The small ridge levels a slope that the samples do not show.
    vv, uu, vu = vv - v * mean_v + 0.01, uu - u * mean_u + 0.01, vu - v * mean_u
    along_v, along_u = right[0] - v * mean, right[1] - u * mean
    determinant = vv * uu - vu * vu
    slope_v, slope_u = (uu * along_v - vu * along_u) / determinant, (vv * along_u - vu * along_v) / determinant
    return torch.stack([slope_v, slope_u, mean - slope_v * mean_v - slope_u * mean_u])


@cache
def _window(device: torch.device) -> tuple[Tensor, ...]:
    offsets = torch.tensor(list(product(range(-2, 3), repeat=2)), dtype=torch.int32)
    basis = functional.pad(offsets.float(), (0, 1), value=1)
    v, u, one = basis.T
    fits, residuals = [], []
    for down, right in product((-1, 1), repeat=2):
        choose = torch.eye(25)[(v * down >= 0) & (u * right >= 0)]
        fits.append(torch.linalg.pinv(choose @ basis) @ choose)
        residuals.append(torch.linalg.svd(choose @ basis).U[:, 3:].T @ choose)
    ring = RING * torch.tensor([point for point in product((-1, 0, 1), repeat=2) if any(point)], dtype=torch.int32)
    ring_basis = functional.pad(functional.pad(ring.float(), (0, 0, 0, 1)), (0, 1), value=1)
    ring_tables = torch.linalg.pinv(ring_basis), torch.linalg.svd(ring_basis).U[:, 3:].T
    tables = (
        torch.cat([offsets, ring]),
        basis,
        torch.stack([v * v, u * u, v * u, v, u, one]),
        torch.cat(fits),
        torch.cat(residuals),
        *ring_tables,
    )
    return tuple(table.to(device) for table in tables)
