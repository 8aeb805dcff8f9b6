"""Checkpoints and folders as users have them."""

import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch
from experiments import CLASSES, make_config, make_weights, probe, write_config, write_experiment
from oracles import training_snapshot

from spacecache.engines.errors import InputError
from spacecache.runtime.model.checkpoint import read_checkpoint
from spacecache.runtime.model.loading import load_model
from spacecache.runtime.model.presets import PRESETS
from spacecache.scripts.main import main


@pytest.fixture
def run(tmp_path):
    return write_experiment(tmp_path / "my rün")


@pytest.fixture
def best(run):
    return run / "model" / "model_best.pth"


def test_an_experiment_brings_its_own_classes(run):
    model = load_model(run)
    assert (model.spec.name, model.class_names) == ("my rün", tuple(CLASSES))
    assert probe(model).shape[1] == len(CLASSES)


@pytest.mark.parametrize("part", ["", "model", "model/model_best.pth", "config.py"])
def test_any_path_into_an_experiment_opens_it(run, part, monkeypatch):
    expected = probe(load_model(run))
    assert torch.equal(probe(load_model(run / part)), expected)
    monkeypatch.chdir(run / "model")
    assert torch.equal(probe(load_model(f"../{part}")), expected)


def test_a_link_to_the_weights_finds_their_config(best, tmp_path):
    (tmp_path / "latest.pth").symlink_to(best)
    assert load_model(tmp_path / "latest.pth").class_names == tuple(CLASSES)


def test_the_best_weights_win_and_other_choices_are_asked_for(run, best):
    expected = probe(load_model(run))
    (run / "model" / "model_last.pth").write_bytes(b"")
    assert torch.equal(probe(load_model(run)), expected)
    best.rename(run / "model" / "epoch_1.pth")
    (run / "model" / "model_last.pth").rename(run / "model" / "epoch_2.pth")
    with pytest.raises(InputError, match=r"several checkpoints.*epoch_1.*epoch_2"):
        load_model(run)


@pytest.mark.parametrize("prefix", ["", "module._orig_mod.", "model."])
@pytest.mark.parametrize(
    "container", [dict, training_snapshot, lambda state: {"model": state}, lambda state: {"model_state_dict": state}]
)
def test_prefixes_and_containers_change_nothing(run, best, prefix, container):
    expected = probe(load_model(run))
    torch.save(container({prefix + key.removeprefix("module."): v for key, v in make_weights().items()}), best)
    assert torch.equal(probe(load_model(run)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_give_the_result_of_their_values(run, best, dtype):
    stored = {key: torch.nn.Parameter(value.to(dtype)) for key, value in make_weights().items()}
    torch.save({key: value.detach().float() for key, value in stored.items()}, best)
    expected = probe(load_model(run))
    torch.save(stored, best)
    assert torch.equal(probe(load_model(run)), expected)


def test_a_model_outlives_its_file(run, best):
    model = load_model(run)
    expected = probe(model)
    best.write_bytes(b"")
    assert torch.equal(probe(model), expected)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_runs_nothing(run, best, tmp_path):
    expected, marker = probe(load_model(run)), tmp_path / "ran"
    calls = [Calls(os.mkdir, str(marker)), Calls(exec, f"open({str(marker)!r}, 'w')"), Calls(torch.save, 1, marker)]
    torch.save({"hooks": calls, **training_snapshot(make_weights())}, best)
    assert torch.equal(probe(load_model(run)), expected)
    best.write_bytes(pickle.dumps(calls))
    with pytest.raises(InputError, match="not a checkpoint"):
        load_model(run)
    assert not marker.exists()


def test_pickled_schedulers_and_arrays_are_passed_over(run, best):
    expected = probe(load_model(run))
    optimiser = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.006, total_steps=10)
    extras = {"scheduler": {"anneal_func": scheduler.get_lr}, "history": np.arange(4.0), "seen": {1, 2}, "raw": b"\xff"}
    torch.save(training_snapshot(make_weights()) | extras, best)
    assert torch.equal(probe(load_model(run)), expected)


def test_a_zipped_experiment_must_be_unpacked(run, tmp_path):
    with pytest.raises(InputError, match="Unpack it"):
        load_model(shutil.make_archive(tmp_path / "packed", "zip", run))


def test_torchscript_is_refused(run, best):
    with zipfile.ZipFile(best, "a") as archive:
        archive.writestr("model_best/constants.pkl", pickle.dumps(()))
    with pytest.raises(InputError, match="TorchScript"):
        load_model(run)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>", "not a checkpoint"),
    ],
)
def test_a_spoilt_file_is_named_with_the_cause(run, best, spoil, cause):
    best.write_bytes(spoil(best.read_bytes()))
    with pytest.raises(InputError, match=f"model_best.pth.*{cause}"):
        load_model(run)


def test_random_damage_gives_an_error_or_the_same_tensors(best):
    clean, rng, expected = best.read_bytes(), random.Random(0), make_weights()
    for _ in range(150):
        data = bytearray(clean)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        best.unlink()
        best.write_bytes(data)
        try:
            weights = read_checkpoint(best).weights
        except InputError:
            continue
        assert all(torch.equal(a, b) for a, b in zip(weights.values(), expected.values(), strict=True))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: torch.nn.Linear(2, 2), "no state dict"),
        (lambda: torch.nn.Linear(2, 2).state_dict(), "another architecture"),
        (lambda: make_weights("PT-v3m1"), "another architecture"),
        (lambda: {key: value for key, value in make_weights().items() if "backbone" in key}, "a backbone alone"),
        (lambda: make_weights() | {"module.extra": torch.ones(1)}, "extra"),
        (lambda: make_weights() | {"module.seg_head.bias": torch.ones(7)}, "7 classes, not 3"),
        (lambda: make_weights() | {"module.seg_head.bias": torch.full((3,), torch.nan)}, "NaN"),
    ],
)
def test_other_content_is_refused(run, best, content, cause):
    torch.save(content(), best)
    with pytest.raises(InputError, match=f"model_best.pth.*{cause}"):
        load_model(run)


def test_weights_alone_need_a_config_or_a_preset(run):
    (run / "config.py").unlink()
    with pytest.raises(InputError, match=r"no config\.py.*--preset"):
        load_model(run)
    with pytest.raises(InputError, match="your own classes"):
        load_model(run, preset="litept-s-scannet")


def test_a_preset_cannot_contradict_a_config(run):
    with pytest.raises(InputError, match="another model than the preset"):
        load_model(run, preset="litept-s-scannet")


def test_half_of_utonia_names_the_other_half(tmp_path):
    (tmp_path / "utonia.pth").write_bytes(b"")
    with pytest.raises(InputError, match="utonia_linear_prob_head_sc"):
        load_model(tmp_path)


def test_utonias_own_arguments_outrank_the_preset(tmp_path):
    arguments = make_config("PT-v3m1")["model"]["backbone"] | {"type": None, "qk_scale": 0.1}
    torch.save({"config": arguments, "state_dict": {"a": torch.ones(1)}}, tmp_path / "utonia.pth")
    torch.save({"state_dict": {"seg_head.bias": torch.ones(20)}}, tmp_path / "utonia_linear_prob_head_sc.pth")
    with pytest.raises(InputError, match="qk_scale"):
        load_model(tmp_path / "utonia.pth")


def test_a_copy_of_a_whole_repository_asks_which_model(tmp_path):
    for name in ("litept-s-scannet", "litept-s-waymo"):
        write_config((tmp_path / PRESETS[name].files[0]), {})
    with pytest.raises(InputError, match="--preset: litept-s-scannet, litept-s-waymo"):
        load_model(tmp_path)


@pytest.mark.parametrize("arguments", [("litept-s",), (".", "litept-s"), ("",)])
def test_unknown_names_list_the_presets(arguments):
    with pytest.raises(InputError, match="litept-s-scannet, litept-s-structured3d"):
        load_model(*arguments)


def test_the_models_command_shows_every_licence(capsys):
    assert main(["models"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert all(lines[name].endswith(preset.licence) for name, preset in PRESETS.items())
    assert "CC-BY-NC-4.0" in lines["utonia-scannet"]


@pytest.mark.parametrize(("name", "classes", "voxel"), [("litept-s-rooms", 20, 0.02), ("litept-s-kitti", 19, 0.05)])
def test_trained_experiments_open(shared, name, classes, voxel):
    spec = load_model(shared / "checkpoints" / name).spec
    assert (len(spec.class_names), spec.preprocessing.voxel_size) == (classes, voxel)
    assert spec.preprocessing.centred == (name == "litept-s-rooms")
