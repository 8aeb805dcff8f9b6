"""`spacecache calibrate`: writes the cheapest reuse settings for a model and its streams."""

import argparse
from dataclasses import asdict
from pathlib import Path

from spacecache.engines.errors import InputError
from spacecache.runtime.cache.settings import MODES
from spacecache.scripts.model_options import add_model_arguments, model_from_arguments
from spacecache.scripts.outputs import claim_file, output_path
from spacecache.scripts.stream_options import add_stream_arguments
from spacecache.scripts.stream_sets import open_streams, require_poses
from spacecache.scripts.terminal import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("streams", type=Path, nargs="+", metavar="STREAM", help="like those you will run; labels are optional")
    add("--max-drop", type=float, default=1.0, metavar="POINTS", help="the loss that you accept (default: 1.0)")
    add("--out", type=output_path, default="calibration.json", metavar="FILE", help="default: calibration.json")
    add("--overwrite", action="store_true", help="replace that file")
    add("--reuse", choices=MODES, default="auto", help="the mode to tune; with off, only the memory's blend is fitted")
    add_model_arguments(parser)
    add_stream_arguments(parser)


def main(args: argparse.Namespace) -> None:
    if not 0 <= args.max_drop <= 100:
        raise InputError(f"--max-drop must be from 0 to 100 points, not {args.max_drop}")
    with claim_file(args.out, args.overwrite):
        _calibrate(args)


def _calibrate(args: argparse.Namespace) -> None:
    from spacecache.calib.file import save_calibration
    from spacecache.calib.reuse import Judge, calibrate, split

    streams = open_streams(args)
    require_poses(streams, "calibration")
    labelled = bool(streams[0].class_names) and len({stream.class_names for stream in streams}) == 1
    measure = "mIoU" if labelled else "agreement with the plain network, from that of a shifted lattice"
    print(f"Measuring the loss in points of {measure}.", flush=True)
    model = model_from_arguments(args)
    tuning, checking = (Judge(model, clips, labelled, args.device, progress) for clips in split(streams))
    found = calibrate(tuning, checking, args.reuse, args.max_drop)

    outcomes = {"tuning frames": found.tuned, "held-out frames": found.checked}
    measured = {"model": model.spec.name, "streams": [stream.name for stream in streams], "measure": measure}
    rounded = {name: {key: round(v, 2) for key, v in asdict(outcome).items()} for name, outcome in outcomes.items()}
    save_calibration(args.out, found.settings, {**measured, "max_drop": args.max_drop, **rounded})
    for name, outcome in outcomes.items():
        change = f"{abs(outcome.drop):.2f} points {'worse' if outcome.drop > 0 else 'better'}"
        print(f"  {name}: {outcome.saving:.2f} times fewer FLOPs, {change}")
    if found.stepped_back:
        print("  Cheaper settings passed on the tuning frames but failed on the held-out ones.")
    blend = "fitted" if found.settings.blend else "fixed"
    print(f"Wrote {args.out} (reuse {found.settings.mode}, {blend} blend). Pass it to `run` with --calibration.")
