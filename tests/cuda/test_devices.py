"""Whole frames on a pretended GPU, where mixing its tensors with the host's fails as it does on a real one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import INDOOR, OUTDOOR, from_above, lidar_frame, random_model
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from spacecache import Frame, Segmenter
from spacecache.engines.backend import Backend
from spacecache.engines.cuda.graphs import GraphReplay
from spacecache.engines.cuda.kernels import CudaKernels
from spacecache.engines.kernels import TorchKernels
from spacecache.runtime import segmenter
from spacecache.runtime.model.model import Model

# No machine has it, so the tables that are kept for each device cannot reach a test on a real GPU.
GPU = torch.device("cuda", 99)
ANSWERS = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "mv", "dot", "linear", "einsum"}


def on_gpu(x):
    return hasattr(x.untyped_storage(), "on_gpu")


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class PretendedGpu(TorchFunctionMode):
    """Runs everything on the CPU, and marks the storage that would be on the GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        given = tensors((args, kwargs))
        is_there = any(map(on_gpu, given))
        if is_there and func in ANSWERS:
            return ANSWERS[func]
        if name in ("to", "cpu"):
            return self.move(args[0], *(["cpu"] if name == "cpu" else args[1:]), **kwargs)
        if is_there:
            assert name not in ("numpy", "__array__"), "NumPy cannot read a GPU's tensor"
            assert name == "copy_" or all(on_gpu(x) or not x.ndim for x in given), f"{name} mixes devices"
            assert name not in PRODUCTS or given[0].is_floating_point(), "CUDA has no integer products"
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            is_there, kwargs["device"] = kwargs["device"] == GPU, "cpu"
        result = func(*args, **kwargs)
        if is_there and name != "copy_":
            for x in tensors(result):
                x.untyped_storage().on_gpu = True
        return result

    def move(self, x, *targets, **options):
        is_there, dtype = on_gpu(x), x.dtype
        for target in (*targets, options.get("device"), options.get("dtype")):
            if isinstance(target, Tensor):
                is_there, dtype = on_gpu(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif target is not None:
                is_there = target == GPU
        moved = x.to(dtype, copy=is_there != on_gpu(x))
        if is_there:
            moved.untyped_storage().on_gpu = True
        return moved


class PretendedLauncher:
    device, processors = GPU, 2

    def __init__(self, emulator):
        self.emulator = emulator

    def launch(self, name, blocks, threads, *arguments):
        assert all(map(on_gpu, tensors(arguments))), f"{name} is given a host address"
        self.emulator.launch(name, blocks, threads, *arguments)


def test_the_pretence_fails_where_a_gpu_would():
    with PretendedGpu():
        there, here = torch.ones(3, device=GPU), torch.ones(3)
        assert (there[1:] * 2).device == GPU and (here.to(GPU) + there).cpu().numpy().tolist() == [2, 2, 2]
        for mistake in (lambda: torch.cat([there, here]), there.numpy, lambda: there.long() @ there.long()):
            with pytest.raises(AssertionError):
                mistake()


def depth_frames():
    """A box that moves, a frame that the cache answers, and a cloud, which takes other normals."""
    frames = [from_above(time, box=(x, 0)) for time, x in ((0, 0), (0.03, 0.04), (0.4, 0.16))]
    camera = frames[-1].sensor
    points, color = camera.sample(2).reshape(-1, 3), camera.color[::2, ::2].reshape(-1, 3)
    return [*frames, Frame.from_points(points, frames[-1].pose, 0.8, color=color)]


def lidar_frames():
    frames = [lidar_frame(0), lidar_frame(0.4, x=0.3, yaw=0.1)]
    return [Frame.from_points(f.sensor.points[:600], f.pose, f.timestamp, intensity=np.ones(600)) for f in frames]


@pytest.mark.parametrize(
    ("family", "indoors", "reuse", "has_map", "emulated"),
    [
        ("litept", True, "regions", True, True),
        ("litept", True, "paper", False, False),
        ("utonia", True, "context", False, False),
        ("litept", False, "context", True, True),
        ("litept", False, "regions", False, False),
    ],
)
def test_frames_keep_to_their_device(request, monkeypatch, family, indoors, reuse, has_map, emulated):
    model = random_model(family, replace(INDOOR, grid_size=0.04) if indoors else OUTDOOR, patch_size=64)
    if family == "utonia":
        network = replace(model.spec.network, rope_input="coord", orders=("z-trans", "hilbert"))
        model = Model(replace(model.spec, network=network), model.network)
        model.network.spec = network
    frames = depth_frames() if indoors else lidar_frames()
    on_cpu = Segmenter(model, reuse, device="cpu", map=has_map)
    expected = [on_cpu(frame) for frame in frames]
    kernels = CudaKernels(PretendedLauncher(request.getfixturevalue("emulator"))) if emulated else TorchKernels()
    backend = Backend("cuda", GPU, torch.float16, kernels, GraphReplay(lambda function: function))
    monkeypatch.setattr(segmenter, "deploy", lambda *_: (model.network.bound_to(backend), backend))
    with PretendedGpu():
        pretended = Segmenter(model, reuse, map=has_map)
        for frame, result in zip(frames, expected, strict=True):
            assert (pretended(frame).labels == result.labels).mean() > 0.97
        if has_map:
            surface = on_cpu.scene.surface().points
            assert len(pretended.scene.surface().points) == len(surface)
            assert pretended.scene.query(surface[:5]).occupied.all()
