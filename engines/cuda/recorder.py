"""Records a function as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

# Recorders may share a stream, and a stream takes one capture at a time.
_CAPTURING = threading.Lock()


class GraphRecorder:
    """All its graphs share one pool of temporaries, so they must run one after another."""

    def __init__(self, device: torch.device, choose_stream: Callable[[], torch.cuda.Stream] | None = None) -> None:
        self._device, self._choose_stream = device, choose_stream or self._current_or_side_stream
        # A pool ends with its last graph, so the newest is kept.
        self._newest: torch.cuda.CUDAGraph | None = None

    def __call__(self, function: Callable[[], None]) -> Callable[[], None]:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
        graph, pool = torch.cuda.CUDAGraph(), None if self._newest is None else self._newest.pool()
        with _capturing_alone(), torch.cuda.device(self._device), torch.cuda.stream(self._choose_stream()):
            with torch.inference_mode(False):  # it makes tensors that every later graph writes to
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # other threads may use CUDA
            try:
                function()
            finally:
                graph.capture_end()
        self._newest = graph
        return graph.replay

    def _current_or_side_stream(self) -> torch.cuda.Stream:
        """The default stream cannot be captured. Any other is kept, as it may belong to a green context."""
        current = torch.cuda.current_stream(self._device)
        return current if current.cuda_stream else self._side_stream

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)


@contextmanager
def _capturing_alone() -> Iterator[None]:
    """The collector and cuBLAS's workspaces are the whole process's, so they too change only under the lock."""
    with _CAPTURING:
        was_collecting = gc.isenabled()
        gc.disable()  # destroying another graph in the middle of a capture would spoil it
        try:
            # cuBLAS then takes its workspace from this pool, not from one that may be freed with another's graphs.
            torch._C._cuda_clearCublasWorkspaces()
            yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if was_collecting:
                gc.enable()
