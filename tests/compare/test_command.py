import csv
import gc
import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from room_files import room_views, write_folder, write_sens
from tiny_models import tiny_frames, tiny_model

from spacecache.calib.compare import grid, sweep
from spacecache.runtime.model.loading import load_model
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.network import Network
from spacecache.runtime.model.presets import PRESETS
from spacecache.runtime.model.spec import ModelSpec, Preprocessing
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.classes import WAYMO
from spacecache.runtime.streams.formats import open_stream
from spacecache.scripts import compare, compare_report
from spacecache.scripts.main import main

FEW = ("--methods", "tome=0.1", "--no-analyses")
TIMED = ("latency_ms", "latency_p95_ms", "overhead_ms", "peak_memory_mb")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each pass begins with a collection, which would otherwise take longer than these passes do."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr("spacecache.runtime.model.loading.load_model", lambda *_: tiny_model())


@pytest.fixture
def room(tmp_path):
    return write_folder(tmp_path / "<b>room & é", frames=3, width=40)


def read_rows(out):
    with (out / "compare.csv").open(newline="") as file:
        return {f"{row['method']} {row['setting']}".strip(): row for row in csv.DictReader(file)}


def read_summary(out):
    return json.loads((out / "summary.json").read_text())


def test_a_quick_run_of_everything(tiny, room, tmp_path):
    (room / "pose/20.txt").write_text("-inf " * 16)
    out = tmp_path / "out"
    assert main(["compare", room, "--out", out, "--quick"]) == 0
    rows, summary = read_rows(out), read_summary(out)
    assert [row["method"] for row in rows.values()] == list(grid.METHODS)
    assert all(
        float(row[key]) > 0 for row in rows.values() for key in ("gflops_per_frame", "latency_ms", "latency_p95_ms")
    )
    assert summary["complete"] and {(row["frames"], row["skipped"]) for row in summary["rows"]} == {(2, 1)}
    merging = {method for method in grid.METHODS if method.startswith(("tome", "algm", "gitmerge3d"))}
    assert {row["method"] for row in summary["rows"] if row["scoring_gflops"]} == merging

    assert main(["eval", room, "--json", tmp_path / "eval.json"]) == 0
    evaluated = json.loads((tmp_path / "eval.json").read_text())
    for name, row in (("off", rows["off"]), ("regions", rows["regions default"])):
        for key in ("miou", "accuracy", "gflops_per_frame"):
            assert float(row[key]) == pytest.approx(evaluated[name][key], abs=1e-4)

    page = (out / "report.html").read_text()
    titles = (
        "within 1 point",
        "within 2 points",
        "by stage",
        "Lifetime and confidence",
        "of stages",
        "dynamic regions",
    )
    assert all(f"{title}</h2>" in page for title in (*titles, "Overhead"))
    assert "&lt;b&gt;room &amp; é" in page and "<b>" not in page


def test_without_labels_the_score_is_agreement(tmp_path):
    room, out = write_folder(tmp_path / "room", frames=2, width=40, labels=False), tmp_path / "out"
    assert main(["compare", room, "--model", "demo", "--out", out, "--methods", "paper=0", "--no-analyses"]) == 0
    rows = read_rows(out)
    assert list(rows) == ["off", "off-shifted", "paper confidence=0", "regions default"]
    assert (rows["off"]["miou"], rows["off"]["scored_against"]) == ("100.0", "off")
    model = load_model("demo")
    plain, default = Segmenter(model, "off"), Segmenter(model)
    same = np.concatenate([(plain(f).labels == default(f).labels)[f.sensor.valid] for f in open_stream(room)])
    assert float(rows["regions default"]["agreement"]) == pytest.approx(100 * same.mean(), abs=1e-3)
    assert "that floor" in (out / "report.html").read_text()


def test_merging_nothing_with_memory_is_the_averaged_plain_network(room, tmp_path):
    methods = ["--methods", "off+memory", "tome=0", "tome+memory=0", "--no-analyses"]
    assert main(["compare", room, "--model", "demo", "--out", tmp_path / "out", *methods]) == 0
    agreement = {name: float(row["agreement"]) for name, row in read_rows(tmp_path / "out").items()}
    assert agreement["tome+memory ratio=0"] == agreement["off+memory"] < agreement["tome ratio=0"] == 100


def test_an_interrupted_sweep_resumes(tiny, room, tmp_path, monkeypatch, capsys):
    other, out, measured = write_folder(tmp_path / "other", seed=2, frames=2, width=40), tmp_path / "out", []
    command, measure = ["compare", room, other, *FEW, "--out"], sweep.measure
    assert main([*command, tmp_path / "whole"]) == 0

    def interrupt_the_sixth(candidate, *arguments):
        measured.append(candidate.method)
        if len(measured) == 6:
            raise KeyboardInterrupt
        return measure(candidate, *arguments)

    monkeypatch.setattr(sweep, "measure", interrupt_the_sixth)
    monkeypatch.setattr(sweep, "_FRAME_MEMORY", 0)
    assert main([*command, out]) == 130
    assert not read_summary(out)["complete"] and not (out / "compare.csv").exists()

    assert main([*command, out, "--max-depth", "7"]) == 1
    assert "unfinished sweep" in capsys.readouterr().err
    with monkeypatch.context() as retrained:
        network = tiny_model().network.bound_to(Segmenter(tiny_model(), "off").backend)
        network.up[0].bias.data = network.up[0].bias + 1
        retrained.setattr(compare, "model_from_arguments", lambda args: replace(tiny_model(), network=network))
        assert main([*command, out]) == 1

    assert main([*command, out]) == 0
    assert measured[6:] == ["off", "regions"] and "5 are done" in capsys.readouterr().out
    resumed, whole = (
        [{key: row[key] for key in row if key not in TIMED} for row in read_summary(folder)["rows"]]
        for folder in (out, tmp_path / "whole")
    )
    assert resumed == whole

    before = (out / "compare.csv").read_bytes()
    assert main([*command, out]) == 1
    assert "--overwrite" in capsys.readouterr().err and (out / "compare.csv").read_bytes() == before
    assert main([*command, out, "--overwrite"]) == 0
    assert len(measured) == 8 + 6


def test_a_sweep_survives_a_resumption_on_a_full_disk(tiny, room, tmp_path, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    command = ["compare", room, *FEW, "--out", tmp_path / "out"]
    for writer in ("write_comparison", "write_json"):
        with monkeypatch.context() as patch:
            patch.setattr(compare if writer == "write_json" else compare_report, writer, full_disk)
            assert main(command) == 1 and not read_summary(tmp_path / "out")["complete"]
    assert main(command) == 0 and "3 are done" in capsys.readouterr().out


def test_streams_that_cannot_be_one_set(tiny, room, tmp_path, capsys):
    bare = write_folder(tmp_path / "bare", frames=3, width=40, labels=False)
    assert main(["compare", room, bare, "--out", tmp_path / "out"]) == 1
    assert "not both labelled" in capsys.readouterr().err
    (room / "label-filt").rename(room / "label")
    assert main(["compare", room, "--out", tmp_path / "out"]) == 1
    assert "--label-ids" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_stream_without_poses_reuses_nothing(tiny, room, tmp_path):
    methods = ["--methods", "every-nth=2", "--quick", "--limit", "2"]
    assert main(["compare", room, "--out", tmp_path / "out", "--poses-are", "unusable", *methods]) == 0
    assert len({(row["miou"], row["gflops_per_frame"]) for row in read_rows(tmp_path / "out").values()}) == 1


def test_the_documented_scannet_protocol(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/compare.md").read_text()
    command = next(block for block in page.split("```") if "scans/scene" in block).removeprefix("sh").strip()
    words = subprocess.run(["bash", "-c", f"printf '%s\\n' {command}"], capture_output=True, text=True, check=True)
    arguments = words.stdout.split()[1:]
    assert arguments[1:11] == [f"scans/scene{n:04}_00" for n in (25, 50, 169, 217, 426, 488, 565, 568, 580, 583)]

    monkeypatch.chdir(tmp_path)
    first = write_sens(tmp_path / "generated", frames=11, stride=1, width=40).parent
    # The mesh is the first depth image's, joined up.
    view = room_views(1, 11, 1, 40, False)[0]
    points = open_stream(first)[0].sensor.sample() @ view.pose[:3, :3].T + view.pose[:3, 3]
    corners = np.arange(view.depth.size).reshape(view.depth.shape)[:-1, :-1].reshape(-1, 1)
    trimesh.Trimesh(points.reshape(-1, 3), corners + np.array([0, 40, 1]), process=False).export(
        first / "generated_vh_clean_2.ply"
    )
    for scene in map(Path, arguments[1:11]):
        scene.mkdir(parents=True)
        for file in first.iterdir():
            shutil.copy(file, scene / file.name.replace("generated", scene.name))

    def stand_in(args):
        spec = PRESETS[args.model].spec
        assert spec.class_names == tiny_model().class_names and "normal" in spec.preprocessing.features
        return Model(replace(tiny_model().spec, name=spec.name), tiny_model().network)

    monkeypatch.setattr(compare, "model_from_arguments", stand_in)
    assert main([*arguments, "--methods", "paper=0.85", "--no-analyses"]) == 0
    summary = read_summary(Path(arguments[arguments.index("--out") + 1]))
    options = summary["stream_options"]
    assert (options["stride"], options["max_depth"], options["normals"]) == (10, 8, "mesh")
    assert (summary["model"], len(summary["streams"])) == ("litept-b-scannet", 10)
    assert {(row["frames"], row["scored_against"]) for row in summary["rows"]} == {(20, "labels")}


def test_lidar_segments_and_their_iou_rule(tmp_path, monkeypatch):
    """A LiDAR model sees the sensor's frame, and Waymo's mean counts absent classes as 0."""
    for index, frame in enumerate(tiny_frames(2)):
        (folder := tmp_path / "segment" / str(1_550_000_000_000_000 + index * 500_000)).mkdir(parents=True)
        points = frame.sensor.sample()[frame.sensor.valid]
        arrays = {"coord": points, "strength": np.full(len(points), 0.5), "segment": np.int64(points[:, 0] > 0)}
        for name, array in (arrays | {"pose": frame.pose}).items():
            np.save(folder / name, array)
    spec = replace(tiny_model().spec.network, in_channels=4, classes=len(WAYMO))
    inputs = Preprocessing(("coord", "strength"), 0.05, centred=False)
    model = Model(ModelSpec("tiny-lidar", spec, inputs, WAYMO), Network(spec).requires_grad_(False))
    model.network.up[0].bias[0] = 100
    monkeypatch.setattr(compare, "model_from_arguments", lambda args: model)
    methods = ["--methods", "algm", "every-nth", "paper", "regions"]
    assert main(["compare", tmp_path / "segment", "--out", tmp_path / "out", "--quick", *methods]) == 0
    summary = read_summary(tmp_path / "out")
    plain, *others = summary["rows"]
    assert plain["miou"] == pytest.approx(plain["accuracy"] / len(WAYMO)) and 20 < plain["accuracy"] < 80
    assert all(row["gflops_per_frame"] < plain["gflops_per_frame"] for row in others if row["method"] != "regions")
    assert 0 < summary["overlap"][0]["overlap"] < summary["overlap"][-1]["overlap"]
