import shutil
import threading
import zipfile

import numpy as np
import pytest
from PIL import Image
from room_files import camera_matrix, room_views, write_folder
from scipy.spatial.transform import Rotation

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.classes import NYU40_IDS, SCANNET
from spacecache.runtime.streams.formats import open_stream
from spacecache.runtime.streams.mesh import read_labelled_mesh
from spacecache.runtime.streams.rooms import room_stream

VIEWS = room_views()


@pytest.fixture
def scene(tmp_path):
    return write_folder(tmp_path / "scène [à] #1")


def assert_is_the_room(frames, labels=False):
    for frame, view in zip(frames, VIEWS.values(), strict=True):
        assert frame.problem is None
        np.testing.assert_allclose(frame.sensor.depth, view.depth / 1000, atol=1e-6)
        np.testing.assert_allclose(frame.pose, view.pose, atol=1e-5)
        np.testing.assert_allclose(frame.sensor.intrinsics, view.intrinsics, atol=1e-4)
        assert np.abs(frame.sensor.color - view.color.astype(int)).mean() < 5
        assert frame.up[2] > 0.999
        if labels:
            np.testing.assert_array_equal(frame.labels, view.labels)


def test_a_scannet_export(scene):
    stream = open_stream(scene, labels=True)
    assert (stream.name, len(stream), stream.class_names, stream.iou_rule) == (scene.name, 4, SCANNET, "skip")
    assert [(frame.name, frame.timestamp) for frame in stream] == [(str(index), index / 30) for index in VIEWS]
    assert_is_the_room(stream, labels=True)


def test_a_rendered_stream():
    assert_is_the_room(room_stream(1, frames=4, width=80), labels=True)
    np.testing.assert_array_equal(room_stream(1, width=80, true_normals=True)[1].normals, VIEWS[10].normals)


def test_a_seed_keeps_its_room():
    assert np.bincount(VIEWS[0].labels.ravel()).argsort()[-3:].tolist() == [13, 1, 0]
    np.testing.assert_allclose(VIEWS[30].pose[:3, 3], [-0.82, 3.1262, 1.4132], atol=1e-4)


def test_order_stride_limit_and_rate(scene):
    for old, new in ((10, 2), (20, 10), (30, 100)):
        for path in scene.glob(f"*/{old}.*"):
            path.rename(path.with_stem(str(new)))
    assert [frame.name for frame in open_stream(scene)] == ["0", "2", "10", "100"]
    assert [frame.timestamp for frame in open_stream(scene, stride=2, fps=5)] == [0, 2]
    assert [frame.name for frame in open_stream(scene, stride=2, limit=1)] == ["0"]


def test_max_depth(scene):
    depth = VIEWS[0].depth
    np.testing.assert_array_equal(open_stream(scene, max_depth=1.8005)[0].sensor.valid, (depth > 0) & (depth <= 1800))


def test_strays_and_upper_case(scene):
    for name in (
        "depth/._0.png",
        "depth/Thumbs.db",
        "depth/0 (copy).png",
        "depth/preview2.png",
        "pose/notes.txt",
        "a.ply",
    ):
        (scene / name).write_bytes(b"junk")
    for path in [*scene.glob("*/[12]0.*"), scene / "color"]:
        path.rename(path.with_name(path.name.upper()))
    assert_is_the_room(open_stream(scene, labels=True), labels=True)


def test_two_files_for_one_frame(scene):
    shutil.copy(scene / "depth/10.png", scene / "depth/010.png")
    with pytest.raises(InputError, match="both frame"):
        open_stream(scene)


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", ","),
        lambda text: text.replace(" ", ";").replace("\n", ";;\n") + ";;;;\n",
        lambda text: "# caméra\n\n" + text.replace("\n", "  # row\n\n"),
        lambda text: "\n".join(text.splitlines()[:3]),
        lambda text: text.replace("\n", " "),
        lambda text: "[[" + text.strip().replace(" ", ", ").replace("\n", "],\n [") + "]]",
    ],
)
def test_text_files_as_people_save_them(scene, retype):
    for path in scene.glob("*/*.txt"):
        path.write_bytes(retype(path.read_text()).encode())
    assert_is_the_room(open_stream(scene))


@pytest.mark.parametrize(
    ("retype", "message"),
    [
        (lambda text: text.replace(".", ",").encode(), "decimal commas"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: text[:50].encode(), "line 2 has"),
        (lambda text: b"", "no numbers"),
    ],
)
def test_an_unreadable_pose_is_named(scene, retype, message):
    path = scene / "pose/10.txt"
    path.write_bytes(retype(path.read_text()))
    with pytest.raises(InputError, match=rf"frame 10: .*10\.txt: .*{message}"):
        list(open_stream(scene))


@pytest.mark.parametrize(
    ("name", "problem"),
    [("pose/10.txt", "lost pose"), ("color/10.jpg", "no colour image"), ("depth/10.png", "no depth image")],
)
def test_a_missing_file_marks_only_its_frame(scene, name, problem):
    (scene / name).unlink()
    assert [frame.problem for frame in open_stream(scene, labels=True)] == [None, problem, None, None]


@pytest.mark.parametrize("word", ["-inf", "nan", "-1.#INF"])
def test_lost_tracking(scene, word):
    (scene / "pose/0.txt").write_text(f"{word} {word} {word} {word}\n" * 4)
    assert [frame.lost for frame in open_stream(scene)] == [True, False, False, False]


def test_damage_is_raised_at_its_turn(scene):
    path = scene / "depth/20.png"
    path.write_bytes(path.read_bytes()[:200])
    frames = iter(open_stream(scene))
    assert [next(frames).name, next(frames).name] == ["0", "10"]
    with pytest.raises(InputError, match=r"frame 20: .*20\.png"):
        next(frames)


def test_an_abandoned_iteration_stops_its_threads(scene):
    before = set(threading.enumerate())
    frames = iter(open_stream(scene))
    next(frames)
    assert set(threading.enumerate()) - before
    del frames
    assert not set(threading.enumerate()) - before


def test_larger_colour_and_labels(scene):
    for path in [*scene.glob("color/*"), *scene.glob("label-filt/*")]:
        image = Image.open(path).resize((162, 121), Image.Resampling.NEAREST)
        path.unlink()
        (image.convert("RGBA") if path.suffix == ".jpg" else image).save(path.with_suffix(".png"))
    assert_is_the_room(open_stream(scene, labels=True), labels=True)


@pytest.mark.parametrize(
    ("save", "scale"),
    [
        (lambda path, mm: np.save(path.with_suffix(".npy"), np.where(mm, mm / 1000, np.nan)), None),
        (lambda path, mm: Image.fromarray(np.float32(mm / 1000)).save(path.with_suffix(".tiff")), None),
        (lambda path, mm: Image.fromarray(np.where(mm, mm, np.uint16(65535))).save(path), None),
        (lambda path, mm: Image.fromarray(mm * np.uint16(4)).save(path), 4000),
    ],
)
def test_other_forms_of_depth(scene, save, scale):
    for index, view in VIEWS.items():
        (path := scene / f"depth/{index}.png").unlink()
        save(path, view.depth)
    assert_is_the_room(open_stream(scene, depth_scale=scale))


@pytest.mark.parametrize("mode", ["L", "RGB", "P"])
def test_a_depth_preview_is_refused(scene, mode):
    Image.new(mode, (80, 60), 90).save(scene / "depth/0.png")
    with pytest.raises(InputError, match=r"0\.png: depth is 8-bit"):
        list(open_stream(scene))


def test_an_oversized_image_is_refused(scene):
    Image.new("I;16", (9000, 1)).save(scene / "depth/10.png")
    with pytest.raises(InputError, match="9000x1"):
        list(open_stream(scene))


def test_images_resized_without_their_intrinsics(scene):
    np.savetxt(scene / "intrinsic/intrinsic_depth.txt", camera_matrix(VIEWS[0]) * [[2], [2], [1], [1]])
    with pytest.raises(InputError, match=r"intrinsic_depth\.txt: .*resized"):
        open_stream(scene)
    assert_is_the_room(open_stream(scene, intrinsics=VIEWS[0].intrinsics))


def test_nyu40_ids_come_from_the_layout_or_the_option(scene):
    (scene / "label-filt").rename(scene / "label")
    for index, view in VIEWS.items():
        Image.fromarray(NYU40_IDS.to_ids(view.labels).astype(np.uint8)).save(scene / f"label/{index}.png")
    with pytest.raises(InputError, match="--label-ids"):
        open_stream(scene, labels=True)
    assert_is_the_room(open_stream(scene, labels=True, label_ids="nyu40"), labels=True)
    (scene / "intrinsic/intrinsic_depth.txt").rename(scene / "intrinsics_depth.txt")
    assert_is_the_room(open_stream(scene, labels=True), labels=True)


def test_labels_in_a_zip_or_absent(scene):
    with zipfile.ZipFile(archive := scene / "scene0000_00_2d-label-filt.zip", "w") as labels:
        for path in scene.glob("label-filt/*"):
            labels.write(path, f"label-filt/{path.name}")
            labels.writestr(f"__MACOSX/label-filt/._{path.name}", "junk")
    shutil.rmtree(scene / "label-filt")
    assert_is_the_room(open_stream(scene, labels=True), labels=True)
    archive.unlink()
    assert open_stream(scene).class_names == ()
    with pytest.raises(InputError, match=r"no labels to score against.*label-filt"):
        open_stream(scene, labels=True)


def write_flat(out):
    out.mkdir()
    for index, view in VIEWS.items():
        Image.fromarray(view.color).save(out / f"frame-{index:06d}.color.png")
        np.savetxt(out / f"frame-{index:06d}.pose.txt", view.pose)
    return out


def test_seven_scenes(tmp_path):
    folder = write_flat(tmp_path / "seq-01")
    for index, view in VIEWS.items():
        Image.fromarray(view.depth).save(folder / f"frame-{index:06d}.depth.png")
    np.savetxt(tmp_path / "camera-intrinsics.txt", camera_matrix(VIEWS[0])[:3, :3])
    assert_is_the_room(open_stream(folder))
    np.savetxt(folder / "gravity-direction.txt", [0, 0.6, 0.8])
    frame = open_stream(folder)[1]
    assert (frame.name, frame.up.tolist()) == ("frame-000010", [0, -0.6, -0.8])


def test_scannets_cpp_export(tmp_path):
    folder = write_flat(tmp_path / "scene")
    for index, view in VIEWS.items():
        pixels = (view.depth * 2).astype(">u2").tobytes()
        (folder / f"frame-{index:06d}.depth.pgm").write_bytes(b"P5\n# 16-bit\n80 60\n65535\n" + pixels)
    numbers = " ".join(map(str, camera_matrix(VIEWS[0]).ravel()))
    (folder / "_info.txt").write_text(
        f"m_sensorName = S\nm_depthShift = 2000\nm_calibrationDepthIntrinsic = {numbers} \n"
    )
    assert_is_the_room(open_stream(folder))


@pytest.fixture
def tum(tmp_path):
    (tmp_path / "my images").mkdir()
    lists = {"depth": [], "rgb": [], "groundtruth": []}
    for index, view in VIEWS.items():
        time = 1305031102.160407 + index / 30
        for kind, image, late in (("depth", view.depth * np.uint16(5), 0), ("rgb", view.color, 0.015)):
            Image.fromarray(image).save(tmp_path / (name := f"my images/{time + late:.6f}.png"))
            lists[kind].append(f"{time + late:.6f} {name}")
        turn = Rotation.from_matrix(view.pose[:3, :3]).as_quat()
        for late in (-0.004, 0.006):
            lists["groundtruth"].append(" ".join(map(str, [time + late, *(view.pose[:3, 3] + late / 2), *turn])))
    for kind, lines in lists.items():
        (tmp_path / f"{kind}.txt").write_text("# a comment\n" + "\n".join(lines))
    np.savetxt(tmp_path / "intrinsics.txt", VIEWS[0].intrinsics)
    return tmp_path


def test_tum_pairs_by_time(tum):
    frames = list(open_stream(tum))
    assert (frames[0].name, frames[0].timestamp) == ("1305031102.160407", 1305031102.160407)
    assert_is_the_room(frames)
    path = tum / "groundtruth.txt"
    path.write_text("\n".join(path.read_text().splitlines()[:-2]))
    assert [frame.lost for frame in open_stream(tum)] == [False, False, False, True]


def test_tum_lists_from_a_spreadsheet(tum):
    for name in ("depth.txt", "rgb.txt", "groundtruth.txt"):
        rows = [
            row.replace(" ", ",").replace("y,i", "y i").replace("/", "\\")
            for row in (tum / name).read_text().splitlines()
        ]
        (tum / name).write_bytes("\r\n".join(["\ufefftimestamp,value", *rows[:0:-1], ",,"]).encode())
    assert_is_the_room(open_stream(tum))


def test_mesh_normals_and_labels(scene):
    with pytest.raises(InputError, match="_vh_clean_2"):
        open_stream(scene, normals="mesh")
    # A floor at z = -1 that faces up, and a ceiling at z = 3 that faces down.
    corners = [(x, y, z, label) for z, label in ((-1, 2), (3, 149)) for x, y in ((-9, -9), (9, -9), (0, 9))]
    header = "ply\nformat ascii 1.0\nelement vertex 6\nproperty float x\nproperty float y\nproperty float z\n"
    header += "property ushort label\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
    rows = "".join(f"{x} {y} {z} {label}\n" for x, y, z, label in corners)
    (scene / "scene0000_00_vh_clean_2.labels.ply").write_text(header + rows + "3 0 1 2\n3 5 4 3\n")
    stream = open_stream(scene, normals="mesh")
    frame = stream[0]
    height = frame.sensor.sample() @ frame.pose[2, :3] + frame.pose[2, 3]
    np.testing.assert_array_equal(frame.normals[..., 2], np.where(height < 1, 1, -1) * frame.sensor.valid)
    vertices, labels = read_labelled_mesh(stream.mesh)
    assert (vertices[4].tolist(), labels.tolist()) == ([9, -9, 3], [SCANNET.index("floor")] * 3 + [255] * 3)


def test_what_is_not_a_stream(scene):
    for path, message in (
        (scene / "no", "does not exist"),
        (scene / "pose/0.txt", "not a stream"),
        (scene.parent, "name one"),
    ):
        with pytest.raises(InputError, match=message):
            open_stream(path)


@pytest.mark.parametrize(
    "option", [{"stride": 0}, {"stride": 1.5}, {"limit": -1}, {"fps": np.nan}, {"normals": "true"}]
)
def test_wrong_options(scene, option):
    with pytest.raises(InputError, match=next(iter(option))):
        open_stream(scene, **option)


def rename_frames(scene, name):
    for path in list(scene.glob("*/*0.*")):
        path.rename(path.with_stem(name(int(path.stem))))


@pytest.mark.parametrize("name", ["{}_cam0".format, "image ({})".format, lambda i: f"{i}_{1e9 + i / 30:.3f}"])
def test_names_with_more_than_the_frames_number(scene, name):
    rename_frames(scene, name)
    assert_is_the_room(open_stream(scene, labels=True), labels=True)


def test_names_in_which_no_number_counts_the_frames(scene):
    rename_frames(scene, lambda i: f"12-{i // 20}-{i % 20}")
    with pytest.raises(InputError, match="depth: no one number counts the frames"):
        open_stream(scene)


def test_label_images_that_contradict_their_supposed_ids(scene):
    for index, view in VIEWS.items():
        Image.fromarray(NYU40_IDS.to_ids(view.labels).astype(np.uint8)).save(scene / f"label-filt/{index}.png")
    with pytest.raises(InputError, match=r"8-bit.*--label-ids"):
        list(open_stream(scene, labels=True))
    assert_is_the_room(open_stream(scene, labels=True, label_ids="nyu40"), labels=True)
    Image.fromarray(np.full((60, 80), 1165, np.uint16)).save(scene / "label-filt/0.png")
    with pytest.raises(InputError, match="--label-ids raw"):
        list(open_stream(scene, labels=True, label_ids="nyu40"))


def test_colour_of_another_shape_gets_a_warning(scene, caplog):
    for path in scene.glob("color/*"):
        Image.open(path).resize((128, 72)).save(path)
    open_stream(scene)
    assert "registered to the depth" in caplog.text


def test_tums_intrinsics_are_blamed_when_they_do_not_fit(tum):
    (tum / "intrinsics.txt").unlink()
    with pytest.raises(InputError, match=r"TUM's recommended intrinsics: .*80x60"):
        open_stream(tum)
