"""`spacecache run`: labels a stream."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from spacecache.engines.errors import InputError
from spacecache.scripts.map_options import add_map_cells_argument
from spacecache.scripts.model_options import add_model_arguments, add_reuse_arguments, model_from_arguments
from spacecache.scripts.outputs import add_output_arguments, claim_file, claim_folder, output_path
from spacecache.scripts.stream_options import add_stream_arguments, open_from_arguments
from spacecache.scripts.stream_sets import first_usable, has_poses, require_poses, settings_for

if TYPE_CHECKING:
    from spacecache.runtime.segmenter import Segmenter
    from spacecache.runtime.streams.stream import Stream


def rrd_path(text: str) -> Path:
    if not text.lower().endswith(".rrd"):
        raise argparse.ArgumentTypeError(f"{text} does not end in .rrd; for a window, put --view after the stream")
    return output_path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stream", type=Path, metavar="STREAM", help="a .sens file, a dataset's folder or a ROS 2 bag")
    add_output_arguments(parser)
    parser.add_argument("--kitti-labels", action="store_true", help="also write SemanticKITTI's predictions/*.label")
    parser.add_argument("--map", action="store_true", help="also write map.npz, map.ply and map.png")
    add_map_cells_argument(parser)
    about = "show the run in Rerun, or record it to a file"
    parser.add_argument("--view", type=rrd_path, nargs="?", default=False, metavar="FILE.rrd", help=about)
    add_model_arguments(parser)
    add_reuse_arguments(parser)
    add_stream_arguments(parser)


def main(args: argparse.Namespace) -> None:
    from spacecache.scripts.labelling import label_stream
    from spacecache.scripts.summary import print_summary

    views = args.view is not False  # None is a window
    with ExitStack() as stack:
        if views:
            from spacecache.scripts.view import open_view, require_display

            if args.view:
                stack.enter_context(claim_file(args.view, args.overwrite))
            else:
                require_display()
        stream = open_from_arguments(args.stream, args)
        segmenter = _checked_segmenter(args, stream, keeps_map=args.map or (views and has_poses(stream)))
        out = stack.enter_context(claim_folder(args.out, args.overwrite))
        listeners = [stack.enter_context(open_view(segmenter, args.view))] if views else []
        summary = label_stream(segmenter, stream, out, args.kitti_labels, listeners, write_map=args.map)
    print_summary(summary, out)
    if not summary["frames"]:
        raise InputError(f"no frame of {args.stream} could be labelled")


def _checked_segmenter(args: argparse.Namespace, stream: "Stream", keeps_map: bool) -> "Segmenter":
    """Refuses all that can be refused, before --overwrite deletes anything."""
    from spacecache.runtime.geometry.scan import require_features
    from spacecache.runtime.segmenter import Segmenter
    from spacecache.runtime.streams.kitti import kitti_classes

    if args.map:
        require_poses([stream], "--map")
    if (first := first_usable(stream)) is None:
        raise InputError(f"no frame of {args.stream} can be labelled; the first has this problem: {stream[0].problem}")
    settings, model = settings_for([stream], args), model_from_arguments(args)
    require_features(first, model.spec)
    if args.kitti_labels:
        kitti_classes(model.class_names)
    return Segmenter(model, settings, args.device, args.backend, map=keeps_map, map_cells=args.map_cells)
