"""`spacecache profile`: latency, power and memory on the user's own stream, with reuse on and off."""

import argparse
import csv
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spacecache.engines.files import atomic_path
from spacecache.scripts.model_options import add_model_arguments, add_reuse_arguments
from spacecache.scripts.outputs import add_output_arguments, claim_folder, write_json
from spacecache.scripts.stream_options import add_stream_arguments, open_from_arguments, seconds
from spacecache.scripts.terminal import print_table, progress

if TYPE_CHECKING:
    from spacecache.runtime.measure.monitor import Monitor
    from spacecache.runtime.measure.samples import Span
    from spacecache.runtime.measure.trial import Trial
    from spacecache.scripts.measuring import Bench

# Power sensors average over up to a second, and clocks take as long to fall.
_SETTLE_SECONDS, _IDLE_SECONDS, _POWER_SECONDS = 2.0, 3.0, 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stream", type=Path, metavar="STREAM", help="a .sens file, a dataset's folder or a ROS 2 bag")
    add_output_arguments(parser)
    add("--pace", action="store_true", help="feed frames at the sensor's rate, and count those that would be dropped")
    add("--seconds", type=seconds, help="repeat the stream for at least this long (default: 10 with a power sensor)")
    add_model_arguments(parser)
    add_reuse_arguments(parser)
    add_stream_arguments(parser)


def main(args: argparse.Namespace) -> None:
    from spacecache.runtime.measure.machine import describe_machine
    from spacecache.runtime.measure.monitor import Monitor
    from spacecache.scripts.measuring import Bench, hardware
    from spacecache.scripts.profile_report import NO_SENSOR, overview, write_profile_report

    stream = open_from_arguments(args.stream, args)
    bench = Bench(args, stream)
    about = {"stream": stream.name, "machine": describe_machine(bench.backend.device)}
    with claim_folder(args.out, args.overwrite) as out:
        write_json(out / "summary.json", {"complete": False, "stopped_by": "still running, or killed", **about})
        try:
            with Monitor(bench.backend.device) as monitor:
                trials, summaries = _measure(args, bench, monitor)
            _write_frames(out / "frames.csv", trials, summaries)
            write_profile_report(out / "report.html", about, trials, summaries, monitor)
        except BaseException as error:
            with suppress(OSError):
                stopped_by = str(error) or type(error).__name__
                write_json(out / "summary.json", {"complete": False, "stopped_by": stopped_by, **about})
            raise
        sensor = monitor.sensor and {"name": monitor.sensor.name, "total_of": monitor.counted}
        baseline = summaries[1] if len(summaries) > 1 else None
        summary = {**about, "power_sensor": sensor, **summaries[0], "reuse_off": baseline}
        write_json(out / "summary.json", {"complete": True, "stopped_by": None, **summary})
    print(f"{summary['model']} on {stream.name}, backend {summary['backend']}\n{hardware(summary['machine'])}\n")
    print_table(overview(summaries))
    print(f"\n{'' if sensor else NO_SENSOR + ' '}summary.json, frames.csv and report.html are in {out}")


def _measure(args: argparse.Namespace, bench: "Bench", monitor: "Monitor") -> tuple[list["Trial"], list[Any]]:
    from spacecache.runtime.measure.samples import summarise_power, summarise_state

    least = args.seconds if args.seconds is not None else _POWER_SECONDS if monitor.sensor else 0
    trials, summaries = [], []
    for settings in progress(bench.modes, "Measuring", "trial"):
        idle = _rest() if monitor.sensor else None
        trial, summary = bench.measure(settings, args.backend, least, args.pace)
        monitor.sample()
        samples = monitor.samples.copy()
        power = idle and summarise_power(samples, trial.spans, idle, trial.tally.frames)
        trials.append(trial)
        summaries.append({**summary, "power": power, **summarise_state(samples, trial.spans)})
    return trials, summaries


def _rest() -> "Span":
    """Before each trial, as a warmer board also idles higher."""
    time.sleep(_SETTLE_SECONDS)
    start = time.perf_counter()
    time.sleep(_IDLE_SECONDS)
    return start, time.perf_counter()


def _write_frames(path: Path, trials: list["Trial"], summaries: list[dict[str, Any]]) -> None:
    stages = range(len(summaries[0]["hit_rate_by_stage"]))
    header = ["reuse", "pass", "frame", "seconds", "outcome", "latency_ms", "delay_ms", "gflops"]
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*header, *(f"{count}_{stage}" for stage in stages for count in ("tokens", "computed"))])
        for trial, summary in zip(trials, summaries, strict=True):
            for cost in trial.costs:
                # A spreadsheet would run a name that starts like a formula.
                name = f"'{cost.name}" if cost.name.startswith(tuple("=+-@\t\r")) else cost.name
                figures = [value and round(value, 4) for value in (cost.latency_ms, cost.delay_ms, cost.gflops)]
                counts = [count for stage in cost.stages for count in (stage.tokens, stage.computed)]
                row = [summary["reuse"]["mode"], cost.repeat + 1, name, round(cost.time - trial.spans[0][0], 4)]
                writer.writerow([*row, cost.outcome, *figures, *(counts or [None] * 2 * len(stages))])
