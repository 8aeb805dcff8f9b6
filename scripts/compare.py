"""`spacecache compare`: accuracy against cost for reuse, token merging and frame skipping."""

import argparse
import csv
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spacecache.calib.compare import grid
from spacecache.engines.errors import InputError
from spacecache.engines.files import atomic_path
from spacecache.scripts.model_options import add_model_arguments, model_from_arguments
from spacecache.scripts.outputs import UNFINISHED, add_output_arguments, claim_folder, write_json
from spacecache.scripts.stream_options import add_stream_arguments
from spacecache.scripts.stream_sets import open_streams, require_same_classes
from spacecache.scripts.terminal import print_table, progress

if TYPE_CHECKING:
    from spacecache.calib.compare.sweep import Sweep

_COLUMNS = (
    "method", "setting", "miou", "gflops_per_frame", "latency_ms", "peak_memory_mb", "accuracy", "agreement",
    "latency_p95_ms", "scoring_gflops", "overhead_ms", "cache_mb", "frames", "scored_against",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("streams", type=Path, nargs="+", metavar="STREAM", help="scored as one set; against reuse off if unlabelled")
    add_output_arguments(parser)
    add("--quick", action="store_true", help="one setting for each method, and shorter ablations")
    add(
        "--methods",
        nargs="+",
        default=list(grid.METHODS),
        metavar="NAME[=V,V]",
        help=f"only these, at their usual settings or at yours: {', '.join(grid.METHODS)}",
    )
    add("--no-analyses", action="store_true", help="skip the ablations and the study of overlap")
    add_model_arguments(parser)
    add_stream_arguments(parser)


def main(args: argparse.Namespace) -> None:
    from spacecache.calib.compare.figures import Ranking
    from spacecache.calib.compare.sweep import Sweep, eager_backend
    from spacecache.runtime.measure.machine import describe_machine
    from spacecache.runtime.streams.options import Options
    from spacecache.scripts.compare_report import cheapest_table, write_comparison

    chosen, streams = grid.parse_methods(args.methods), open_streams(args)
    require_same_classes(streams)
    model, backend = model_from_arguments(args), eager_backend(args.device)
    if not streams[0].class_names:
        chosen.setdefault(grid.SHIFTED, [])
    tables = {
        "rows": grid.sweep_candidates(model.spec, chosen, args.quick),
        "lifetime_ablation": [] if args.no_analyses else grid.lifetime_ablation(model.spec, args.quick),
        "stage_ablation": [] if args.no_analyses else grid.stage_ablation(model.spec, args.quick),
    }
    candidates = [candidate for table in tables.values() for candidate in table]
    about = {
        "model": model.spec.name,
        "streams": [stream.name for stream in streams],
        "stream_options": {name: getattr(args, name) for name in ("up", *Options.__annotations__) if name in args},
        "backend": backend.name,
        "device": str(backend.device),
        "machine": describe_machine(backend.device),
    }
    unfinished = args.out / UNFINISHED
    sweep = Sweep(model, backend, streams, candidates, not args.no_analyses, unfinished, about)
    resume = sweep.store.exists() and not args.overwrite
    if unfinished.exists() and not (resume or args.overwrite):
        raise InputError(
            f"{args.out} holds an unfinished sweep with another model, streams, options or machine: "
            "repeat its command to resume it, choose another --out, or pass --overwrite"
        )
    with claim_folder(args.out, args.overwrite, resume) as out:
        sweep.store.mkdir(parents=True, exist_ok=True)
        write_json(out / "summary.json", {"complete": False, **about})
        _run(sweep)
        rows = {name: [sweep.row(candidate) for candidate in table] for name, table in tables.items()}
        summary = {"complete": True, **about, **rows, "overlap": sweep.overlap()}
        _write_csv(out / "compare.csv", rows["rows"])
        write_comparison(out / "report.html", summary)
        write_json(out / "summary.json", summary)
        shutil.rmtree(unfinished)
    print_table(cheapest_table(Ranking(rows["rows"]), 1))
    print(f"Each method's cheapest setting within 1 point. compare.csv, report.html and summary.json are in {out}")


def _run(sweep: "Sweep") -> None:
    count = len(sweep.streams)
    total = count * len(sweep.jobs)
    done = total - sum(len(sweep.pending(number)) for number in range(count))
    resuming = f", of which {done} are done: resuming" if done else ""
    print(f"{len(sweep.jobs)} passes over each stream, {total} in all{resuming}.", flush=True)
    for number, stream in enumerate(sweep.streams):
        sweep.run(number, progress)
        print(f"{stream.name} is done ({number + 1} of {count}).", flush=True)


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        writer.writerows([round(r[c], 4) if isinstance(r[c], float) else r[c] for c in _COLUMNS] for r in rows)
