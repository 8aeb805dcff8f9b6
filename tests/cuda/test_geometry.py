"""The geometry kernels against their PyTorch twins: in the emulator, and on any GPU."""

import pytest
import torch

from spacecache.engines.cells import REACH
from spacecache.engines.cuda.kernels import CudaKernels
from spacecache.engines.kernels import TorchKernels
from spacecache.runtime.streams.rooms import room_stream


def both(launcher, operation, *arguments):
    moved = [x.to(launcher.device) if isinstance(x, torch.Tensor) else x for x in arguments]
    results = getattr(CudaKernels(launcher), operation)(*moved)
    return tuple(x.cpu() for x in results), tuple(getattr(TorchKernels(), operation)(*arguments))


@pytest.fixture(scope="module")
def camera():
    return room_stream(5, 1, width=160)[0].sensor


@pytest.mark.parametrize("step", [1, 4, 40])
def test_normals_of_a_noisy_room(launcher, camera, step):
    """With the largest step, most samples lie outside the image. Rounding may tip a rare choice between two planes."""
    depth = torch.from_numpy(camera.depth)
    pixels = torch.cat([torch.arange(0, depth.numel(), 7), torch.tensor([depth.numel() - 1, -1, -1])])
    (normals,), (expected,) = both(launcher, "depth_normals", pixels, depth, torch.tensor(camera.intrinsics), step)
    assert ((normals - expected).abs().amax(1) < 1e-3).float().mean() > 0.999


def test_normals_without_pixels_or_readings(launcher):
    for pixels in (torch.arange(0), torch.arange(-1, 6)):
        torch.testing.assert_close(*both(launcher, "depth_normals", pixels, torch.zeros(2, 3), torch.ones(4), 1))


@pytest.mark.parametrize(("height", "width", "levels"), [(1, 1, 1), (3, 500, 4), (120, 160, 5)])
def test_pixels_get_exactly_the_same_cells(launcher, height, width, levels):
    """Some depths are missing, and some out of reach."""
    generator = torch.Generator().manual_seed(height)
    depth = torch.randint(-300, 4000, (width, height), generator=generator).T / 10
    rays = torch.randint(-50, 50, (3, height + width), generator=generator).float()
    for image in (depth, depth.clamp(1, 9), depth * 0):
        arguments = image, rays, torch.tensor([0, 15.5, 7]), levels
        torch.testing.assert_close(*both(launcher, "pixel_cells", *arguments), rtol=0, atol=0)


@pytest.mark.parametrize("count", [8, 1025, 70_000])
def test_points_get_exactly_the_same_cells(launcher, count):
    generator = torch.Generator().manual_seed(count)
    points, valid = REACH * torch.randn(3, count, generator=generator) / 2, torch.rand(count, generator=generator) < 0.9
    points[1, :6], valid[:6] = torch.tensor([torch.nan, -torch.inf, REACH, -REACH, REACH - 0.5, 0.5 - REACH]), True
    for mask in (valid, valid & False):
        torch.testing.assert_close(*both(launcher, "point_cells", points, mask, 5), rtol=0, atol=0)
