"""Finds the command, runs it, and turns errors that users can act on into one line."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from spacecache.engines.errors import SpacecacheError

# Each has a module of its name with `add_arguments(parser)` and `main(args) -> int | None`.
COMMANDS = {
    "demo": "label a generated room with the bundled model; works offline",
    "run": "label a stream",
    "eval": "score against the streams' labels, beside --reuse off",
    "compare": "accuracy against cost for reuse, token merging and frame skipping",
    "calibrate": "find the cheapest reuse settings for your model and streams",
    "build": "export the attention stages and build TensorRT engines",
    "profile": "latency, power and memory, with reuse on and off",
    "benchmark": "time whole frames beside the plain PyTorch path",
    "models": "list the presets and their licences",
    "doctor": "check this machine and say how to fix what is wrong",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else [str(argument) for argument in argv]
    parser = argparse.ArgumentParser(
        prog="spacecache", description="Labels every point of an RGB-D or LiDAR stream, computing only what is new."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            import_module(f"spacecache.scripts.{name}").add_arguments(command)
    args = parser.parse_args(argv or ["--help"])
    logging.basicConfig(format="%(message)s")
    logging.getLogger("spacecache").setLevel(logging.INFO)
    try:
        return import_module(f"spacecache.scripts.{args.command}").main(args) or 0
    except (SpacecacheError, OSError) as error:
        print(f"spacecache: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("spacecache: interrupted", file=sys.stderr)
        return 130


def program() -> int:
    """`main` as a process. Docker and systemd stop one with SIGTERM, which should end a run as Ctrl-C does."""
    # After a product, NumPy's idle threads would spin on the cores that PyTorch needs for the next frame.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a path need not be valid in the terminal's encoding
    return main()
