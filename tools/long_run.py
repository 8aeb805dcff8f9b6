"""Latency and memory down an endless corridor, and then over many resets. Both should stay flat.

python tools/long_run.py [--model M] [--frames N] [--resets N]
"""

import argparse
import resource
from collections.abc import Sequence

import numpy as np

import spacecache
from spacecache.scripts.terminal import print_table

WIDTH, HEIGHT, FOCAL, RATE, SPEED = 320, 240, 290.0, 30, 1.0
HALF_WIDTH, HALF_HEIGHT, REACH = 1.0, 1.2, 4.0
PARTS = 5


def corridor(number: int) -> spacecache.Frame:
    """A camera that walks along x, between walls whose colour changes as it goes."""
    v, u = np.mgrid[:HEIGHT, :WIDTH]
    right, down = (u - WIDTH / 2 + 0.5) / FOCAL, (v - HEIGHT / 2 + 0.5) / FOCAL
    depth = np.minimum(HALF_WIDTH / np.abs(right), HALF_HEIGHT / np.abs(down))
    x = SPEED * number / RATE
    color = 128 + 90 * np.sin((x + depth)[..., None].astype(np.float32) * np.array([0.9, 1.3, 1.7], np.float32))
    pose = np.array([[0, 0, 1, x], [-1, 0, 0, 0.005], [0, -1, 0, 1.205], [0, 0, 0, 1]])
    camera = FOCAL, FOCAL, WIDTH / 2 - 0.5, HEIGHT / 2 - 0.5
    return spacecache.Frame.from_rgbd(depth * (depth < REACH), color.astype(np.uint8), camera, pose, number / RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--resets", type=int, default=1000)
    args = parser.parse_args()
    segmenter = spacecache.Segmenter(spacecache.load_model(args.model))
    rows: list[Sequence[object]] = [("", "mean ms", "p99 ms", "peak MiB so far")]
    for unit, count in (("frames", args.frames), ("resets", args.resets)):
        for part in np.array_split(np.arange(count), PARTS):
            latencies = []
            for number in part:
                if unit == "resets":
                    segmenter.reset()
                latencies.append(segmenter(corridor(number)).latency_ms)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            rows.append((f"{unit} to {part[-1] + 1}", np.mean(latencies), np.percentile(latencies, 99), peak))
    print_table(rows)


if __name__ == "__main__":
    main()
