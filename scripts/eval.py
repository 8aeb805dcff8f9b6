"""`spacecache eval`: scores streams against their labels, and for steadiness, beside the plain network."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from spacecache.engines.errors import InputError
from spacecache.runtime.cache.settings import ReuseSettings
from spacecache.scripts.map_options import add_map_cells_argument
from spacecache.scripts.model_options import add_model_arguments, add_reuse_arguments, model_from_arguments
from spacecache.scripts.outputs import claim_file, output_path, write_json
from spacecache.scripts.stream_options import add_stream_arguments
from spacecache.scripts.stream_sets import first_usable, open_streams, require_poses, require_same_classes, settings_for
from spacecache.scripts.terminal import print_table, progress

_ROWS = {
    "miou": "mIoU",
    "accuracy": "point accuracy",
    "moving_accuracy": "accuracy on moving points",
    "mstcv": "mSTCV, %",
    "change_rate": "change rate, %",
    "mesh_miou": "mesh mIoU",
    "mesh_reached": "vertices that the map reaches, %",
    "mesh_miou_reached": "mesh mIoU on those",
    "gflops_per_frame": "GFLOP a frame",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("streams", type=Path, nargs="+", metavar="STREAM", help="labelled streams, scored as one set")
    parser.add_argument("--json", type=output_path, metavar="FILE", help="also write the figures to a file")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument("--no-labels", action="store_true", help="only what needs no labels: change rate and cost")
    parser.add_argument("--mesh", action="store_true", help="also score the map on the vertices of ScanNet's mesh")
    add_map_cells_argument(parser)
    add_model_arguments(parser)
    add_reuse_arguments(parser)
    add_stream_arguments(parser)


def main(args: argparse.Namespace) -> None:
    with claim_file(args.json, args.overwrite) if args.json else nullcontext():
        figures = _evaluate(args)
        _print(list(figures), list(figures.values()))
        if args.json:
            write_json(args.json, figures)


def _evaluate(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """By name, the figures of the plain network and of the chosen settings."""
    from spacecache.runtime.measure.evaluation import Evaluation
    from spacecache.runtime.measure.mesh_score import mesh_of
    from spacecache.runtime.segmenter import Segmenter
    from spacecache.scripts.summary import describe

    # A mesh needs no label images beside it.
    advice = None if args.mesh else "With --no-labels, eval measures the change rate, which needs none"
    streams = open_streams(args, not args.no_labels, advice)
    if labelled := not args.no_labels and all(stream.class_names for stream in streams):
        require_same_classes(streams)
    if args.mesh or args.no_labels:
        require_poses(streams, "--mesh" if args.mesh else "the change rate")
    for stream in streams if args.mesh else ():
        mesh_of(stream)  # a bad one is refused before the first frame runs
    settings, model = settings_for(streams, args), model_from_arguments(args)
    policy = settings.resolve(model.spec)
    chosen = {policy.mode if policy.stages else "off + memory" if policy.memory else "off": settings}
    runs = {
        name: Evaluation(
            Segmenter(model, reuse, args.device, args.backend, map=args.mesh, map_cells=args.map_cells),
            streams[0] if labelled else None,
        )
        for name, reuse in ({"off": ReuseSettings("off")} | chosen).items()
    }
    if first := first_usable(streams[0]):
        for run in runs.values():
            run.warm_up(first)
    for stream in streams:
        for frame in progress(stream, stream.name):
            for run in runs.values():
                run.add(frame)
        mesh = mesh_of(stream) if args.mesh else None
        for run in runs.values():
            run.end_stream(mesh)
    figures = {name: {**describe(run.segmenter), **run.summary()} for name, run in runs.items()}
    if not figures["off"]["frames"]:
        raise InputError("no frame of these streams could be labelled")
    if labelled and figures["off"]["miou"] is None:
        raise InputError("no point of these streams has both a measurement and a true label")
    return figures


def _print(names: list[str], figures: list[dict[str, Any]]) -> None:
    last = figures[-1]
    rows: list[tuple[object, ...]] = [("", *names)]
    rows += [(name, *(run["iou"][name] for run in figures)) for name in last.get("iou", ())]
    rows += [(title, *(run[key] for run in figures)) for key, title in _ROWS.items() if last.get(key) is not None]
    rows += [(f"ms a frame, {key}", *(run["latency_ms"][key] for run in figures)) for key in ("mean", "p95")]
    print_table(rows)
    print(f"{last['frames']} frames, {last['skipped']} skipped; backend {last['backend']} on {last['device']}.")
    if "miou" in last:
        print(f"mIoU is the {last['miou_rule']}.")
    if "mesh_miou" in last:
        print(f"Mesh mIoU is the mean over the {last['mesh_classes']} classes that are true or predicted somewhere.")
        if evicted := max(run["mesh_evicted"] for run in figures):
            print(f"{evicted:,} cells found no room in the maps (see --map-cells).")
    if last["change_rate"] is None:
        print("There is no change rate: it needs poses, and places that are seen twice.")
