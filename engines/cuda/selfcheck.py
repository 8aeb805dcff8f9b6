"""Compares every kernel with its PyTorch twin on the device at hand, and remembers the verdict."""

import hashlib
import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spacecache.engines.cuda.compiler import HEAD_SIZES, NEIGHBOURHOODS, SOURCES, keep
from spacecache.engines.cuda.driver import Gpu, open_gpu
from spacecache.engines.cuda.kernels import CudaKernels, Launcher
from spacecache.engines.cuda.tiles import TILES, Tile
from spacecache.engines.errors import BackendError
from spacecache.engines.kernels import Affine, TorchKernels

# Of the largest difference from the fp32 twin, over the twin's largest value. Rounding to fp16 gives about 1e-3.
TOLERANCE = 5e-3
_CPU = torch.device("cpu")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelVerdict:
    gpu: str
    errors: dict[str, float]  # by kernel

    @property
    def failed(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= TOLERANCE]


def check_kernels(device: torch.device | str = "cuda") -> KernelVerdict:
    """Checks afresh and stores the verdict. Raises BackendError if the kernels cannot be compiled or loaded."""
    if not torch.cuda.is_available():
        raise BackendError("PyTorch finds no GPU to check the kernels on")
    index = torch.device(device).index
    gpu = open_gpu(torch.device("cuda", torch.cuda.current_device() if index is None else index))
    verdict = KernelVerdict(gpu.identity, kernel_errors(gpu))
    keep(_verdict_path(gpu), json.dumps(asdict(verdict)).encode())
    return verdict


def checked_kernels(device: torch.device) -> CudaKernels:
    """The kernels, provided that they have matched their twins on this GPU and driver, now or earlier."""
    gpu, verdict = open_gpu(device), None
    with suppress(OSError, ValueError, TypeError):
        verdict = KernelVerdict(**json.loads(_verdict_path(gpu).read_bytes()))
    if failed := (verdict or check_kernels(device)).failed:
        raise BackendError(
            f"the kernels {', '.join(failed)} do not match PyTorch on {gpu.identity}: `spacecache doctor` checks again"
        )
    return CudaKernels(gpu)


@torch.no_grad()
def kernel_errors(gpu: Launcher) -> dict[str, float]:
    """The twins run on the CPU, whose fp32 no setting of the GPU's can coarsen."""
    errors: dict[str, float] = {}
    for name, kernels, operation, arguments in _cases(gpu):
        expected = getattr(TorchKernels(), operation)(*_moved(arguments, _CPU, torch.float32))
        try:
            result = getattr(kernels, operation)(*_moved(arguments, gpu.device, torch.float16))
            result = _moved(result, _CPU, torch.float32)
        except torch.cuda.OutOfMemoryError as error:
            raise BackendError("the GPU has too little free memory to check the kernels") from error
        except Exception as error:  # PyTorch's or PyCUDA's word for a fault, after which nothing more runs here
            logger.warning("the kernel %s failed: %s", name, error)
            return errors | {name: math.inf}
        errors[name] = max(errors.get(name, 0), _difference(result, expected))
    return errors


def _difference(result: Any, expected: Any) -> float:
    if isinstance(expected, tuple):
        return max(map(_difference, result, expected))
    difference = (result - expected).abs().max() / (expected.abs().max() if expected.is_floating_point() else 1)
    return float(difference.nan_to_num(math.inf, math.inf))


class OneTile(CudaKernels):
    def __init__(self, gpu: Launcher, tile: Tile) -> None:
        super().__init__(gpu)
        self.tile = tile

    def tile_for(self, rows: int, outputs: int, depth: int, normalise: bool) -> Tile:
        return self.tile


def _cases(gpu: Launcher) -> Iterator[tuple[str, CudaKernels, str, tuple[Any, ...]]]:
    """Sizes that fill no tile, and inner dimensions longer than any pipeline."""
    generator, kernels = torch.Generator().manual_seed(0), CudaKernels(gpu)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).half()

    def index(count: int, *shape: int) -> Tensor:
        """Half of them are -1."""
        return torch.randint(-count, count, shape, generator=generator, dtype=torch.int32).clamp(min=-1)

    def affine(width: int) -> Affine:
        return Affine(1 + normal(width) / 4, normal(width) / 4)

    for tile in TILES:
        rows, narrow, wide, forced = tile.rows + 13, tile.columns - 2, tile.columns + 18, OneTile(gpu, tile)
        taps = index(50, rows, 27).index_fill(1, torch.arange(0, 27, 4), -1)
        convolution = (normal(50, 18), taps, normal(27, 18, narrow) / 16, normal(narrow), affine(narrow))
        yield tile.name, forced, "convolve", (*convolution, False, normal(rows, narrow))
        yield tile.name, forced, "linear", (normal(rows, 298), normal(wide, 298) / 16, normal(wide), None, True, None)
    for size in HEAD_SIZES:
        angle = normal(200, size // 2).float()
        tokens = (normal(141, 3, 2, size), normal(59, 4 * size), torch.stack([angle.cos(), angle.sin()], -1).half())
        yield f"attend_{size}", kernels, "attend_tokens", (*tokens, None, index(9, 200) >= 0)
        queries = torch.randperm(141, generator=generator)
        patches = queries.view(3, 47), torch.randint(200, (3, 70), generator=generator), queries.argsort()
        yield f"attend_{size}", kernels, "attend_tokens", (*tokens, patches, None)
    for size in NEIGHBOURHOODS:
        tables = index(40, 40, 27), index(90, 40, 8), index(40, 90).long(), index(8, 90).long()
        yield f"neighbours_{size}", kernels, "neighbours", (*tables, size)
    yield "finish", kernels, "finish", (normal(37, 270), affine(270), True, normal(37, 270))
    for layer_norm in (False, True):
        yield "pool", kernels, "pool", (normal(90, 108), index(90, 37, 8), affine(108), layer_norm)
    yield "rotate", kernels, "rotate", (normal(37, 3, 18), normal(37, 9, 2))

    # Tenths put many points on the faces of cells, where rounding in any other way than the twin's moves them.
    depth, rays = index(60, 41, 67) / 10, torch.randint(-300, 300, (3, 41 + 67), generator=generator).float()
    yield "pixel_cells", kernels, "pixel_cells", (depth, rays, torch.tensor([3.0, 0, 14]), 5)
    yield "point_cells", kernels, "point_cells", (15_000 * normal(3, 2500).float(), index(9, 2500) >= 0, 5)
    # A flat wall and a rough one, with a step between them and some holes.
    v, u = torch.arange(41.0)[:, None], torch.arange(67.0)
    depth = torch.where(u < 40, 1 / (0.5 + v / 200 + u / 300), 3 + normal(41, 67).float() / 20) * (normal(41, 67) < 2)
    camera = torch.tensor([60, -70, 30.5, 22])
    yield "depth_normals", kernels, "depth_normals", (torch.arange(-1, 41 * 67, 9), depth, camera, 2)


def _moved(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Halves become `dtype`."""
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.dtype == torch.float16 else None)
    if isinstance(value, tuple):
        parts = [_moved(part, device, dtype) for part in value]
        return Affine(*parts) if isinstance(value, Affine) else tuple(parts)
    return value


def _verdict_path(gpu: Gpu) -> Path:
    """A verdict holds for one cubin, one version of the launch code, and one GPU and driver."""
    launch_code = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.py")))
    return gpu.cubin_path.with_suffix(f".{hashlib.sha256(gpu.identity.encode() + launch_code).hexdigest()[:8]}.json")
