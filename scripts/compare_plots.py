"""The plots of `spacecache compare`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from spacecache.calib.compare.figures import Ranking, Row
from spacecache.calib.compare.grid import WITH_MEMORY

# Greys for the plain network, warm colours for merging, green for skipping frames, and blues for reuse.
_STYLES = {
    "off": ("#1c2430", "s"),
    "off-shifted": ("#8a929c", "D"),
    "tome": ("#d55e00", "^"),
    "algm": ("#e69f00", "v"),
    "gitmerge3d": ("#cc79a7", "<"),
    "gitmerge3d-adaptive": ("#8c3b6b", ">"),
    "every-nth": ("#1b7837", "X"),
    "paper": ("#56b4e9", "o"),
    "context": ("#0072b2", "o"),
    "regions": ("#3b2fb0", "o"),
}
# Settings that lose more than this are off the plot, where they would flatten all that matters.
SHOWN_DROP = 12


def plot_curves(ranking: Ranking, score_name: str) -> Figure:
    figure = Figure((10, 4.8), layout="constrained")
    names = {"gflops_per_frame": "GFLOP a frame", "latency_ms": "ms a frame"}
    for axes, (cost, name) in zip(figure.subplots(1, 2, sharey=True), names.items(), strict=True):
        axes.axhspan(ranking.bar - 1, ranking.bar, color="#1c2430", alpha=0.12, linewidth=0, label="within 1 point")
        axes.axhspan(ranking.bar - 2, ranking.bar - 1, color="#1c2430", alpha=0.05, linewidth=0, label="within 2")
        for method, rows in ranking.by_method().items():
            color, marker = _STYLES[method.removesuffix(WITH_MEMORY)]
            fill, line = ("none", "--") if method.endswith(WITH_MEMORY) else ("full", "-")
            costs, scores = np.array(sorted((row[cost], row[ranking.score]) for row in rows)).T
            axes.plot(costs, scores, marker, color=color, fillstyle=fill, label=method)
            unbeaten = scores == np.maximum.accumulate(scores)  # by any cheaper setting of the method
            axes.plot(costs[unbeaten], scores[unbeaten], line, color=color, linewidth=1.2)
        default = next(row for row in ranking.rows if row["setting"] == "default")
        axes.plot(default[cost], default[ranking.score], "ko", markersize=14, fillstyle="none", label="our default")
        axes.set(xlabel=name, xlim=(0, None))
        axes.grid(alpha=0.25)
    left = figure.axes[0]
    lowest = min(ranking.bar - SHOWN_DROP, default[ranking.score] - 1)
    left.set(ylabel=score_name, ylim=(max(left.get_ylim()[0], lowest), max(r[ranking.score] for r in ranking.rows) + 1))
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def plot_ageing(overlap: Sequence[Row]) -> Figure:
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    for stage in sorted({row["stage"] for row in overlap}):
        rows = [row for row in overlap if row["stage"] == stage]
        axes.plot([row["age"] for row in rows], [row["reuse_agreement"] for row in rows], "o-", label=f"stage {stage}")
    axes.set(xlabel="age in frames", ylabel="Reuse Agreement, %", xticks=sorted({row["age"] for row in overlap}))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure
