import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_models import tiny_frames, tiny_model

from spacecache.calib.compare import grid
from spacecache.calib.compare.agreement import (
    prototypes,
    reuse_agreement,
    solve_temperature,
    study_overlap,
    summarise_overlap,
)
from spacecache.calib.compare.figures import Ranking
from spacecache.calib.compare.motion import DYNAMIC, NEITHER, STATIC, MotionSorter
from spacecache.calib.compare.probe import Probe
from spacecache.calib.compare.truth import Truth
from spacecache.engines.errors import InputError
from spacecache.runtime.cache.settings import ReuseSettings
from spacecache.runtime.model.presets import PRESETS
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.classes import SCANNET
from spacecache.runtime.streams.frame import NO_LABEL, Frame
from spacecache.runtime.streams.rooms import room_stream


def study(frames):
    sums = study_overlap(Probe(tiny_model(), "off"), frames, Truth(SCANNET, room_stream(1)))
    return {(row["stage"], row["age"]): row for row in summarise_overlap([sums], is_labelled=True)}


def cells(frame, stage):
    world = frame.sensor.sample() @ frame.pose[:3, :3].T + frame.pose[:3, 3]
    return list(map(tuple, np.floor(world[frame.sensor.valid] / (0.05 * 2**stage)).astype(int).tolist()))


def test_overlap_and_token_accuracy_against_sets_of_cells():
    frames, segmenter = tiny_frames(), Segmenter(tiny_model(), "off")
    # Every other row's truth is the prediction, so that the accuracy is far from 0 and from 100.
    frames = [replace(f, labels=np.where(np.indices(f.shape)[0] % 2, f.labels, segmenter(f).labels)) for f in frames]
    rows = study(frames)
    assert set(rows) == {(stage, 1) for stage in range(5)} | {(2, 2), (3, 2), (4, 2)}
    for (stage, age), row in rows.items():
        tokens = overlapping = 0
        verdicts = []
        for before, frame in zip(frames, frames[age:], strict=False):
            earlier, now, valid = set(cells(before, stage)), cells(frame, stage), frame.sensor.valid
            tokens, overlapping = tokens + len(set(now)), overlapping + len(set(now) & earlier)
            points = zip(now, frame.labels[valid], segmenter(frame).labels[valid], strict=True)
            verdicts += [true == label for cell, true, label in points if cell in earlier and true != NO_LABEL]
        assert row["overlap"] == pytest.approx(100 * overlapping / tokens, abs=0.3)
        assert row["token_accuracy"] == pytest.approx(100 * np.mean(verdicts), abs=0.3)
    assert 0 < rows[0, 1]["reuse_agreement"] < 100


def test_a_repeated_frame_overlaps_and_agrees_entirely():
    row = study(tiny_frames()[:1] * 2)[0, 1]
    assert (row["overlap"], row["reuse_agreement"]) == (100, pytest.approx(100))


def test_prototypes_need_twenty_pure_tokens():
    counts = torch.tensor([[2, 0, 0]] * 20 + [[0, 1, 0]] * 19 + [[1, 1, 0]] * 5 + [[0, 0, 0]] * 30)
    features = torch.tensor([[3.0, 0]] * 10 + [[0.0, 4]] * 10 + [[-9.0, 1]] * 54)
    torch.testing.assert_close(prototypes(features, counts), torch.tensor([[0.6, 0.8]]))


def test_agreement_and_its_temperature():
    a, b = torch.tensor([[0.8, 0.2], [1, 0]]).log(), torch.tensor([[0.3, 0.7], [0, 1]]).log()
    assert reuse_agreement(a, b, 1).tolist() == pytest.approx([0.5, 0])
    p = 1 / (1 + math.exp(-0.6 / solve_temperature([torch.tensor([[0.9, 0.3]])])))
    assert -p * math.log2(p) - (1 - p) * math.log2(1 - p) == pytest.approx(0.5, abs=1e-3)


def test_static_and_dynamic_regions():
    probe, tracker = Probe(tiny_model(), "off"), MotionSorter(SCANNET, 3)
    points = np.arange(1, 7)[:, None] * [1.0, 0, 0] + 0.1

    def sort(names, moving=None):
        frame = Frame.from_points(points[: len(names)], np.eye(4), color=np.ones((len(names), 3)))
        probe(frame)
        labels = np.array([SCANNET.index(name) if name else NO_LABEL for name in names], np.uint8)
        return tracker.sort(probe.inspect(), labels, moving).tolist()

    assert sort(["wall", "chair", "floor", "wall", ""]) == [NEITHER] * 5
    now = ["wall", "floor", "chair", "door", "wall", "wall"]
    assert sort(now) == [STATIC, DYNAMIC, DYNAMIC, NEITHER, NEITHER, NEITHER]
    assert sort(now, np.arange(6) == 2) == [STATIC, STATIC, DYNAMIC, STATIC, STATIC, STATIC]


@pytest.mark.parametrize("rate", [2, 30])
def test_the_ablations_lifetime_is_in_frames(rate, caplog):
    model, frame = tiny_model(), tiny_frames()[0]
    candidate = next(c for c in grid.lifetime_ablation(model.spec, quick=True) if c.setting == "L=8 confidence=0")
    segmenter = Segmenter(model, candidate.reuse)
    stages = [segmenter(replace(frame, timestamp=number / rate)).stages[3] for number in range(9)]
    assert sum(stage.computed for stage in stages[1:]) == stages[0].tokens
    assert not caplog.records


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_has_a_sweep_with_its_default(preset):
    spec, methods = PRESETS[preset].spec, grid.parse_methods(list(grid.METHODS))
    quick, full = (grid.sweep_candidates(spec, methods, quick) for quick in (True, False))
    assert [candidate.method for candidate in quick] == list(grid.METHODS)
    assert len({(candidate.method, candidate.setting) for candidate in full}) == len(full)
    assert Counter(candidate.method for candidate in full)["regions"] > 2
    for candidates in (quick, full, grid.sweep_candidates(spec, {}, quick=False)):
        assert candidates[0].method == "off"
        assert sum(candidate.reuse.resolve(spec) == ReuseSettings().resolve(spec) for candidate in candidates) == 1


def test_methods_as_users_type_them():
    expected = {"tome": [0.1, 0.2], "algm": [], "every-nth": [4]}
    assert grid.parse_methods(["ToMe=0.1,0.2,algm", "every-nth=4"]) == expected
    assert grid.parse_methods(["tome", "0.1", "0.2,", "algm", "every-nth", "4"]) == expected
    wrong = {"tomee": "no method", "0.1": "must follow", "off=1": "must follow", "tome=0.6": "0 to 0.5"}
    for words, message in (
        wrong | {"gitmerge3d=nan": "0 to 0.99", "every-nth=2.5": "whole", "paper=7": "0 to 1"}
    ).items():
        with pytest.raises(InputError, match=message):
            grid.sweep_candidates(tiny_model().spec, grid.parse_methods([words]), quick=False)


@pytest.mark.parametrize(("against", "score", "plain"), [("labels", "miou", 70), ("off", "agreement", 100)])
def test_the_cheapest_setting_within_a_drop(against, score, plain):
    points = [("off", plain, 10), ("off-shifted", 70, 10), ("tome", 69.5, 9), ("tome", 69, 8), ("tome", 68.5, 5)]
    rows = [{"method": m, score: s, "gflops_per_frame": g, "scored_against": against} for m, s, g in points]
    ranking = Ranking(rows)
    assert [ranking.cheapest("tome", drop) for drop in (0.1, 1, 2)] == [None, rows[3], rows[4]]
    assert ranking.saving(rows[4]) == 2
