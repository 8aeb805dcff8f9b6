"""The options of every command that reads a stream."""

import argparse
import re
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from spacecache.runtime.streams.options import LABEL_IDS, NORMALS, POSES_ARE, Options

if TYPE_CHECKING:
    from spacecache.runtime.streams.stream import Stream


def numbers(text: str) -> list[float]:
    return [float(word) for word in text.replace(",", " ").split()]


def seconds(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise ValueError
    return float(text)


def add_stream_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would take the value in `--up -y` or `--up -1,0,0` for an option, and has no public way to stop that.
    parser._negative_number_matcher = re.compile(r"-[xyzXYZ]$|-\.?\d")
    add = parser.add_argument_group("stream").add_argument
    add("--stride", type=int, default=1, metavar="N", help="keep every Nth frame")
    add("--limit", type=int, metavar="N", help="stop after N frames")
    add("--up", help="the world's up: z, -y and so on, or x,y,z (default: from the format or the data)")
    add("--fps", type=float, help="frame rate of a source without timestamps (default: 30 for RGB-D, 10 for LiDAR)")
    add("--normals", choices=NORMALS, default="depth", help="from live depth (default), or from ScanNet's mesh")
    add("--max-depth", type=float, metavar="METRES", help="ignore readings that are farther")
    add("--depth-scale", type=float, metavar="UNITS", help="depth units in a metre (default: the format's)")
    add("--intrinsics", type=numbers, metavar="FX,FY,CX,CY", help="of the depth images (default: the stream's)")
    add("--intensity-scale", type=float, metavar="VALUE", help="the LiDAR intensity that counts as 1")
    add("--label-ids", choices=LABEL_IDS, help="what ScanNet label images hold (default: from the layout)")
    add("--poses-are", choices=POSES_ARE, help="how to read the poses (default: sensor to world in metres, checked)")
    add("--scene", help="the nuScenes scene, such as scene-0061")
    add("--topic", action="append", default=[], dest="topics", metavar="TOPIC", help="a bag topic to use; repeatable")
    add("--world-frame", metavar="FRAME", help="the tf frame of a bag's world (default: odom, else the tree's root)")


def open_from_arguments(path: Path | str, args: argparse.Namespace, labels: bool = False) -> "Stream":
    from spacecache.runtime.streams.formats import open_stream

    options = {field.name: getattr(args, field.name) for field in fields(Options) if field.name != "labels"}
    return open_stream(path, up=args.up, labels=labels, **options)
