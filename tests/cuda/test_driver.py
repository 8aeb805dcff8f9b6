"""Contexts, streams, verdicts and the choice of backend, against doubles of PyCUDA and of torch.cuda."""

import gc
import re
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from spacecache.engines import backend
from spacecache.engines.backend import choose_backend
from spacecache.engines.cuda import driver, selfcheck
from spacecache.engines.cuda.recorder import GraphRecorder
from spacecache.engines.errors import BackendError, InputError

GPU = torch.device("cuda", 0)


class PerThread(threading.local):
    def __init__(self):
        self.contexts, self.pushed_by_pycuda, self.streams = [], 0, []


class Machine:
    """PyCUDA's rules: objects need a context that it pushed, and a launch needs a current one and its own stream."""

    def __init__(self):
        self.thread, self.log, self.handles = PerThread(), [], iter(range(100, 200))
        self.properties = SimpleNamespace(name="Orin", major=8, minor=7, multi_processor_count=16)
        self.pycuda = SimpleNamespace(
            Error=OSError,
            init=lambda: None,
            get_driver_version=lambda: 12060,
            Device=lambda index: SimpleNamespace(retain_primary_context=lambda: SimpleNamespace(push=self.push)),
            Context=SimpleNamespace(get_current=lambda: self.thread.pushed_by_pycuda or None, pop=self.pop),
            Stream=lambda flags: self.made(handle=next(self.handles)),
            module_from_buffer=lambda cubin: self.made(get_function=self.function),
            function_attribute=SimpleNamespace(MAX_DYNAMIC_SHARED_SIZE_BYTES=8),
        )
        self.torch = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_properties": lambda device: self.properties,
            "is_current_stream_capturing": lambda: False,
            "current_stream": lambda device: (self.thread.streams or [self.stream(0)])[-1],
            "ExternalStream": lambda handle, device: self.stream(handle),
            "stream": self.use,
            "synchronize": lambda device: None,
        }

    def push(self):
        self.thread.contexts.append("primary")
        self.thread.pushed_by_pycuda += 1

    def pop(self):
        assert self.thread.contexts.pop() == "primary"
        self.thread.pushed_by_pycuda -= 1

    def made(self, **attributes):
        assert self.thread.pushed_by_pycuda
        return SimpleNamespace(context=self.thread.contexts[-1], **attributes)

    def function(self, name):
        def call(grid, block, stream, *values, shared_size):
            context = self.thread.contexts[-1]
            assert stream is None or stream.context == context
            self.log.append(("launch", stream.handle if stream else 0, context))

        return SimpleNamespace(prepare=lambda letters: None, set_attribute=lambda *_: None, prepared_async_call=call)

    def stream(self, handle):
        return SimpleNamespace(
            cuda_stream=handle,
            query=lambda: self.thread.contexts or self.thread.contexts.append("primary"),
            wait_stream=lambda other: self.log.append(("wait", handle, other.cuda_stream)),
        )

    @contextmanager
    def use(self, stream):
        self.thread.streams.append(stream)
        try:
            yield
        finally:
            self.thread.streams.pop()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine()
    machine.checks, machine.errors = 0, {"finish": 1e-3}

    def kernel_errors(gpu):
        machine.checks += 1
        return machine.errors

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=machine.pycuda))
    for name, double in machine.torch.items():
        monkeypatch.setattr(torch.cuda, name, double)
    monkeypatch.setattr(driver, "load_cubin", lambda architecture: b"")
    monkeypatch.setattr(selfcheck, "kernel_errors", kernel_errors)
    monkeypatch.setattr(backend, "_launch_one_kernel", lambda gpu: None)
    for module in (backend, selfcheck):
        monkeypatch.setattr(module, "open_gpu", driver.Gpu)
    return machine


def launch(gpu):
    gpu.launch("finish", 1, 256, None, 0)


def test_launches_keep_their_place_in_any_stream(machine):
    gpu = driver.Gpu(GPU)
    launch(gpu)
    with machine.use(machine.stream(7)):
        launch(gpu)
        with machine.use(gpu.capture_stream()):
            launch(gpu)
    beside = [("wait", 100, 7), ("launch", 100, "primary"), ("wait", 7, 100)]
    assert machine.log == [("launch", 0, "primary"), *beside, ("launch", 100, "primary")]


def test_any_thread_can_launch_and_none_is_left_with_a_pushed_context(machine):
    gpu = driver.Gpu(GPU)

    def work():
        with machine.use(gpu.capture_stream()):
            launch(gpu)
        return machine.thread.pushed_by_pycuda

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == machine.thread.pushed_by_pycuda == 0
    assert machine.log == [("launch", 100, "primary")]


def test_work_stays_inside_a_green_context(machine, monkeypatch):
    contexts = machine.thread.contexts
    green = SimpleNamespace(set_context=lambda: contexts.append("green"), pop_context=contexts.pop)
    module = SimpleNamespace(GreenContext=SimpleNamespace(create=lambda num_sms, device_id: green))
    monkeypatch.setitem(sys.modules, "torch.cuda.green_contexts", module)
    gpu = driver.Gpu(GPU)
    launch(gpu)
    outside = gpu.capture_stream()
    with gpu.limited_to(8), machine.use(gpu.capture_stream()):
        assert gpu.processors == 8
        launch(gpu)
    launch(gpu)
    assert [context for _, _, context in machine.log] == ["primary", "green", "primary"]
    assert gpu.processors == 16 and gpu.capture_stream() is outside


def test_a_pytorch_or_driver_without_green_contexts(machine, monkeypatch):
    def refuse(num_sms, device_id):
        raise RuntimeError("cuda driver too old to use green context!")

    gpu = driver.Gpu(GPU)
    for module in (None, SimpleNamespace(GreenContext=SimpleNamespace(create=refuse))):
        monkeypatch.setitem(sys.modules, "torch.cuda.green_contexts", module)
        with pytest.raises(BackendError, match="cannot make a green context of 8 SMs"), gpu.limited_to(8):
            pass
    assert gpu.processors == 16 and machine.thread.pushed_by_pycuda == 0


def test_recordings_share_a_pool_and_a_failed_one_leaves_nothing_behind(machine, monkeypatch):
    class Graph(SimpleNamespace):
        def capture_begin(self, pool, capture_error_mode):
            machine.log.append(("begin", torch.cuda.current_stream(GPU).cuda_stream, pool, gc.isenabled()))

    def graph():
        return Graph(capture_end=lambda: machine.log.append("end"), pool=lambda: "first", replay=None)

    machine.thread.contexts.append("primary")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    gpu = driver.Gpu(GPU)
    record = GraphRecorder(GPU, gpu.capture_stream)
    with pytest.raises(ZeroDivisionError):
        record(lambda: 1 / 0)
    record(lambda: launch(gpu))
    record(lambda: None)
    fresh, shared = ("begin", 100, None, False), ("begin", 100, "first", False)
    assert machine.log == [fresh, "end", fresh, ("launch", 100, "primary"), "end", shared, "end"]
    assert gc.isenabled() and not machine.thread.streams


def test_the_pycuda_names_that_we_use_exist(shared):
    with zipfile.ZipFile(next((shared / "gpu").glob("pycuda-*.whl"))) as wheel:
        files = [name for name in wheel.namelist() if re.match(r"pycuda/(driver\.py|_driver\..*so)$", name)]
        words = set(re.findall(rb"\w+", b" ".join(map(wheel.read, files))))
    source = Path(driver.__file__).read_text()
    chains = re.findall(r"\b(?:_?driver|function|module|own|_context)((?:\.\w+(?:\([\w.]*\))?)+)", source)
    names = {name for chain in chains for name in re.findall(r"\.(\w+)", re.sub(r"\(.*?\)", "", chain))}
    assert {"retain_primary_context", "prepared_async_call", "handle"} <= names
    assert {name for name in names if name.encode() not in words} == set()


def test_kernels_are_checked_once_for_each_gpu_and_driver(machine):
    chosen = [choose_backend(*request) for request in (("auto", "auto"), ("cuda:0", "cuda"))]
    assert [(b.name, b.device, b.dtype, b.replay.pads) for b in chosen] == [("cuda", GPU, torch.float16, True)] * 2
    assert machine.checks == 1 and chosen[0].replay is not chosen[1].replay
    machine.pycuda.get_driver_version = lambda: 13000
    choose_backend()
    assert machine.checks == 2


@pytest.mark.parametrize("error", [0.1, float("inf"), float("nan")])
def test_a_kernel_that_failed_is_not_used_until_it_passes(machine, error):
    machine.errors = {"finish": 1e-3, "pool": error}
    assert choose_backend().name == "torch-graphs"
    machine.errors = {"pool": 1e-3}
    with pytest.raises(BackendError, match="the kernels pool do not match"):
        choose_backend(name="cuda")
    assert not selfcheck.check_kernels().failed
    assert choose_backend().name == "cuda"


def test_a_kernel_that_crashed_ends_this_start_and_not_the_next(machine, monkeypatch):
    def launch_until_the_check(gpu):
        if machine.checks:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    machine.errors = {"pool": float("inf")}
    with monkeypatch.context() as crashed, pytest.raises(BackendError, match=r"pool do not match.*start again"):
        crashed.setattr(backend, "_launch_one_kernel", launch_until_the_check)
        choose_backend()
    assert choose_backend().name == "torch-graphs"


def test_a_damaged_verdict_is_checked_again(machine, tmp_path):
    choose_backend()
    next(tmp_path.rglob("*.json")).write_text("{")
    assert choose_backend().name == "cuda" and machine.checks == 2


@pytest.mark.parametrize("cause", ["PyCUDA cannot be imported", "compute capability", "cannot load"])
def test_only_auto_goes_on_without_the_kernels(machine, monkeypatch, caplog, cause):
    def refuse(cubin):
        raise OSError("cuModuleLoadDataEx failed:\ndevice kernel image is invalid")

    if cause == "cannot load":
        machine.pycuda.module_from_buffer = refuse
    elif cause == "compute capability":
        machine.properties.major = 7
    else:
        monkeypatch.setitem(sys.modules, "pycuda", None)
    chosen = choose_backend()
    assert (chosen.name, chosen.kernels.name, chosen.replay.pads) == ("torch-graphs", "torch", True)
    assert len(caplog.text.splitlines()) == 1 and cause in caplog.text
    with pytest.raises(BackendError, match=f"^[^\n]*{cause}[^\n]*$"):
        choose_backend(name="cuda")
    assert machine.thread.pushed_by_pycuda == 0


def test_requests_with_a_gpu(machine):
    plain = choose_backend(name="torch")
    assert (plain.device, plain.kernels.name, plain.replay.pads) == (GPU, "torch", False)
    assert choose_backend(name="cpu").device.type == choose_backend("cpu").device.type == "cpu"
    with pytest.raises(BackendError, match="the last GPU is cuda:0"):
        choose_backend("cuda:1")


def test_a_pytorch_built_for_other_gpus(machine, monkeypatch, caplog):
    def fail(gpu):
        raise RuntimeError("CUDA error: no kernel image is available\nadvice on debugging")

    monkeypatch.setattr(backend, "_launch_one_kernel", fail)
    assert choose_backend().name == "cpu" and "no kernel image" in caplog.text
    with pytest.raises(BackendError, match=r"\(CUDA error: no kernel image is available\)"):
        choose_backend("cuda")


def test_requests_without_a_gpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [choose_backend(name=name).name for name in ("auto", "cpu", "torch")] == ["cpu", "cpu", "torch"]
    assert not caplog.text
    for request in (("cuda", "auto"), ("cuda:0", "torch"), ("auto", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")):
        with pytest.raises(BackendError, match=r"^[^\n]+$"):
            choose_backend(*request)
    for request in (("gpu", "auto"), ("cuda:", "auto"), ("cuda:-1", "auto"), ("auto", "triton")):
        with pytest.raises(InputError, match="choose"):
            choose_backend(*request)
