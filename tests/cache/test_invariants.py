"""What holds in every reuse mode."""

import copy
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import OUTDOOR, from_above, lidar_frame, random_model, same
from padded_replay import padded_backend

from spacecache import Frame, ReuseSettings, Segmenter, SpacecacheError, load_model
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.streams.rooms import room_stream

MODES = ["paper", "context", "regions"]
MODEL = random_model()
MOVING = [from_above(n / 3, box=(0.1 * n, 0), x=0.07 * n) for n in range(6)]


def segmenter(mode, model=MODEL, **settings):
    return Segmenter(model, ReuseSettings(mode, confidence=0, scene_cells=1 << 16, **settings), "cpu")


def plain(frame, model=MODEL):
    return Segmenter(model, "off", "cpu")(frame)


def is_full(result):
    return all(stage.computed == stage.tokens for stage in result.stages)


def test_off_is_the_network_on_the_frames_voxels():
    off = Segmenter(MODEL, "off", "cpu")
    off(MOVING[0])
    scan = Scan(MOVING[1], MODEL.spec, off.backend)
    labels = MODEL.logits(scan.pyramid.coord, scan.features()).argmax(1)[scan.voxels.of_point]
    assert len(labels.unique()) > 1 and np.array_equal(off(MOVING[1]).labels.ravel(), labels)


@pytest.mark.parametrize("mode", MODES)
def test_the_first_frame_and_one_after_a_reset_equal_the_plain_network(mode):
    run = segmenter(mode)
    assert same(run(MOVING[0]), plain(MOVING[0]))
    assert run(MOVING[1]).reused.any()
    run.reset()
    result = run(MOVING[2])
    assert same(result, plain(MOVING[2])) and not result.reused.any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "frame",
    [from_above(100.0), from_above(-1.0), from_above(0.1, x=0.8), from_above(0.3, pose_error=(0, 0, 0.1))],
    ids=["stall", "backwards", "jump", "small jump"],
)
def test_a_break_in_the_stream_flushes(mode, frame):
    run = segmenter(mode)
    run(MOVING[0])
    result = run(frame)
    assert is_full(result) and same(result, plain(frame))


@pytest.mark.parametrize("family", ["litept", "ptv3", "utonia"])
@pytest.mark.parametrize("patch_size", [1024, 16])
@pytest.mark.parametrize("stages", [(3, 4), (0, 2)])
def test_with_context_a_repeated_frame_gives_the_plain_result_whatever_hits(family, patch_size, stages):
    model = random_model(family, patch_size=patch_size)
    run, expected, shares = segmenter("context", model, stages=stages, memory=False), plain(MOVING[0], model), set()
    for time in (0, 0.001, 0.3, 1.0):
        result = run(replace(MOVING[0], timestamp=time))
        assert same(result, expected)
        shares.add(result.stages[stages[0]].computed)
    assert len(shares) == 4


def test_in_paper_mode_the_misses_lose_their_context():
    run = segmenter("paper")
    results = [run(replace(MOVING[0], timestamp=time)) for time in (0, 0.3)]
    assert not np.array_equal(results[0].confidence, results[1].confidence)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("step", [1 / 30, 0.15, 0.4])
def test_no_feature_outlives_its_lifetime(mode, step):
    run = segmenter(mode, lifetime=0.5, refresh=0)
    for number in (0, 1, 2, 3, 7, 8, 9, 12, 13, 16, 17):
        frame = from_above(number * step)
        result, now = run(frame), run.timeline.now
        cache = run.cache.features
        usable = (cache.table.keys > 0) & (cache.due > now)
        assert usable.any() and (now - cache.table.written[usable] < 0.5).all()
        if mode == "regions":
            is_overdue = now - run.memory.table.written.max() >= 0.5
            assert not is_overdue or result.provisional.all()


@pytest.mark.parametrize("sensor", ["depth", "lidar"])
def test_doubtful_regions_are_not_kept(sensor):
    model = MODEL if sensor == "depth" else random_model(preprocessing=OUTDOOR)
    run = Segmenter(model, ReuseSettings("context", confidence=1), "cpu")
    frames = MOVING[:2] if sensor == "depth" else [lidar_frame(0), lidar_frame(0.1)]
    assert all(is_full(run(frame)) for frame in frames)


@pytest.mark.parametrize("mode", MODES)
def test_runs_are_repeatable_independent_and_leave_their_inputs_alone(mode):
    before, first, second = copy.deepcopy(MOVING), segmenter(mode), segmenter(mode)
    results = [first(frame) for frame in MOVING]
    kept = copy.deepcopy(results)
    for frame, result in zip(MOVING, kept, strict=True):
        first(from_above(frame.timestamp + 2, x=3))
        assert np.array_equal(second(frame).points, result.points)
    assert all(np.array_equal(a.points, b.points) for a, b in zip(results, kept, strict=True))
    for a, b in zip(MOVING, before, strict=True):
        assert np.array_equal(a.sensor.depth, b.sensor.depth) and np.array_equal(a.pose, b.pose)


@pytest.mark.parametrize("mode", ["off", "regions"])
def test_a_world_at_utm_offsets_gives_the_same_labels(mode):
    near, far, offset = segmenter(mode), segmenter(mode), np.zeros((4, 4))
    offset[:3, 3] = 0.32 * np.array([1_500_000, -17_000_000, 300])
    for frame in MOVING[:3]:
        assert (near(frame).labels == far(replace(frame, pose=frame.pose + offset)).labels).mean() > 0.995


def test_travel_beyond_the_keys_range_starts_over():
    run = segmenter("regions")
    run(from_above(0, box=(0, 0)))
    elsewhere = from_above(1e4, x=0.02 * 2**20)
    assert same(run(elsewhere), plain(elsewhere))


@pytest.mark.parametrize("step", ["voxelise", "lookup", "features", "stage 0", "stage 3", "decoder", "label", "commit"])
def test_an_error_inside_a_frame_leaves_the_cache_as_it_was_or_empty(step):
    run, undisturbed = segmenter("regions"), segmenter("regions")
    run(MOVING[0]), undisturbed(MOVING[0])

    def fail(name):
        if name == step:
            raise KeyboardInterrupt

    run.on_step = fail
    with pytest.raises(KeyboardInterrupt):
        run(MOVING[1])
    run.on_step = lambda name: None
    result = run(MOVING[2])
    assert same(result, undisturbed(MOVING[2])) or same(result, plain(MOVING[2]))


def test_memory_is_capped_and_flat():
    def tensor_bytes():
        gc.collect()
        return sum(
            x.untyped_storage().nbytes()
            for x in gc.get_objects()
            if type(x) is torch.Tensor and x.is_cpu and not x.is_mkldnn
        )

    run, sizes = segmenter("regions", cache_mb=0.2), []
    for number in range(60):
        assert (run(from_above(number / 3, x=0.5 * number)).labels != 255).all()
        if number % 20 == 19:
            sizes.append(tensor_bytes())
            run.reset()
    assert run.cache.nbytes < 0.21 * 2**20 and sizes[2] <= sizes[0]


@pytest.mark.parametrize("mode", ["off", *MODES])
@pytest.mark.parametrize("sensor", ["depth", "lidar"])
def test_padding_and_replay_change_nothing(mode, sensor, monkeypatch):
    model = MODEL if sensor == "depth" else random_model(preprocessing=OUTDOOR)
    frames = MOVING[:4] if sensor == "depth" else [lidar_frame(n / 5, 0.2 * n, 0.05 * n) for n in range(3)]
    direct = segmenter(mode, model)
    monkeypatch.setattr("spacecache.runtime.model.deploy.choose_backend", lambda *_: padded_backend())
    padded = segmenter(mode, model)
    for frame in frames:
        a, b = direct(frame), padded(frame)
        assert a.stages == b.stages and a.gflops == b.gflops and same(a, b)


def test_lidar_regions_are_keyed_in_the_world():
    run = segmenter("context", random_model(preprocessing=OUTDOOR), lifetime=60)
    run(lidar_frame(0))
    stage = run(lidar_frame(0.2, x=1.3, yaw=0.7)).stages[3]
    assert stage.hits > 0.6 * stage.tokens


def test_missing_returns_get_no_label_and_change_no_other():
    model, frame = random_model(preprocessing=OUTDOOR), lidar_frame(0)
    junk = np.array([[0, 0, 0], [np.nan, 1, 1], [np.inf, 0, 0]])
    points, intensity = np.r_[junk, frame.sensor.points], np.r_[np.zeros(3), frame.sensor.intensity]
    result = Segmenter(model)(Frame.from_points(points, frame.pose, intensity=intensity))
    assert (result.labels[:3] == 255).all() and not result.confidence[:3].any()
    assert np.array_equal(result.labels[3:], Segmenter(model)(frame).labels)


@pytest.mark.parametrize("mode", ["off", *MODES])
def test_tiny_clouds(mode):
    run = segmenter(mode, random_model(preprocessing=OUTDOOR))
    for number, count in enumerate([1, 1, 0, 2]):
        result = run(Frame.from_points(np.ones((count, 3)), np.eye(4), number / 10, np.zeros(count)))
        assert result.labels.shape == (count,) and (result.labels < 4).all() and bool(result.skipped) == (count == 0)


def test_without_poses_nothing_is_reused_and_a_lost_pose_is_skipped():
    run, sensor = segmenter("regions"), MOVING[0].sensor
    frame = Frame.from_rgbd(sensor.depth, sensor.color, sensor.intrinsics, None)
    assert all(is_full(run(frame)) for _ in range(2))
    lost = run(Frame.from_rgbd(sensor.depth, sensor.color, sensor.intrinsics, np.full((4, 4), -np.inf)))
    assert lost.skipped == "lost pose" and (lost.labels == 255).all()


def test_a_missing_feature_is_refused_by_name_unless_the_model_can_do_without():
    cloud = Frame.from_points(lidar_frame(0).sensor.points, np.eye(4))
    for model, word in ((MODEL, "colour"), (random_model(preprocessing=OUTDOOR), "intensity")):
        with pytest.raises(SpacecacheError, match=word):
            Segmenter(model)(cloud)
    tolerant = random_model(preprocessing=replace(MODEL.spec.preprocessing, optional=("color",)))
    assert (Segmenter(tolerant)(cloud).labels < 4).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "fast"},
        {"lifetime": float("nan")},
        {"stages": (7,)},
        {"stages": 3},
        {"stages": (2, 4)},
        {"mode": "off", "budget_ms": 5},
    ],
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(SpacecacheError):
        Segmenter(MODEL, ReuseSettings(**settings))


def test_a_model_of_the_vehicles_frame_sees_the_cloud_through_its_mounting():
    model, frame = random_model(preprocessing=replace(OUTDOOR, vehicle_frame=True)), lidar_frame(0)
    mounting, cloud = np.array([[0, 1, 0, 1], [-1, 0, 0, 0], [0, 0, 1, 2], [0, 0, 0, 1.0]]), frame.sensor
    mounted = Frame.from_points(cloud.points, frame.pose, intensity=cloud.intensity, mounting=mounting)
    moved = Frame.from_points(
        cloud.points @ mounting[:3, :3].T + mounting[:3, 3], frame.pose, intensity=cloud.intensity
    )
    assert same(plain(mounted, model), plain(moved, model)) and not same(plain(mounted, model), plain(frame, model))


def test_an_up_that_changes_is_refused():
    run = segmenter("regions")
    run(MOVING[0])
    with pytest.raises(SpacecacheError, match="up has changed"):
        run(replace(MOVING[1], up=np.array([0, 0.6, 0.8])))


def test_live_poses_in_millimetres_are_noticed(caplog):
    run = Segmenter(load_model("demo"), device="cpu")
    for frame in room_stream(3, 8, width=160):
        pose, camera = frame.pose * np.array([[1, 1, 1, 1000]] * 3 + [[1] * 4]), frame.sensor
        run(Frame.from_rgbd(camera.depth, camera.color, camera.intrinsics, pose, frame.timestamp))
    assert caplog.text.count("poses seem to be in millimetres") == 1


def test_timestamps_in_milliseconds_are_noticed(caplog):
    run = segmenter("regions")
    for number in range(8):
        run(from_above(5000 + 33 * number))
    assert caplog.text.count("timestamps in seconds") == 1


def test_a_longer_lifetime_saves_more_in_paper_mode():
    def computed(lifetime):
        run = segmenter("paper", lifetime=lifetime)
        return sum(run(from_above(n / 3)).stages[3].computed for n in range(5))

    assert computed(16 / 3) < 0.75 * computed(4 / 3)


def test_the_cache_rests_while_frames_do_not_overlap_and_resumes_when_they_do():
    run = segmenter("regions")
    for number in range(2):
        run(from_above(number, x=3 * number))
    stored = run.memory.table.keys.clone()
    assert same(run(from_above(2, x=6)), plain(from_above(2, x=6))) and torch.equal(run.memory.table.keys, stored)
    assert [run(from_above(time, x=6)).reused.any() for time in (3, 4)] == [False, True]
