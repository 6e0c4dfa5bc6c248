"""Loads and launches kernels, copies memory and records graphs, through CUDA's driver.

Triton would build a launcher with a C compiler. It and PyTorch also take longer over each call.
"""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

# From a stream's handle, the number of programs, and the addresses and numbers to a launch.
Launcher = Callable[[int, int, Sequence[int]], None]

_WARP_THREADS = 32
_MOST_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
# Such a stream does not wait for the default one, which other threads use during a recording.
_NON_BLOCKING = 1
# During such a recording, a data loader's thread may use CUDA. So may PyTorch's allocator, which does
# not know of the recording and asks about its events.
_RELAXED = 2
_FREES_ITS_OWN_MEMORY = ctypes.c_uint64(1)  # CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
# CUlaunchConfig: the grid, the block, the shared memory, the stream, and a list of attributes.
_CONFIG = "7IPPI4x"
# CUDA takes 32 KB of parameters. Triton adds some pointers to ours, which may be null.
_MOST_WORDS, _SPARE_WORDS = 4096, 4


class _Parameters(threading.local):
    """A launch's config, then a word for each parameter. The driver takes a list of those words."""

    def __init__(self) -> None:
        first = struct.calcsize(_CONFIG)
        memory = ctypes.create_string_buffer(first + 8 * _MOST_WORDS)
        start = ctypes.addressof(memory) + first
        self.parts = (
            memory,
            (ctypes.c_void_p * _MOST_WORDS)(*range(start, start + 8 * _MOST_WORDS, 8)),
        )


_parameters = _Parameters()


def load(binary: bytes, name: str, warps: int, shared_bytes: int, words: int) -> Launcher:
    """The kernel stays in the current context, since any graph may hold it."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), binary)
    _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    _call("cuFuncSetAttribute", function, _MOST_SHARED_BYTES, shared_bytes)
    pack = struct.Struct(f"{_CONFIG}{words}q{8 * _SPARE_WORDS}x").pack_into
    start, threads = _library().cuLaunchKernelEx, warps * _WARP_THREADS

    def launch(stream: int, tasks: int, given: Sequence[int]) -> None:
        memory, parameters = _parameters.parts
        pack(memory, 0, tasks, 1, 1, threads, 1, 1, shared_bytes, stream, 0, 0, *given)
        if status := start(memory, function, parameters, None):
            raise _error("cuLaunchKernelEx", status)

    return launch


def copy(target: int, source: int, count: int, stream: int) -> None:
    """Either address may be the host's. An unpinned source has been read when this returns."""
    _call("cuMemcpyAsync", *map(ctypes.c_void_p, (target, source, count, stream)))


def wait(stream: int) -> None:
    _call("cuStreamSynchronize", ctypes.c_void_p(stream))


def ensure_context(card: int) -> None:
    """A thread has none until PyTorch first needs one there."""
    context = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        device = ctypes.c_int()
        _call("cuDeviceGet", ctypes.byref(device), card)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        _call("cuCtxSetCurrent", context)


def new_stream() -> int:
    handle = ctypes.c_void_p()
    _call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
    return handle.value or 0


def record(stream: int, work: Callable[[], object]) -> ctypes.c_void_p:
    """A graph of what `work` starts on `stream`, and on streams that wait for it. None of that runs."""
    origin, graph, ready = ctypes.c_void_p(stream), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuStreamBeginCapture_v2", origin, _RELAXED)
    try:
        try:
            work()
        finally:
            status = _library().cuStreamEndCapture(origin, ctypes.byref(graph))
        if status:
            raise _error("cuStreamEndCapture", status)
        _call("cuGraphInstantiateWithFlags", ctypes.byref(ready), graph, _FREES_ITS_OWN_MEMORY)
    finally:
        if graph:
            _library().cuGraphDestroy(graph)
    return ready


def replay(graph: ctypes.c_void_p, stream: int) -> None:
    _call("cuGraphLaunch", graph, ctypes.c_void_p(stream))


def discard(graph: ctypes.c_void_p) -> None:
    """A replay that has started still ends."""
    _library().cuGraphExecDestroy(graph)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise _error(name, status)


def _error(name: str, status: int) -> RuntimeError:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(status, ctypes.byref(text))
    return RuntimeError(f"{name} failed with status {status}: {(text.value or b'').decode()}")


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
