import json

import numpy as np
import pytest
from pypcd4 import Encoding, PointCloud
from scipy.spatial.transform import Rotation

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.classes import NUSCENES, SEMANTIC_KITTI, WAYMO
from spacecache.runtime.streams.formats import open_stream
from spacecache.runtime.streams.kitti import write_kitti_labels

POINTS = np.array([[1, 2, -1], [4.5, -5, 0.25], [np.nan] * 3, [0, 0, 0], [-70, 8, 2]], np.float32)
STRENGTH = np.array([0, 0.2, 0.4, 0.6, 1], np.float32)
COLORS = np.arange(15, dtype=np.uint8).reshape(5, 3) * 17
TURNS = Rotation.from_euler("zy", [[0, 0], [0.1, 0.01], [0.2, 0.02]])
POSES = np.tile(np.eye(4), (3, 1, 1))
POSES[:, :3, :3], POSES[:, :3, 3] = TURNS.as_matrix(), [[0, 0, 0], [1, 0.1, 0], [2, 0.3, 0.05]]
TO_CAMERA = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.07], [1, 0, 0, -0.3], [0, 0, 0, 1]])


def assert_is_the_drive(stream):
    for frame, pose in zip(stream, POSES, strict=True):
        np.testing.assert_array_equal(frame.sensor.points, POINTS)
        np.testing.assert_allclose(frame.sensor.intensity, STRENGTH, atol=1e-6)
        np.testing.assert_allclose(frame.pose, pose, atol=1e-5)
        assert frame.sensor.valid.tolist() == [True, True, False, False, True]


@pytest.fixture
def kitti(tmp_path):
    folder = tmp_path / "sequences/08"
    for name in ("velodyne", "labels"):
        (folder / name).mkdir(parents=True)
    for index in range(3):
        np.c_[POINTS, STRENGTH].tofile(folder / f"velodyne/{index:06d}.bin")
        np.uint32([10 | 7 << 16, 252, 1, 60, 259]).tofile(folder / f"labels/{index:06d}.label")
    np.savetxt(folder / "poses.txt", (TO_CAMERA @ POSES @ np.linalg.inv(TO_CAMERA))[:, :3].reshape(3, 12))
    np.savetxt(folder / "times.txt", [0, 0.104, 0.207])
    (folder / "calib.txt").write_text(f"P0: {'1 ' * 12}\r\nTr: {' '.join(map(str, TO_CAMERA[:3].ravel()))}\r\n")
    return folder


def test_semantic_kitti(kitti):
    stream = open_stream(kitti, labels=True)
    assert_is_the_drive(stream)
    frame = stream[1]
    assert (stream.class_names, stream.iou_rule, frame.name, frame.timestamp) == (
        SEMANTIC_KITTI,
        "zero",
        "000001",
        0.104,
    )
    assert (frame.labels.tolist(), frame.moving.tolist()) == ([0, 0, 255, 8, 4], [False, True, False, False, True])


def test_a_gap_in_the_scans_keeps_each_with_its_own_pose(kitti):
    (kitti / "velodyne/000001.bin").unlink()
    np.testing.assert_allclose(open_stream(kitti)[1].pose, POSES[2], atol=1e-9)


def test_fewer_poses_than_scans(kitti):
    np.savetxt(kitti / "poses.txt", np.loadtxt(kitti / "poses.txt")[:2])
    with pytest.raises(InputError, match=r"poses\.txt: it has 2 poses for 3 scans"):
        open_stream(kitti)
    assert [frame.problem for frame in open_stream(kitti, limit=2)] == [None, None]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("calib.txt", b"P0: 1 2 3", r"calib\.txt: it has no Tr"),
        ("velodyne/000001.bin", bytes(70), r"frame 000001: .*000001\.bin: .*cut short"),
        ("labels/000002.label", bytes(16), r"000002\.label: it has 4 labels for a scan of 5"),
    ],
)
def test_kitti_faults_are_named(kitti, name, content, message):
    (kitti / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(open_stream(kitti, labels=True))


def test_an_empty_scan_is_skipped(kitti):
    (kitti / "velodyne/000000.bin").write_bytes(b"")
    frames = list(open_stream(kitti))
    assert [frame.problem for frame in frames] == ["no valid points", None, None]
    np.testing.assert_array_equal(frames[1].sensor.intensity, STRENGTH)


def test_the_root_of_the_dataset_suggests_a_sequence(kitti):
    with pytest.raises(InputError, match="sequences/08"):
        open_stream(kitti.parents[1])


def test_written_labels_are_the_benchmarks_ids(tmp_path):
    write_kitti_labels(path := tmp_path / "0.label", np.uint8([*range(19), 255]))
    ids = [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81, 0]
    assert np.fromfile(path, "<u4").tolist() == ids
    write_kitti_labels(path, np.uint8([0, 1]), ["Traffic sign", "car"])
    assert np.fromfile(path, "<u4").tolist() == [81, 10]
    with pytest.raises(InputError, match="sofa"):
        write_kitti_labels(path, np.uint8([0]), ["sofa"])


def save_ply(path, text):
    rows = np.rec.fromarrays([*POINTS.T, STRENGTH * 255, *COLORS.T], "<f8,<f8,<f8,<f4,u1,u1,u1")
    fields = ("double x", "double y", "double z", "float intensity", "uchar red", "uchar green", "uchar blue")
    header = f"ply\nformat {'ascii' if text else 'binary_little_endian'} 1.0\nelement vertex 5\n"
    header += "".join(f"property {field}\n" for field in fields) + "end_header\n"
    body = "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist()).encode() if text else rows.tobytes()
    path.write_bytes(header.encode() + body)


def save_pcd(path, encoding):
    packed = COLORS @ np.uint32([65536, 256, 1])
    columns, names = [*POINTS.T, STRENGTH, packed], ("x", "y", "z", "intensity", "rgb")
    PointCloud.from_points(columns, names, [np.float32] * 4 + [np.uint32]).save(path, encoding)


SAVERS = {
    "text.ply": lambda path: save_ply(path, text=True),
    "binary.PLY": lambda path: save_ply(path, text=False),
    "text.pcd": lambda path: save_pcd(path, Encoding.ASCII),
    "binary.pcd": lambda path: save_pcd(path, Encoding.BINARY),
    "compressed.pcd": lambda path: save_pcd(path, Encoding.BINARY_COMPRESSED),
    "plain.npy": lambda path: np.save(path, np.c_[POINTS, STRENGTH]),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_folder_of_clouds(tmp_path, kind):
    for number in (1, 2, 10):
        SAVERS[kind](tmp_path / f"scan_{number}{kind[-4:]}")
    (tmp_path / f"map{kind[-4:]}").write_text("a stray")
    np.savetxt(tmp_path / "poses.txt", POSES[:, :3].reshape(3, 12), delimiter=",")
    stream = open_stream(tmp_path)
    assert_is_the_drive(stream)
    assert [frame.name for frame in stream] == ["scan_1", "scan_2", "scan_10"]
    if "npy" not in kind:
        np.testing.assert_array_equal(stream[0].sensor.color, COLORS)


@pytest.mark.parametrize("kind", SAVERS)
def test_a_cut_cloud_is_named(tmp_path, kind):
    SAVERS[kind](path := tmp_path / kind)
    data = path.read_bytes()
    path.write_bytes(b"".join(data.splitlines(True)[:-1]) if "text" in kind else data[:-9])
    with pytest.raises(InputError, match=kind):
        list(open_stream(path))


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("text", ["ascii", "binary"])
def test_clouds_of_no_point_and_of_one(tmp_path, count, text):
    body = (b"1 2 3\n" if text == "ascii" else np.float32([1, 2, 3]).tobytes()) * count
    pcd = "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\n"
    pcd += f"WIDTH {count}\nHEIGHT 1\nPOINTS {count}\nDATA {text}\n"
    ply = f"ply\nformat {text.replace('binary', 'binary_little_endian')} 1.0\nelement vertex {count}\n"
    ply += "property float x\nproperty float y\nproperty float z\nend_header\n"
    for name, header in (("a.pcd", pcd), ("a.ply", ply)):
        (tmp_path / name).write_bytes(header.encode() + body)
        assert open_stream(tmp_path / name)[0].sensor.points.tolist() == [[1, 2, 3]] * count


@pytest.mark.parametrize(
    "names",
    [(0, 1, 2), ("1700000000.0", "1700000000.1", "1700000000.2"), range(17 * 10**17, 17 * 10**17 + 3 * 10**8, 10**8)],
)
def test_a_tum_trajectory_goes_by_time_or_by_line(tmp_path, names):
    (tmp_path / "clouds").mkdir()
    for name in names:
        np.save(tmp_path / f"clouds/{name}.npy", np.c_[POINTS, STRENGTH])
    rows = np.c_[1.7e9 + np.arange(3) / 10, POSES[:, :3, 3], TURNS.as_quat()]
    np.savetxt(tmp_path / "trajectory.txt", rows if names[0] == 0 else np.vstack([rows[0] - np.eye(8)[0], rows]))
    for path in (tmp_path, tmp_path / "clouds"):
        assert_is_the_drive(stream := open_stream(path))
        assert stream[2].timestamp == pytest.approx(1.7e9 + 0.2, abs=1e-5)
    shuffled = np.c_[rows[:, [0, 2, 1, 3, 7, 4, 5, 6]], [9, 9, 9]]
    np.savetxt(tmp_path / "trajectory.txt", shuffled, header="time,ty,tx,tz,qw,qx,qy,qz,id", delimiter=",", comments="")
    assert_is_the_drive(open_stream(tmp_path))
    np.savetxt(tmp_path / "trajectory.txt", rows, header="when east north up qw qx qy qz")
    with pytest.raises(InputError, match="qw before qx"):
        open_stream(tmp_path)


def test_a_pickle_is_never_loaded(tmp_path):
    np.save(tmp_path / "0.npy", np.array([{}], object))
    with pytest.raises(InputError, match=r"0\.npy"):
        list(open_stream(tmp_path))


def test_waymo(tmp_path):
    for index, pose in enumerate(POSES):
        (folder := tmp_path / str(1_550_000_000_000_000 + index * 500_000)).mkdir()
        arrays = {
            "coord": POINTS,
            "strength": STRENGTH[:, None],
            "pose": np.float32(pose),
            "segment": [0, 21, -1, 3, 4],
        }
        for name, array in (arrays | {"mask": np.array([{}], object)}).items():
            np.save(folder / name, array)
    stream = open_stream(tmp_path, labels=True)
    assert_is_the_drive(stream)
    assert (stream.class_names, stream[1].timestamp) == (WAYMO, 1_550_000_000.5)
    assert stream[1].labels.tolist() == [0, 21, 255, 3, 4]


def write_nuscenes(root):
    """Two scenes of two keyframes, each with a sweep and a camera image that must be passed over."""
    rng = np.random.RandomState(0)

    def placed(token, spread, **more):
        turn = rng.normal(size=4)
        rotation = (turn / np.linalg.norm(turn)).tolist()
        return {"token": token, "rotation": rotation, "translation": rng.uniform(0, spread, 3).tolist(), **more}

    tables = {name: [] for name in ("scene", "sample", "sample_data", "ego_pose", "lidarseg")}
    tables["sensor"] = [
        {"token": name, "channel": name, "modality": kind}
        for name, kind in (("CAM_FRONT", "camera"), ("LIDAR_TOP", "lidar"))
    ]
    tables["calibrated_sensor"] = [placed(f"on {name}", 2, sensor_token=name) for name in ("CAM_FRONT", "LIDAR_TOP")]
    for folder in ("v1.0-mini", "samples", "lidarseg/v1.0-mini"):
        (root / folder).mkdir(parents=True)
    for scene in ("scene-0001", "scene-0002"):
        tables["scene"].append({"token": scene, "name": scene, "first_sample_token": f"{scene}-0"})
        for step in (1, 0):
            sample = f"{scene}-{step}"
            tables["sample"].append({"token": sample, "scene_token": scene, "next": "" if step else f"{scene}-1"})
            for channel, key in (("LIDAR_TOP", True), ("LIDAR_TOP", False), ("CAM_FRONT", True)):
                token = f"{sample}_{channel}{'' if key else '_sweep'}"
                tables["ego_pose"].append(placed(f"at {token}", 2000))
                tables["sample_data"].append({
                    "token": token, "sample_token": sample, "ego_pose_token": f"at {token}", "is_key_frame": key,
                    "calibrated_sensor_token": f"on {channel}", "filename": f"samples/{token}.pcd.bin",
                    "timestamp": 1_532_402_927_000_000 + step * 500_000,
                })  # fmt: skip
            token, labels = f"{sample}_LIDAR_TOP", f"lidarseg/v1.0-mini/{sample}.bin"
            np.c_[POINTS, STRENGTH * 255, np.float32(range(5))].tofile(root / f"samples/{token}.pcd.bin")
            np.uint8([17, 2, 0, 31, 30]).tofile(root / labels)
            tables["lidarseg"].append({"token": token, "sample_data_token": token, "filename": labels})
    for name, rows in tables.items():
        (root / f"v1.0-mini/{name}.json").write_text(json.dumps(rows))


def test_nuscenes(tmp_path):
    write_nuscenes(tmp_path)
    with pytest.raises(InputError, match="--scene: scene-0001, scene-0002"):
        open_stream(tmp_path)
    # From nuscenes-devkit 1.2.0 on these tables: transform_matrix of ego_pose, times that of calibrated_sensor.
    expected = [
        [
            [-0.998515801, -0.025335462, -0.048211085, 1859.823505512],
            [0.054363031, -0.51719816, -0.854137415, 636.598069539],
            [-0.003294719, -0.855490607, 0.517807847, 1336.113204184],
        ],
        [
            [0.147519042, -0.52338035, -0.839232471, 1641.350243784],
            [-0.982612851, -0.174273, -0.064038326, 195.52436585],
            [-0.112739159, 0.834087484, -0.539988844, 1674.738509887],
        ],
    ]
    for path in (tmp_path, tmp_path / "v1.0-mini"):
        stream = open_stream(path, scene="scene-0002", labels=True)
        np.testing.assert_allclose([frame.pose[:3] for frame in stream], expected, atol=1e-8)
    frame = stream[1]
    assert (stream.class_names, frame.name, frame.timestamp) == (NUSCENES, "scene-0002-1_LIDAR_TOP", 1_532_402_927.5)
    assert frame.labels.tolist() == [3, 6, 255, 255, 15]
    np.testing.assert_allclose(frame.sensor.intensity, STRENGTH, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        lambda i: f"{i}_lidar0",
        lambda i: f"scan ({i})",
        lambda i: f"{i}_étage",
        lambda i: f"{i}_{1_700_000_000 + i / 10:.1f}",
        lambda i: f"cloud_{1_700_000_000 + i // 10}_{i % 10}00000000",
        lambda i: f"2024-01-01_12-00-{i // 10:02d}-{i % 10}00",
    ],
)
def test_no_cloud_is_dropped_or_out_of_order_however_it_is_named(tmp_path, name):
    for index in range(15):
        np.save(tmp_path / f"{name(index)}.npy", [[index + 1.0, 0, 0]])
    frames = list(open_stream(tmp_path))
    assert [frame.sensor.points[0, 0] for frame in frames] == list(range(1, 16))
    assert len({frame.name for frame in frames}) == 15
    np.testing.assert_allclose(np.diff([frame.timestamp for frame in frames]), 0.1, atol=1e-5)


@pytest.mark.parametrize(("width", "kind"), [(3, "<f4"), (5, "<f4"), (6, "<f4"), (4, "<f8")])
def test_a_bin_file_of_another_layout_is_refused(tmp_path, width, kind):
    rng = np.random.default_rng(0)
    table = np.c_[rng.normal(0, 5, (400, 3)), rng.uniform(0, 1, (400, 3))]
    table[:, :width].astype(kind).tofile(tmp_path / "0.bin")
    with pytest.raises(InputError, match="does not hold 4 float32"):
        list(open_stream(tmp_path))


@pytest.mark.parametrize("height", [3, 4])
def test_matrices_one_below_another(tmp_path, height):
    for index in range(3):
        np.save(tmp_path / f"{index}.npy", np.c_[POINTS, STRENGTH])
    np.savetxt(tmp_path / "poses.txt", rows := POSES[:, :height].reshape(-1, 4))
    assert_is_the_drive(open_stream(tmp_path))
    np.savetxt(tmp_path / "poses.txt", rows[1:])
    with pytest.raises(InputError, match=f"not whole {height}x4 matrices"):
        open_stream(tmp_path)


@pytest.mark.parametrize("text", [True, False])
def test_a_ply_file_as_pcl_writes_it(tmp_path, text):
    save_ply(path := tmp_path / "0.ply", text)
    more = b"element face 0\nelement camera 1\nproperty float view_px\nend_header"
    path.write_bytes(path.read_bytes().replace(b"end_header", more) + (b"0\n" if text else bytes(4)))
    np.testing.assert_array_equal(open_stream(path)[0].sensor.points, POINTS)


def test_times_that_do_not_fit_are_not_dropped_in_silence(kitti, caplog):
    (kitti / "times.txt").write_text("0\n5\n")
    assert open_stream(kitti)[1].timestamp == 0.1
    assert "times.txt is not used" in caplog.text


@pytest.mark.parametrize("kind", ["text.ply", "text.pcd"])
def test_a_text_cloud_with_spaces_at_its_lines_ends(tmp_path, kind):
    SAVERS[kind](path := tmp_path / kind)
    path.write_bytes(path.read_bytes().replace(b"\n", b" \r\n") + b" \r\n")
    sensor = open_stream(path)[0].sensor
    np.testing.assert_array_equal(np.c_[sensor.points, sensor.color], np.c_[POINTS, COLORS])
