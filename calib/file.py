"""The calibration file: reuse settings as JSON that people can read and edit."""

import json
import math
import os
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

from spacecache.engines.errors import InputError
from spacecache.engines.files import atomic_path
from spacecache.runtime.cache.settings import FittedBlend, ReuseSettings

FORMAT, VERSION = "spacecache calibration", 1
_SETTINGS = tuple(field.name for field in fields(ReuseSettings) if field.name != "blend")


def save_calibration(path: Path, settings: ReuseSettings, measured: dict[str, Any]) -> None:
    """`measured` is for the reader; nothing loads it."""
    given = {name: getattr(settings, name) for name in _SETTINGS if getattr(settings, name) is not None}
    content = {"format": FORMAT, "version": VERSION, "settings": given, "measured": measured}
    if settings.blend is not None:
        # A row of numbers is one string, and so one line.
        content["blend"] = {
            "class_names": settings.blend.class_names,
            "hidden": [" ".join(map(str, row)) for row in settings.blend.hidden],
            "output": " ".join(map(str, settings.blend.output)),
        }
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8", "replace")


def load_calibration(path: str | os.PathLike[str]) -> ReuseSettings:
    try:
        return _parse(json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_without_repeats))
    except KeyError as error:
        raise InputError(f"{path}: {error} is missing") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is no usable calibration file: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would take the last of two values, and drop an edit that was typed above it."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InputError(f"{name!r} is given twice")
    return dict(pairs)


def _parse(content: Any) -> ReuseSettings:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f'it lacks "format": "{FORMAT}"')
    if not isinstance(version := content["version"], int | float):
        raise InputError(f"its version must be a number, not {version!r}")
    if version != VERSION:
        raise InputError(f"its version is {version}, and this release reads {VERSION}: upgrade spacecache")
    unknown = set(content) - {"format", "version", "settings", "measured", "blend"}
    if unknown := unknown | (set(content["settings"]) - set(_SETTINGS)):
        raise InputError(f"{min(unknown)!r} is not known there; the settings are {', '.join(_SETTINGS)}")
    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in content["settings"].items()
    }
    if blend := content.get("blend"):
        hidden = tuple(_numbers(row) for row in blend["hidden"])
        given["blend"] = FittedBlend(tuple(blend["class_names"]), hidden, _numbers(blend["output"]))
    return ReuseSettings(**{name: value for name, value in given.items() if value is not None})


def _numbers(row: str) -> tuple[float, ...]:
    numbers = tuple(map(float, row.split()))
    if not all(map(math.isfinite, numbers)):
        raise InputError("its blend holds a number that is not finite")
    return numbers
