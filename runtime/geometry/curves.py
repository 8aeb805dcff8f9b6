"""Space-filling curves over integer grids of at most 16 bits an axis."""

from functools import cache

import torch
from torch import Tensor

from spacecache.engines.cells import GRID_BITS

_Z_BITS = int("001" * GRID_BITS, 2)


def swap_xy(codes: Tensor) -> Tensor:
    return (codes & _Z_BITS) | ((codes & (_Z_BITS << 1)) << 1) | ((codes & (_Z_BITS << 2)) >> 1)


@cache
def _hilbert_machine(device: torch.device) -> tuple[Tensor, Tensor]:
    """Skilling's transform as two tables over 8 * state + octant: the digit, and 8 * the next state.

    A state is what the higher bits have done to all lower octants, and the Gray code's running parity.
    """
    states = [(tuple(range(8)), 0)]
    digits, successors = [], []
    for turn, parity in states:  # grows as states are discovered
        for octant in range(8):
            lower, running, digit = turn, parity, 0
            for axis in (4, 2, 1):
                if turn[octant] & axis:
                    lower, running = tuple(o ^ 4 for o in lower), running ^ 1
                else:
                    lower = tuple(o ^ (4 | axis) if bool(o & 4) != bool(o & axis) else o for o in lower)
                digit = digit * 2 + running
            if (lower, running) not in states:
                states.append((lower, running))
            digits.append(digit)
            successors.append(8 * states.index((lower, running)))
    return torch.tensor(digits, device=device), torch.tensor(successors, device=device)


def hilbert(codes: Tensor, depth: int) -> Tensor:
    """Hilbert codes over `depth` bits an axis, from Morton codes."""
    digits, successors = _hilbert_machine(codes.device)
    state = result = torch.zeros_like(codes)
    for shift in range(3 * depth - 3, -1, -3):
        entry = state + ((codes >> shift) & 7)
        result, state = digits.index_select(0, entry).add_(result, alpha=8), successors.index_select(0, entry)
    return result


def curve_codes(codes: Tensor, order: str, depth: int) -> Tensor:
    """Morton codes as those of a named order: z, z-trans, hilbert or hilbert-trans."""
    if order.endswith("-trans"):
        codes = swap_xy(codes)
    return hilbert(codes, depth) if order.startswith("hilbert") else codes
