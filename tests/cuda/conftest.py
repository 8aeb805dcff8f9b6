"""Launchers for the kernels: an emulator that runs their own sources on the CPU, and a real GPU where there is one."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from spacecache.engines.cuda import compiler
from spacecache.engines.cuda.driver import open_gpu, parameter_format, parameter_values

EMULATOR = Path(__file__).with_name("emulator")
COMMON_FLAGS = ["-std=c++17", "-fPIC", "-march=native", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", f"-I{EMULATOR}"]
# Every load and store calls a hook, which machine.cpp defines.
HOOK_FLAGS = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"]


class Launch(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_char_p) for name in ("format", "parameters", "ranges")],
        *[(name, ctypes.c_int) for name in ("parameter_bytes", "range_count", "blocks", "threads", "shared_bytes")],
    )


class Emulator:
    device, processors = torch.device("cpu"), 16

    def __init__(self, folder):
        entries = [
            f'extern "C" const char* launch_{name}(const machine::Launch* how) {{ return launch({name}, how); }}'
            for name in compiler.KERNELS
        ]
        (folder / "unit.cpp").write_text("\n".join(['#include "shim.h"', compiler.translation_unit(), *entries]))
        for arguments in (
            ["-O1", "-ffp-contract=off", "-c", "unit.cpp", f"-I{compiler.SOURCES}", *HOOK_FLAGS],
            ["-O3", "-shared", "-Wl,-Bsymbolic", "unit.o", EMULATOR / "machine.cpp", "-o", "emulator.so"],
        ):
            subprocess.run(["g++", *COMMON_FLAGS, *arguments], cwd=folder, check=True)
        self.library = ctypes.CDLL(str(folder / "emulator.so"))

    def launch(self, name, blocks, threads, *arguments):
        letters = parameter_format(arguments)
        parameters = struct.pack(letters, *parameter_values(arguments))
        ranges = [extent(x) for x in arguments if isinstance(x, torch.Tensor)]
        packed = b"".join(struct.pack("PP", *pair) for pair in ranges)
        sizes = len(parameters), len(ranges), blocks, threads, compiler.KERNELS[name]
        function = getattr(self.library, f"launch_{name}")
        function.restype = ctypes.c_char_p
        if fault := function(ctypes.byref(Launch(letters.encode(), parameters, packed, *sizes))):
            raise RuntimeError(f"{name}: {fault.decode()}")


def extent(x):
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    probe = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", EMULATOR / "shim.h"]
    if not shutil.which("g++") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("the emulator needs a g++ with a half-precision type: 12 or later on x86")
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pytest.importorskip("pycuda")
    return open_gpu(torch.device("cuda", 0))


@pytest.fixture(params=["emulator", "gpu"])
def launcher(request):
    return request.getfixturevalue(request.param)
