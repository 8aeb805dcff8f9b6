from itertools import product

import numpy as np
import pytest
import torch

from spacecache.engines.backend import Backend
from spacecache.engines.cells import REACH, morton
from spacecache.engines.cpu import CpuKernels
from spacecache.engines.indexing import positions, run_starts, stable_sort
from spacecache.engines.kernels import TorchKernels
from spacecache.runtime.geometry.curves import hilbert, swap_xy
from spacecache.runtime.geometry.lattice import upright
from spacecache.runtime.geometry.patches import cut_patches
from spacecache.runtime.geometry.voxels import voxelise_points


def random_voxels(seed, count, spread=14):
    points = torch.randn(3, count, generator=torch.Generator().manual_seed(seed)) * spread / 3
    valid = torch.arange(count) % 7 != 6
    return points, valid, voxelise_points(points, valid, 5, Backend())


def test_published_codes():
    code = morton(torch.tensor([[5], [9], [3]]))
    assert (code.item(), hilbert(code, 4).item(), hilbert(code, 5).item()) == (1295, 2011, 1001)
    assert swap_xy(code) == morton(torch.tensor([[9], [5], [3]]))


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_the_hilbert_curve_visits_every_cell_by_unit_steps(depth):
    cells = torch.tensor(list(product(range(2**depth), repeat=3)))
    codes, order = hilbert(morton(cells.T), depth).sort()
    assert codes.tolist() == list(range(8**depth))
    assert (cells[order].diff(dim=0).abs().sum(1) == 1).all()


@pytest.mark.parametrize("largest", [5, 2**62])
def test_sorting_is_stable(largest):
    keys = torch.randint(largest, (1000,), generator=torch.Generator().manual_seed(0))
    assert stable_sort(keys)[1].tolist() == sorted(range(1000), key=keys.tolist().__getitem__)


def test_positions_as_a_gpu_finds_them(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    masks = [torch.rand(size, generator=generator) < share for size, share in ((5, 0), (90, 0.3), (1, 1), (40, 1))]
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert [found.tolist() for found in positions(masks)] == [mask.nonzero()[:, 0].tolist() for mask in masks]


@pytest.mark.parametrize("is_cpu", [True, False])
def test_runs_start_where_their_number_first_stands(is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    assert run_starts(torch.tensor([-1, -1, 0, 1, 1, 2]), 0, 3).tolist() == [2, 3, 5]
    assert run_starts(torch.tensor([4, 4, 5]), 4, 6).tolist() == [0, 2]


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 2), (2, 50), (3, 900)])
def test_levels_and_neighbours_equal_brute_force(seed, count):
    points, valid, voxels = random_voxels(seed, count)
    cells = points.floor().int().T
    assert (voxels.of_point[~valid] == -1).all() and (voxels.corner % 16 == 0).all()
    assert voxels.of_point[voxels.source].tolist() == list(range(len(voxels.source)))
    for level in voxels.pyramid:
        held = level.coord[level.of_voxel[voxels.of_point[valid]]] + (voxels.corner >> level.number)
        assert torch.equal(held, cells[valid] >> level.number)
        row = {tuple(cell): number for number, cell in enumerate(level.coord.tolist())}
        assert len(row) == len(level)
        for size in (3, 5):
            offsets = list(product(range(-(size // 2), size // 2 + 1), repeat=3))
            expected = [[row.get((x + i, y + j, z + k), -1) for i, j, k in offsets] for x, y, z in row]
            assert level.neighbours(level.tokens, size).tolist() == expected


def test_points_out_of_reach_get_no_voxel():
    points = torch.tensor([[0.5, REACH + 10, 1 - REACH, REACH - 1], [0, 0, 0, 0], [0, 0, 0, 0]])
    everything = torch.ones(4, dtype=torch.bool)
    assert voxelise_points(points, everything, 5, Backend()).of_point.tolist() == [1, -1, 0, 2]
    assert voxelise_points(points, ~everything, 5, Backend()) is None


@pytest.mark.parametrize("kernels", [TorchKernels(), CpuKernels()], ids=lambda kernels: kernels.name)
@pytest.mark.parametrize(("size", "by_pairs"), [(3, True), (3, False), (5, False)])
def test_sparse_convolution_equals_a_dense_one(kernels, size, by_pairs, monkeypatch):
    monkeypatch.setattr("spacecache.engines.cpu._SPARSE_WORK", 0 if by_pairs else 1e9)
    pyramid = random_voxels(4, 3000, spread=8)[2].pyramid
    level = pyramid[0]
    x, weight, bias = torch.randn(len(level), 40), torch.randn(size**3, 40, 56), torch.randn(56)
    dense = torch.zeros(40, *(level.coord.amax(0) + 1).tolist())
    dense[(slice(None), *level.coord.T)] = x.T
    kernel = weight.view(size, size, size, 40, 56).permute(4, 3, 0, 1, 2)
    expected = torch.nn.functional.conv3d(dense, kernel, bias, padding="same")[(slice(None), *level.coord.T)].T
    taps = kernels.index_taps(level.neighbours(level.tokens, size))
    torch.testing.assert_close(kernels.convolve(x, taps, weight, bias, None, False, None), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("tokens", "queries"), [(1025, 1), (1025, 1023), (1025, 1024), (1025, 1025), (3000, 700)])
def test_each_query_attends_to_its_own_patch(tokens, queries):
    codes = torch.randperm(tokens, generator=torch.Generator().manual_seed(tokens))
    patches = cut_patches(codes, queries, 1024)
    assert patches.queries.flatten()[patches.restore].tolist() == list(range(queries))
    first = (codes[:queries] // 1024 * 1024).clamp(max=tokens - 1024)
    seen = codes[patches.keys][patches.restore // patches.queries.shape[1]]
    assert torch.equal(seen, first[:, None] + torch.arange(1024))


@pytest.mark.parametrize("up", [(0, 0, 1), (0, 0, -1), (0, 1, 0), (-0.009, 0.904, 0.427), (1e-4, 0, -1)])
def test_any_up_direction_is_turned_to_z(up):
    up = np.array(up) / np.linalg.norm(up)
    rotation = upright(up)
    np.testing.assert_allclose(rotation @ up, [0, 0, 1], atol=1e-6)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-6)
    assert np.linalg.det(rotation) > 0
