import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.checks import MAX_IMAGE_SIDE, MAX_POINTS, MAX_RANGE
from spacecache.runtime.streams.frame import Frame

K = (10.0, 11.0, 3.5, 2.5)
MATRIX = np.array([[10, 0, 3.5], [0, 11, 2.5], [0, 0, 1]])
DEPTH = np.full((6, 8), 1500, np.uint16)
COLOR = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
POSE = np.array([[0, -1, 0, 500_000.123], [1, 0, 0, 5_400_000.456], [0, 0, 1, 3], [0, 0, 0, 1]])


def rgbd(depth=DEPTH, color=COLOR, intrinsics=K, pose=POSE, **more):
    return Frame.from_rgbd(depth, color, intrinsics, pose, **more)


@pytest.mark.parametrize(
    ("depth", "scale"),
    [
        (DEPTH, None),
        (DEPTH / 1000, None),
        (DEPTH * 5, 5000),
        (DEPTH.astype("f4"), 1000),
        (DEPTH.astype(">u2"), None),
        (DEPTH.astype("i4")[..., None], None),
        (np.asfortranarray(DEPTH), None),
        ((DEPTH / 1000).astype("f2"), None),
    ],
)
def test_depth_becomes_metres(depth, scale):
    metres = rgbd(depth, depth_scale=scale).sensor.depth
    assert metres.dtype == np.float32 and metres.flags.c_contiguous
    np.testing.assert_array_equal(metres, np.full((6, 8), 1.5))


def test_bad_readings_become_zero_and_the_input_is_untouched():
    depth = np.full((6, 8), 2, np.float32)
    depth[1, :6] = np.nan, np.inf, -np.inf, -1, 65535, 1e9
    before = depth.copy()
    assert rgbd(depth).sensor.depth[1].tolist() == [0, 0, 0, 0, 0, 0, 2, 2]
    np.testing.assert_array_equal(depth, before)
    assert rgbd(np.full((6, 8), 65535, np.uint16)).problem == "no depth readings"


@pytest.mark.parametrize(
    "color",
    [
        COLOR.repeat(2, 0).repeat(2, 1),
        np.dstack([COLOR, COLOR[..., 0]]),
        COLOR / 255,
        COLOR * np.uint16(257),
        COLOR * 1.0,
    ],
)
def test_colour_becomes_rgb_bytes_at_depth_resolution(color):
    np.testing.assert_array_equal(rgbd(color=color).sensor.color, COLOR)


def test_grey_fills_all_channels():
    np.testing.assert_array_equal(rgbd(color=COLOR[..., 0]).sensor.color, COLOR[..., [0, 0, 0]])


@pytest.mark.parametrize("intrinsics", [MATRIX, MATRIX.ravel(), np.pad(MATRIX, (0, 1)), np.pad(MATRIX, (0, 1))[:3]])
def test_intrinsics_may_be_a_matrix(intrinsics):
    assert rgbd(intrinsics=intrinsics).sensor.intrinsics == K


@pytest.mark.parametrize("pose", [POSE, POSE[:3], POSE.tolist(), POSE.ravel()])
def test_a_pose_keeps_its_millimetres_at_utm_offsets(pose):
    np.testing.assert_array_equal(rgbd(pose=pose).pose, POSE)


@pytest.mark.parametrize("value", [-np.inf, np.nan, 0])
def test_a_lost_pose_is_a_problem_and_no_error(value):
    frame = rgbd(pose=np.full((4, 4), value))
    assert frame.lost and frame.problem == "lost pose"


def test_a_camera_without_a_pose_is_taken_as_level():
    frame = rgbd(pose=None)
    assert (frame.lost, frame.problem, frame.up.tolist()) == (False, None, [0, -1, 0])


@pytest.mark.parametrize(
    ("up", "vector"), [("-y", [0, -1, 0]), ("+X", [1, 0, 0]), ("0, 3, 4", [0, 0.6, 0.8]), ((0, 0, 2), [0, 0, 1])]
)
def test_up(up, vector):
    np.testing.assert_allclose(rgbd(up=up).up, vector)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depth": DEPTH.astype(np.uint8)}, "8-bit"),
        ({"depth": DEPTH * 1.0}, "depth_scale"),
        ({"depth": DEPTH / 1000, "depth_scale": 1000}, "depth_scale"),
        ({"depth": np.zeros((1, MAX_IMAGE_SIDE + 1), np.uint16)}, "each side"),
        ({"depth": np.zeros((0, 8), np.uint16)}, "each side"),
        ({"depth": None}, "array of numbers"),
        ({"depth_scale": 0}, "positive"),
        ({"color": COLOR.transpose(2, 0, 1)}, "channels last"),
        ({"intrinsics": MATRIX.T}, "transposed"),
        ({"intrinsics": (0, 0, 4, 3)}, "focal"),
        ({"intrinsics": (20, 22, 7.5, 5.5)}, "resized"),
        ({"intrinsics": (10, 11, 4, np.nan)}, "principal point"),
        ({"pose": POSE.T}, "transposed"),
        ({"pose": np.diag([2, 2, 2, 1])}, "not a rotation"),
        ({"pose": np.diag([1, 1, -1, 1])}, "not a rotation"),
        ({"pose": np.eye(3)}, "4x4"),
        ({"up": "w"}, "axis"),
        ({"up": (0, 0, 0)}, "non-zero"),
        ({"timestamp": 1.7e18}, "seconds"),
    ],
)
def test_wrong_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        rgbd(**change)


@pytest.mark.parametrize(
    ("points", "problem"),
    [
        ([], "no valid points"),
        (np.full((5, 3), np.nan), "no valid points"),
        (np.zeros((5, 3)), "no valid points"),
        ([[1, 2, 3]], None),
    ],
)
def test_degenerate_clouds_keep_their_length(points, problem):
    frame = Frame.from_points(points, POSE, intensity=np.zeros(len(points)), color=np.zeros((len(points), 3)))
    assert (frame.shape, frame.problem) == ((len(points),), problem)


@pytest.mark.parametrize(
    ("values", "scale"),
    [([0, 0.2, 1], None), ([0, 51.0, 255], None), (np.uint8([0, 51, 255]), None), ([np.nan, 200, 3000], 1000)],
)
def test_intensity_becomes_a_share(values, scale):
    frame = Frame.from_points(np.ones((3, 3)), None, intensity=values, intensity_scale=scale)
    np.testing.assert_allclose(frame.sensor.intensity, [0, 0.2, 1], atol=1e-7)


@pytest.mark.parametrize(
    ("points", "more", "message"),
    [
        (POSE[None, :3, 3], {}, "sensor's frame"),
        (np.ones((5, 4)), {}, r"\(N, 3\)"),
        (np.broadcast_to(1.0, (MAX_POINTS + 1, 3)), {}, "limit"),
        (np.ones((2, 3)), {"intensity": [1, 4000]}, "intensity_scale"),
        (np.ones((2, 3)), {"intensity": [1]}, "shape"),
    ],
)
def test_wrong_clouds_are_named(points, more, message):
    with pytest.raises(InputError, match=message):
        Frame.from_points(points, None, **more)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(arrays.arrays(st.sampled_from(["u2", "i4", "f2", "f4", "f8", "u8"]), (6, 8)))
def test_any_depth_is_refused_or_comes_out_in_range(depth):
    try:
        metres = rgbd(depth).sensor.depth
    except InputError:
        return
    assert ((metres >= 0) & (metres <= MAX_RANGE)).all()
