"""A loaded model: its description and its network."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spacecache.engines.backend import Backend, choose_backend
from spacecache.engines.cells import GRID_BITS, morton
from spacecache.engines.errors import InputError
from spacecache.runtime.geometry.pyramid import Pyramid
from spacecache.runtime.model.forward import Forward
from spacecache.runtime.model.network import Network
from spacecache.runtime.model.spec import ModelSpec


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    spec: ModelSpec
    network: Network
    # The last backend that `logits` was given, with its copy of the network: recordings and packed weights go by it.
    _bound: dict[Backend, Network] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"Model({self.spec.name!r}, {len(self.class_names)} classes)"

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.spec.class_names

    @torch.no_grad()
    def logits(
        self,
        grid_coord: ArrayLike | Tensor,
        feat: ArrayLike | Tensor,
        coord: ArrayLike | Tensor | None = None,
        backend: Backend | None = None,
    ) -> Tensor:
        """(N, classes) float32 in input order, for one cloud that is already preprocessed; by default on the CPU.

        `grid_coord` (N, 3) holds distinct voxels from 0 up. `coord` (N, 3) is needed by models whose RoPE takes it.
        """
        (backend, network), spec = self._on(backend), self.spec.network
        cells = _checked("grid_coord", grid_coord, 3, None, backend)
        features = _checked("feat", feat, spec.in_channels, len(cells), backend)
        if coord is None and spec.rope_input == "coord":
            raise InputError(f"{self.spec.name} needs coord, the scaled and centred positions of the voxels")
        position = None if coord is None else _checked("coord", coord, 3, len(cells), backend)
        if not len(cells):
            return features.new_zeros(0, spec.classes)
        if cells.min() < 0 or cells.max() >= 1 << GRID_BITS or (cells != cells.floor()).any():
            raise InputError(f"grid_coord must hold whole numbers from 0 to {(1 << GRID_BITS) - 1}")
        codes, order = morton(cells.int().T).sort()
        if (codes[1:] == codes[:-1]).any():
            raise InputError("grid_coord holds a voxel twice: keep one point of each voxel")
        pyramid = Pyramid(codes, cells.int()[order], len(spec.encoder), backend)
        position = None if position is None else position[order]
        logits = Forward(network, backend, pyramid, features[order], position)().logits.float()
        return torch.empty_like(logits).index_copy_(0, order, logits)

    def _on(self, backend: Backend | None) -> tuple[Backend, Network]:
        if backend is None:
            backend = choose_backend("cpu")
            return backend, self.network.bound_to(backend)
        if backend not in self._bound:
            self._bound.clear()
            self._bound[backend] = self.network.bound_to(backend)
        return backend, self._bound[backend]


def _checked(name: str, values: ArrayLike | Tensor, width: int, rows: int | None, backend: Backend) -> Tensor:
    tensor = values.float() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float32))
    if tensor.ndim != 2 or tensor.shape[1] != width or rows not in (None, len(tensor)):
        raise InputError(
            f"{name} must have the shape ({'N' if rows is None else rows}, {width}), not {tuple(tensor.shape)}"
        )
    if not tensor.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity")
    return tensor.to(backend.device)
