"""The methods and the settings at which each is tried. Imports nothing heavy, so that `--help` can list them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from spacecache.engines.errors import InputError
from spacecache.runtime.cache.settings import Policy, ReuseSettings
from spacecache.runtime.model.spec import ModelSpec

# Our modes gain accuracy by averaging over time. With this ending to its name, so does a rival.
WITH_MEMORY = "+memory"
PLAIN, SHIFTED, AVERAGED = "off", "off-shifted", "off" + WITH_MEMORY
REUSE_MODES = ("paper", "context", "regions")
# Longer than any frame lasts, so a lifetime of so many seconds a frame ends by its count of frames. Yet not so long
# that it passes for timestamps in milliseconds.
_FRAME_SECONDS = 5


@dataclass(frozen=True)
class Knob:
    """The setting that a method's sweep varies. The first of the `values` is the one for a quick run."""

    name: str
    values: tuple[float, ...]
    limits: tuple[float, float] | None = None  # a baseline's; `ReuseSettings` checks its own
    is_relative: bool = False  # the values multiply the mode's default


_TOME = Knob("ratio", (0.05, 0.02, 0.075, 0.1, 0.13, 0.2), (0, 0.5))
_ALGM = Knob("threshold", (0.99, 1, 0.95, 0.9, 0.8), (-1, 2))
_GITMERGE = Knob("ratio", (0.2, 0.1, 0.3, 0.5, 0.6, 0.7), (0, 0.99))
_PERIOD = Knob("n", (2, 3, 4, 8, 16), (1, 1_000_000))
METHODS: dict[str, Knob | None] = {
    PLAIN: None,
    SHIFTED: None,
    AVERAGED: None,
    "tome": _TOME,
    "tome+memory": replace(_TOME, values=(0.1, 0.13, 0.2, 0.3)),
    "algm": _ALGM,
    "algm+memory": replace(_ALGM, values=(0.95, 0.99, 0.9, 0.8)),
    "gitmerge3d": _GITMERGE,
    "gitmerge3d+memory": replace(_GITMERGE, values=(0.5, 0.3, 0.7, 0.8)),
    "gitmerge3d-adaptive": _GITMERGE,
    "every-nth": _PERIOD,
    "every-nth+memory": _PERIOD,
    "paper": Knob("confidence", (0.85, 0, 0.99)),
    "context": Knob("lifetime", (1, 3), is_relative=True),
    "regions": Knob("refresh", (1, 0, 0.5, 2, 5), is_relative=True),
}


@dataclass(frozen=True)
class Candidate:
    method: str
    setting: str = ""
    value: float = 0  # a baseline's setting
    reuse: ReuseSettings = field(default_factory=lambda: ReuseSettings("off"))

    def identity(self, model: ModelSpec) -> str:
        """Equal for candidates that compute the same."""
        return repr((self.method, float(self.value), self.reuse.resolve(model)))


@dataclass(frozen=True)
class FrameLifetime(ReuseSettings):
    """The paper counts a lifetime in frames, whatever their rate."""

    lifetime_frames: int | None = None

    def resolve(self, model: ModelSpec) -> Policy:
        policy = super().resolve(model)
        return replace(policy, lifetime=policy.lifetime_frames * _FRAME_SECONDS)


def parse_methods(words: Sequence[str]) -> dict[str, list[float]]:
    """`tome algm=0.9,0.8` as names with their values; no values means the usual ones."""
    chosen: dict[str, list[float]] = {}
    method = None
    for word in " ".join(words).replace(",", " ").replace("=", " ").lower().split():
        if word in METHODS:
            chosen.setdefault(method := word, [])
            continue
        try:
            value = float(word)
        except ValueError:
            raise InputError(f"there is no method {word!r}: choose from {', '.join(METHODS)}") from None
        if method is None or (knob := METHODS[method]) is None:
            raise InputError(f"{word} must follow a method that has a setting, as in tome=0.05,0.1")
        if knob.limits and not knob.limits[0] <= value <= knob.limits[1]:
            raise InputError(f"{method}'s {knob.name} must be from {knob.limits[0]} to {knob.limits[1]}, not {word}")
        if knob is _PERIOD and value % 1:
            raise InputError(f"{method}'s {knob.name} must be a whole number, not {word}")
        chosen[method].append(value)
    return chosen


def default_candidate(model: ModelSpec) -> Candidate:
    return Candidate(ReuseSettings().resolve(model).mode, "default", reuse=ReuseSettings())


def sweep_candidates(model: ModelSpec, chosen: Mapping[str, Sequence[float]], quick: bool) -> list[Candidate]:
    """The plain network first. Our default is always among them."""
    default = default_candidate(model)
    found = {default.identity(model): default}
    for method in (PLAIN, *chosen):
        for candidate in _settings_of(method, model, chosen.get(method, ()), quick):
            found.setdefault(candidate.identity(model), candidate)
    return sorted(found.values(), key=lambda candidate: list(METHODS).index(candidate.method))


def lifetime_ablation(model: ModelSpec, quick: bool) -> list[Candidate]:
    threshold = ReuseSettings("paper").resolve(model).confidence
    return [
        Candidate(
            "paper",
            f"L={frames} confidence={confidence:g}",
            reuse=FrameLifetime("paper", confidence=confidence, lifetime_frames=frames),
        )
        for confidence in (threshold, 0.0)
        for frames in ((2, 8) if quick else (2, 4, 8, 16, 32))
    ]


def stage_ablation(model: ModelSpec, quick: bool) -> list[Candidate]:
    stages = range(len(model.network.encoder))
    choices = [*((stage,) for stage in stages[-2 if quick else 0 :]), tuple(stages[-2:])]
    return [_reuse_candidate("paper", {"stages": choice}) for choice in choices]


def _settings_of(method: str, model: ModelSpec, given: Sequence[float], quick: bool) -> Iterator[Candidate]:
    knob = METHODS[method]
    if knob is None:
        yield Candidate(method, reuse=ReuseSettings("off", memory=method == AVERAGED))
        return
    values = sorted(given or (knob.values[:1] if quick else knob.values))
    if method not in REUSE_MODES:
        yield from (Candidate(method, f"{knob.name}={value:g}", value) for value in values)
        return
    defaults = ReuseSettings(method).resolve(model)
    scale = getattr(defaults, knob.name) if knob.is_relative and not given else 1
    variants: list[dict[str, Any]] = [{}]
    if not (quick or given) and method == "paper":
        variants = [{"stages": tuple(range(len(model.network.encoder))[-2:end])} for end in (-1, None)]
    elif not (quick or given) and method == "context":
        variants = [{"confidence": float(confidence)} for confidence in (defaults.confidence, 0)]
    yield from (_reuse_candidate(method, more | {knob.name: float(v * scale)}) for more in variants for v in values)


def _reuse_candidate(mode: str, values: dict[str, Any]) -> Candidate:
    words = [f"{k}={'+'.join(map(str, v)) if isinstance(v, tuple) else format(v, '.3g')}" for k, v in values.items()]
    return Candidate(mode, " ".join(words), reuse=ReuseSettings(mode, **values))
