"""Whatever is in a file, reading it gives well-formed frames or an InputError. Set FUZZ_ROUNDS for a longer run."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from room_files import encode, room_views, write_folder, write_sens
from scipy.spatial.transform import Rotation

from spacecache.engines.errors import InputError
from spacecache.runtime.streams.checks import MAX_RANGE
from spacecache.runtime.streams.formats import open_stream
from spacecache.runtime.streams.frame import DepthImage
from spacecache.runtime.streams.ros import messages
from spacecache.runtime.streams.text import read_matrix

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=3 * ROUNDS)
WORDS = (b"nan", b"inf", b"1e308", b"1e-320", b"-", b"0", b"#", b",", b"\n", b"9" * 30, b"\xff" * 8, bytes(8))
SMALL = {"frames": 2, "width": 16}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, word = rng.integers(min(len(data), 420) + 1), WORDS[rng.integers(len(WORDS))]
        match rng.integers(4):
            case 0:
                data[at : at + 1] = rng.bytes(1)
            case 1:
                data[at : at + len(word)] = word
            case 2:
                data[at:at] = word
            case _:
                del data[at : at + rng.choice([1, 20, 10**6])]
    return data


def write_tum(out):
    write_folder(out, **SMALL)
    (out / "depth.txt").write_text("1.0 depth/0.png\n1.3 depth/10.png\n")
    (out / "rgb.txt").write_text("1.0 color/0.jpg\n1.3 color/10.jpg\n")
    views = list(room_views(**SMALL).values())
    for index, view in room_views(**SMALL).items():
        (out / f"depth/{index}.png").write_bytes(encode(view.depth * np.uint16(5)))
    np.savetxt(out / "intrinsics.txt", views[0].intrinsics)
    rows = [[*view.pose[:3, 3], *Rotation.from_matrix(view.pose[:3, :3]).as_quat()] for view in views]
    np.savetxt(out / "groundtruth.txt", np.c_[[0.99, 1.01, 1.29, 1.31], np.repeat(rows, 2, 0)], "%.5f")


def write_clouds(out):
    out.mkdir()
    points = np.random.default_rng(0).normal(size=(120, 3)).astype("<f4")
    np.save(out / "0.npy", points)
    ply = "ply\nformat binary_little_endian 1.0\nelement vertex 120\n"
    ply += "property float x\nproperty float y\nproperty float z\n"
    (out / "1.ply").write_bytes(f"{ply}end_header\n".encode() + points.tobytes())
    pcd = (
        "VERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 120\nHEIGHT 1\nPOINTS 120\nDATA binary\n"
    )
    (out / "2.pcd").write_bytes(pcd.encode() + points.tobytes())
    np.savetxt(out / "poses.txt", [np.eye(4)[:3].ravel()] * 3, "%.2f")
    np.savetxt(out / "times.txt", [0, 0.1, 0.2], "%.2f")
    (out / "calib.txt").write_text("Tr: 1 0 0 0 0 1 0 0 0 0 1 0\n")


def write_export(out):
    write_folder(out, **SMALL)


TARGETS = {
    **dict.fromkeys(("s.sens", "s_2d-label-filt.zip"), lambda out: write_sens(out, **SMALL)),
    **dict.fromkeys(("pose/0.txt", "intrinsic/intrinsic_depth.txt", "depth/10.png", "color/0.jpg"), write_export),
    **dict.fromkeys(("depth.txt", "groundtruth.txt"), write_tum),
    **dict.fromkeys(("0.npy", "1.ply", "2.pcd", "poses.txt", "times.txt", "calib.txt"), write_clouds),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_damage_anywhere(tmp_path, name):
    TARGETS[name](folder := tmp_path / "s")
    assert not any(frame.problem for frame in open_stream(folder))
    clean, rng, refused = (folder / name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        (folder / name).write_bytes(mutated(clean, rng))
        try:
            frames = list(open_stream(folder, labels=name.endswith(".zip")))
        except InputError as error:
            assert str(folder) in str(error)
            refused += 1
            continue
        for frame in frames:
            values = (
                frame.sensor.depth if isinstance(frame.sensor, DepthImage) else frame.sensor.points[frame.sensor.valid]
            )
            assert (np.abs(values) <= MAX_RANGE).all() and np.isfinite([frame.timestamp, *frame.up]).all()
            assert frame.problem or abs(np.linalg.det(frame.pose) - 1) < 0.05
    assert refused


@SEEDED
@given(
    st.lists(st.lists(st.floats(allow_nan=False), min_size=3, max_size=3), min_size=2, max_size=4),
    st.sampled_from([" ", "\t", ",", ", ", ";", "   "]),
    st.sampled_from(["\n", "\r\n", "\r", " # note\n", "\n\n"]),
)
def test_a_matrix_survives_any_separators(tmp_path_factory, rows, separator, ending):
    path = tmp_path_factory.getbasetemp() / "matrix.txt"
    path.write_bytes(ending.join(separator.join(map(repr, row)) for row in rows).encode())
    assert read_matrix(path).tolist() == rows


@SEEDED
@given(
    st.integers(0, 3),
    st.integers(0, 3),
    st.integers(0, 12),
    st.integers(0, 40),
    st.lists(st.integers(0, 8), min_size=3, max_size=3),
)
def test_any_cloud_layout_is_refused_or_read_from_the_right_bytes(height, width, point_step, row_step, offsets):
    fields = [
        SimpleNamespace(name=name, offset=offset, datatype=2) for name, offset in zip("xyz", offsets, strict=True)
    ]
    layout = {"height": height, "width": width, "point_step": point_step, "row_step": row_step}
    addresses = [[r * row_step + c * point_step + o for o in offsets] for r in range(height) for c in range(width)]
    try:
        scan = messages.cloud(SimpleNamespace(fields=fields, is_bigendian=False, data=bytes(range(70)), **layout))
    except InputError:
        assert max(offsets) >= point_step or np.max(addresses) >= 70 or row_step < width * point_step
    else:
        assert scan.points.tolist() == addresses
