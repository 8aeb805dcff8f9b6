"""Compares an engine with PyTorch on its device, and times it beside the backend that it would replace."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from spacecache.engines.backend import Backend
from spacecache.engines.kernels import TorchKernels
from spacecache.engines.tensorrt.executor import Executor
from spacecache.engines.tensorrt.store import Verdict
from spacecache.runtime.model.attention import AttentionRun, RunOutput
from spacecache.runtime.model.flat_run import Call, Form, TokenProfile, copy_run

# Relative L2 against float32. It widens to three times PyTorch's own half-precision error, up to the second figure:
# in INT8, a last bit that differs can move a value by a whole step.
TOLERANCE, WIDEST_TOLERANCE = 2e-2, 0.15
_TIMED_ROUNDS = 7


@torch.no_grad()
def check_engine(
    executor: Executor, form: Form, profile: TokenProfile, ranges: Mapping[str, float], backend: Backend
) -> Verdict:
    device = backend.device
    exact, half = (copy_run(form.site, device, dtype, TorchKernels(), ranges) for dtype in (torch.float, torch.half))
    error = rounding = 0.0
    for misses, hits in probe_counts(form, profile):
        call = form.sample(misses, hits, device, torch.half)
        expected = exact(*(part.float() if isinstance(part, Tensor) else part for part in call))
        error = max(error, _distance(form.result(executor(form.flatten(call))), expected))
        rounding = max(rounding, _distance(half(*call), expected))
    # The counts change from call to call as they do between frames, which costs TensorRT some set-up each time.
    least, typical, _ = form.counts(profile)
    share = form.typical_misses(profile) / typical
    totals = [max(least, typical - step) for step in range(4)]
    counts = [(math.ceil(total * share), total - math.ceil(total * share)) for total in totals]
    calls = [form.sample(misses, hits, device, torch.half) for misses, hits in counts]
    rival = copy_run(form.site, device, torch.half, backend.kernels, None)
    return Verdict(
        error=error,
        tolerance=min(max(TOLERANCE, 3 * rounding), WIDEST_TOLERANCE),
        fused=executor.fuses_attention(),
        engine_ms=_milliseconds(lambda call: form.result(executor(form.flatten(call))), calls, device),
        rival_ms=_milliseconds(lambda call: _run_without_engine(rival, call, backend), calls, device),
        rival=backend.name,
        usual=typical == profile.typical,
    )


def probe_counts(form: Form, profile: TokenProfile) -> list[tuple[int, int]]:
    """Misses and hits at the ends and the middle of the profile."""
    (least, typical, most), misses = form.counts(profile), form.typical_misses(profile)
    counts = [(least, 0), (misses, typical - misses), (most, 0)]
    return [*counts, (1, least - 1), (1, most - 1)] if form.takes_context else counts


def _distance(output: RunOutput, expected: RunOutput) -> float:
    pairs = zip((output.x, output.branch, *output.saved), (expected.x, expected.branch, *expected.saved), strict=True)
    distances = torch.stack([(actual.float() - wanted).norm() / wanted.norm() for actual, wanted in pairs])
    return float(distances.max()) if distances.isfinite().all() else math.inf


def _milliseconds(run: Callable[[Call], object], calls: Sequence[Call], device: torch.device) -> float:
    """Wall time, because on a Jetson the launches can take longer than the kernels."""
    seconds = []
    for _ in range(_TIMED_ROUNDS):
        start = time.perf_counter()
        for call in calls:
            run(call)
        torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 1000 * median(seconds[2:]) / len(calls)  # the first rounds record graphs and raise the clocks


def _run_without_engine(run: AttentionRun, call: Call, backend: Backend) -> object:
    """As a frame does: a single patch is padded and replayed, and several run directly."""
    if call.patches is not None or not backend.replay.pads:
        return run(*call)
    x, rope, context, _ = call
    misses, hits = len(x), 0 if context is None else len(context)
    live = torch.ones(misses + hits, dtype=torch.bool, device=x.device)
    rows = [x, None if rope is None else rope[:misses], live[:misses]]
    tables = [context, None if rope is None else rope[misses:], live[misses:]] if hits else [None] * 3
    return backend.replay(_padded_run, rows, tables, [run], costly=True)


def _padded_run(*arguments: Any) -> tuple[Tensor, ...]:
    x, rope, live, context, context_rope, context_live, run = arguments
    if context is not None:
        rope, live = None if rope is None else torch.cat([rope, context_rope]), torch.cat([live, context_live])
    output = run(x, rope, context, None, live)
    return output.x, *output.saved
