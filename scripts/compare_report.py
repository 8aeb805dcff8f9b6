"""The report of `spacecache compare`, made from its summary alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from spacecache.calib.compare.figures import Ranking, Row
from spacecache.calib.compare.grid import AVERAGED, PLAIN, REUSE_MODES, SHIFTED
from spacecache.scripts.compare_plots import SHOWN_DROP, plot_ageing, plot_curves
from spacecache.scripts.report import Section, write_report

Table = list[Sequence[object]]


def write_comparison(path: Path, summary: dict[str, Any]) -> None:
    ranking = Ranking(summary["rows"])
    sections = [
        Section("Accuracy against cost", _describe(summary, ranking), figure=plot_curves(ranking, _score(ranking))),
        Section("Cheapest within 1 point", _explain_drop(ranking), cheapest_table(ranking, 1)),
        Section("Cheapest within 2 points", table=cheapest_table(ranking, 2)),
        *_overlap_sections(summary["overlap"], ranking),
        *_ablation_sections(summary, ranking),
        *_motion_sections(summary, ranking),
        _overhead_section(ranking),
        Section("Every setting", "The same rows as compare.csv.", _all_settings(ranking)),
    ]
    write_report(path, f"Reuse and its rivals on {summary['model']}", sections)


def cheapest_table(ranking: Ranking, points: float) -> Table:
    """The plain network, our default wherever it lands, and then each method's best."""
    rows: list[Row] = [ranking.plain, *(row for row in ranking.rows if row["setting"] == "default")]
    found = {m: ranking.cheapest(m, points) for m in ranking.by_method() if m not in (PLAIN, SHIFTED)}
    rows += sorted((r for r in found.values() if r and r not in rows), key=lambda row: row["gflops_per_frame"])
    header = ("method", *_header(ranking))
    missing = [(f"{m}: none within {points:g}", *[None] * (len(header) - 1)) for m, row in found.items() if not row]
    return [header, *((_name(row), *_figures(row, ranking)) for row in rows), *missing]


def _describe(summary: dict[str, Any], ranking: Ranking) -> str:
    machine, plain = summary["machine"], ranking.plain
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    hardware = f"{machine['cpu']}, {threads}" if summary["device"] == "cpu" else machine["gpu"]
    mode = f", power mode {machine['power_mode']}" if machine["power_mode"] else ""
    return (
        f"Streams: {', '.join(summary['streams'])}; {plain['frames']} frames, and {plain['skipped']} skipped. "
        f"Every method ran eagerly with the {summary['backend']} backend ({hardware}{mode}), "
        "so compare these times only with each other. FLOPs include the merging methods' similarity scoring. "
        f"Settings that drop more than {SHOWN_DROP} points may lie below the plots; the last table has them all."
    )


def _explain_drop(ranking: Ranking) -> str:
    rule = "Each method's setting with the fewest FLOPs, after the plain network and our default. "
    rule += "Our context and regions modes average their scores over time, and so do the rows marked +memory. "
    if ranking.is_labelled:
        return rule + (
            "The change is from the plain network's mIoU. On short streams one rare class can move that by several "
            "points, so read the point accuracy beside it."
        )
    return rule + (
        "The streams have no labels, so the score is the share of points labelled as the plain network labels them. "
        f"That network agrees with itself on only {ranking.bar:.1f}% when its lattice is shifted; "
        "the change is from that floor."
    )


def _overlap_sections(overlap: Sequence[Row], ranking: Ranking) -> Iterator[Section]:
    if not overlap:
        return
    header, keys = (
        ("overlap, %", "token accuracy, %", "Reuse Agreement, %"),
        ("overlap", "token_accuracy", "reuse_agreement"),
    )
    yield Section(
        "Overlap and Reuse Agreement by stage",
        "Overlap is the share of a frame's tokens whose region was in the frame before. Token accuracy is the plain "
        "network's accuracy on the points under those tokens. Reuse Agreement is 100 when the earlier feature and the "
        "fresh one give the same distribution over class prototypes; it needs two classes with 20 pure tokens each."
        + ("" if ranking.is_labelled else " The classes here are the plain network's predictions."),
        [("stage", *header), *((row["stage"], *(row[key] for key in keys)) for row in overlap if row["age"] == 1)],
    )
    deep = {row["stage"] for row in overlap if row["age"] > 1}
    if aged := [row for row in overlap if row["stage"] in deep and row["reuse_agreement"] is not None]:
        yield Section(
            "Agreement against age",
            "The same, against the plain network's feature from several frames earlier.",
            [("stage", "age in frames", *header), *((r["stage"], r["age"], *(r[key] for key in keys)) for r in aged)],
            plot_ageing(aged),
        )


def _ablation_sections(summary: dict[str, Any], ranking: Ranking) -> Iterator[Section]:
    texts = {
        "lifetime_ablation": (
            "Lifetime and confidence",
            "The paper mode with a lifetime of L frames, with and without its confidence rule. Hits are the points "
            "under reused tokens; the last two columns are the token accuracy of those, with and without reuse.",
        ),
        "stage_ablation": ("Choice of stages", "The paper mode, caching other stages. Hits are those of the first."),
    }
    header = ("setting", *_header(ranking), "hits, %", "on hits", "off")
    for name, (title, text) in texts.items():
        table: Table = [header]
        for row in summary[name]:
            hits = row["points"]["reused"]
            on_hits = hits["accuracy"], hits["plain_accuracy"]
            table.append((row["setting"], *_figures(row, ranking), row["points"]["all"]["reused"], *on_hits))
        if summary[name]:
            yield Section(title, text, table)


def _motion_sections(summary: dict[str, Any], ranking: Ranking) -> Iterator[Section]:
    counts = {kind: ranking.plain["points"][kind]["count"] for kind in ("static", "dynamic")}
    if not any(counts.values()):
        return
    table: Table = [("method", "static: hits, %", "accuracy change", "dynamic: hits, %", "accuracy change")]
    temporal = [row for row in _operating_points(ranking) if row["method"].startswith((*REUSE_MODES, "every-nth"))]
    for row in (*temporal, *summary["lifetime_ablation"]):
        cells: list[object] = [_name(row)]
        for group in (row["points"][kind] for kind in counts):
            cells += [group["reused"], group["accuracy"] - group["plain_accuracy"] if group["count"] else None]
        table.append(cells)
    yield Section(
        "Static against dynamic regions",
        f"A region is static if its commonest true label is as in the frame before ({counts['static']:,} points). It "
        "is dynamic if that label changed to or from a movable class, or if the truth marks its points as moving "
        f"({counts['dynamic']:,} points). The change is in point accuracy, from the plain network's.",
        table,
    )


def _overhead_section(ranking: Ranking) -> Section:
    plain = ranking.plain
    table: Table = [("method", "GFLOP removed", "GFLOP of scoring", "ms of overhead", "MB over off", "MB of features")]
    for row in _operating_points(ranking):
        removed = plain["gflops_per_frame"] - (row["gflops_per_frame"] - row["scoring_gflops"])
        memory = None if plain["peak_memory_mb"] is None else round(row["peak_memory_mb"] - plain["peak_memory_mb"])
        table.append(
            (_name(row), removed, f"{row['scoring_gflops']:.3f}", row["overhead_ms"], memory, round(row["cache_mb"]))
        )
    return Section(
        "Overhead",
        "For our default, and each method at its cheapest setting within 2 points or else its most accurate. Time is "
        "that of matching and merging, or of looking up and committing. Reuse compares no features, so it adds no "
        f"multiply-adds of the counted kinds. The plain network takes {plain['gflops_per_frame']:.2f} GFLOP and "
        f"{plain['latency_ms']:.1f} ms a frame.",
        table,
    )


def _all_settings(ranking: Ranking) -> Table:
    columns = {
        "miou": "mIoU" if ranking.is_labelled else "mIoU against off",
        **({"accuracy": "accuracy, %"} if ranking.is_labelled else {}),
        "agreement": "agreement, %",
        "gflops_per_frame": "GFLOP",
        "latency_ms": "ms",
        "latency_p95_ms": "ms, p95",
        "peak_memory_mb": "peak MB",
    }
    return [("method", *columns.values()), *((_name(row), *(row[key] for key in columns)) for row in ranking.rows)]


def _operating_points(ranking: Ranking) -> list[Row]:
    chosen = [
        ranking.cheapest(method, 2) or max(rows, key=lambda row: row[ranking.score])
        for method, rows in ranking.by_method().items()
        if method not in (PLAIN, SHIFTED, AVERAGED)
    ]
    return [row for row in ranking.rows if row in chosen or row["setting"] == "default"]


def _header(ranking: Ranking) -> tuple[str, ...]:
    return _score(ranking), "change", *["accuracy"] * ranking.is_labelled, "GFLOP", "saving", "ms", "speed-up"


def _figures(row: Row, ranking: Ranking) -> list[object]:
    score = row[ranking.score]
    costs = (value for cost in ("gflops_per_frame", "latency_ms") for value in (row[cost], ranking.saving(row, cost)))
    return [score, f"{score - ranking.bar:+.2f}", *[row["accuracy"]] * ranking.is_labelled, *costs]


def _name(row: Row) -> str:
    return f"{row['method']} {row['setting']}".strip()


def _score(ranking: Ranking) -> str:
    return "mIoU" if ranking.is_labelled else "agreement, %"
