"""Building, checking, choosing and executing engines, on a stand-in for a GPU."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_doubles import HALF, case_logits, distance, small_model

from spacecache.engines.cuda.graphs import GraphReplay
from spacecache.engines.errors import BackendError
from spacecache.engines.tensorrt import library
from spacecache.runtime.model import deploy as deploy_module
from spacecache.runtime.model.attention import AttentionRun
from spacecache.runtime.model.deploy import deploy, stored_engines
from spacecache.runtime.model.engine_build import EngineBuild
from spacecache.runtime.model.engine_plan import Plan, Recipe
from spacecache.runtime.model.flat_run import Form, TokenProfile, find_runs

CPU = torch.device("cpu")
PROFILES = dict.fromkeys(["encoder1", "decoder0"], TokenProfile(4, 12, 200, 5))


@pytest.fixture(autouse=True)
def half_precision_backend(monkeypatch):
    monkeypatch.setattr(deploy_module, "choose_backend", lambda device, name: HALF)


def build(machine, store, model, backend=HALF, **options):
    engines = EngineBuild(Plan(model, store), Recipe("small", **{"profiles": PROFILES} | options), backend)
    engines.save_recipe()
    engines.remove_unwanted()
    return [engines.update(machine.tensorrt, form, lambda step: None).engine for form in engines.forms]


def set_timings(store, engines, engine_ms):
    for engine in engines:
        verdict = replace(engine.record.verdict, engine_ms=engine_ms, rival_ms=1.0)
        store.write_record(engine.name, replace(engine.record, verdict=verdict))


def enqueued(machine):
    return sum(len(context.streams) for context in machine.contexts)


def test_engines_stand_in_for_the_run_and_hand_back_what_is_outside_their_profile(machine, store, caplog):
    model = small_model()
    assert [engine.state for engine in build(machine, store, model)] == ["current"] * 2
    network, backend = deploy(model, backend="tensorrt")
    (site,), unit = find_runs(model.network), network.stages[1].blocks.units[0]
    assert backend.name == "tensorrt"
    caplog.set_level(logging.INFO, "spacecache")
    for misses, hits, on_engine in [
        (1, 0, 1),
        (16, 0, 1),
        (3, 9, 1),
        (17, 0, 1),
        (9, 150, 1),
        (201, 0, 0),
        (9, 300, 0),
    ]:
        form, before = Form(site, misses + hits > 16), enqueued(machine)
        output = unit(*form.sample(misses, hits, CPU, torch.half))
        expected = site.run(*form.sample(misses, hits, CPU, torch.float))
        assert enqueued(machine) - before == on_engine
        assert max(map(distance, (output.x, *output.saved), (expected.x, *expected.saved))) < 5e-3
    assert caplog.text.count("outside its engines' profile") == 1


def test_a_whole_network_runs_on_its_engines_with_context(machine, store):
    model, random = small_model("ptv3"), np.random.default_rng(0)
    build(machine, store, model)
    cells = np.unique(random.integers(0, 8, (150, 3)), axis=0)
    case = {"grid_coord": cells, "feat": random.standard_normal((len(cells), 6), np.float32)}
    network, before = deploy(model, backend="tensorrt")[0], enqueued(machine)
    assert distance(case_logits(network, case, 0.5, HALF), model.logits(**case)) < 5e-3
    assert enqueued(machine) - before == 2 * 3


def test_tensors_are_bound_in_place_and_the_default_stream_is_avoided(machine, store, monkeypatch):
    model = small_model()
    build(machine, store, model)
    unit = deploy(model, backend="tensorrt")[0].stages[1].blocks.units[0]
    context, (site,) = machine.contexts[-2], find_runs(model.network)
    call = Form(site, False).sample(5, 3, CPU, torch.half)
    memory = torch.zeros(1024, dtype=torch.half)
    start = -memory.data_ptr() % 256 // 2
    aligned, shifted = (memory[at : at + 180].view(5, 36).copy_(call.x) for at in (start, start + 200))
    first = unit(*call._replace(x=aligned))
    assert (context.addresses["x"], context.addresses["output"]) == (aligned.data_ptr(), first.x.data_ptr())
    waits = []
    machine.stream = SimpleNamespace(cuda_stream=0, wait_stream=lambda _: waits.append(("default", context.streams[:])))
    side = SimpleNamespace(cuda_stream=9, wait_stream=lambda _: waits.append(("side", context.streams[:])))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: side)
    strided = torch.cat([call.context, call.context], 1)[:, : call.context.shape[1]]
    second = unit(*call._replace(x=shifted, context=strided))
    assert context.addresses["x"] != shifted.data_ptr()
    assert torch.equal(first.x, second.x)
    assert first.x.data_ptr() != second.x.data_ptr()
    assert waits == [("side", [7]), ("default", [7, 9])]


def test_only_what_is_out_of_date_is_built_again(machine, store):
    model = small_model()
    single, _ = build(machine, store, model)
    build(machine, store, model)
    assert machine.builds == 2
    store.engine_path(single.name).write_bytes(b"half")
    assert [engine.state for engine in stored_engines()] == ["current", "damaged"]
    build(machine, store, model)
    assert machine.builds == 3
    build(machine, store, model, profiles={"encoder1": TokenProfile(4, 12, 16, 5)})
    assert (machine.builds, store.names()) == (3, [single.name])


@pytest.mark.parametrize("change", ["weights", "graph", "gpu", "tensorrt", "file", "arithmetic"])
def test_engines_that_do_not_fit_are_never_loaded(machine, store, monkeypatch, caplog, change):
    model, machine.noise = small_model(), 0.5 * (change == "arithmetic")
    engines = build(machine, store, model, profiles={"encoder1": TokenProfile(4, 12, 16, 5)})
    if change == "weights":
        model.network.stages[1].blocks.units[0].blocks[2].fc2.bias[0] += 0.01
    elif change == "graph":
        monkeypatch.setattr(deploy_module, "graph_digest", lambda: "newer")
    elif change == "gpu":
        machine.gpu = ("Orin (sm_87)", 8)
    elif change == "tensorrt":
        monkeypatch.setattr(machine.api, "__version__", "99")
    elif change == "file":
        store.engine_path(engines[0].name).write_bytes(b"half")
    caplog.set_level(logging.INFO, "spacecache")
    loaded, (network, backend) = len(machine.contexts), deploy(model)
    assert (backend.name, type(network.stages[1].blocks.units[0])) == ("cuda", AttentionRun)
    assert ["spacecache build" in line for line in caplog.messages] == [True]
    with pytest.raises(BackendError, match="spacecache build"):
        deploy(model, backend="tensorrt")
    assert len(machine.contexts) == loaded


def test_auto_leaves_out_the_stages_that_are_clearly_slower(machine, store):
    model = small_model("ptv3")
    engines = build(machine, store, model, profiles=dict.fromkeys(PROFILES, TokenProfile(4, 12, 16, 5)))
    set_timings(store, engines, 1.05)
    assert deploy(model)[1].name == "tensorrt"
    set_timings(store, engines[-1:], 1.5)
    assert deploy(model)[1].name == "tensorrt in encoder1; else cuda"
    set_timings(store, engines, 1.5)
    assert (deploy(model)[1].name, deploy(model, backend="tensorrt")[1].name) == ("cuda", "tensorrt")


def test_int8_is_checked_timed_beside_graph_replay_and_named(machine, store):
    model, replays = small_model(), []
    ranges = dict.fromkeys(next(find_runs(model.network)).linear_layers, 4.0)
    graphs = replace(HALF, replay=GraphReplay(lambda step: lambda: replays.append(step())))
    single, patched = (e.record.verdict for e in build(machine, store, model, graphs, precision="int8", ranges=ranges))
    assert (single.passed, single.fused, single.usual, patched.usual) == (True, True, True, False)
    assert replays
    assert min(single.engine_ms, single.rival_ms) > 0
    assert deploy(model, backend="tensorrt")[1].name == "tensorrt-int8"


def test_asking_for_tensorrt_where_it_cannot_run_is_an_error(monkeypatch):
    with pytest.raises(BackendError, match="needs a GPU"):
        deploy(small_model(), backend="tensorrt")
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    with pytest.raises(BackendError, match="system-site-packages"):
        library.find_tensorrt(torch.device("cuda"))
