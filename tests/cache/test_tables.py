import pytest
import torch

from spacecache.engines.backend import Backend
from spacecache.runtime.cache.features import FeatureCache
from spacecache.runtime.cache.keys import AXIS_BITS, coarsen, pack, unpack
from spacecache.runtime.cache.table import WAYS, KeyTable, scatter


def at(seconds):
    return torch.tensor([seconds], dtype=torch.float64)


@pytest.mark.parametrize("capacity", [8, 64, 4096])
def test_the_table_equals_dictionaries_that_drop_their_oldest(capacity):
    generator, table = torch.Generator().manual_seed(capacity), KeyTable(capacity, torch.device("cpu"))
    everything = torch.arange(-1, 300) * 1_000_003
    home = dict(zip(everything.tolist(), (scatter(everything) * table.sets >> 31).tolist(), strict=True))
    written = {}
    for step in range(40):
        keys = everything[torch.randperm(len(everything), generator=generator)[:step]]
        slots = table.claim(keys, at(step))
        assert torch.equal(table.find(keys), slots) and not slots[keys <= 0].any()
        written.update((key, step) for key in keys.tolist() if key > 0)
        found = {key for key, slot in zip(home, table.find(everything).tolist(), strict=True) if slot}
        for number in set(home.values()):
            kept = sorted(written[key] for key in found if home[key] == number)
            assert kept == sorted(time for key, time in written.items() if home[key] == number)[-WAYS:]
        written = {key: written[key] for key in found}


def test_keys_never_alias_and_negative_coordinates_floor():
    limit = 1 << AXIS_BITS - 1
    values = torch.tensor([-limit + 16, -17, -16, -1, 0, 15, 16, limit - 1])
    voxels = torch.cartesian_prod(values, values, values)
    for level in range(5):
        keys = coarsen(pack(voxels), level)
        corners, levels = unpack(keys)
        assert torch.equal(corners, voxels >> level << level) and (levels == level).all() and (keys > 0).all()


def test_entries_are_averaged_by_region_expire_and_are_not_stored_unless_finite():
    cache = FeatureCache({0: (1, 1, 0), 2: (0, 0, 1)}, {0: 64, 2: 16}, 2.0, 3, Backend())
    keys, values = torch.tensor([7, 9, 7, -1, 11]), torch.tensor([[1.0], [5], [3], [8], [torch.nan]])
    coarse = coarsen(torch.tensor([8, 12]), 2)
    parts = [[values, -values], [], [None, None, torch.tensor([[4.0], [6]])]]
    cache.commit({0: keys, 2: coarse}, parts, at(0), shared_keys=True)
    wanted = {0: torch.tensor([7, 9, 11]), 2: coarse}
    rows, ages = cache.lookup(wanted, at(0.5))
    hits = cache.gather(0, torch.arange(2), rows[0])
    assert (*(part.tolist() for part in hits.outputs), rows[0][2]) == ([[2], [5]], [[-2], [-5]], 0)
    assert cache.gather(2, torch.arange(2), rows[2]).context.tolist() == [[4], [6]] and (ages[2] == 0.5).all()
    cache.due[cache.table.find(torch.tensor([9]))] = 1
    assert (cache.lookup({0: torch.tensor([7, 9])}, at(1))[0][0] > 0).tolist() == [True, False]
    assert not any(found.any() for found in cache.lookup(wanted, at(2))[0].values())
