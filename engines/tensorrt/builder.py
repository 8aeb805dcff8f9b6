"""Builds serialised engines, from ONNX or through torch-tensorrt. TensorRT 10.3 to 11 take the same calls."""

import inspect
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from signal import SIGINT, SIGTERM
from typing import Any

import torch

from spacecache.engines.errors import BackendError
from spacecache.engines.files import atomic_path
from spacecache.engines.tensorrt.library import TensorRT
from spacecache.engines.tensorrt.signature import Signature


def build_from_onnx(
    tensorrt: TensorRT, onnx: bytes, signature: Signature, timing_cache: Path, on_step: Callable[[str], None]
) -> bytes:
    """`on_step` gets a few words on what the builder is doing, which can take minutes on a Jetson."""
    api = tensorrt.api
    builder = tensorrt.create(api.Builder)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, tensorrt.logger)
    if not parser.parse(onnx):
        raise tensorrt.failure("read the exported graph")
    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    for tensor in signature.inputs:
        profile.set_shape(tensor.name, *signature.shapes(tensor))
    config.add_optimization_profile(profile)
    # Keeps the kernels' names, which tell whether attention was fused.
    config.profiling_verbosity = api.ProfilingVerbosity.DETAILED
    timings = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # damaged: it only saves time
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    with _deferred_interrupt() as interrupted:
        monitor = _progress_monitor(api, on_step, interrupted)  # named, so that it lives through the build
        config.progress_monitor = monitor
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise tensorrt.failure("build the engine")
    with atomic_path(timing_cache) as partial:
        partial.write_bytes(bytes(timings.serialize()))
    return bytes(engine)


def import_torch_tensorrt(device: torch.device) -> Any:
    if device.type != "cuda":
        raise BackendError("torch-tensorrt needs a GPU, and PyTorch sees none: use --frontend onnx")
    try:
        import torch_tensorrt
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(
            f"torch-tensorrt does not load ({error}): install the release for torch {torch.__version__}, "
            "or use --frontend onnx"
        ) from error
    return torch_tensorrt


def build_from_program(torch_tensorrt: Any, program: Any, signature: Signature, timing_cache: Path) -> bytes:
    convert = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine
    inputs = []
    for tensor in signature.inputs:
        least, typical, most = signature.shapes(tensor)
        inputs.append(torch_tensorrt.Input(min_shape=least, opt_shape=typical, max_shape=most, dtype=tensor.dtype))
    # Newer releases are always strongly typed, and have dropped the option.
    typing = {"use_explicit_typing": True} if "use_explicit_typing" in inspect.signature(convert).parameters else {}
    with atomic_path(timing_cache) as partial:  # torch-tensorrt overwrites its file in place
        partial.touch()
        if timing_cache.exists():
            shutil.copyfile(timing_cache, partial)
        try:
            return bytes(convert(program, arg_inputs=inputs, timing_cache_path=str(partial), **typing))
        except Exception as error:  # 2.8 logs the cause and then raises UnboundLocalError
            raise BackendError(f"torch-tensorrt could not build the engine ({error}): use --frontend onnx") from error


def _progress_monitor(api: Any, on_step: Callable[[str], None], interrupted: threading.Event) -> Any:
    steps: dict[str, int] = {}

    class Monitor(api.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, count: int) -> None:
            steps[phase] = count

        def phase_finish(self, phase: str) -> None:
            pass

        def step_complete(self, phase: str, step: int) -> bool:
            on_step(f"{phase} {step + 1}/{steps[phase]}")
            return not interrupted.is_set()

    return Monitor()


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """During a build, KeyboardInterrupt would be raised in one of TensorRT's callbacks, which swallow exceptions."""
    interrupted, raising = threading.Event(), []
    if threading.current_thread() is threading.main_thread():
        raising = [kind for kind in (SIGINT, SIGTERM) if signal.getsignal(kind) is signal.default_int_handler]
    for kind in raising:
        signal.signal(kind, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        for kind in raising:
            signal.signal(kind, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
