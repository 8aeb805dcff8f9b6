"""Checks of the board and of what is installed. This file imports nothing that can be broken."""

import re
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from spacecache.engines.errors import BackendError
from spacecache.runtime.measure.board import Board, PowerMode
from spacecache.runtime.measure.power import Jtop

OK, NOTE, WARN, FAIL = "ok", "note", "WARN", "FAIL"

_JETSON_TORCH = "install the PyTorch that is built for your JetPack, as docs/jetson.md shows"
_JTOP_FIXES = {
    "not active": "sudo systemctl restart jtop.service; start a container with jetson_docker/run.sh",
    "can't access": "sudo usermod -aG jtop $USER, then log in again",
}


class Finding(NamedTuple):
    level: str
    text: str
    fix: str = ""


class Setup:
    """`torch` and `numpy` record what they find for the checks after them."""

    def __init__(self) -> None:
        self._board = Board()
        self.has_torch, self.has_numpy, self.device = False, False, "cpu"

    def board(self) -> Iterator[Finding]:
        board, python = self._board, f"Python {sys.version.split()[0]}"
        if not board.is_jetson:
            yield Finding(OK, f"not a Jetson; {sysconfig.get_platform()}, {python}")
        elif board.l4t and tuple(map(int, board.l4t.split(".")[:2])) < (36, 4):
            yield Finding(FAIL, f"L4T {board.l4t} is older than JetPack 6.1", "upgrade to JetPack 6.1 or later")
        else:
            release = f"L4T {board.l4t}, " if board.l4t else ""
            yield Finding(OK, f"{board.name or 'Jetson'}, {release}{python}")

    def power_mode(self) -> Iterator[Finding]:
        if not self._board.is_jetson:
            return
        if (mode := self._board.power_mode()) is None:
            yield Finding(NOTE, "unknown: nvpmodel's files cannot be read")
        elif _power_rank(best := max(self._board.power_modes(), key=_power_rank)) > _power_rank(mode):
            fix = f"sudo nvpmodel -m {best.number} for {best.name}, if your supply and cooling allow it"
            yield Finding(WARN, f"{mode.name} limits the clocks, and may switch off SMs", fix)
        else:
            yield Finding(OK, mode.name)

    def torch(self) -> Iterator[Finding]:
        on_jetson = self._board.is_jetson
        fix = _JETSON_TORCH if on_jetson else "install a build for your GPU and driver from https://pytorch.org"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of NumPy, which has its own check
                torch = import_module("torch")
        except (ImportError, OSError, ValueError) as error:
            if on_jetson and re.search("libcusparseLt|libopenblas|libmpi", str(error)):
                fix = "sudo jetson_docker/jetpack6_libraries.sh"
            yield Finding(FAIL, f"cannot be imported: {error}", fix)
            return
        self.has_torch, version = True, torch.__version__
        if not torch.cuda.is_available():
            has_gpu = on_jetson or (self._board.root / "proc/driver/nvidia/version").exists()
            if not has_gpu:
                yield Finding(OK, f"{version}; there is no NVIDIA GPU, so everything runs on the CPU")
            elif torch.version.cuda is None:
                yield Finding(FAIL if on_jetson else WARN, f"{version} is built without CUDA", fix)
            else:
                access = "join the video and render groups, or give Docker --runtime nvidia; else " if on_jetson else ""
                yield Finding(FAIL, f"{version}, built for CUDA {torch.version.cuda}, finds no GPU", access + fix)
            return
        gpu = torch.cuda.get_device_properties(0)
        name = f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs)"
        try:  # a build for other GPUs finds this one, and fails at its first kernel
            matrix = torch.ones(8, 8, device="cuda", dtype=torch.float16)
            (matrix @ matrix).sum().item()
        except RuntimeError as error:
            built, reason = " ".join(torch.cuda.get_arch_list()), str(error).partition("\n")[0]
            yield Finding(FAIL, f"{version}, built for {built}, cannot run on {name}: {reason}", fix)
            return
        self.device = "cuda"
        yield Finding(OK, f"{version}, CUDA {torch.version.cuda}, on {name}")

    def numpy(self) -> Iterator[Finding]:
        numpy, torch = import_module("numpy"), import_module("torch")
        fix = "pip install 'numpy>=1.26,<2'"
        try:
            torch.from_numpy(numpy.zeros(1)).numpy()
        except (RuntimeError, TypeError):
            yield Finding(FAIL, f"PyTorch {torch.__version__} cannot use NumPy {numpy.__version__}", fix)
            return
        if numpy.lib.NumpyVersion(numpy.__version__) < "1.26.0":
            yield Finding(FAIL, f"{numpy.__version__} is too old", fix)
            return
        self.has_numpy = True
        yield Finding(OK, numpy.__version__)

    def nvcc(self) -> Iterator[Finding]:
        if self.device != "cuda":
            return
        from spacecache.engines.cuda.compiler import find_nvcc

        if (nvcc := find_nvcc()) is None:
            fix = (
                "sudo apt install nvidia-jetpack"
                if self._board.is_jetson
                else "install the CUDA toolkit, and set CUDA_HOME"
            )
            yield Finding(WARN, "not found, so the kernels cannot be compiled", fix)
        else:
            release = re.search(r"release [\d.]+", subprocess.check_output([nvcc, "--version"], text=True))
            yield Finding(OK, f"{nvcc}, {release[0] if release else 'unknown release'}")

    def tensorrt(self) -> Iterator[Finding]:
        if self.device != "cuda" and not self._board.is_jetson:
            return
        from spacecache.engines.tensorrt.library import FULL, import_bindings, is_package

        try:
            yield Finding(OK, import_bindings(FULL).__version__) if is_package(FULL) else self._missing_tensorrt()
        except BackendError as error:
            yield Finding(FAIL, *str(error).rsplit(": ", 1))

    def jtop(self) -> Iterator[Finding]:
        if not self._board.is_jetson:
            return
        if find_spec("jtop") is None:
            fix = self._unhide("jtop") or "sudo pip3 install jetson-stats, then log in again"
            yield Finding(NOTE, "not found, so power is read from the INA3221's files", fix)
            return
        try:
            with closing(Jtop()):
                yield Finding(OK, "its service answers")
        except BackendError as error:
            fix = next((fix for words, fix in _JTOP_FIXES.items() if words in str(error)), "")
            service = re.search(r"service: \[([\d.]+)\]", str(error))
            fix = f"pip install jetson-stats=={service[1]}, which is the service's version" if service else fix
            reason = str(error).partition(" Please")[0]
            yield Finding(WARN, reason, fix or "install the same jetson-stats here as for the service")

    def _missing_tensorrt(self) -> Finding:
        if fix := self._unhide("tensorrt"):
            return Finding(WARN, "installed for the system's Python, but hidden from this one", fix)
        if self._board.is_jetson:
            return Finding(WARN, "not installed", "sudo apt install python3-libnvinfer")
        return Finding(NOTE, "not installed, so attention runs without engines", "pip install '.[tensorrt]'")

    def _unhide(self, package: str) -> str:
        """How to reach a package that only the system's Python has; empty if that lacks it too."""
        patterns = (f"usr/{lib}/python3*/dist-packages/{package}" for lib in ("lib", "local/lib"))
        if not any(any(self._board.root.glob(pattern)) for pattern in patterns):
            return ""
        if sys.base_prefix == "/usr" and sys.prefix != "/usr":
            return f"set include-system-site-packages = true in {Path(sys.prefix, 'pyvenv.cfg')}"
        return "make the environment with /usr/bin/python3 -m venv --system-site-packages"


def _power_rank(mode: PowerMode) -> tuple[bool, bool, int]:
    """Mode numbers differ between modules, so their names decide."""
    watts = re.search(r"(\d+)W", mode.name)
    return "MAXN" in mode.name, "SUPER" in mode.name, int(watts[1]) if watts else 0
