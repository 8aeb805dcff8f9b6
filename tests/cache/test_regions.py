from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from made_up import color_model, from_above
from padded_replay import padded_backend

from spacecache import ReuseSettings, Segmenter, load_model
from spacecache.runtime.cache.urgency import most_urgent
from spacecache.runtime.measure.accuracy import Scorer
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.network import Network
from spacecache.runtime.streams.rooms import room_stream

MODEL = color_model()


def segmenter(**settings):
    return Segmenter(MODEL, ReuseSettings("regions", scene_cells=1 << 16, **settings), "cpu")


def settled_but_wrong(frame, result):
    return ((result.labels != frame.labels) & ~result.provisional).sum()


def test_cost_follows_what_is_new():
    def cost(speed):
        run = segmenter(refresh=0)
        first, *rest = (run(from_above(n / 3, x=speed * n)).gflops for n in range(4))
        return np.mean(rest) / first

    assert cost(0) == 0 and 0.05 < cost(0.1) < 0.25 < cost(0.5) < 0.55


@pytest.mark.parametrize("rate", [3, 10, 30, 90])
@pytest.mark.parametrize(
    ("size", "height", "place"),
    [(0.3, 0.3, 0.1), (0.1, 0.1, 0.1), (0.08, 0.08, 0), (0.12, 0.0, 0.1), (0.06, 0.0, 0.07)],
    ids=["box", "cup", "cup across four regions", "paper", "sticker"],
)
def test_what_appears_is_provisional_until_it_is_computed_within_a_third_of_a_second(rate, size, height, place):
    run = segmenter()
    run(from_above(0))
    for number in count(1):
        frame = from_above(number / rate, box=(place, place), size=size, height=height)
        result = run(frame)
        # A voxel on the rim of a flat thing holds both colours.
        assert settled_but_wrong(frame, result) <= (0 if height else 0.35 * (frame.labels == 0).sum())
        if result.gflops:
            break
    assert number / rate <= 1 / 3 + 1e-9
    box = frame.labels == 0
    assert result.provisional[box].mean() <= (0 if height else 0.1) and (result.labels[box] == 0).mean() > 0.65


def test_what_is_new_costs_about_the_same_at_any_frame_rate():
    def gflops(rate):
        run = segmenter(refresh=0)
        return sum(run(from_above(n / rate, x=0.2 * n / rate)).gflops for n in range(2 * rate + 1))

    assert 0.8 < gflops(30) / gflops(3) < 1.8


def test_slow_drift_does_not_smear_labels():
    run = segmenter()
    for number in range(45):
        frame = from_above(number / 3, box=(0, 0), height=0, pose_error=(0.01 * number, 0, 0))
        result = run(frame)
    assert settled_but_wrong(frame, result) < 0.2 * (frame.labels == 0).sum()


def test_a_budget_defers_work_marks_it_and_catches_up(monkeypatch):
    run = segmenter(budget_ms=30)
    report = run.cache.regions.report
    # A machine on which a whole frame takes 100 ms.
    monkeypatch.setattr(run.cache.regions, "report", lambda share, _: report(share, 10 + 90 * share))
    run(from_above(0))
    results = [run(from_above(20 + n / 3, box=(0, 0))) for n in range(9)]
    shares = [(~result.reused).mean() for result in results]
    assert all((result.labels != 255).all() for result in results)
    assert max(shares) < 0.35 and max(shares[2:]) < 0.25
    assert results[0].provisional[results[0].reused].all() and not results[-1].provisional.any()
    assert all(settled_but_wrong(from_above(0, box=(0, 0)), result) == 0 for result in results)


def test_a_budget_forgets_with_a_reset_and_learns_nothing_from_a_recording(monkeypatch):
    run = segmenter(budget_ms=0.1)
    run(from_above(0)), run(from_above(1, x=0.5))
    assert run.cache.regions.allowance < 0.25
    run.reset()
    assert not run(from_above(0)).reused.any() and run.cache.regions.allowance == 0.25

    monkeypatch.setattr("spacecache.runtime.model.deploy.choose_backend", lambda *_: padded_backend())
    run = segmenter(budget_ms=0.1)
    run(from_above(0))
    assert run.cache.regions.allowance == np.inf


def test_a_stage_without_blocks_is_cached_as_nothing():
    spec = MODEL.spec.network
    spec = replace(spec, encoder=(spec.encoder[0], replace(spec.encoder[1], blocks=0), *spec.encoder[2:]))
    run = Segmenter(Model(replace(MODEL.spec, network=spec), Network(spec).requires_grad_(False)), device="cpu")
    run(from_above(0))
    result = run(from_above(0.3, x=0.3))
    assert 0.5 < result.reused.mean() < 1 and (result.labels < 4).all()


def test_reuse_keeps_the_demo_models_accuracy_at_less_cost():
    model, figures = load_model("demo"), {}
    streams = [room_stream(seed, 15, width=160, moving=True) for seed in range(31, 37)]
    for mode in ("off", "auto"):
        run, scorer, gflops = Segmenter(model, mode, "cpu"), Scorer(model.class_names, streams[0]), 0
        for stream in streams:
            run.reset()
            for frame in stream:
                result = run(frame)
                scorer.add(frame, result)
                gflops += result.gflops
        figures[mode] = scorer.all.accuracy, gflops
    assert figures["auto"][0] > figures["off"][0] - 0.5 and figures["auto"][1] < figures["off"][1] / 2


def test_a_doubtful_view_is_refreshed_more_and_none_less_than_asked():
    def refreshed(color):
        run, seen = segmenter(), []
        for number in range(11):
            seen.append(run(from_above(number / 30, box=(0, 0), size=9, height=0, color=color)))
        return sum(result.stages[0].computed for result in seen[1:]) / seen[0].stages[0].tokens

    # The model takes the second colour for one class by only a little.
    assert 0.03 < refreshed((255, 0, 0)) < 0.1 and 0.8 < refreshed((114, 40, 116)) <= 1


def test_the_border_between_two_colours_is_no_change():
    run = segmenter(refresh=0)
    first, second = (run(from_above(time, box=(0.02, 0.02), size=0.32, height=0)) for time in (0, 0.4))
    assert second.gflops == 0 and not second.provisional.any() and np.array_equal(first.labels, second.labels)


@pytest.mark.parametrize(("new", "is_computed"), [(400, False), (0, True)], ids=["busy", "quiet"])
def test_a_sliver_waits_only_while_much_else_is_new(new, is_computed):
    sizes, novelty = torch.tensor([5, 400, 595]), torch.tensor([5, new, 0])
    nothing, blocks = torch.zeros(3), torch.arange(3)
    limits, rows = torch.tensor([0, 1, torch.inf, 1e-3, 1 / 3]), torch.tensor([0, 1, 2])

    def misses(detached):
        found = sizes, novelty, nothing.bool(), torch.tensor([detached, 0, 0]), nothing, rows, nothing
        return most_urgent(*found, blocks, blocks[:, None], limits, torch.tensor(0.01))[0].tolist()

    assert misses(0) == [is_computed, bool(new), False] and misses(5)[0]
