#!/bin/sh
# Runs `pip install` for the python3 on the PATH, holding its PyTorch and NumPy as they are.
# Usage: install.sh [PIP_ARGUMENT...]    without arguments, it installs spacecache.
set -eu

checkout=$(dirname "$(dirname "$(readlink -f "$0")")")
[ $# -gt 0 ] || set -- "${checkout}[cuda,onnx,ros]"
constraints=$(mktemp)
trap 'rm -f "$constraints"' EXIT

# With these, a conflict stops pip. Without them, it would swap in a PyTorch that cannot use the GPU.
python3 - >"$constraints" <<'PYTHON'
import sys
from importlib.metadata import PackageNotFoundError, version

try:
    print(f"torch=={version('torch')}")
except PackageNotFoundError:
    sys.exit(f"install.sh: {sys.executable} has no PyTorch: install your JetPack's first, as docs/jetson.md shows")
try:
    import numpy
    import torch

    torch.zeros(1).numpy()
    is_usable = numpy.lib.NumpyVersion(numpy.__version__) >= "1.26.0"
except Exception:  # a missing library can raise anything, and `docker build` has no GPU driver
    is_usable = False
# Ubuntu 22.04's is too old, and JetPack 6's PyTorch is built against NumPy 1.
print(f"numpy=={numpy.__version__}" if is_usable else "numpy>=1.26,<2")
PYTHON

# PyCUDA is compiled here, and JetPack leaves nvcc off the PATH.
PATH="$PATH:/usr/local/cuda/bin" python3 -m pip install --constraint "$constraints" "$@"
