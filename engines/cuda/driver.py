"""Loads the kernels through PyCUDA, and launches them in order with PyTorch's work."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spacecache.engines.cuda.compiler import KERNELS, cubin_path, load_cubin
from spacecache.engines.errors import BackendError

Argument = Tensor | int | None
_NON_BLOCKING = 1


def parameter_format(arguments: Sequence[Argument]) -> str:
    """In the `struct` module's letters. A kernel takes pointers and 32-bit integers."""
    return "".join("i" if isinstance(value, int) else "P" for value in arguments)


def parameter_values(arguments: Sequence[Argument]) -> list[int]:
    return [value if isinstance(value, int) else 0 if value is None else value.data_ptr() for value in arguments]


class _Stream(NamedTuple):
    """PyCUDA launches only on streams that it made, so PyTorch borrows those."""

    own: Any
    borrowed: torch.cuda.Stream


class Gpu:
    """Our kernels on one device. `processors` is the number of SMs to cut the work for."""

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        if properties.major < 8:
            raise BackendError(
                f"our kernels need compute capability 8.0, and {properties.name} has "
                f"{properties.major}.{properties.minor}"
            )
        try:
            from pycuda import driver
        except ImportError as error:
            raise BackendError(f"PyCUDA cannot be imported ({error}): pip install pycuda") from error
        self.device, self.processors, self._driver = device, properties.multi_processor_count, driver
        architecture = f"sm_{properties.major}{properties.minor}"
        cubin, self.cubin_path = load_cubin(architecture), cubin_path(architecture)
        self._prepared: set[str] = set()
        self._streams: dict[int, _Stream] = {}
        self._thread, self._preparing = threading.local(), threading.Lock()
        try:
            driver.init()
            self._context = _immortal(driver.Device(device.index).retain_primary_context())
            with self._pycuda_context():
                module = _immortal(driver.module_from_buffer(cubin))
                self._functions = {name: module.get_function(name) for name in KERNELS}
                for name, function in self._functions.items():
                    function.set_attribute(driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, KERNELS[name])
        except driver.Error as error:
            raise BackendError(
                f"the driver cannot load {self.cubin_path} ({' '.join(str(error).split())}): delete it, and "
                "use an nvcc that is no newer than the driver"
            ) from error
        self.identity = f"{properties.name}, driver {driver.get_driver_version()}"

    def launch(self, name: str, blocks: int, threads: int, *arguments: Argument) -> None:
        """Runs after what is on PyTorch's current stream, and before what is put there later."""
        if torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                self.launch(name, blocks, threads, *arguments)
            return
        current, function = torch.cuda.current_stream(self.device), self._functions[name]
        if not hasattr(self._thread, "has_context"):
            # The runtime gives a new thread its context at the first call that needs one; the driver does not.
            if not torch.cuda.is_current_stream_capturing():
                current.query()
            self._thread.has_context = True
        if name not in self._prepared:
            with self._preparing:  # a second `prepare` would empty the format under another thread's launch
                if name not in self._prepared:
                    function.prepare(parameter_format(arguments))
                    self._prepared.add(name)
        own, borrowed = self._beside(current) if current.cuda_stream else (None, current)
        if is_foreign := borrowed.cuda_stream != current.cuda_stream:
            borrowed.wait_stream(current)
        values = parameter_values(arguments)
        function.prepared_async_call((blocks, 1, 1), (threads, 1, 1), own, *values, shared_size=KERNELS[name])
        if is_foreign:
            current.wait_stream(borrowed)

    def capture_stream(self) -> torch.cuda.Stream:
        """One that launches need no events for, in the context of the current stream."""
        return self._beside(torch.cuda.current_stream(self.device)).borrowed

    @contextmanager
    def limited_to(self, processors: int) -> Iterator[None]:
        """Confines this thread's work to some SMs through a green context, so that a large GPU stands in for a small.

        Make the backend inside, and drop it before leaving: its graphs belong to the green context.
        """
        torch.cuda.synchronize(self.device)
        outside = self.processors, self._streams
        with self._pycuda_context():
            green = _green_context(self.device, processors)
            green.set_context()
            self.processors, self._streams = processors, {}
            try:
                with torch.cuda.stream(self.capture_stream()):
                    yield
            finally:
                torch.cuda.synchronize(self.device)
                self.processors, self._streams = outside
                green.pop_context()

    def _beside(self, current: torch.cuda.Stream) -> _Stream:
        if current.cuda_stream not in self._streams:
            with self._pycuda_context():
                own = _immortal(self._driver.Stream(_NON_BLOCKING))
            stream = _Stream(own, torch.cuda.ExternalStream(own.handle, self.device))
            self._streams[current.cuda_stream] = self._streams[own.handle] = stream
        return self._streams[current.cuda_stream]

    @contextmanager
    def _pycuda_context(self) -> Iterator[None]:
        """PyCUDA makes objects only while it has pushed a context, and aborts the process if a thread ends so.

        If it has one already, a green context may lie on top of it, and must stay there.
        """
        if self._driver.Context.get_current() is not None:
            yield
            return
        self._context.push()
        try:
            yield
        finally:
            self._driver.Context.pop()


def _green_context(device: torch.device, processors: int) -> Any:
    try:
        from torch.cuda.green_contexts import GreenContext

        return _immortal(GreenContext.create(num_sms=processors, device_id=device.index))
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise BackendError(
            f"PyTorch {torch.__version__} cannot make a green context of {processors} SMs ({reason}): that needs "
            "PyTorch 2.10 and CUDA 12.8, or later"
        ) from error


def _immortal(handle: object) -> Any:
    """Graphs and PyTorch's allocator go on naming modules and streams, and PyCUDA's destructor for a context would
    detach from the one that PyTorch is using. So none of them is destroyed, not even at exit.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return handle


@cache
def open_gpu(device: torch.device) -> Gpu:
    """One for each device, for the life of the process."""
    return Gpu(device)
