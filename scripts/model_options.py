"""The options of every command that runs a model."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from spacecache.calib.file import load_calibration
from spacecache.engines.errors import InputError
from spacecache.runtime.cache.settings import MODES, ReuseSettings

if TYPE_CHECKING:
    from spacecache.runtime.model.model import Model


def stage_numbers(text: str) -> tuple[int, ...]:
    return tuple(int(word) for word in text.replace(",", " ").split())


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="M", help="a preset (default: litept-s-scannet), an experiment folder or a checkpoint")
    add("--preset", help="what a checkpoint without a config.py is; see `spacecache models`")
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def add_backend_argument(parser: argparse.ArgumentParser) -> None:
    choices = ("auto", "tensorrt", "cuda", "torch", "cpu")
    parser.add_argument("--backend", choices=choices, default="auto", help="one that cannot run is an error")


def add_reuse_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend_argument(parser)
    add = parser.add_argument_group("reuse").add_argument
    add("--reuse", choices=MODES, dest="mode", help="what is carried between frames (default: auto)")
    add("--calibration", type=Path, metavar="FILE", help="settings from `spacecache calibrate`; other options win")
    add("--memory", choices=("on", "off"), help="blend each prediction with earlier ones (default: on with reuse)")
    add("--budget-ms", type=float, metavar="MS", help="compute only the most urgent regions that fit")
    add("--lifetime", type=float, metavar="SECONDS", help="the longest that a feature is reused")
    add(
        "--refresh",
        type=float,
        metavar="SHARE",
        help="regions: the usual share of a frame that is computed again",
    )
    add("--confidence", type=float, metavar="P", help="paper, context: cache only regions that are surer")
    add("--stages", type=stage_numbers, metavar="N,N", help="the stages whose features are cached")
    add("--cache-mb", type=float, metavar="MB", help="the most that cached features may take (default: 1024)")


def model_source(args: argparse.Namespace) -> str:
    from spacecache.runtime.model.presets import DEFAULT_MODEL

    return str((args.preset or DEFAULT_MODEL) if args.model is None else args.model)


def model_from_arguments(args: argparse.Namespace) -> "Model":
    from spacecache.runtime.model.loading import load_model

    return load_model(model_source(args), args.preset)


def settings_from_arguments(args: argparse.Namespace) -> ReuseSettings:
    names = ("mode", "budget_ms", "lifetime", "refresh", "confidence", "stages", "cache_mb")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.memory is not None:
        given["memory"] = args.memory == "on"
    if args.calibration is None:
        return ReuseSettings(**given)
    calibrated = load_calibration(args.calibration)
    if args.mode not in (None, "auto", calibrated.mode):
        raise InputError(
            f"{args.calibration} holds settings for --reuse {calibrated.mode}, which do not suit {args.mode}: "
            "leave out --reuse or --calibration"
        )
    return replace(replace(calibrated, **given), mode=calibrated.mode)
