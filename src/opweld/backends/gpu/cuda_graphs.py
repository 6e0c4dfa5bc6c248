"""Records work as a CUDA graph, on a stream that nothing else uses while the graph lives.

PyTorch keeps cuBLAS's workspace for each stream, and a recording takes it from the graph's own
memory. Two graphs from one stream would share it, and the end of either would free it under the
other. `torch.cuda.Stream` hands out the same 32 streams in turn, to users too, so ours come from
the driver.
"""

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from opweld.backends.gpu.toolchain import collector_paused

# Such a stream does not wait for the default one, which other threads use during a recording.
_NON_BLOCKING = 1

# PyTorch allows one recording at a time in a process.
_recording = threading.Lock()
_spare_streams: defaultdict[torch.device, list[Any]] = defaultdict(list)
# After a spoilt recording, PyTorch's allocator of pinned memory may still point to the graph.
_spoilt: list[Any] = []


class CudaGraph:
    """Does not do `work`. Each call does it on the current stream, on the same memory.

    If the work cannot be recorded, this raises a `RuntimeError` and leaves the device usable.
    """

    def __init__(self, place: torch.device, work: Callable[[], object]) -> None:
        # The collector might destroy an old graph, and that would spoil the recording.
        with _recording, collector_paused():
            # The graph cannot use what the allocator has cached, nor free it while recording.
            torch.cuda.synchronize(place)
            torch.cuda.empty_cache()
            spare = _spare_streams[place]
            stream = spare.pop() if spare else _new_stream(place)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                _capture(self._graph, place, work)
        weakref.finalize(self, _retire, self._graph, stream, spare).atexit = False

    def __call__(self) -> None:
        self._graph.replay()


def _retire(graph: Any, stream: Any, spare: list[Any]) -> None:
    """The stream is free only once the graph has given up its workspace."""
    graph.reset()
    spare.append(stream)


def _capture(graph: Any, place: torch.device, work: Callable[[], object]) -> None:
    pool = torch.cuda.graph_pool_handle()
    try:
        try:
            # A data loader's thread may use CUDA meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            work()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    except BaseException:
        _clean_up(graph, place, pool)
        raise


def _clean_up(graph: Any, place: torch.device, pool: Any) -> None:
    """Does what `capture_end` leaves undone when CUDA has rejected the recording."""
    _spoilt.append(graph)
    graph.reset()
    with contextlib.suppress(RuntimeError):  # if PyTorch has done so itself
        torch._C._cuda_endAllocateToPool(place.index, pool)
        torch._C._cuda_releasePool(place.index, pool)
    # The random number generator refuses plain calls until some recording has ended well.
    with contextlib.suppress(RuntimeError):
        mark, trivial = torch.empty(1, device=place), torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        try:
            mark.zero_()
        finally:
            trivial.capture_end()


def _new_stream(place: torch.device) -> Any:
    """In this thread's context, which is that of `place` once PyTorch has waited for it."""
    handle = ctypes.c_void_p()
    if status := _driver().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"cuStreamCreate failed with status {status}")
    return torch.cuda.ExternalStream(handle.value, place)


@functools.cache
def _driver() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"CUDA's driver cannot be opened: {error}") from error
