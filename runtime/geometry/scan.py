"""A frame on the device: its voxels, where they are in the world, and the network's input features."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spacecache.engines.backend import Backend
from spacecache.engines.errors import InputError
from spacecache.runtime.geometry.lattice import Placement, upright
from spacecache.runtime.geometry.normals import SAMPLE_ANGLE, cloud_normals
from spacecache.runtime.geometry.pyramid import Pyramid
from spacecache.runtime.geometry.voxels import Voxels, voxelise_depth, voxelise_points
from spacecache.runtime.model.spec import FEATURE_WIDTHS, Feature, ModelSpec
from spacecache.runtime.streams.frame import Cloud, DepthImage, Frame


class Scan:
    """Indoor models see the world lattice, so a token and a region are one cell. Others see the sensor's frame.

    Only the voxels are worked out at once: a frame that the cache answers needs no normals.
    """

    def __init__(self, frame: Frame, spec: ModelSpec, backend: Backend) -> None:
        self.frame, self.backend, self.preprocessing = frame, backend, spec.preprocessing
        require_features(frame, spec)
        self.levels, self.voxel_size = len(spec.network.encoder), spec.preprocessing.voxel_size
        self.placement = Placement.of(frame.pose, frame.up, self.voxel_size, 1 << self.levels - 1)
        self.in_world = spec.preprocessing.centred
        self._voxels = self._voxelise()

    @property
    def is_empty(self) -> bool:
        return self._voxels is None

    @property
    def voxels(self) -> Voxels:
        assert self._voxels is not None
        return self._voxels

    @property
    def pyramid(self) -> Pyramid:
        return self.voxels.pyramid

    @cached_property
    def world(self) -> Voxels:
        """The voxels on the world lattice, less `placement.base`. Its points are the network's voxels."""
        if self.in_world:
            return replace(self.voxels, source=self.pyramid[0].tokens, of_point=self.pyramid[0].tokens)
        valid = torch.ones(len(self.points), dtype=torch.bool, device=self.backend.device)
        world = voxelise_points(self._place(self.points), valid, self.levels, self.backend)
        if world is None:
            raise InputError(f"frame {self.frame.name}: every point is out of reach; points must be in metres")
        return world

    @cached_property
    def depth(self) -> Tensor:
        assert isinstance(self.frame.sensor, DepthImage)
        return self.backend.upload(self.frame.sensor.depth)

    @cached_property
    def points(self) -> Tensor:
        """(voxels, 3) float32, metres, sensor frame: the point that stands for each voxel."""
        sensor, source = self.frame.sensor, self.voxels.source
        if isinstance(sensor, Cloud):
            return self._cloud.index_select(0, source)
        return self._pixels[0]

    @cached_property
    def margin(self) -> Tensor:
        """(voxels,) metres from the border of the image; infinite in a cloud."""
        sensor, source = self.frame.sensor, self.voxels.source
        if isinstance(sensor, Cloud):
            return torch.full_like(source, torch.inf, dtype=torch.float32)
        return self._pixels[1]

    @cached_property
    def color(self) -> Tensor | None:
        """(voxels, 3) float32 in 0..1."""
        color = self.frame.sensor.color
        return None if color is None else self._of_voxels(color.reshape(-1, 3)) / 255

    @cached_property
    def coord(self) -> Tensor:
        """(voxels, 3): positions as the model was trained to see them."""
        coord = self._as_trained(self.points)
        if self.in_world:
            coord = coord @ self.floats(self.placement.rotation.T)
            low, high = coord.aminmax(dim=0)
            coord = coord - torch.cat([(low[:2] + high[:2]) / 2, low[2:]])
        return coord * self.preprocessing.scale

    def normals(self, voxels: Tensor | None = None) -> Tensor:
        """(voxels, 3), in the frame that the network sees. Given `voxels`, only those rows need be right."""
        frame, rotation = self.frame, self.placement.rotation
        if frame.normals is not None:
            to_upright = upright(frame.up)
            turn = to_upright if self.in_world else rotation.T @ to_upright
            return self._of_voxels(frame.normals.reshape(-1, 3)) @ self.floats(turn.T)
        if isinstance(frame.sensor, Cloud):
            normals = cloud_normals(self.points, self.pyramid)
        else:
            options = [self.depth, self._camera, max(1, round(SAMPLE_ANGLE * abs(frame.sensor.intrinsics[0])))]
            pixels = self.voxels.source if voxels is None else self.voxels.source.index_select(0, voxels)
            (normals,) = self.backend.replay(self.backend.kernels.depth_normals, [pixels], options=options)
            if voxels is not None:
                normals = torch.zeros_like(self.points).index_copy_(0, voxels, normals)
        return normals @ self.floats(rotation.T) if self.in_world else normals.clone()

    def features(self, voxels: Tensor | None = None) -> Tensor:
        """(voxels, in_channels) float32. Given `voxels`, only those rows need be right."""
        return torch.cat([self._feature(name, voxels) for name in self.preprocessing.features], 1)

    def floats(self, values: ArrayLike) -> Tensor:
        return self.backend.upload(np.array(values, np.float32, order="C"))

    def _feature(self, name: Feature, voxels: Tensor | None) -> Tensor:
        sensor = self.frame.sensor
        if name not in self.preprocessing.blank:
            if name == "coord":
                return self.coord
            if name == "normal":
                return self.normals(voxels)
            if name == "color" and self.color is not None:
                low, high = self.preprocessing.color_range
                return self.color * (high - low) + low
            if name == "strength" and isinstance(sensor, Cloud) and sensor.intensity is not None:
                return self._of_voxels(sensor.intensity[:, None])
        return torch.zeros(len(self.pyramid[0]), FEATURE_WIDTHS[name], device=self.backend.device)

    def _voxelise(self) -> Voxels | None:
        sensor = self.frame.sensor
        if isinstance(sensor, Cloud):
            points = self._as_trained(self._cloud)
            cells = self._place(points) if self.in_world else points.T.contiguous() / self.voxel_size
            size = self._cloud.abs().sum(1)
            return voxelise_points(cells, (size > 0) & size.isfinite(), self.levels, self.backend)
        (fx, fy, cx, cy), (height, width) = sensor.intrinsics, sensor.depth.shape
        right, down, forward = self.placement.rotation.T[:, :, None] / self.voxel_size
        rays = np.hstack([forward + down * (np.arange(height) - cy) / fy, right * (np.arange(width) - cx) / fx])
        offset, usual = self.floats(self.placement.offset), self.preprocessing.usual_tokens(0)
        return voxelise_depth(self.depth, self.floats(rays), offset, self.levels, usual, self.backend)

    @cached_property
    def _pixels(self) -> tuple[Tensor, ...]:
        return self.backend.replay(_back_project, [self.voxels.source], options=[self.depth, self._camera])

    @cached_property
    def _camera(self) -> Tensor:
        assert isinstance(self.frame.sensor, DepthImage)
        return self.floats(self.frame.sensor.intrinsics)

    @cached_property
    def _cloud(self) -> Tensor:
        assert isinstance(self.frame.sensor, Cloud)
        return self.backend.upload(self.frame.sensor.points)

    def _place(self, points: Tensor) -> Tensor:
        """(N, 3) sensor points as (3, N) voxels from the placement's base."""
        return self._transform(np.c_[self.placement.rotation / self.voxel_size, self.placement.offset], points)

    def _transform(self, matrix: np.ndarray, points: Tensor) -> Tensor:
        """(3, N) from a (3, 4) matrix. A GPU may multiply matrices in TF32, which puts far points in other voxels."""
        *axes, moved = torch.split(self.floats(matrix), 1, 1)
        for axis, values in zip(axes, points.T.contiguous(), strict=True):
            moved = torch.addcmul(moved, axis, values)
        return moved

    def _as_trained(self, points: Tensor) -> Tensor:
        box, mounting = self.preprocessing.clamp, self.frame.mounting
        if self.preprocessing.vehicle_frame and mounting is not None:
            points = self._transform(mounting[:3], points).T
        return points if box is None else points.clamp(self.floats(box[:3]), self.floats(box[3:]))

    def _of_voxels(self, values: np.ndarray) -> Tensor:
        return self.backend.upload(values).index_select(0, self.voxels.source).float()


def _back_project(pixels: Tensor, depth: Tensor, camera: Tensor) -> tuple[Tensor, Tensor]:
    """The points at flat pixel indices, and their distances from the image's border."""
    (height, width), pixels = depth.shape, pixels.clamp(min=0).int()
    v = pixels // width
    u = pixels - v * width
    inside = torch.minimum(torch.minimum(u, width - 1 - u), torch.minimum(v, height - 1 - v))
    (fx, fy, cx, cy), z = camera.unbind(), depth.flatten().index_select(0, pixels)
    return torch.stack([(u - cx) / fx * z, (v - cy) / fy * z, z], 1), inside * z / fx.abs()


def require_features(frame: Frame, spec: ModelSpec) -> None:
    sensor, preprocessing = frame.sensor, spec.preprocessing
    if isinstance(sensor, DepthImage) and not preprocessing.centred:
        raise InputError(f"{spec.name} is a LiDAR model, and this is a depth image: choose an indoor model")
    needed = set(preprocessing.features) - set(preprocessing.optional) - set(preprocessing.blank)
    if "color" in needed and sensor.color is None:
        raise InputError(f"{spec.name} needs colour, which this stream lacks: choose a model trained without it")
    if "strength" in needed and not (isinstance(sensor, Cloud) and sensor.intensity is not None):
        raise InputError(f"{spec.name} needs intensity, which this stream lacks: choose a model trained without it")
