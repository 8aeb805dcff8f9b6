"""The watcher of live frames' poses."""

from dataclasses import replace

import numpy as np
import pytest
from room_files import room_views

from spacecache.runtime.streams import pose_watch
from spacecache.runtime.streams.formats import open_stream
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.pose_watch import PoseWatcher

VIEWS = list(room_views(seed=4, frames=18).values())
FAULTS = {
    "inverted": np.linalg.inv,
    "millimetres": lambda pose: np.hstack([pose[:3, :3], pose[:3, 3:] * 1000]),
    "OpenGL": lambda pose: pose * (1, -1, -1, 1),
    "frozen": lambda _: VIEWS[0].pose,
}


def camera(views, change=lambda pose: pose, rate=3, **options):
    for index, view in enumerate(views):
        yield Frame.from_rgbd(view.depth, None, view.intrinsics, change(view.pose), rate and index / rate, **options)


def clouds(views, change=lambda pose: pose):
    """As from a driver that reuses its buffer."""
    buffer = np.zeros((views[0].depth.size, 3), np.float32)
    for frame in camera(views, change):
        buffer[:] = frame.sensor.sample().reshape(-1, 3)
        yield Frame.from_points(buffer, frame.pose, frame.timestamp)


@pytest.fixture
def warnings(caplog):
    def watch(frames):
        caplog.clear()
        watcher = PoseWatcher()
        for frame in frames:
            watcher.see(frame)
        return caplog.messages

    return watch


@pytest.mark.parametrize("sensor", [camera, clouds])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_one_warning_that_names_it(warnings, sensor, fault):
    (message,) = warnings(sensor(VIEWS, FAULTS[fault]))
    assert fault in message


@pytest.mark.parametrize("sensor", [camera, clouds])
def test_good_poses_get_none(warnings, sensor):
    assert not warnings(sensor(VIEWS))


def test_a_corridor_that_always_looks_the_same_gets_none(warnings):
    v, u = (np.mgrid[:120, :160] - np.array([59.5, 79.5])[:, None, None]) / 145
    depth = np.minimum(1 / np.abs(u), 1.2 / np.abs(v))
    poses = (np.array([[0, 0, 1, n / 3], [-1, 0, 0, 0], [0, -1, 0, 1.2]]) for n in range(12))
    lens = 145, 145, 79.5, 59.5
    assert not warnings(Frame.from_rgbd(depth * (depth < 4), None, lens, pose, n / 3) for n, pose in enumerate(poses))


def test_depth_in_another_unit(warnings):
    (message,) = warnings(camera(VIEWS, depth_scale=200))
    assert "5 times as many units" in message


def test_a_robot_that_waits_before_it_moves_and_has_no_timestamps(warnings):
    views = [VIEWS[0]] * 500 + [view for view in VIEWS for _ in range(10)]
    assert not warnings(camera(views, rate=None))
    assert "inverted" in warnings(camera(views, np.linalg.inv, rate=None))[0]


def test_a_noisy_camera_that_stands_still_while_someone_blocks_it(warnings):
    rng, depth = np.random.default_rng(0), VIEWS[0].depth
    views = [replace(VIEWS[0], depth=np.uint16(depth * rng.normal(1, 0.02, depth.shape))) for _ in range(60)]
    views[2:9] = [replace(VIEWS[0], depth=np.full_like(depth, 600))] * 7
    assert not warnings(camera(views))


def test_the_work_is_bounded_and_a_streams_frames_cost_none(warnings, monkeypatch):
    kept = []
    monkeypatch.setattr(pose_watch, "_kept", lambda frame: kept.append(frame) or frame)
    warnings(replace(frame, pose_checked=True) for frame in camera(VIEWS, np.linalg.inv))
    assert not kept
    warnings(camera(VIEWS * 20))
    assert len(kept) == 4
    warnings(camera(VIEWS[:1] * 3000))
    assert len(kept) < 20


@pytest.mark.parametrize("name", ["kitchen-3hz", "kitchen-30hz", "semantickitti/sequences/07"])
def test_recordings(shared, warnings, name):
    stream = open_stream(shared / "streams" / name, limit=12 if name == "kitchen-3hz" else 60)
    # The drive lasts a second, so it is slowed until it holds enough pairs.
    slower = 3 if "kitti" in name else 1
    frames = [replace(frame, pose_checked=False, timestamp=frame.timestamp * slower) for frame in stream]
    assert not warnings(frames)
    assert "inverted" in warnings(replace(frame, pose=np.linalg.inv(frame.pose)) for frame in frames)[0]
