"""Padding, buckets and static buffers, with the strict stand-in for a CUDA graph."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from made_up import from_above, random_model
from oracles import oracle_case, oracle_error, oracle_model
from padded_replay import NotCapturableError, Recording, padded_backend

from spacecache import Segmenter
from spacecache.engines.backend import Backend
from spacecache.engines.cuda.graphs import GraphReplay, ladder, round_up
from spacecache.engines.indexing import take


class Counting:
    def __init__(self):
        self.recordings = 0

    def __call__(self, function):
        self.recordings += 1
        return Recording(function)


class Tally:
    def __init__(self):
        self.total, self.calls = torch.zeros(2), torch.zeros((), dtype=torch.int64)

    def add(self, index, weight, absent, table, gain, power):
        assert absent is None
        picked = take(table, index) * gain
        self.total += picked.sum(0) + table.sum(0) + weight.sum()
        self.calls += 1
        return picked**power, index + (index < 0).sum() - len(index)


def test_each_call_runs_once_and_padding_changes_nothing():
    replay, direct, replayed = padded_backend().replay, Tally(), Tally()
    generator = torch.Generator().manual_seed(0)
    for count, length in [(40, 9), (40, 9), (33, 3), (0, 1), (700, 200), (64, 5), (3000, 5), (65, 900), (34, 2)] * 2:
        index, weight = torch.randint(length, (count,), generator=generator), torch.ones(count)
        table, gain = torch.randint(9, (2, length), generator=generator).float().T, torch.tensor(float(length % 4))
        expected = direct.add(index, weight, None, table, gain, 2)
        results = replay(replayed.add, [index, weight, None], [table], [gain, 2])
        assert all(map(torch.equal, results, expected))
        assert torch.equal(replayed.total, direct.total) and replayed.calls == direct.calls


def double(x, *_):
    return (2 * x,)


@pytest.mark.parametrize(("costly", "most"), [(True, 24), (False, 4)])
def test_nothing_is_recorded_after_the_first_call(costly, most):
    recorder = Counting()
    replay = GraphReplay(recorder)
    replay(double, [torch.ones(5000)], [torch.ones(500)], costly=costly)
    first = recorder.recordings
    for count in (1, 77, 4000, 10_000):
        assert replay(double, [torch.ones(count)], [torch.ones(count // 10)])[0].sum() == 2 * count
    assert recorder.recordings == first <= most


def test_a_step_that_outgrows_its_buffers_records_one_bucket_at_a_time():
    recorder = Counting()
    replay = GraphReplay(recorder)
    replay(double, [torch.ones(100)], costly=True)
    for count, added in [(5000, 0), (5000, 1), (5001, 0), (70, 1), (9000, 1)]:
        before = recorder.recordings
        assert replay(double, [torch.ones(count)], costly=True)[0].sum() == 2 * count
        assert recorder.recordings - before == added


def test_a_stream_that_starts_close_to_a_surface_records_nothing_as_it_backs_away(monkeypatch):
    recorder, counts, voxels = Counting(), [], []
    backend = Backend("padded", replay=GraphReplay(recorder))
    monkeypatch.setattr("spacecache.runtime.model.deploy.choose_backend", lambda *_: backend)
    segmenter = Segmenter(random_model(), "off")
    for height in (0.9, 0.5, 0):
        voxels.append(segmenter(from_above(0, box=(0, 0), size=9, height=height)).stages[0].tokens)
        counts.append(recorder.recordings)
    assert voxels[2] > 5 * voxels[0] and counts[0] == counts[2]


def test_a_new_kind_of_call_starts_with_the_rows_already_seen():
    recorder = Counting()
    replay = GraphReplay(recorder)
    replay(double, [torch.ones(5000)], [None])
    replay(double, [torch.ones(10)], [torch.ones(3)])
    warm = recorder.recordings
    replay(double, [torch.ones(5000)], [torch.ones(3)])
    assert recorder.recordings == warm


def test_a_short_table_is_not_padded_to_the_rows():
    lengths = []
    padded_backend().replay(lambda x, table: lengths.append(len(table)) or (x,), [torch.ones(40_000)], [torch.ones(90)])
    assert lengths == [512]


def test_kinds_of_call_that_share_buffers_leave_each_other_clean_padding():
    def total(x, table):
        return (x * 0 + x.sum() + (0 if table is None else table.sum()),)

    replay = padded_backend().replay
    for count, table in [(30, None), (3, torch.ones(9)), (20, None), (2, torch.ones(4)), (1, None)]:
        assert replay(total, [torch.ones(count)], [table])[0][0] == count + (0 if table is None else len(table))
    assert len(replay._buffers) == 3


def test_results_outlive_calls_with_other_options():
    replay = padded_backend().replay
    for _ in range(3):
        kept = [replay(double, [torch.full((5,), option)], options=[option])[0] for option in (1, 2)]
        assert [x.tolist() for x in kept] == [[2] * 5, [4] * 5]


def test_old_recordings_are_dropped():
    replay = GraphReplay(Recording)
    for length in range(300):
        assert replay(double, [], options=[torch.ones(length)])[0].sum() == 2 * length
    assert len(replay._programs) < 100


def test_inference_mode_may_come_and_go():
    replay = padded_backend().replay
    with torch.inference_mode():
        replay(double, [torch.ones(9)])
    assert replay(double, [torch.ones(3)])[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("count", [1, 1024, 1025, 38_400, 4_000_000])
def test_ladders_are_fine_and_short(count):
    buckets = ladder(round_up(count), fine=True)
    assert count <= buckets[-1] == round_up(count) and len(buckets) <= 30
    assert all(high <= max(low + 32, 1.25 * low) for low, high in pairwise(buckets[-16:]))
    assert all(low < high <= 2 * low for low, high in pairwise(buckets))


def assign_at_indices(x):
    y = x.clone()
    y[torch.arange(2)] = 1
    return y


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * len(x.tolist()),
        lambda x: x * len(x.nonzero()),
        lambda x: x * len(x[x > 0]),
        lambda x: x * len(x.unique()),
        lambda x: x if x.any() else -x,
        lambda x: x * torch.tensor(2.0),
        lambda x: x * torch.from_numpy(np.ones(1, np.float32)),
        lambda x: x * x[[0, 1]].sum(),
        assign_at_indices,
    ],
)
def test_the_stand_in_refuses_what_a_graph_cannot_record(body):
    def step(x):
        return (body(x),)

    replay = padded_backend().replay
    with pytest.raises(NotCapturableError):
        for _ in range(2):
            replay(step, [torch.ones(4)])


def test_the_stand_in_freezes_python_values():
    gain = [1]

    def step(x):
        return (x * gain[0],)

    replay = padded_backend().replay
    for gain[0] in (1, 1, 5):
        (result,) = replay(step, [torch.ones(1)])
    assert result.item() == 1


def test_the_network_gives_the_same_logits_from_recordings(monkeypatch):
    backend, model = padded_backend(), oracle_model()
    network = model.network.bound_to(backend)
    monkeypatch.setattr(model.network, "bound_to", lambda _: network)
    for _ in range(3):
        assert oracle_error(model, oracle_case(), backend=backend) < 1e-4
