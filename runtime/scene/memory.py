"""The one store of what has been seen where: class scores for the cells of every level of the world lattice."""

import torch
from torch import Tensor

from spacecache.engines.backend import Backend
from spacecache.runtime.cache.keys import Places
from spacecache.runtime.cache.table import KeyTable
from spacecache.runtime.scene.belief import CLASSES, WEIGHT, Belief, Observation, faded, merged

# A cell's time in the table is when the network last labelled it, counted from 0. A map's other cells get these times,
# so that they read as never seen, and make way for labelled cells when the table is full.
UNLABELLED, FREE = -1e12, -2e12


class CellTable(KeyTable):
    """With `counts`, `evicted` is the number of occupied cells that it has had no room for."""

    def __init__(self, capacity: int, device: torch.device, counts: bool) -> None:
        super().__init__(capacity, device)
        self.evicted = torch.zeros((), dtype=torch.int64, device=device) if counts else None

    def _claimed(self, is_new: Tensor, has_room: Tensor, displaced: Tensor, now: Tensor) -> None:
        if self.evicted is not None:
            self.evicted.add_((is_new & torch.where(has_room, displaced > FREE, now > UNLABELLED)).sum())


class SceneMemory:
    """When it is full, a new cell displaces one that was computed long ago."""

    def __init__(self, classes: int, cells: int, backend: Backend, is_map: bool = False) -> None:
        self.backend = backend
        self.table = CellTable(cells, backend.device, counts=is_map)
        # A row holds a cell's mean class probabilities and colour, and the weight of the evidence behind them.
        self.rows = torch.zeros(self.table.rows, classes - CLASSES.stop, dtype=torch.float16, device=backend.device)

    def clear(self) -> None:
        self.table.clear()

    def recall(self, places: Places) -> Belief:
        return Belief(places, *self.backend.replay(self._recall, [places.keys], options=[places.now]))

    def commit(self, belief: Belief, observation: Observation, replace: bool) -> None:
        """Averages the observation into its cells, or with `replace` puts it in the place of what they held."""
        cells, sums = observation.by_cell(belief)
        rows = [belief.places.keys.index_select(0, cells), belief.rows.index_select(0, cells), sums]
        self.backend.replay(self._commit, rows, options=[belief.places.now, replace])

    def read(self, slots: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        """The slots' rows, with their weights faded, and their ages."""
        rows, age = self.rows.index_select(0, slots).float(), (now - self.table.written.index_select(0, slots)).float()
        rows[:, WEIGHT] *= faded(age)
        return rows, age

    def _recall(self, keys: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
        return self.read(self.table.find(keys), now)

    def _commit(self, keys: Tensor, old: Tensor, sums: Tensor, now: Tensor, replace: bool) -> tuple[()]:
        rows = merged(old, sums, replace)
        slots = self.table.claim(torch.where(rows.sum(1).isfinite(), keys, -1), now)
        self.rows.index_copy_(0, slots, rows.half())[0].zero_()
        return ()
