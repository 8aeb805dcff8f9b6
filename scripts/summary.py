"""What a run's figures were measured with, and how `run` and `demo` print them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from spacecache.runtime.segmenter import Segmenter


def describe(segmenter: Segmenter) -> dict[str, Any]:
    settings = {name: value for name, value in asdict(segmenter.settings).items() if name != "lifetime_frames"}
    settings["blend"] = "fixed" if segmenter.settings.blend is None else "fitted"
    return {
        "model": segmenter.model.spec.name,
        "backend": segmenter.backend.name,
        "device": str(segmenter.backend.device),
        "reuse": settings,
    }


def print_summary(summary: dict[str, Any], out: Path) -> None:
    skipped = ", ".join(f"{count} {why}" for why, count in summary["skipped_because"].items())
    print(
        f"Labelled {summary['frames']} frames of {summary['stream']}" + (f"; skipped: {skipped}." if skipped else ".")
    )
    if summary["frames"]:
        latency, mode = summary["latency_ms"], summary["reuse"]["mode"]
        shares = " ".join(f"{share:.0%}" for share in summary["computed_share_by_stage"])
        print(f"  {summary['model']} on {summary['device']}, backend {summary['backend']}, reuse {mode}")
        print(f"  {latency['mean']:.1f} ms a frame (median {latency['p50']:.1f}, 95th percentile {latency['p95']:.1f})")
        print(f"  {summary['gflops_per_frame']:.2f} GFLOP a frame; computed by stage: {shares}")
        print(f"  labels, summary.json and result.png are in {out}")
        if mapped := summary.get("map"):
            lost = f"; {mapped['evicted']:,} cells found no room (see --map-cells)" if mapped["evicted"] else ""
            print(f"  so are map.npz, map.ply and map.png, with {mapped['voxels']:,} voxels{lost}")
