import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from made_up import random_model
from room_files import write_folder

from spacecache import Result, ReuseSettings, Segmenter, SpacecacheError, load_calibration, load_model, open_stream
from spacecache.calib.file import save_calibration
from spacecache.calib.reuse import Clip, Judge, Outcome, calibrate, ladder
from spacecache.runtime.cache.settings import FittedBlend
from spacecache.scripts.main import main

VERSION_1 = Path(__file__).parents[1] / "data" / "calibration-v1.json"
MODEL = random_model()
STEPS = ladder(MODEL, "auto")[0]


@dataclass
class Loses:
    """A judge under which the first `failing` settings of the ladder lose too much."""

    failing: int
    saves: bool = True
    model = MODEL
    labelled = False

    def __call__(self, settings):
        place = STEPS.index(settings)
        return Outcome(2.0 if place < self.failing else 0.0, len(STEPS) - place if self.saves else 1.0)


@pytest.mark.parametrize(("tuning", "checking"), [(0, 0), (2, 0), (5, 1), (1, 4), (len(STEPS) - 1, 0)])
def test_the_cheapest_settings_that_pass_on_both_sets_are_chosen(tuning, checking):
    found = calibrate(Loses(tuning), Loses(checking), "auto", 1.0)
    assert found.settings == STEPS[max(tuning, checking)] and found.stepped_back == (checking > tuning)


def test_streams_on_which_nothing_is_reused_leave_the_defaults():
    found = calibrate(Loses(0, saves=False), Loses(0, saves=False), "auto", 1.0)
    assert found.settings.resolve(MODEL.spec) == ReuseSettings().resolve(MODEL.spec)


def test_losing_a_stray_class_does_not_hide_a_loss(tmp_path, monkeypatch):
    """The plain network is right but for one stray pixel a frame; with reuse a tenth of the pixels have no label."""

    def label(segmenter, frame):
        result = Result.unlabelled(frame.shape, None)
        result.points["label"] = frame.labels
        scored = np.flatnonzero((frame.labels != 255) & frame.sensor.valid)
        wrong, value = (scored[::10], 255) if segmenter.settings.stages else (scored[:1], absent)
        result.points["label"].flat[wrong] = value
        return replace(result, gflops=1.0)

    stream = open_stream(write_folder(tmp_path / "room", frames=2), labels=True)
    absent = min(set(range(20)) - {value for frame in stream for value in np.unique(frame.labels)})
    monkeypatch.setattr(Segmenter, "__call__", label)
    judge = Judge(load_model("demo"), [Clip(stream, range(2))], True, "cpu", lambda frames, _: frames)
    assert judge(ReuseSettings()).drop == pytest.approx(10, abs=2)


@pytest.mark.parametrize("labels", [True, False])
def test_run_takes_what_calibrate_writes(labels, tmp_path):
    room, file = tmp_path / "room", tmp_path / "calibration.json"
    write_folder(room, frames=6, labels=labels)
    command = ["calibrate", room, "--model", "demo", "--out", file, "--max-drop", 50]
    assert main(command) == 0 and main(command) == 1
    measured = json.loads(file.read_text())["measured"]
    assert measured["measure"].startswith("mIoU" if labels else "agreement") and measured["tuning frames"]["saving"] > 1
    assert load_calibration(file).refresh == ladder(load_model("demo"), "auto")[0][0].refresh == 0
    assert main(["run", room, "--model", "demo", "--calibration", file, "--out", tmp_path / "out"]) == 0
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["reuse"]["refresh"] == 0


def test_another_mode_than_the_files_is_refused(tmp_path, capsys):
    room = write_folder(tmp_path / "room", frames=2)
    options = ["--model", "demo", "--calibration", VERSION_1, "--reuse", "off", "--out", tmp_path / "out"]
    assert main(["run", room, *options]) == 1 and "settings for --reuse regions" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens_whole(encoding, tmp_path):
    (tmp_path / "edited.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    settings = load_calibration(tmp_path / "edited.json")
    blend = FittedBlend(tuple("abcd"), ((1, 0, 0, 0, 0, 0, 0, 0, 0.5, 0, 0, 0, -0.25),), (2, -1))
    assert settings == ReuseSettings("regions", (1, 2, 3, 4), 6.0, 0.85, 0.1, 0.08, 0.7, 40, True, blend, 128, 65536)
    save_calibration(tmp_path / "again.json", settings, {})
    assert load_calibration(tmp_path / "again.json") == settings
    assert Segmenter(MODEL, settings).settings.blend == blend
    with pytest.raises(SpacecacheError, match="other classes"):
        Segmenter(load_model("demo"), settings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade"),
        ('"version": 1', '"version": "1"', "must be a number"),
        ('"mode"', '"refresh": 0.2, "mode"', "'refresh' is given twice"),
        ('"refresh"', '"refesh"', "refesh"),
        ("0.1,", '"0,1",', "refresh must be a number"),
        ("65536", "65536,", "line 1[56]"),
        ("65536", "65536.5", "whole number"),
        ('"2 -1"', '"nan -1"', "finite"),
    ],
)
def test_a_wrong_file_names_its_fault(old, new, message, tmp_path):
    (tmp_path / "wrong.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(SpacecacheError, match=message):
        load_calibration(tmp_path / "wrong.json")
