"""IoU as the benchmarks count it: from one confusion matrix summed over all frames."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecache.engines.errors import InputError
from spacecache.runtime.result import Result
from spacecache.runtime.streams.frame import NO_LABEL, Frame
from spacecache.runtime.streams.stream import Stream


class Confusion:
    """Rows are true classes. The last column counts points with no label, or with one outside the classes."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = tuple(class_names)
        self.counts = np.zeros((len(class_names), len(class_names) + 1), np.int64)

    def add(
        self, truth: NDArray[np.uint8], predicted: NDArray[np.uint8], where: NDArray[np.bool_] | None = None
    ) -> None:
        classes = len(self.class_names)
        scored = truth != NO_LABEL if where is None else where & (truth != NO_LABEL)
        cells = truth[scored].astype(np.intp) * (classes + 1) + np.minimum(predicted[scored], classes)
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)

    @property
    def iou(self) -> NDArray[np.float64]:
        """Percent for each class; NaN for one that is neither true nor predicted anywhere."""
        correct = self.counts.diagonal()
        union = self.counts.sum(1) + self.counts.sum(0)[:-1] - correct
        return np.where(union > 0, 100 * correct / np.maximum(union, 1), np.nan)

    def miou(self, absent_is_zero: bool = False) -> float | None:
        if not self.counts.any():
            return None
        return float(np.nan_to_num(self.iou).mean() if absent_is_zero else np.nanmean(self.iou))

    @property
    def accuracy(self) -> float | None:
        return float(100 * self.counts.trace() / self.counts.sum()) if self.counts.any() else None


class Scorer:
    """Scores a model's results against the labels of streams like `stream`. Classes are matched by name."""

    def __init__(self, model_classes: Sequence[str], stream: Stream) -> None:
        self.class_names, self.absent_is_zero = stream.class_names, stream.iou_rule == "zero"
        self.to_true = match_classes(model_classes, stream.class_names, stream.name)
        self.all, self.moving = Confusion(stream.class_names), Confusion(stream.class_names)

    def add(self, frame: Frame, result: Result) -> None:
        """Scores every point that the sensor measured and the truth labels."""
        if frame.labels is None or result.skipped is not None:
            return
        predicted, valid = self.to_true[result.labels], frame.sensor.valid
        self.all.add(frame.labels, predicted, valid)
        if frame.moving is not None:
            self.moving.add(frame.labels, predicted, valid & frame.moving)

    @property
    def miou(self) -> float | None:
        return self.all.miou(self.absent_is_zero)

    @property
    def rule(self) -> str:
        """How the mean is taken, to be named beside it."""
        count = len(self.class_names)
        if self.absent_is_zero:
            return f"mean over all {count} classes, absent ones counting 0"
        return (
            f"mean over the {np.isfinite(self.all.iou).sum()} of {count} classes that are true or predicted somewhere"
        )

    def summary(self) -> dict[str, Any]:
        iou = {name: None if np.isnan(v) else float(v) for name, v in zip(self.class_names, self.all.iou, strict=True)}
        return {
            "miou": self.miou,
            "miou_rule": self.rule,
            "accuracy": self.all.accuracy,
            "moving_accuracy": self.moving.accuracy,
            "iou": iou,
        }


def match_classes(model_classes: Sequence[str], true_classes: Sequence[str], source: str) -> NDArray[np.uint8]:
    """For each of a model's 256 possible labels, the true class of the same name, or NO_LABEL."""
    true = {_plain(name): number for number, name in enumerate(true_classes)}
    to_true = np.full(256, NO_LABEL, np.uint8)
    to_true[: len(model_classes)] = [true.get(_plain(name), NO_LABEL) for name in model_classes]
    if (to_true == NO_LABEL).all():
        raise InputError(
            f"the model's classes ({', '.join(model_classes[:4])}, ...) share no name with those of {source} "
            f"({', '.join(true_classes[:4])}, ...), so it cannot be scored there"
        )
    return to_true


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
