import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spacecache.engines.cpu import CpuKernels
from spacecache.engines.cuda.selfcheck import KernelVerdict
from spacecache.engines.tensorrt.store import Store
from spacecache.runtime.model.engine_build import EngineBuild
from spacecache.runtime.model.engine_plan import Plan, Recipe
from spacecache.runtime.model.flat_run import TokenProfile
from spacecache.scripts import self_checks, setup_checks
from spacecache.scripts.main import main
from spacecache.scripts.setup_checks import FAIL, NOTE, OK, WARN, Setup


def only(findings):
    (finding,) = findings
    return finding


def test_a_plain_computer_is_healthy(capsys):
    assert main(["doctor"]) == 0
    assert "Nothing is wrong" in capsys.readouterr().out


def test_a_backend_with_wrong_labels_fails(monkeypatch):
    monkeypatch.setattr(CpuKernels, "product", lambda self, x, weight, bias: x @ weight.flip(0).T)
    assert only(self_checks.labels("cpu")).level == FAIL


def test_a_jetson_with_a_cpu_torch_fails_and_the_other_checks_go_on(tree, monkeypatch, capsys):
    tree.jetson()
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(self_checks, "labels", lambda device: 1 / 0)
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    for words in (
        "built without CUDA",
        "fix: install the PyTorch",
        "21.0 W from ina3221",
        "ZeroDivision",
        "Failures: 2",
    ):
        assert words in out


@pytest.mark.parametrize("package", ["torch", "filelock"])
def test_a_package_that_cannot_be_imported_gets_a_fix(tmp_path, package):
    (tmp_path / f"{package}.py").write_text("raise ImportError('libm.so.6: cannot open shared object file')")
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2] / "src")])
    command = [sys.executable, "-m", "spacecache", "doctor"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "")
    assert "libm.so.6" in run.stdout and "fix:" in run.stdout


@pytest.mark.parametrize(
    ("package", "library", "fix"),
    [
        ("torch", "libcusparseLt.so.0", "jetpack6_libraries.sh"),
        ("tensorrt", "libnvdla_compiler.so", "l4t-dla-compiler"),
    ],
)
def test_the_libraries_that_jetpack_6_lacks_have_their_own_fixes(tree, monkeypatch, package, library, fix):
    tree.jetson().write(f"site/{package}.py", f"raise ImportError('{library}: cannot open shared object file')")
    monkeypatch.syspath_prepend(tree.root / "site")
    monkeypatch.delitem(sys.modules, package, raising=False)
    finding = only(getattr(Setup(), package)())
    assert finding.level == FAIL and library in finding.text and fix in finding.fix


def test_a_torch_for_other_gpus_is_found_by_running_it(tree, monkeypatch):
    def launch(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    tree.jetson()
    orin = SimpleNamespace(name="Orin", major=8, minor=7, multi_processor_count=16)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: orin)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    monkeypatch.setattr(torch, "ones", launch)
    setup = Setup()
    level, text, _ = only(setup.torch())
    assert (level, setup.device) == (FAIL, "cpu")
    assert "built for sm_90, cannot run on Orin (sm_87" in text


def test_a_numpy_that_torch_cannot_use(monkeypatch):
    def refuse(array):
        raise RuntimeError("Numpy is not available")

    monkeypatch.setattr(torch, "from_numpy", refuse)
    finding = only(Setup().numpy())
    assert finding.level == FAIL and "<2" in finding.fix


@pytest.mark.parametrize(("release", "level"), [("35.4.1", FAIL), ("36.3.0", FAIL), ("36.4.0", OK), ("39.2.1", OK)])
def test_old_jetpacks_fail(tree, release, level):
    tree.jetson(release=release.replace(".", " (release), REVISION: ", 1))
    assert only(Setup().board()).level == level


@pytest.mark.parametrize(
    ("kind", "mode", "fix"), [("agx", 0, ""), ("agx", 2, "-m 0 for MAXN"), ("nano", 0, "-m 2 for"), ("nano", 2, "")]
)
def test_the_best_power_mode_is_found_by_name(tree, kind, mode, fix):
    tree.jetson(kind, mode=mode)
    finding = only(Setup().power_mode())
    assert finding.level == (WARN if fix else OK) and fix in finding.fix


def test_a_missing_nvcc(tree, monkeypatch):
    tree.jetson()
    monkeypatch.setattr("spacecache.engines.cuda.compiler.find_nvcc", lambda: None)
    setup = Setup()
    setup.device = "cuda"
    assert "apt install" in only(setup.nvcc()).fix


def test_tensorrt_that_is_missing_hidden_or_old(tree, monkeypatch):
    tree.jetson()
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert "apt install" in only(Setup().tensorrt()).fix
    tree.write("usr/lib/python3.10/dist-packages/tensorrt/__init__.py", "")
    system = SimpleNamespace(prefix="/robot/.venv", base_prefix="/usr")
    monkeypatch.setattr(setup_checks, "sys", system)
    assert "= true in /robot/.venv/pyvenv.cfg" in only(Setup().tensorrt()).fix
    system.base_prefix = "/opt/conda"
    assert "/usr/bin/python3 -m venv --system-site-packages" in only(Setup().tensorrt()).fix
    for version, level in (("8.6.2", FAIL), ("10.16.2.10", OK)):
        monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__=version, __spec__=os.__spec__))
        assert only(Setup().tensorrt()).level == level


@pytest.mark.parametrize(
    ("refusal", "fix"),
    [
        ("The jtop.service is not active.", "systemctl"),
        ("I can't access jtop.service.", "usermod -aG jtop"),
        ("Mismatch version jtop service: [4.3.2] and client: [7.2.0].", "jetson-stats==4.3.2"),
    ],
)
def test_each_refusal_of_jtop_has_its_fix(tree, jtop, refusal, fix):
    tree.jetson()
    assert only(Setup().jtop()).level == OK
    jtop.refusal = refusal
    assert fix in only(Setup().jtop()).fix


def test_the_kernels_verdict_is_passed_on(monkeypatch):
    monkeypatch.setattr(self_checks, "find_spec", lambda name: True)
    for error, level in ((1e-3, OK), (0.5, FAIL)):
        verdict = KernelVerdict("Orin", {"pool": 1e-4, "attend_18": error})
        monkeypatch.setattr(self_checks, "check_kernels", lambda device, verdict=verdict: verdict)
        assert only(self_checks.kernels("cuda")).level == level
    assert only(self_checks.kernels("cuda")).text.startswith("attend_18 do")


def test_engines_are_run_again_and_stale_ones_named(monkeypatch):
    rtx = pytest.importorskip("tensorrt_rtx")
    from engine_doubles import HALF, Machine, small_model

    machine, model = Machine(monkeypatch, rtx), small_model()
    monkeypatch.setattr(self_checks, "load_model", lambda *source: model)
    monkeypatch.setattr(self_checks, "choose_backend", lambda device: HALF)
    assert only(self_checks.engines("cuda")).level == NOTE
    build = EngineBuild(Plan(model, Store()), Recipe("small", profiles={"encoder1": TokenProfile(4, 8, 16, 3)}), HALF)
    build.save_recipe()
    (name,) = [build.update(machine.tensorrt, form, lambda step: None).engine.name for form in build.forms]
    assert only(self_checks.engines("cuda")).level == OK
    machine.noise = 1.0
    finding = only(self_checks.engines("cuda"))
    assert finding.level == FAIL and name in finding.text
    machine.gpu = ("Orin (sm_87)", 8)
    finding = only(self_checks.engines("cuda"))
    assert "1 foreign" in finding.text and "rebuild_engines.sh" in finding.fix
