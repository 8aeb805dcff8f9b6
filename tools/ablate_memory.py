"""What each part of the scene memory adds, with every frame computed in full.

python tools/ablate_memory.py --model M --fit STREAM... --score STREAM...
"""

import argparse
import time
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import spacecache
from spacecache.calib.blend import BlendRecorder
from spacecache.runtime.cache.settings import FittedBlend
from spacecache.runtime.geometry.scan import Scan
from spacecache.runtime.measure.accuracy import Scorer
from spacecache.runtime.model.flops import FlopCounter
from spacecache.runtime.model.forward import Output
from spacecache.runtime.model.model import Model
from spacecache.runtime.model.work import Work
from spacecache.runtime.scene.attention import MemoryAttention
from spacecache.runtime.scene.belief import Belief, Observation
from spacecache.runtime.scene.memory import SceneMemory
from spacecache.runtime.scene.motion import MotionTracker
from spacecache.runtime.streams.stream import Stream
from spacecache.scripts.terminal import print_table

QUEUE_FRAMES = 16
MOVERS = ("chair", "otherfurniture")


class Rerun(spacecache.Segmenter):
    """Keeps each frame's logits in `known`, so that the network runs once for all variants."""

    def __init__(
        self, model: Model, known: list[Tensor], memory: bool = True, blend: FittedBlend | None = None
    ) -> None:
        super().__init__(model, spacecache.ReuseSettings("off", memory=memory, blend=blend), "cpu")
        self.known, self.number = known, 0

    def compute(self, scan: Scan, work: Work) -> Output:
        if self.number == len(self.known):
            self.known.append(super().compute(scan, work).logits.half())
        self.number += 1
        return Output(self.known[self.number - 1], [], FlopCounter(self.network.spec))


class NoFlow(MotionTracker):
    def follow(self, belief: Belief) -> Belief:
        return belief


class Queue(SceneMemory):
    """The rival to one store: a table for each of the last frames, all of which are read."""

    def __init__(self, segmenter: spacecache.Segmenter) -> None:
        classes, backend = len(segmenter.model.class_names), segmenter.backend
        super().__init__(classes, 0, backend)
        self.frames = deque(SceneMemory(classes, 1 << 17, backend) for _ in range(QUEUE_FRAMES))

    def clear(self) -> None:
        for frame in self.frames:
            frame.clear()

    def commit(self, belief: Belief, observation: Observation, replace: bool) -> None:
        self.frames.rotate()
        self.frames[0].clear()
        self.frames[0].commit(belief, observation, replace=True)


class QueueAttention(MemoryAttention):
    def __init__(self, queue: Queue) -> None:
        self.queue = queue

    def __call__(self, belief: Belief, observation: Observation) -> Tensor:
        stored = sum(frame.recall(belief.places).scores for frame in self.queue.frames)
        return self.operands(belief, observation)[1] + stored


def score(segmenter: Rerun, streams: Sequence[Stream]) -> list[float]:
    """mIoU, point accuracy, the movers' IoU, and milliseconds a frame."""
    scorer, seconds = Scorer(segmenter.model.class_names, streams[0]), 0.0
    for stream in streams:
        segmenter.reset()
        for frame in list(stream):
            started = time.perf_counter()
            result = segmenter(frame)
            seconds += time.perf_counter() - started
            scorer.add(frame, result)
    movers = np.nanmean([scorer.all.iou[scorer.class_names.index(name)] for name in MOVERS])
    return [scorer.miou or 0.0, scorer.all.accuracy or 0.0, float(movers), 1e3 * seconds / segmenter.number]


def megabytes(*memories: SceneMemory) -> float:
    return sum(m.rows.nbytes + m.table.keys.nbytes + m.table.written.nbytes for m in memories) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="one with ScanNet's classes")
    parser.add_argument("--fit", nargs="+", required=True, metavar="STREAM")
    parser.add_argument("--score", nargs="+", required=True, metavar="STREAM")
    args = parser.parse_args()
    model, known = spacecache.load_model(args.model), list[Tensor]()
    fitting, scoring = ([spacecache.open_stream(p, labels=True) for p in paths] for paths in (args.fit, args.score))

    teacher = Rerun(model, [])
    recorder = BlendRecorder(teacher, torch.arange(256))
    score(teacher, fitting)
    score(Rerun(model, known, memory=False), scoring)

    variants = {"single frame": Rerun(model, known, memory=False)}
    variants |= {name: Rerun(model, known) for name in ("queue of frames", "fixed rule, no flow", "fixed rule")}
    queued, similarity = variants["queue of frames"], 2 * len(model.class_names)
    queued.memory = queue = Queue(queued)
    queued.attention = QueueAttention(queue)
    fits = {"activations": (similarity, similarity + 1), "+ similarity": (similarity + 1,), "+ variance": ()}
    blends = {name: recorder.fit(without) for name, without in fits.items()}
    variants |= {f"fitted: {name}": Rerun(model, known, blend=blend) for name, blend in blends.items()}
    for name, variant in variants.items():
        if name != "fixed rule":
            variant.motion = NoFlow(variant.memory)
    variants["fitted: + flow"] = Rerun(model, known, blend=blends["+ variance"])

    rows: list[Sequence[object]] = [("", "mIoU", "accuracy", "movers", "ms without the network", "MiB")]
    for name, variant in variants.items():
        size = megabytes(*queue.frames) if variant is queued else megabytes(variant.memory)
        rows.append((name, *score(variant, scoring), size))
    print_table(rows)


if __name__ == "__main__":
    main()
