"""The plain network on a shifted lattice. Its agreement with itself unshifted is the floor for any other method's."""

from dataclasses import replace

import torch

from spacecache.engines.cells import morton
from spacecache.runtime.geometry.pyramid import Pyramid
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.model.forward import Forward, Output
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.work import Work
from spacecache.runtime.segmenter import Segmenter

# Voxels along each axis. It is odd, so the voxels stay as they are and every coarser level is cut elsewhere.
SHIFT = 5


class ShiftedLattice(Segmenter):
    """`off`, with the same voxels and input features pooled into other tokens."""

    def __init__(self, model: Model, device: str = "auto", backend: str = "auto") -> None:
        super().__init__(model, "off", device, backend)

    def compute(self, scan: Scan, work: Work) -> Output:
        cells = scan.pyramid.coord + SHIFT
        cells -= cells.amin(0) & -(1 << scan.levels - 1)
        codes, order = morton(cells.T).sort()
        pyramid = Pyramid(codes, cells[order], scan.levels, self.backend)
        output = Forward(self.network, self.backend, pyramid, scan.features()[order], scan.coord[order])()
        return replace(output, logits=torch.empty_like(output.logits).index_copy_(0, order, output.logits))
