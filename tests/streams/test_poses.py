"""Up directions, wrong poses and interpolation."""

import argparse
import shutil

import numpy as np
import pytest
from PIL import Image
from room_files import room_views, write_folder
from scipy.spatial.transform import Rotation, Slerp

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.formats import open_stream
from spacecache.runtime.streams.trajectory import Trajectory, pose_matrices
from spacecache.scripts.stream_options import add_stream_arguments, open_from_arguments

VIEWS = room_views(seed=4, frames=8)


@pytest.fixture
def scene(tmp_path):
    return write_folder(tmp_path, seed=4, frames=8)


def rewrite(scene, change):
    for index, view in VIEWS.items():
        np.savetxt(scene / f"pose/{index}.txt", change(view.pose))


def in_units(per_metre):
    return lambda pose: np.hstack([pose[:3, :3], pose[:3, 3:] * per_metre])


def degrees(a, b):
    return np.degrees(np.arccos(np.clip(a @ b, -1, 1)))


@pytest.mark.parametrize("tilt", [20, 50, 90, -90, 180])
def test_up_is_found_in_a_tilted_world_at_a_utm_offset(scene, tilt, caplog):
    world = np.eye(4)
    world[:3, :3], world[:3, 3] = Rotation.from_euler("x", tilt, degrees=True).as_matrix(), (5e5, 5.4e6, 300)
    rewrite(scene, lambda pose: world @ pose)
    assert degrees(open_stream(scene)[0].up, world[:3, 2]) < 1
    assert "estimated up" in caplog.text


def test_a_good_stream_keeps_the_formats_up_and_says_nothing(scene, caplog):
    assert {tuple(frame.up) for frame in open_stream(scene)} == {(0, 0, 1)}
    assert not caplog.records


def test_a_camera_without_poses_gets_an_up_per_frame(scene, caplog):
    shutil.rmtree(scene / "pose")
    for frame, view in zip(open_stream(scene), VIEWS.values(), strict=True):
        assert frame.pose is None and degrees(frame.up, view.pose[2, :3]) < 4
    assert "no pose files" in caplog.text


@pytest.mark.parametrize(
    ("mistake", "change"),
    [
        ("inverted", np.linalg.inv),
        ("millimetres", in_units(1000)),
        ("centimetres", in_units(100)),
        ("opengl", lambda pose: pose @ np.diag([1, -1, -1, 1])),
    ],
)
def test_a_mistake_is_named_and_its_option_undoes_it(scene, mistake, change):
    rewrite(scene, change)
    with pytest.raises(InputError, match=f"--poses-are {mistake}"):
        open_stream(scene)
    np.testing.assert_allclose(open_stream(scene, poses_are=mistake)[1].pose, VIEWS[10].pose, atol=1e-9)
    np.testing.assert_allclose(open_stream(scene, poses_are="correct")[1].pose[:3], change(VIEWS[10].pose)[:3])


@pytest.mark.parametrize("unit", [4000, 5000, 10000])
@pytest.mark.parametrize("seed", [3, 4, 8])
def test_depth_in_another_unit_disagrees_with_the_poses(tmp_path, seed, unit):
    scene, views = write_folder(tmp_path, seed=seed, frames=8), room_views(seed=seed, frames=8)
    for index, view in views.items():
        Image.fromarray(np.uint16(view.depth * (unit / 1000))).save(scene / f"depth/{index}.png")
    with pytest.raises(InputError, match=rf"--depth-scale \({unit} "):
        open_stream(scene)
    np.testing.assert_allclose(open_stream(scene, depth_scale=unit)[0].sensor.depth, views[0].depth / 1000, atol=1e-6)


def test_frozen_poses_are_refused_unless_the_view_is_still_too(scene):
    rewrite(scene, lambda _: VIEWS[0].pose)
    with pytest.raises(InputError, match="frozen"):
        open_stream(scene)
    assert open_stream(scene, poses_are="unusable")[0].pose is None
    for index in VIEWS:
        Image.fromarray(VIEWS[0].depth).save(scene / f"depth/{index}.png")
    assert [frame.problem for frame in open_stream(scene)] == [None] * 8


def test_a_tracker_that_freezes_midway_is_noticed(tmp_path, caplog):
    scene = write_folder(tmp_path, seed=4, frames=18)
    for index in range(40, 180, 10):
        np.savetxt(scene / f"pose/{index}.txt", VIEWS[30].pose, "%f")
    list(open_stream(scene))
    assert caplog.text.count("frozen from frame 30") == 1


@pytest.mark.parametrize("step", [0.05, 0.5, 3])
def test_a_view_that_never_changes_is_no_evidence_against_motion(scene, step):
    for index in VIEWS:
        Image.fromarray(VIEWS[0].depth).save(scene / f"depth/{index}.png")
        np.savetxt(scene / f"pose/{index}.txt", VIEWS[0].pose + np.outer([step * index / 10, 0, 0, 0], [0, 0, 0, 1]))
    assert len(open_stream(scene)) == 8


def test_interpolation_agrees_with_scipy():
    rng = np.random.default_rng(0)
    times, positions = np.cumsum(rng.uniform(0.05, 0.1, 20)), rng.normal(size=(20, 3))
    turns = Rotation.from_quat(rng.normal(size=(20, 4)))
    wanted, order = np.r_[rng.uniform(times[0], times[-1], 50), times], rng.permutation(20)
    poses = Trajectory(times[order], pose_matrices(np.c_[positions, turns.as_quat()])[order]).at(wanted)
    np.testing.assert_allclose(poses[:, :3, :3], Slerp(times, turns)(wanted).as_matrix(), atol=1e-9)
    np.testing.assert_allclose(poses[:, 0, 3], np.interp(wanted, times, positions[:, 0]), atol=1e-9)


def test_no_pose_is_invented_across_a_dropout_or_past_the_ends():
    poses = Trajectory(np.array([0, 0.1, 0.2, 5, 5.1]), np.tile(np.eye(4), (5, 1, 1))).at(
        np.array([-1, 0.15, 2, 5.11, 6])
    )
    assert np.isnan(poses[:, 0, 0]).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize(("word", "up"), [("-y", [0, -1, 0]), ("-0.6,0,0.8", [-0.6, 0, 0.8])])
def test_the_command_line_takes_a_negative_up(scene, word, up):
    parser = argparse.ArgumentParser()
    add_stream_arguments(parser.add_subparsers().add_parser("run"))
    stream = open_from_arguments(scene, parser.parse_args(["run", "--up", word, "--stride", "3"]), labels=True)
    assert len(stream) == 3 and stream[0].labels is not None
    np.testing.assert_allclose(stream[0].up, up)
