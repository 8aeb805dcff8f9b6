"""What to reuse, and for how long. Times are in seconds and amounts are shares of a frame, whatever the frame rate."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

from spacecache.engines.errors import InputError
from spacecache.runtime.model.spec import ModelSpec

MODES = ("auto", "off", "paper", "context", "regions")


@dataclass(frozen=True)
class FittedBlend:
    """The memory attention's MLP. Each row holds a unit's weights and then its bias."""

    class_names: tuple[str, ...]
    hidden: tuple[tuple[float, ...], ...] = field(repr=False)
    output: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class ReuseSettings:
    """None takes the mode's default for the model; `Segmenter.settings` shows the outcome."""

    mode: str = "auto"
    # The encoder stages whose features are cached.
    stages: tuple[int, ...] | None = None
    # Seconds after which a feature is computed again, at the latest.
    lifetime: float | None = None
    # paper, context: a region is cached only while its mean confidence is above this.
    confidence: float | None = None
    # regions: the share of a frame that is computed again although it has not changed; more in a doubtful view.
    refresh: float | None = None
    # regions: the share of the view that may be new before the network runs ahead of its three times a second.
    gate: float | None = None
    # regions: the share of a region's voxels that must have been seen before.
    coverage: float | None = None
    # regions: compute only the most urgent regions that fit in this time.
    budget_ms: float | None = None
    # Blend each prediction with the scene memory's earlier ones.
    memory: bool | None = None
    # How, if not by the fixed rule; `spacecache calibrate` fits it.
    blend: FittedBlend | None = None
    # The most that cached features may take, and the number of cells in the scene memory.
    cache_mb: float = 1024
    scene_cells: int = 1 << 20

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise InputError(f"reuse must be one of {', '.join(MODES)}, not {self.mode!r}")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if value is not None and not (is_number and low <= value <= high):
                raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
        if not isinstance(self.scene_cells, int):
            raise InputError(f"scene_cells must be a whole number, not {self.scene_cells!r}")
        if not isinstance(self.stages, tuple | list | None):
            raise InputError(f"stages must be a list of numbers, not {self.stages!r}")
        if self.memory not in (None, True, False):
            raise InputError(f"memory must be true or false, not {self.memory!r}")

    def resolve(self, model: ModelSpec) -> "Policy":
        count, indoors = len(model.network.encoder), model.preprocessing.centred
        if count < 2:
            raise InputError(f"{model.name} has one stage, and a segmenter needs at least two")
        mode = _automatic_mode(model) if self.mode == "auto" else self.mode
        given = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}
        defaults = _defaults(mode, count, indoors)
        if "lifetime_frames" in defaults:
            defaults["lifetime_frames"] *= (self.lifetime or defaults["lifetime"]) / defaults["lifetime"]
        policy = Policy(**{**defaults, **given, "mode": mode})
        if any(not isinstance(stage, int) or not 0 <= stage < count for stage in policy.stages):
            raise InputError(f"stages must be among 0 to {count - 1}, not {policy.stages}")
        stages = () if mode == "off" else tuple(sorted(set(policy.stages)))
        if mode != "off" and not stages:
            raise InputError(f"{mode} needs at least one stage to cache")
        if mode == "regions" and (count < 3 or stages != tuple(range(1, count))):
            raise InputError(f"regions needs three stages or more and caches all but the first, not {stages}")
        if policy.budget_ms is not None and mode != "regions":
            raise InputError(f"a latency budget needs the regions mode, and reuse is {mode}")
        return replace(policy, stages=stages)


@dataclass(frozen=True)
class Policy:
    """`ReuseSettings` with every choice made."""

    mode: str
    stages: tuple[int, ...]
    lifetime: float
    memory: bool
    cache_mb: float
    scene_cells: int
    confidence: float = 0.85
    refresh: float = 0.045
    gate: float = 0.1
    coverage: float = 0.8
    budget_ms: float | None = None
    blend: FittedBlend | None = None
    # paper: however fast the frames come, a lifetime holds no more of them than this.
    lifetime_frames: float = math.inf

    @property
    def uses_scene(self) -> bool:
        return self.memory or self.mode == "regions"


_RANGES = {
    "lifetime": (1e-3, 60),
    "confidence": (0, 1),
    "refresh": (0, 1),
    "gate": (0, 1),
    "coverage": (0, 1),
    "budget_ms": (0.1, 1e6),
    "cache_mb": (0.01, 1e6),
    "scene_cells": (1 << 10, 1 << 28),
}


def _automatic_mode(model: ModelSpec) -> str:
    """Regions run the first stage and the decoder without context, which does not serve attention there."""
    network = model.network
    is_local = not any(stage.attention for stage in network.encoder[:2]) and not any(s.blocks for s in network.decoder)
    return "regions" if is_local and model.preprocessing.centred and len(network.encoder) > 2 else "context"


def _defaults(mode: str, stages: int, indoors: bool) -> dict[str, Any]:
    deep = (stages - 2, stages - 1)
    if mode == "regions":
        return {"stages": tuple(range(1, stages)), "lifetime": 8.0 if indoors else 0.8, "memory": True}
    if mode == "paper":
        frames, lifetime = (4, 4 / 3) if indoors else (8, 4.0)
        return {
            "stages": deep[:1] if indoors else deep,
            "lifetime": lifetime,
            "lifetime_frames": frames,
            "memory": False,
        }
    if indoors:
        return {"stages": deep, "lifetime": 4 / 3, "memory": mode != "off"}
    return {"stages": (max(0, stages - 3), *deep), "lifetime": 0.8, "confidence": 0.0, "memory": mode != "off"}
