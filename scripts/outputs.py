"""Where a command's results go: its folder or file, and its JSON."""

import argparse
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spacecache.engines.errors import InputError
from spacecache.engines.files import atomic_path

# Holds the folder's lock, and an empty file named after each result that is ours.
_LEDGER = ".spacecache"
# What an interrupted command has to keep in order to resume.
UNFINISHED = ".unfinished"
# All that any command leaves in its folder. The summary is deleted first, so it never vouches for half a run.
_RESULTS = (
    "summary.json", "labels", "predictions", "frames.csv", "compare.csv", "report.html", "result.png", "map.npz",
    "map.ply", "map.png", UNFINISHED,
)  # fmt: skip


def output_path(text: str) -> Path:
    """Shells leave the tilde in `--out=~/results` as it is."""
    return Path(text).expanduser()


def add_output_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    where = "where the results go" + (f" (default: {default})" if default else "")
    parser.add_argument("--out", type=output_path, metavar="DIR", required=not default, default=default, help=where)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run's results")


@contextmanager
def claim_folder(path: Path, overwrite: bool, resume: bool = False) -> Iterator[Path]:
    """Holds the folder for one command. Check the inputs first: earlier results are deleted, unless it resumes."""
    ledger = path / _LEDGER
    with _locked(ledger / "lock", path):
        earlier = [path / name for name in _RESULTS if (path / name).exists()]
        if foreign := [result for result in earlier if not (ledger / result.name).exists()]:
            raise InputError(f"{foreign[0]} exists, and spacecache did not write it: move it, or choose another --out")
        if earlier and not (overwrite or resume):
            raise InputError(f"{path} holds an earlier run's results: choose another --out, or pass --overwrite")
        for name in _RESULTS:
            (ledger / name).touch()
        left_by_a_kill = [partial for name in _RESULTS for partial in path.glob(f".{name}.*.partial")]
        try:
            for stale in left_by_a_kill + ([] if resume else earlier):
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
            yield path
        finally:
            for name in _RESULTS:
                if not (path / name).exists():
                    (ledger / name).unlink(missing_ok=True)


@contextmanager
def claim_file(path: Path, overwrite: bool) -> Iterator[None]:
    """Holds a file's name while its content is worked out. A place that cannot be written to fails at once."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file")
    lock = path.with_name(f".{path.name}.lock")
    with _locked(lock, path):
        try:
            if path.exists() and not overwrite:
                raise InputError(f"{path} exists: choose another name, or pass --overwrite")
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextmanager
def _locked(lock: Path, result: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another spacecache command is writing to {result}: choose another name") from None
    with held:
        yield


def write_json(path: Path, data: Any) -> None:
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(data, indent=2, allow_nan=False) + "\n", encoding="utf-8")
