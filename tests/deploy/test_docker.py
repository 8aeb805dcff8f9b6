"""The scripts run against a `docker` and a `pip` that only take notes."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

CHECKOUT = Path(__file__).parents[2]
FOLDER = CHECKOUT / "jetson_docker"
DOCKER = """
import json, pathlib, sys
with open("calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
if sys.argv[1] == "build":
    pathlib.Path("context.tar").write_bytes(sys.stdin.buffer.read())
sys.exit(sys.argv[1] == "image" and not pathlib.Path("context.tar").exists())
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts are for Linux")


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("linter", "pattern"), [("hadolint", "jetson_docker/Dockerfile*"), ("shellcheck", "[js]*/*.sh")]
)
def test_lint(linter, pattern):
    if shutil.which(linter) is None:
        pytest.skip(f"{linter} is not installed")
    run = subprocess.run([linter, *CHECKOUT.glob(pattern)], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "")


@pytest.fixture
def run_sh(tmp_path, tree):
    """A copy of run.sh that looks for the board's files in `tree`, started in a folder with a space in its name."""
    script = re.sub(r"(?<=[= ])/(?=etc/|run/|var/)", f"{tree.root}/", (FOLDER / "run.sh").read_text())
    program(tmp_path / "run.sh", re.sub(r"(?m)^checkout=.*", f"checkout='{CHECKOUT}'", script))
    program(tmp_path / "bin/docker", f"#!{sys.executable} -S\n{DOCKER}")
    program(tmp_path / "bin/jtop", "#!/bin/sh\necho jtop 4.3.2")
    program(tmp_path / "bin/getent", '#!/bin/sh\n[ "$2" = jtop ] && echo jtop:x:1001:robot')
    (work := tmp_path / "my robot").mkdir()
    env = {"PATH": f"{tmp_path}/bin:{os.defpath}", "HOME": str(tmp_path), "DOCKER_OPTIONS": "--ipc host"}

    def run(*arguments):
        (work / "calls").write_text("")
        done = subprocess.run([tmp_path / "run.sh", *arguments], cwd=work, env=env, capture_output=True, text=True)
        return done, {call[0]: call for call in map(json.loads, (work / "calls").read_text().splitlines())}

    run.work = work
    return run


def test_run_builds_once_from_the_sources_and_passes_the_gpu_and_the_engines(run_sh, tree, tmp_path):
    tree.jetson(release="39 (release), REVISION: 2.1")
    done, calls = run_sh("spacecache", "run", "a b")
    assert done.returncode == 0
    with tarfile.open(run_sh.work / "context.tar") as context:
        names = context.getnames()
    dockerfile = calls["build"][calls["build"].index("--file") + 1]
    assert dockerfile.endswith("jetpack7") and {dockerfile, "setup.cfg", "src/spacecache/runtime"} <= set(names)
    assert not [name for name in names if name.startswith((".", "tests")) or "__pycache__" in name]
    assert calls["run"][-6:] == ["--ipc", "host", "spacecache:jetpack7", "spacecache", "run", "a b"]
    assert calls["build"][1:3] == calls["run"][1:3] == ["--network", "host"]
    assert {"nvidia", f"{tmp_path}/.cache/spacecache-docker:/cache", f"{run_sh.work}:{run_sh.work}"} <= set(
        calls["run"]
    )
    assert not [word for word in calls["run"] if "jtop.sock" in word or word == "--privileged"]
    assert "build" not in run_sh()[1] and "build" in run_sh("--build")[1]


def test_run_matches_the_host_s_jtop(run_sh, tree, monkeypatch):
    tree.jetson().write("run/other", "")
    monkeypatch.chdir(tree.root / "run")  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as service:
        service.bind("jtop.sock")
    _, calls = run_sh()
    assert {"JTOP_VERSION=4.3.2", "jetson_docker/Dockerfile.jetpack6"} <= set(calls["build"])
    assert {"1001", f"{tree.root}/run/jtop.sock:{tree.root}/run/jtop.sock"} <= set(calls["run"])


def test_run_refuses_other_machines(run_sh, tree):
    done, calls = run_sh()
    assert (done.returncode, calls) == (1, {}) and "not a Jetson" in done.stderr
    tree.jetson(release="35 (release), REVISION: 4.1")
    done, calls = run_sh()
    assert (done.returncode, calls) == (1, {}) and "L4T 35.4.1" in done.stderr


@pytest.fixture
def jetpack_python(tmp_path):
    """The environment of a `python3` that has JetPack's PyTorch, a `venv` that does nothing and a `pip` that prints."""
    program(tmp_path / "python3", f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    program(tmp_path / "pip.py", "import sys; print(open(sys.argv[3]).read(), *sys.argv[4:])")
    program(tmp_path / "venv.py", "import os; os.mkdir('.venv')")
    program(tmp_path / "torch-2.5.0a0.dist-info/METADATA", "Name: torch\nVersion: 2.5.0a0+872d972e41.nv24.8")
    return {"PATH": f"{tmp_path}:{os.defpath}", "PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("torch", "numpy"),
    [
        ("def zeros(size): return type('Tensor', (), {'numpy': list})", f"numpy=={np.__version__}"),
        ("def zeros(size): raise RuntimeError('Numpy is not available')", "numpy>=1.26,<2"),
        ("raise OSError('libcuda.so.1: cannot open shared object file')", "numpy>=1.26,<2"),
    ],
)
def test_install_holds_torch_and_a_numpy_that_works(tmp_path, jetpack_python, torch, numpy):
    program(tmp_path / "torch.py", torch)
    out = subprocess.check_output([FOLDER / "install.sh"], env=jetpack_python, cwd=tmp_path, text=True)
    assert out == f"torch==2.5.0a0+872d972e41.nv24.8\n{numpy}\n {CHECKOUT.resolve()}[cuda,onnx,ros]\n"


def test_make_on_a_jetson_names_the_checkout_once_to_each_pip(tmp_path, jetpack_python):
    """pip takes a folder and its editable form for two packages that conflict."""
    program(tmp_path / "torch.py", "")
    program(tmp_path / "setup.cfg", "")
    program(tmp_path / "Makefile", (CHECKOUT / "Makefile").read_text().replace("/etc/nv_tegra_release", "torch.py"))
    (tmp_path / "jetson_docker").symlink_to(FOLDER)
    out = subprocess.check_output(["make", "--silent", ".venv/.dev"], env=jetpack_python, cwd=tmp_path, text=True)
    assert re.findall(r"(?m)^ (.*)", out) == ["--quiet --editable .[cuda,onnx,ros]", "--quiet --editable .[dev]"]
