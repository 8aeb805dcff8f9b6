"""ScanNet's .sens container. Opening reads only the frames' headers, and believes no size it has not checked."""

import struct
import zlib
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.runtime.streams import checks, scannet
from spacecache.runtime.streams.classes import SCANNET
from spacecache.runtime.streams.decoding import read_color, reading
from spacecache.runtime.streams.frame import Frame
from spacecache.runtime.streams.listing import Folder
from spacecache.runtime.streams.options import Options
from spacecache.runtime.streams.rgbd import without_color
from spacecache.runtime.streams.source import CAMERA_RATE, Source

_START = struct.Struct("<IQ")  # version, length of the sensor's name
_HEADER = struct.Struct("<128x64s64xiiIIIIfQ")  # depth intrinsics, codecs, sizes, depth scale, frames
_FRAME = struct.Struct("<64sQQQQ")  # pose, colour and depth microseconds, colour and depth bytes
_IMU_RECORD_BYTES = 128
_RAW = 0


@dataclass(frozen=True)
class _Header:
    intrinsics: NDArray[np.float32]
    color_codec: int
    depth_codec: int
    color_shape: tuple[int, int]
    depth_shape: tuple[int, int]
    depth_scale: float
    frames: int


@dataclass(frozen=True)
class _Entry:
    pose: bytes
    microseconds: int
    offset: int
    color_bytes: int
    depth_bytes: int


def open_sens_folder(folder: Folder, options: Options) -> Source | None:
    files = folder.ending(".sens")
    if len(files) > 1:
        raise InputError(f"{folder.path} has {len(files)} .sens files; name one, such as {files[0]}")
    return open_sens(files[0], options) if files else None


def open_sens(path: Path, options: Options) -> Source:
    with reading(path), path.open("rb", buffering=0) as file:
        size = path.stat().st_size
        header = _read_header(file, size)
        entries, damage = _index(file, size, header, options.span)
        if damage and not entries:
            raise InputError(damage)
        given = header.intrinsics if options.intrinsics is None else options.intrinsics
        intrinsics = checks.intrinsics(given, header.depth_shape)
        depth_scale = options.depth_scale or checks.positive(header.depth_scale, "the header's depth scale")
    folder = Folder(path.parent)
    found = scannet.find_labels(folder, path.stem)
    truth = scannet.LabelImages(*found, options.label_ids) if found and options.labels else None
    has_color = any(entry.color_bytes for entry in entries)

    def read(position: int) -> Frame:
        entry = entries[position]
        labels = truth.read(Decimal(position)) if truth else None
        with reading(path), path.open("rb") as file:
            file.seek(entry.offset)
            color = _color(file.read(entry.color_bytes), header)
            depth = _depth(file.read(entry.depth_bytes), header)
            pose = np.frombuffer(entry.pose, "<f4") if options.poses else None
            frame = Frame.from_rgbd(depth, color, intrinsics, pose, depth_scale=depth_scale, labels=labels)
        return without_color(frame) if has_color and color is None else frame

    return Source(
        path.stem,
        [str(position) for position in range(len(entries))],
        read,
        CAMERA_RATE,
        times=np.array([entry.microseconds for entry in entries], np.float64) / 1e6,
        usual_up="z",
        class_names=SCANNET if found else (),
        no_labels=scannet.NO_LABELS,
        mesh=scannet.find_mesh(folder, path.stem),
        damage=damage and f"{path}: {damage}",
    )


def _read_header(file: BinaryIO, size: int) -> _Header:
    if size < _START.size + _HEADER.size:
        raise InputError(f"{size} bytes is too short for a .sens file")
    version, name_bytes = _START.unpack(file.read(_START.size))
    if version != 4:
        raise InputError(f"not a version 4 .sens file (its version field reads {version})")
    if name_bytes > size - _START.size - _HEADER.size:
        raise InputError(f"the header claims a sensor name of {name_bytes:,} bytes, more than the file holds")
    file.seek(name_bytes, 1)
    matrix, color_codec, depth_codec, *sides, scale, frames = _HEADER.unpack(file.read(_HEADER.size))
    if depth_codec == 2:
        raise InputError("its depth has Occipital's compression; convert it with ScanNet's own tools first")
    if depth_codec not in (0, 1) or color_codec not in (-1, 0, 1, 2):
        raise InputError(f"unknown compression (colour {color_codec}, depth {depth_codec})")
    color_width, color_height, width, height = sides
    checks.image_size(width, height, "depth")
    checks.point_count(width * height)
    if color_width or color_height:
        checks.image_size(color_width, color_height, "colour")
    if frames * _FRAME.size > size:
        raise InputError(f"the header claims {frames:,} frames, more than {size:,} bytes can hold")
    intrinsics = np.frombuffer(matrix, "<f4")
    return _Header(intrinsics, color_codec, depth_codec, (color_height, color_width), (height, width), scale, frames)


def _index(file: BinaryIO, size: int, header: _Header, span: int | None) -> tuple[list[_Entry], str | None]:
    """The frames before the first damaged one, and what is wrong with that."""
    # Twice the raw size, and room for an image file's own header, is more than any codec needs.
    most_color = header.color_shape[0] * header.color_shape[1] * 6 + 65536
    most_depth = header.depth_shape[0] * header.depth_shape[1] * 4 + 65536
    entries: list[_Entry] = []
    offset = file.tell()
    for number in range(header.frames):
        if number == span:
            return entries, None
        if offset + _FRAME.size > size:
            return entries, f"the file ends at frame {number} of {header.frames}; it was cut short"
        pose, _, microseconds, color_bytes, depth_bytes = _FRAME.unpack(file.read(_FRAME.size))
        if color_bytes > most_color or depth_bytes > most_depth:
            return entries, f"frame {number} claims {color_bytes:,} bytes of colour and {depth_bytes:,} of depth"
        entry = _Entry(pose, microseconds, offset + _FRAME.size, color_bytes, depth_bytes)
        offset = file.seek(entry.offset + color_bytes + depth_bytes)
        if offset > size:
            return entries, f"the file ends inside frame {number} of {header.frames}; it was cut short"
        entries.append(entry)
    # Only inertial records may follow, and they may be absent or cut short.
    records, left = int.from_bytes(file.read(8), "little"), size - offset - 8
    if left >= _FRAME.size and (records > 10**8 or left > records * _IMU_RECORD_BYTES):
        return (
            entries,
            f"the header claims {header.frames} frames, but {left:,} more bytes follow frame {len(entries) - 1}",
        )
    return entries, None


def _color(data: bytes, header: _Header) -> NDArray[Any] | None:
    if not data:
        return None
    if header.color_codec == _RAW:
        return np.frombuffer(data, np.uint8).reshape(*header.color_shape, 3)
    return read_color(data, header.depth_shape)


def _depth(data: bytes, header: _Header) -> NDArray[np.uint16]:
    if not data:
        return np.zeros(header.depth_shape, np.uint16)
    height, width = header.depth_shape
    expected, complete = height * width * 2, True
    if header.depth_codec != _RAW:
        inflater = zlib.decompressobj()
        data, complete = inflater.decompress(data, expected + 1), inflater.eof
    if len(data) != expected or not complete:
        raise InputError(f"its depth does not unpack to the {width}x{height} pixels that the header states")
    return np.frombuffer(data, "<u2").reshape(height, width)
