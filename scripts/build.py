"""Exports a model's attention runs, builds their TensorRT engines, and says how each did on this device."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from spacecache.engines.errors import BackendError, InputError, SpacecacheError
from spacecache.scripts.model_options import add_model_arguments, model_from_arguments, model_source
from spacecache.scripts.stream_options import add_stream_arguments, open_from_arguments

if TYPE_CHECKING:
    from spacecache.engines.backend import Backend
    from spacecache.engines.tensorrt.store import Store
    from spacecache.runtime.model.engine_build import EngineBuild, Outcome
    from spacecache.runtime.model.engine_plan import Recipe
    from spacecache.runtime.model.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("streams", nargs="*", metavar="STREAM", help="recordings to take token counts and INT8 ranges from")
    add("--out", type=Path, metavar="DIR", help="default: $SPACECACHE_ENGINES, else ~/.cache/spacecache/engines")
    add("--frontend", choices=("onnx", "torch-tensorrt"), default="onnx", help="default: %(default)s")
    add("--precision", choices=("fp16", "int8"), default="fp16", help="of the linear layers (default: %(default)s)")
    add(
        "--rebuild",
        action="store_true",
        help="update every model in the store, each with the options it was built with",
    )
    add_model_arguments(parser)
    add_stream_arguments(parser)


def main(args: argparse.Namespace) -> int:
    from spacecache.engines.backend import choose_backend
    from spacecache.engines.tensorrt.store import STORE_VARIABLE, Store, default_folder

    has_options = args.streams or args.model or args.preset or (args.frontend, args.precision) != ("onnx", "fp16")
    if args.rebuild and has_options:
        raise InputError("--rebuild keeps each model's own options: give it only --out and --device")
    if args.frontend == "torch-tensorrt" and args.precision == "int8":
        raise InputError("INT8 is built from ONNX: leave out --frontend")
    store, backend = Store(args.out), choose_backend(args.device)
    succeeded = _rebuild(store, backend) if args.rebuild else _build(args, store, backend)
    if succeeded and store.names() and store.folder.resolve() != default_folder().resolve():
        print(f"To use these engines, set {STORE_VARIABLE}={store.folder.resolve()}")
    return 0 if succeeded else 1


def _build(args: argparse.Namespace, store: "Store", backend: "Backend") -> bool:
    from spacecache.runtime.model.engine_build import EngineBuild
    from spacecache.runtime.model.engine_plan import Plan, Recipe
    from spacecache.runtime.model.loading import absolute_path
    from spacecache.runtime.model.presets import PRESETS

    model, source = model_from_arguments(args), model_source(args)
    recipe = Recipe(
        source if source in PRESETS else str(absolute_path(source)), args.preset, args.frontend, args.precision
    )
    if args.streams:
        recipe = _calibrate(args, model, recipe, backend)
    with store.locked():
        plan = Plan(model, store)
        if plan.recipe_path.exists():  # what was measured before holds until it is measured again
            before = Recipe.read(plan.recipe_path)
            recipe = replace(recipe, profiles=recipe.profiles or before.profiles, ranges=recipe.ranges or before.ranges)
        return _update(EngineBuild(plan, recipe, backend))


def _rebuild(store: "Store", backend: "Backend") -> bool:
    from spacecache.engines.tensorrt.library import find_tensorrt
    from spacecache.runtime.model.engine_build import EngineBuild
    from spacecache.runtime.model.engine_plan import Plan, Recipe, recipe_paths, remove_model
    from spacecache.runtime.model.loading import load_model

    if not (paths := recipe_paths(store)):
        print(f"Nothing has been built in {store.folder}: run `spacecache build --model MODEL` first.")
        return True
    find_tensorrt(backend.device)
    succeeded = True
    with store.locked():
        for path in filter(Path.exists, paths):
            try:
                recipe = Recipe.read(path)
                plan = Plan(load_model(recipe.model, recipe.preset), store)
                if plan.recipe_path != path:  # trained again: the token counts still hold, but not the ranges
                    print(f"{recipe.model} has new weights.")
                    recipe = Recipe.read(plan.recipe_path) if plan.recipe_path.exists() else replace(recipe, ranges={})
                updated = _update(EngineBuild(plan, recipe, backend))
                if updated and plan.recipe_path != path:
                    remove_model(store, path)
                succeeded &= updated
            except (SpacecacheError, OSError) as error:
                print(f"spacecache: error: {path.name}: {error}", file=sys.stderr)
                succeeded = False
    return succeeded


def _calibrate(args: argparse.Namespace, model: "Model", recipe: "Recipe", backend: "Backend") -> "Recipe":
    from spacecache.calib.int8 import RangeFinder
    from spacecache.calib.tokens import TokenCounter
    from spacecache.runtime.segmenter import Segmenter

    streams = [open_from_arguments(path, args) for path in args.streams]
    # Replayed graphs would hide their tensors from the observers.
    eager = "cpu" if backend.device.type == "cpu" else "torch"
    segmenter = Segmenter(model, device=args.device, backend=eager)
    counter = TokenCounter(segmenter.network)
    finder = RangeFinder(segmenter.network) if args.precision == "int8" else None
    with tqdm(total=sum(map(len, streams)), desc="Measuring", unit="frame", leave=False, disable=None) as bar:
        for stream in streams:
            segmenter.reset()
            for frame in stream:
                counter.add(segmenter(frame))
                bar.update()
    if not (profiles := counter.profiles()):
        raise InputError(f"no frame of {', '.join(args.streams)} has points and a pose, so nothing was measured")
    for stage, profile in profiles.items():
        print(f"{stage}: typically {profile.typical} tokens, {profile.typical_misses} of them misses")
    return replace(recipe, profiles=profiles, ranges=finder.ranges() if finder else {})


def _update(build: "EngineBuild") -> bool:
    from spacecache.engines.tensorrt.library import find_tensorrt

    name, folder = build.plan.model.spec.name, build.store.folder
    build.save_recipe()
    try:
        tensorrt = find_tensorrt(build.backend.device)
    except BackendError as error:
        for form in tqdm(build.forms, desc="Exporting", unit="graph", leave=False, disable=None):
            build.export(form)
        raise BackendError(f"{error}. Only the ONNX graphs were written to {folder}.") from error
    build.remove_unwanted()
    platform = tensorrt.platform(build.backend.device)
    print(
        f"{name}: {len(build.forms)} {build.recipe.precision} engines, {platform.tensorrt}, {platform.gpu or 'no GPU'}"
    )
    states = []
    with tqdm(build.forms, unit="engine", leave=False, disable=None, miniters=0, smoothing=0) as bar:

        def on_step(text: str) -> None:
            bar.set_postfix_str(text, refresh=False)
            bar.update(0)

        for form in bar:
            bar.set_description(form.name)
            try:
                outcome = build.update(tensorrt, form, on_step)
                state, line = outcome.engine.state, _describe(outcome)
            except BackendError as error:
                state, line = "failed", f"FAILED: {error}"
            states.append(state)
            bar.write(f"  {form.name:<20}{line}")
    print(", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states)), "in", folder)
    if "unverified" in states:
        print("An engine is used only once it has matched PyTorch: build again on the device that will run it.")
    return "failed" not in states


def _describe(outcome: "Outcome") -> str:
    engine = outcome.engine
    action = "kept" if outcome.build_seconds is None else f"built in {outcome.build_seconds:.0f} s"
    if engine.state != "current" or engine.record is None or (verdict := engine.record.verdict) is None:
        return f"{action}; {'FAILED' if engine.state == 'failed' else engine.state}: {engine.reason}"
    fusion = {True: "attention fused", False: "attention NOT fused", None: "fusion unknown"}[verdict.fused]
    timing = f"{verdict.engine_ms:.2f} ms beside {verdict.rival_ms:.2f} ms with {verdict.rival}"
    return f"{action}; error {verdict.error:.1e}; {fusion}; {timing}"
