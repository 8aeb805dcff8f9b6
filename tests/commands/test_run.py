import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from room_files import write_folder, write_sens

import spacecache
from spacecache.runtime.measure.accuracy import Confusion
from spacecache.scripts import labelling
from spacecache.scripts.main import COMMANDS, main
from spacecache.scripts.outputs import claim_file, claim_folder
from spacecache.scripts.picture import write_sheet

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2] / "src")}


@pytest.fixture
def room(tmp_path):
    write_folder(tmp_path / "pièce 1", frames=5)
    return tmp_path / "pièce 1"


def run(stream, out, *options):
    return main(["run", stream, "--model", "demo", "--device", "cpu", "--out", out, *options])


def summary(out):
    return json.loads((out / "summary.json").read_text())


def written(out):
    return sorted(path.name for path in (out / "labels").iterdir())


def test_run_writes_the_apis_labels(room, tmp_path):
    assert run(room, tmp_path / "out") == 0
    segmenter = spacecache.Segmenter(spacecache.load_model("demo"), device="cpu")
    for frame in spacecache.open_stream(room):
        labels = np.asarray(Image.open(tmp_path / "out" / "labels" / f"{frame.name}.png"))
        assert np.array_equal(labels, segmenter(frame).labels) and np.array_equal(labels == 255, ~frame.sensor.valid)
    figures = summary(tmp_path / "out")
    assert (figures["complete"], figures["frames"], figures["skipped"]) == (True, 5, 0)
    assert figures["gflops_per_frame"] > 0 and figures["latency_ms"]["p95"] >= figures["latency_ms"]["p50"] > 0
    assert Image.open(tmp_path / "out" / "result.png").width > 1000


def test_lost_poses_and_empty_depth_are_skipped_and_counted(room, tmp_path):
    np.savetxt(room / "pose" / "10.txt", np.full((4, 4), -np.inf))
    Image.fromarray(np.zeros((60, 80), np.uint16)).save(room / "depth" / "30.png")
    assert run(room, tmp_path / "out") == 0
    assert written(tmp_path / "out") == ["0.png", "20.png", "40.png"] and summary(tmp_path / "out")["skipped"] == 2


def test_a_damaged_file_is_named_and_earlier_labels_stay(room, tmp_path, capsys):
    damaged = room / "color" / "30.jpg"
    damaged.write_bytes(damaged.read_bytes()[:700])
    assert run(room, tmp_path / "out") == 1
    error = capsys.readouterr().err
    assert "frame 30" in error and "30.jpg" in error and "Traceback" not in error
    assert written(tmp_path / "out") == ["0.png", "10.png", "20.png"] and not summary(tmp_path / "out")["complete"]


def test_results_are_never_mixed_or_silently_replaced(room, tmp_path, capsys):
    out = tmp_path / "out"
    assert run(room, out) == 0
    (out / "notes.txt").write_text("mine")
    assert run(room, out, "--limit", 2) == 1 and "--overwrite" in capsys.readouterr().err
    assert run(room / "absent", out, "--overwrite") == 1 and len(written(out)) == 5
    assert run(room, out, "--limit", 2, "--overwrite") == 0
    assert written(out) == ["0.png", "10.png"] and (out / "notes.txt").exists()


def test_labels_that_are_not_ours_are_never_deleted(room):
    (room / "labels").mkdir()
    (room / "labels" / "truth.png").touch()
    assert run(room, room, "--overwrite") == 1 and (room / "labels" / "truth.png").exists()


def test_a_file_that_the_user_added_is_not_taken_for_a_result(room, tmp_path, capsys):
    out = tmp_path / "out"
    assert run(room, out, "--limit", 1) == 0
    (out / "map.png").write_text("mine")
    for _ in range(2):
        assert run(room, out, "--overwrite") == 1 and "did not write it" in capsys.readouterr().err
    assert (out / "map.png").read_text() == "mine" and written(out) == ["0.png"]


def test_an_interrupted_overwrite_leaves_no_summary_of_the_earlier_run(room, tmp_path, monkeypatch):
    def interrupt(folder):
        (folder / "0.png").unlink()
        raise KeyboardInterrupt

    out = tmp_path / "out"
    assert run(room, out, "--limit", 2) == 0
    with monkeypatch.context() as patch:
        patch.setattr("shutil.rmtree", interrupt)
        assert run(room, out, "--overwrite") == 130 and not (out / "summary.json").exists()
    (out / ".map.npz.0123abcd.partial").touch()
    assert run(room, out, "--limit", 1, "--overwrite") == 0
    assert written(out) == ["0.png"] and not list(out.glob(".*.partial"))


@pytest.mark.parametrize("command", [("eval", "--json"), ("calibrate", "--out")])
def test_a_result_file_is_claimed_before_the_work(command, room, tmp_path, capsys):
    def refusal(file):
        assert main([command[0], room, "--model", "demo", command[1], file]) == 1
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err

    file = tmp_path / "results" / "figures.json"
    with claim_file(file, False):
        assert "another spacecache command" in refusal(file)
    file.write_text("earlier")
    assert "--overwrite" in refusal(file) and "is a folder" in refusal(file.parent)
    assert "figures.json" in refusal(file / "inside.json")
    assert [path.read_text() for path in file.parent.iterdir()] == ["earlier"]


def test_two_commands_never_share_a_folder(room, tmp_path, capsys):
    with claim_folder(tmp_path / "out", False):
        assert run(room, tmp_path / "out", "--overwrite") == 1
    assert "another spacecache command" in capsys.readouterr().err


def test_without_poses_no_reuse_is_claimed(room, tmp_path, capsys):
    options = ["--poses-are", "unusable", "--limit", 2]
    assert run(room, tmp_path / "out", *options) == 0 and "reuse off" in capsys.readouterr().out
    assert (summary(tmp_path / "out")["reuse"]["mode"], summary(tmp_path / "out")["reuse"]["memory"]) == ("off", False)
    assert main(["eval", room, "--model", "demo", "--json", tmp_path / "eval.json", *options]) == 0
    assert list(json.loads((tmp_path / "eval.json").read_text())) == ["off"]
    assert run(room, tmp_path / "budget", "--budget-ms", 20, *options) == 1
    assert main(["calibrate", room, "--model", "demo", "--out", tmp_path / "calibration.json", *options]) == 1
    assert capsys.readouterr().err.count("needs the sensor's poses") == 2


def test_the_picture_spells_accents(tmp_path):
    sheets = set()
    for name in ("pliée", "pliüe", "pli\uffffe"):
        write_sheet(tmp_path / "sheet.png", [[Image.new("RGB", (200, 9))]], [[""]], [(name, np.zeros(3, np.uint8))])
        sheets.add((tmp_path / "sheet.png").read_bytes())
    assert len(sheets) == 3


def test_a_full_disk_leaves_whole_files_and_a_partial_summary(room, tmp_path, monkeypatch):
    save, calls = Image.Image.save, []

    def fill_up(image, file, *args, **kwargs):
        calls.append(file)
        if len(calls) > 2:
            file.write(b"half")
            raise OSError(28, "No space left on device")
        save(image, file, *args, **kwargs)

    monkeypatch.setattr(labelling.Image.Image, "save", fill_up)
    assert run(room, tmp_path / "out") == 1
    assert written(tmp_path / "out") == ["0.png", "10.png"] and "No space" in summary(tmp_path / "out")["stopped_by"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_says_that_it_is_partial(how, tmp_path):
    write_sens(tmp_path / "scene", frames=60, width=160)
    out = tmp_path / "out"
    command = [sys.executable, "-m", "spacecache", "run", tmp_path / "scene", "--model", "demo", "--out", out]
    with subprocess.Popen(
        [*command, "--reuse", "off"], env=ENVIRONMENT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not (out / "labels" / "0.png").exists():
            time.sleep(0.005)
        process.send_signal(how)
    assert process.returncode != 0 and not summary(out)["complete"]
    assert how == signal.SIGKILL or summary(out)["frames"] >= 1
    assert all(np.asarray(Image.open(path)).shape == (120, 160) for path in (out / "labels").glob("*.png"))


def test_eval_scores_as_a_count_by_hand_does(room, tmp_path):
    assert main(["eval", room, "--model", "demo", "--json", tmp_path / "eval.json"]) == 0
    segmenter = spacecache.Segmenter(spacecache.load_model("demo"), "off")
    frames = list(spacecache.open_stream(room, labels=True))
    truth, labels = np.array([f.labels for f in frames]), np.array([segmenter(f).labels for f in frames])
    scored = (truth != 255) & (labels != 255)
    truth, labels = truth[scored], labels[scored]
    ious = [((truth == c) & (labels == c)).sum() / ((truth == c) | (labels == c)).sum() for c in {*truth, *labels}]
    figures = json.loads((tmp_path / "eval.json").read_text())
    assert figures["off"]["miou"] == pytest.approx(100 * np.mean(ious))
    assert figures["regions"]["gflops_per_frame"] < figures["off"]["gflops_per_frame"]


def test_iou_rules():
    confusion = Confusion(["a", "b", "c"])
    confusion.add(np.array([0, 0, 0, 1, 255], np.uint8), np.array([0, 1, 255, 1, 2], np.uint8))
    assert confusion.miou() == pytest.approx((100 / 3 + 50) / 2) and confusion.accuracy == 50
    assert confusion.miou(absent_is_zero=True) == pytest.approx((100 / 3 + 50) / 3)


def test_without_labels_run_works_and_eval_explains(tmp_path, capsys):
    write_folder(tmp_path / "room", labels=False)
    assert run(tmp_path / "room", tmp_path / "out") == 0
    assert main(["eval", tmp_path / "room", "--model", "demo"]) == 1 and "label" in capsys.readouterr().err


def test_the_demo_segments(tmp_path, capsys):
    assert main(["demo", "--out", tmp_path]) == 0
    printed = capsys.readouterr().out
    assert "demo model" in printed and float(printed.split("% of the points")[0].split()[-1]) > 70


def test_help_needs_no_heavy_import():
    code = (
        "import contextlib, sys; from spacecache.scripts.main import main\n"
        f"for name in {list(COMMANDS)}:\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])\n"
        "assert not {'torch', 'scipy', 'matplotlib'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert printed.stdout.count("usage:") == len(COMMANDS)
