"""Finds what has moved since the network last ran, and moves its memory with it. For depth images."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from spacecache.engines.indexing import take
from spacecache.runtime.cache.keys import AXIS_BITS
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.scene.belief import COLOR, Belief, color_distance
from spacecache.runtime.scene.memory import SceneMemory
from spacecache.runtime.streams.frame import DepthImage

# Flow is a whole number of cells of this level, and at most _REACH of them along x and y.
LEVEL, _REACH = 1, 6
# Metres by which the earlier view must have seen past a surface; the second term is the sensor's noise.
_CLEARANCE, _CLEARANCE_PER_SQUARE_METRE = 0.04, 0.005
_LEAST_CELLS, _MOST_CELLS = 6, 128
# The mean match, from 0 to 1, that a flow must reach.
_LEAST_MATCH = 0.3


class MotionTracker:
    def __init__(self, memory: SceneMemory) -> None:
        self.memory = memory
        self.clear()

    def clear(self) -> None:
        self._last: tuple[Tensor, tuple[float, ...], np.ndarray, float] | None = None

    def remember(self, belief: Belief) -> None:
        """Makes this frame the one that the next is compared with."""
        scan = belief.places.scan
        if isinstance(scan.frame.sensor, DepthImage) and scan.frame.pose is not None:
            self._last = scan.depth.clone(), scan.frame.sensor.intrinsics, scan.frame.pose.copy(), belief.places.time

    def follow(self, belief: Belief) -> Belief:
        """The belief in which the cells that something moved into hold the memory of where it came from."""
        found = self.flow(belief)
        if found is None:
            return belief
        (cells, flow), places = found, belief.places
        (rows,) = places.scan.backend.replay(
            self._fetch, [places.keys[cells], flow, belief.rows[cells]], options=[places.now]
        )
        return replace(belief, rows=belief.rows.index_copy(0, cells, rows))

    def flow(self, belief: Belief) -> tuple[Tensor, Tensor] | None:
        """The places in `places.keys` of the cells that have appeared, and by how many voxels in x and y each moved."""
        places, scan = belief.places, belief.places.scan
        if self._last is None or places.time - self._last[3] > 1 or not isinstance(scan.frame.sensor, DepthImage):
            return None
        level, top = places.world[LEVEL], places.world[-1]
        appeared = self._appeared(scan, level.of_first_voxel(scan.points)).nonzero()[:, 0]
        if len(appeared) < _LEAST_CELLS:
            return None
        cells, voxels = appeared + level.start, level.first_voxel[appeared]
        blocks, stride = top.coord[top.of_voxel[voxels]], -(-len(cells) // _MOST_CELLS)
        color = None if scan.color is None else scan.color[voxels[::stride]]
        since = scan.backend.upload(np.array([self._last[3]]))
        voters = [places.keys[cells[::stride]], color, blocks[::stride]]
        return cells, scan.backend.replay(self._vote, [blocks], voters, [since])[0]

    def _vote(self, blocks: Tensor, keys: Tensor, color: Tensor | None, voters: Tensor, since: Tensor) -> tuple[Tensor]:
        """Each voter counts for the shifts that lead back to a cell of its colour, seen the last time."""
        keys, voters, shifts = keys[:_MOST_CELLS], voters[:_MOST_CELLS], _shifts(keys.device)
        is_real = keys > 0
        slots = self.memory.table.find(((keys[:, None] - _key_shift(shifts)) * is_real[:, None]).flatten())
        match = (self.memory.table.written[slots] >= since).view(len(keys), -1).float()
        if color is not None:
            remembered = self.memory.rows[:, COLOR][slots].T.unflatten(1, match.shape)
            match *= (color_distance(remembered, color[:_MOST_CELLS].T[:, :, None]) / -0.3).exp()

        # Cells in the same or adjacent blocks are taken for one object.
        together = (((blocks[:, None] - voters).abs().amax(2) <= 1) & is_real).float()
        support = together.sum(1)
        best, choice = (together @ match).max(1)
        moved = (support >= _LEAST_CELLS) & (best > _LEAST_MATCH * support)
        return (shifts[choice] * moved[:, None],)

    def _fetch(self, keys: Tensor, flow: Tensor, own: Tensor, now: Tensor) -> tuple[Tensor]:
        shift = _key_shift(flow)
        slots = self.memory.table.find((keys - shift) * (shift != 0))
        return (torch.where(slots[:, None] > 0, self.memory.read(slots, now)[0], own),)

    def _appeared(self, scan: Scan, points: Tensor) -> Tensor:
        """Whether each point lies in space that the earlier view saw through."""
        assert self._last is not None and scan.frame.pose is not None
        depth, camera, pose, _ = self._last
        relative = scan.floats((np.linalg.inv(pose) @ scan.frame.pose)[:3])
        return scan.backend.replay(_seen_through, [points], options=[depth, relative, scan.floats(camera)])[0]


def _seen_through(points: Tensor, depth: Tensor, relative: Tensor, camera: Tensor) -> tuple[Tensor]:
    x, y, z = torch.addmm(relative[:, 3:], relative[:, :3], points.T).unbind()
    (height, width), (fx, fy, cx, cy), ahead = depth.shape, camera.unbind(), z.clamp(min=1e-3)
    u, v = (x / ahead * fx + cx).clamp(-1, width).round().int(), (y / ahead * fy + cy).clamp(-1, height).round().int()
    # The nearest of four readings around the pixel, so that the rim of a still object does not count.
    step = max(1, width // 160)
    pixel = torch.where((u >= step) & (u < width - step) & (v >= step) & (v < height - step), v * width + u, -1)
    around = torch.stack([pixel - step, pixel + step, pixel - step * width, pixel + step * width])
    nearest = take(depth.flatten(), torch.where(pixel < 0, -1, around)).amin(0)
    return ((z > 0) & (nearest > z + _CLEARANCE + _CLEARANCE_PER_SQUARE_METRE * z * z),)


def _key_shift(flow: Tensor) -> Tensor:
    return flow[:, 0] * (1 << 2 * AXIS_BITS) + flow[:, 1] * (1 << AXIS_BITS)


@cache
def _shifts(device: torch.device) -> Tensor:
    """(S, 2) in voxels, shortest first, so that it wins a tie."""
    cells = sorted(product(range(-_REACH, _REACH + 1), repeat=2), key=lambda xy: xy[0] ** 2 + xy[1] ** 2)
    return torch.tensor(cells[1:], device=device) << LEVEL
