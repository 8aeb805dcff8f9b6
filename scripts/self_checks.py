"""Checks that run the product on this machine's device and compare it with plain PyTorch."""

from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from spacecache.engines.backend import choose_backend
from spacecache.engines.cuda.selfcheck import check_kernels
from spacecache.engines.errors import BackendError, InputError
from spacecache.engines.tensorrt import library
from spacecache.engines.tensorrt.executor import Executor, Workspace
from spacecache.engines.tensorrt.store import Store
from spacecache.runtime.measure.monitor import Monitor
from spacecache.runtime.measure.samples import TOTAL
from spacecache.runtime.model.deploy import stored_engines
from spacecache.runtime.model.engine_check import check_engine
from spacecache.runtime.model.engine_plan import Plan, Recipe, recipe_paths
from spacecache.runtime.model.loading import load_model
from spacecache.runtime.segmenter import Segmenter
from spacecache.runtime.streams.rooms import room_stream
from spacecache.scripts.setup_checks import FAIL, NOTE, OK, WARN, Finding

_REBUILD = "scripts/rebuild_engines.sh, or spacecache build --rebuild"
# Half precision flips the labels of a few points whose two best classes are close.
_LEAST_AGREEMENT = 0.97


def power(device: str) -> Iterator[Finding]:
    with Monitor(torch.device(device)) as monitor:
        watts = monitor.samples[0].watts.get(TOTAL)
    if monitor.sensor is None or watts is None:
        yield Finding(WARN if monitor.board.is_jetson else NOTE, "no sensor, so `profile` reports no power")
    else:
        yield Finding(OK, f"{watts:.1f} W from {monitor.sensor.name}: {' + '.join(monitor.counted)}")


def kernels(device: str) -> Iterator[Finding]:
    if device != "cuda":
        return
    if find_spec("pycuda") is None:
        fix = "PATH=/usr/local/cuda/bin:$PATH pip install pycuda"
        yield Finding(WARN, "PyCUDA is not installed, so PyTorch's slower kernels run", fix)
        return
    try:
        verdict = check_kernels(device)
    except BackendError as error:
        yield Finding(WARN, f"PyTorch's slower kernels run, as {error}")
        return
    if verdict.failed:
        fix = "report it with this output; PyTorch's kernels run meanwhile"
        yield Finding(FAIL, f"{', '.join(verdict.failed)} do not match PyTorch on {verdict.gpu}", fix)
    else:
        yield Finding(OK, f"{len(verdict.errors)} match PyTorch within {max(verdict.errors.values()):.1e}")


def engines(device: str) -> Iterator[Finding]:
    store, stored = Store(), stored_engines()
    if not stored and device == "cuda" and library.is_installed():
        yield Finding(NOTE, f"none in {store.folder}", "spacecache build --model MODEL")
    problems = Counter((engine.state, engine.reason) for engine in stored if engine.state != "current")
    for (state, reason), count in problems.items():
        yield Finding(WARN, f"{count} {state} in {store.folder}, and not used: {reason}", _REBUILD)
    if current := {engine.name for engine in stored if engine.state == "current"}:
        for path in recipe_paths(store):
            try:
                yield from _recheck(store, path, current, device)
            except InputError as error:
                yield Finding(WARN, f"{path.name} cannot be checked: {error}")


def _recheck(store: Store, recipe_path: Path, current: set[str], device: str) -> Iterator[Finding]:
    """Runs one model's engines again, and leaves the store as it is."""
    recipe, backend = Recipe.read(recipe_path), choose_backend(device)
    plan, tensorrt = Plan(load_model(recipe.model, recipe.preset), store), library.find_tensorrt(backend.device)
    if plan.recipe_path != recipe_path:
        yield Finding(WARN, f"{recipe.model} has other weights than its engines", _REBUILD)
        return
    forms, errors = plan.forms(recipe), []
    if missing := set(map(plan.name, forms)) - set(store.names()):
        yield Finding(WARN, f"{len(missing)} of {recipe.model} are missing", _REBUILD)
    for form, profile in forms.items():
        if (name := plan.name(form)) not in current:
            continue
        executor = Executor(tensorrt, store.engine_path(name).read_bytes(), Workspace(backend.device))
        verdict = check_engine(executor, form, profile, recipe.int8_ranges(form.site), backend)
        if verdict.passed:
            errors.append(verdict.error)
        else:
            fix = f"delete {store.engine_path(name)}, then run {_REBUILD}"
            yield Finding(FAIL, f"{name} differs from PyTorch by {verdict.error:.2g}", fix)
        if verdict.fused is False:
            yield Finding(NOTE, f"{name} does not fuse its attention, which costs time and memory")
    if errors:
        yield Finding(OK, f"{len(errors)} of {recipe.model} match PyTorch within {max(errors):.1e}")


def labels(device: str) -> Iterator[Finding]:
    """Whole frames, which also tries the geometry and the replay of graphs."""
    model, frames = load_model("demo"), list(room_stream(1, frames=3, width=80))
    tried, plain = Segmenter(model, "off", device), Segmenter(model, "off", "cpu", "torch")
    agreement = float(
        np.mean([(tried(frame).labels == plain(frame).labels)[frame.sensor.valid].mean() for frame in frames])
    )
    text = (
        f"the {tried.backend.name} backend gives plain PyTorch's label to {agreement:.1%} of a generated room's points"
    )
    if agreement >= _LEAST_AGREEMENT:
        yield Finding(OK, text)
    else:
        yield Finding(FAIL, text, "report it with this output, and pass --backend torch meanwhile")
