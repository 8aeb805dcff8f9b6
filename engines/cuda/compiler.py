"""Compiles the kernels with nvcc, once for each source and architecture."""

import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from spacecache.engines.cells import REACH
from spacecache.engines.cuda.tiles import MOST_TAPS, TILES
from spacecache.engines.errors import BackendError
from spacecache.engines.files import atomic_path
from spacecache.engines.kernels import NORM_EPS
from spacecache.engines.normals import FLAT, NOISE, RING

SOURCES = Path(__file__).parent
HEAD_SIZES = (16, 18, 24, 32)
ATTENTION_WARPS, ATTENTION_SHARED_BYTES = 8, 10240
NEIGHBOURHOODS = (3, 5)
# Every kernel's name, and the shared memory it takes.
KERNELS = {
    **{tile.name: tile.shared_bytes for tile in TILES},
    **{f"attend_{size}": ATTENTION_SHARED_BYTES for size in HEAD_SIZES},
    **{f"neighbours_{size}": 0 for size in NEIGHBOURHOODS},
    **dict.fromkeys(["finish", "pool", "rotate", "depth_normals"], 0),
    **dict.fromkeys(["pixel_cells", "point_cells"], 4 * 32),  # a word for each warp
}

logger = logging.getLogger(__name__)


def translation_unit() -> str:
    """Includes the sources and names each kernel to make of their templates."""
    constants = {
        "NORM_EPS": NORM_EPS,
        "MOST_TAPS": MOST_TAPS,
        "REACH": REACH,
        "NOISE": NOISE,
        "RING": RING,
        "FLAT": FLAT,
    }
    lines = [f"constexpr {type(value).__name__} {name} = {value};" for name, value in constants.items()]
    lines += [f'#include "{name}.cu"' for name in ("gemm", "attention", "rowwise", "cells", "normals")]
    lines += [f"GEMM({t.name}, {t.down}, {t.across}, {t.m}, {t.n}, {t.stages}, {t.shared_bytes})" for t in TILES]
    lines += [f"ATTENTION(attend_{d}, {d}, {ATTENTION_WARPS}, {ATTENTION_SHARED_BYTES})" for d in HEAD_SIZES]
    lines += [f"NEIGHBOURS(neighbours_{size}, {size})" for size in NEIGHBOURHOODS]
    return "\n".join(lines) + "\n"


def find_nvcc() -> str | None:
    """JetPack installs nvcc without putting it on the PATH."""
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    return shutil.which("nvcc", path=os.pathsep.join([*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)]))


def cubin_path(architecture: str) -> Path:
    digest = hashlib.sha256(translation_unit().encode())
    for source in sorted(SOURCES.glob("*.cu*")):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "spacecache" / "kernels" / f"{architecture}-{digest.hexdigest()[:16]}.cubin"


def load_cubin(architecture: str) -> bytes:
    """For an architecture such as sm_87. Needs nvcc only when the cache lacks it."""
    path = cubin_path(architecture)
    if os.access(path, os.R_OK):
        return path.read_bytes()
    cubin, _ = compile_cubin(architecture)
    keep(path, cubin)
    return cubin


def compile_cubin(architecture: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of each kernel's registers."""
    nvcc = find_nvcc()
    if nvcc is None:
        raise BackendError("nvcc is not on the PATH, in CUDA_HOME or in /usr/local/cuda: install the CUDA toolkit")
    logger.info("compiling the CUDA kernels for %s; later starts reuse them", architecture)
    with tempfile.TemporaryDirectory() as folder:
        unit, cubin = Path(folder, "kernels.cu"), Path(folder, "kernels.cubin")
        unit.write_text(translation_unit())
        options = ["--cubin", f"-arch={architecture}", "-std=c++17", "--resource-usage", f"-I{SOURCES}"]
        run = subprocess.run([nvcc, *options, "-o", cubin, unit], capture_output=True, text=True, errors="replace")
        if run.returncode:
            lines = run.stderr.splitlines() or [f"exit status {run.returncode}"]
            reason = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
            raise BackendError(f"{nvcc} cannot compile the kernels for {architecture}: {reason.strip()}")
        return cubin.read_bytes(), run.stderr


def keep(path: Path, content: bytes) -> None:
    """A read-only home folder costs time at each start, but stops nothing."""
    try:
        with atomic_path(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        logger.warning("cannot keep %s (%s): set XDG_CACHE_HOME to a writable folder", path, error.strerror)
