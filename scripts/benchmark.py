"""`spacecache benchmark`: times whole frames beside the plain PyTorch path, with reuse on and off."""

import argparse
import gc
import json
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spacecache.engines.errors import BackendError, InputError
from spacecache.scripts.model_options import add_model_arguments, add_reuse_arguments
from spacecache.scripts.stream_options import add_stream_arguments, open_from_arguments, seconds
from spacecache.scripts.terminal import print_table, progress

if TYPE_CHECKING:
    from spacecache.runtime.measure.footage import Footage
    from spacecache.runtime.segmenter import Segmenter
    from spacecache.runtime.streams.stream import Stream

_ROOM, _ROOM_FRAMES, _ROOM_WIDTH = 101, 30, 640
_COUNTED_FRAMES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stream", type=Path, nargs="?", metavar="STREAM", help="default: 30 frames of a generated room, at 30 Hz")
    add("--seconds", type=seconds, default=0, help="repeat the stream for at least this long (default: play it once)")
    add("--sms", type=int, metavar="N", help="use only N of the GPU's SMs; 8 of an H100's stand in for an AGX Orin")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add_model_arguments(parser)
    add_reuse_arguments(parser)
    add_stream_arguments(parser)


def main(args: argparse.Namespace) -> None:
    started = time.perf_counter()
    import spacecache.scripts.measuring  # noqa: F401  # with torch: part of the time to first labels

    with _slice(args):
        import_seconds = time.perf_counter() - started
        report = _measure(args, _open(args), import_seconds)
        gc.collect()  # a slice's graphs must go before it does
    if args.json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        _print(report)


def _open(args: argparse.Namespace) -> "Stream":
    from spacecache.runtime.streams.options import Options
    from spacecache.runtime.streams.rooms import room_stream

    if args.stream is not None:
        return open_from_arguments(args.stream, args)
    options = Options(stride=args.stride, limit=args.limit)
    given = [name for name, value in vars(options).items() if (getattr(args, name, None) or value) != value]
    if given or args.up:
        raise InputError("the generated room takes only --stride and --limit: name a STREAM for the other options")
    return room_stream(_ROOM, options.limit or _ROOM_FRAMES, options.stride, _ROOM_WIDTH)


def _slice(args: argparse.Namespace) -> AbstractContextManager[None]:
    import torch

    from spacecache.engines.backend import choose_backend
    from spacecache.engines.cuda.driver import open_gpu

    if args.sms is None:
        return nullcontext()
    device = choose_backend(args.device, "cpu" if args.backend == "cpu" else "torch").device
    if device.type != "cuda":
        raise BackendError("--sms divides a GPU, and the device is the CPU: leave it out, or see `spacecache doctor`")
    gpu = torch.cuda.get_device_properties(device)
    least, step = (8, 8) if gpu.major >= 9 else (4, 2)  # the driver would round any other number up
    if args.sms not in range(least, gpu.multi_processor_count + 1, step):
        raise InputError(f"--sms must be a multiple of {step} from {least} to {gpu.multi_processor_count}")
    return open_gpu(device).limited_to(args.sms)


def _measure(args: argparse.Namespace, stream: "Stream", import_seconds: float) -> dict[str, Any]:
    from spacecache.runtime.geometry.scan import Scan
    from spacecache.runtime.measure.machine import describe_machine
    from spacecache.runtime.measure.operations import matrix_gflops, time_convolutions
    from spacecache.scripts.measuring import Bench

    bench = Bench(args, stream)
    spec, backend = bench.model.spec, bench.backend
    plans = [(settings, name) for name in dict.fromkeys([args.backend, "torch"]) for settings in bench.modes]
    trials = [bench.measure(*plan, args.seconds)[1] for plan in progress(plans, "Timing", "trial")]
    report = {
        "stream": stream.name,
        "frame_shape": bench.first_frame.shape,
        "machine": describe_machine(backend.device),
        "slice_sms": args.sms,
        "first_labels_s": import_seconds + bench.first_labels_seconds,
        "decode_ms": _decode_ms(stream),
        "fp32_matrix_gflops": matrix_gflops(backend.device),
        "trials": trials,
        "convolutions": time_convolutions(Scan(bench.first_frame, spec, backend).pyramid, spec.network, backend),
    }
    for trial, plan in zip(trials, progress(plans, "Counting launches", "trial"), strict=True):
        trial["per_frame"] = _count(bench.segmenter(*plan), bench.footage)
    return report


def _decode_ms(stream: "Stream") -> float:
    started, count = time.perf_counter(), min(len(stream), _COUNTED_FRAMES)
    for index in range(count):
        stream[index]
    return (time.perf_counter() - started) * 1e3 / count


def _count(segmenter: "Segmenter", footage: "Footage") -> dict[str, Any]:
    from spacecache.runtime.measure.launches import count_launches
    from spacecache.runtime.measure.trial import restart, warm_up

    frames = list(islice((frame for frame in footage.frames() if frame.problem is None), _COUNTED_FRAMES))

    def play() -> int:
        return max(1, sum(segmenter(frame).skipped is None for frame in frames))

    warm_up(segmenter, frames)
    restart(segmenter)
    return asdict(count_launches(play, segmenter.backend.device))


def _print(report: dict[str, Any]) -> None:
    from spacecache.runtime.measure.launches import PROFILER
    from spacecache.scripts.measuring import COST_ROWS, hardware, side_by_side, step_table

    trials, convolutions = report["trials"], report["convolutions"]
    print(f"{trials[0]['model']} on {report['stream']} ({' x '.join(map(str, report['frame_shape'][::-1]))} points)")
    print(hardware(report["machine"]))
    if report["slice_sms"]:
        print(f"Confined to {report['slice_sms']} SMs: a stand-in for a smaller GPU, with this one's memory and host")
    print(f"First labels after {report['first_labels_s']:.1f} s")
    print(f"Reading a frame takes {report['decode_ms']:.1f} ms on one thread, which the latencies leave out")
    print(f"fp32 matrix products at {report['fp32_matrix_gflops']:.0f} GFLOP/s\n")
    profiled = trials[0]["per_frame"]["counted_from"] == PROFILER
    counts = [
        ("Launches a frame" if profiled else "Dispatched operations a frame", "per_frame", "launches"),
        ("Synchronisations a frame" if profiled else "Values read back a frame", "per_frame", "synchronisations"),
        ("Kernels a frame", "per_frame", "kernels"),
        ("Kernel time a frame (ms)", "per_frame", "kernel_ms"),
        ("Host time a frame, profiled (ms)", "per_frame", "host_ms"),
    ]
    print_table(side_by_side(trials, [*COST_ROWS, *counts], "Backend, reuse"))
    print()
    print_table(step_table(trials))
    if convolutions:
        names = list(dict.fromkeys(name for row in convolutions for name in row["ms"]))
        print()
        print_table(
            [["Convolution (ms)", "tokens", "width", *names]]
            + [
                [f"stage {row['stage']}", row["tokens"], row["width"], *map(row["ms"].get, names)]
                for row in convolutions
            ]
        )
