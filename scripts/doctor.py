"""`spacecache doctor`: finds what is wrong with this machine, and says how to fix it."""

import argparse
import logging
from collections.abc import Callable, Iterable, Iterator

from spacecache.scripts.setup_checks import FAIL, WARN, Finding, Setup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It changes no setting. The exit status is 1 if something fails, and 0 with warnings alone."


def main(args: argparse.Namespace) -> int:
    logging.getLogger("spacecache").setLevel(logging.ERROR)  # the findings say the same
    levels = []
    for subject, finding in _examine():
        levels.append(finding.level)
        print(f"{finding.level:<6}{subject:<12}{finding.text}", flush=True)
        if finding.fix:
            print(f"{'':<18}fix: {finding.fix}")
    failures, warnings = levels.count(FAIL), levels.count(WARN)
    print(f"\nFailures: {failures}. Warnings: {warnings}." if failures or warnings else "\nNothing is wrong.")
    return 1 if failures else 0


def _examine() -> Iterator[tuple[str, Finding]]:
    """PyTorch may be the very thing that is broken, so only checks that come after its own import it."""
    setup = Setup()
    for subject, check in [("Board", setup.board), ("Power mode", setup.power_mode), ("PyTorch", setup.torch)]:
        yield from _run(subject, check)
    if not setup.has_torch:
        return
    for subject, check in [
        ("NumPy", setup.numpy),
        ("nvcc", setup.nvcc),
        ("TensorRT", setup.tensorrt),
        ("jtop", setup.jtop),
    ]:
        yield from _run(subject, check)
    if not setup.has_numpy:
        return
    try:
        from spacecache.scripts import self_checks
    except (ImportError, ValueError) as error:  # the latter: a package that was compiled for another NumPy
        fix = "install spacecache again, which brings what it needs; on a Jetson, with jetson_docker/install.sh"
        yield "Packages", Finding(FAIL, f"one cannot be imported: {error}", fix)
        return
    yield from _run("Power", lambda: self_checks.power(setup.device))
    yield from _run("Kernels", lambda: self_checks.kernels(setup.device))
    yield from _run("Engines", lambda: self_checks.engines(setup.device))
    yield from _run("Labels", lambda: self_checks.labels(setup.device))


def _run(subject: str, check: Callable[[], Iterable[Finding]]) -> Iterator[tuple[str, Finding]]:
    try:
        for finding in check():
            yield subject, finding
    except Exception as error:  # a broken installation can raise anything, and the other checks still matter
        yield subject, Finding(FAIL, f"{type(error).__name__}: {' '.join(str(error).split())}")
