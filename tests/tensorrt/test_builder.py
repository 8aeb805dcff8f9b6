"""Real engines from TensorRT-RTX, which builds without a GPU; and the calls that torch-tensorrt gets."""

import signal
from types import SimpleNamespace

import pytest
import torch
from engine_doubles import ANY_PROFILE, small_model

from spacecache.engines.errors import BackendError
from spacecache.engines.tensorrt.builder import build_from_onnx, build_from_program
from spacecache.engines.tensorrt.export import export_onnx
from spacecache.engines.tensorrt.library import find_tensorrt
from spacecache.runtime.model.flat_run import FlatRun, Form, find_runs

pytestmark = pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops in TensorRT-RTX")


def exported(family="litept", patched=False, int8=False):
    form = Form(next(find_runs(small_model(family).network)), patched)
    module = FlatRun(form, torch.half, dict.fromkeys(form.site.linear_layers, 4.0) if int8 else None)
    signature = form.signature(ANY_PROFILE, torch.half)
    return export_onnx(module, form.example(torch.half), signature), signature


@pytest.fixture
def tensorrt(rtx):
    return find_tensorrt(torch.device("cpu"))


@pytest.mark.parametrize("kind", [("litept", False, False), ("litept", True, True), ("ptv3", True, False)])
def test_engines_build_even_beside_a_damaged_timing_cache(tensorrt, tmp_path, kind):
    steps, timings = [], tmp_path / "timings"
    timings.write_bytes(b"damaged")
    assert b"mha" in build_from_onnx(tensorrt, *exported(*kind), timings, steps.append)
    assert steps
    assert timings.read_bytes() != b"damaged"


def test_a_failure_carries_tensorrts_reason(tensorrt, tmp_path):
    graph, signature = exported()
    least, typical, most = signature.profile
    impossible = signature._replace(profile=(least, typical | {"tokens": 9}, most))
    with pytest.raises(BackendError, match=r"could not build the engine: .*(dimension|profile)"):
        build_from_onnx(tensorrt, graph, impossible, tmp_path / "timings", lambda step: None)


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_docker_stop_end_a_build(tensorrt, tmp_path, kind):
    previous = signal.signal(kind, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        build_from_onnx(tensorrt, *exported(), tmp_path / "timings", lambda step: signal.raise_signal(kind))
    assert signal.signal(kind, previous) is signal.default_int_handler
    assert not list(tmp_path.iterdir())


def convert_2_8(program, *, arg_inputs, timing_cache_path, use_explicit_typing=False):
    assert use_explicit_typing
    return convert_2_15(program, arg_inputs=arg_inputs, timing_cache_path=timing_cache_path)


def convert_2_15(program, *, arg_inputs, timing_cache_path):
    with open(timing_cache_path, "ab") as file:  # noqa: PTH123
        file.write(b"+")
    return repr([(tensor["min_shape"], tensor["max_shape"]) for tensor in arg_inputs]).encode()


@pytest.mark.parametrize("convert", [convert_2_8, convert_2_15])
def test_torch_tensorrt_gets_the_profile_and_the_timing_cache(tmp_path, convert):
    frontend = SimpleNamespace(
        Input=dict, dynamo=SimpleNamespace(convert_exported_program_to_serialized_trt_engine=convert)
    )
    signature = Form(next(find_runs(small_model().network)), False).signature(ANY_PROFILE, torch.half)
    for _ in range(2):
        engine = build_from_program(frontend, None, signature, tmp_path / "timings")
    assert engine == b"[((1, 36), (16, 36)), ((1, 9, 2), (31, 9, 2)), ((0, 216), (15, 216))]"
    assert (tmp_path / "timings").read_bytes() == b"++"
