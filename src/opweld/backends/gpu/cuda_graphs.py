"""Records work as CUDA graphs with parallel branches, on streams that nothing else uses.

A graph holds the address of the workspace that PyTorch keeps for cuBLAS on each stream, and any
library may free all of those. So the workspaces of our streams come from a pool of their own, which
no one else is ever given, and our graphs take turns with them. `torch.cuda.Stream` hands out the
same 32 streams in turn, to users too, so ours come from the driver. So does the recording: during
one of `torch.cuda.CUDAGraph`, other threads cannot draw random numbers.
"""

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from opweld.backends.gpu import cuda_driver
from opweld.backends.gpu.toolchain import collector_paused

# Lanes are shared, and waiting for the card would spoil another thread's recording.
_recording = threading.Lock()


class Lanes:
    """The branches of a recording. These stand for none: everything runs in its turn."""

    def turn(
        self, lane: int, after: Sequence[int], is_current: bool
    ) -> contextlib.AbstractContextManager[int]:
        """Gives the handle of a lane's stream, which waits for the turns at the positions `after`.

        Unless the stream `is_current` meanwhile, memory comes from the one that the lanes meet on.
        """
        return contextlib.nullcontext(0)

    def meet(self) -> None:
        """Later turns come after all those so far, and their positions count from 0 again."""


class _Streams(Lanes):
    """No library works on `origin`, or its temporaries could go to a kernel on another lane."""

    def __init__(self, origin: Any, streams: defaultdict[int, Any]) -> None:
        self._origin, self._streams = origin, streams
        self._ends: list[Any] = []
        self._last: dict[int, Any] = {}

    @contextlib.contextmanager
    def turn(self, lane: int, after: Sequence[int], is_current: bool) -> Iterator[int]:
        stream = self._streams[lane]
        if lane not in self._last:
            stream.wait_stream(self._origin)
        for at in after:
            stream.wait_event(self._ends[at])
        with torch.cuda.stream(stream) if is_current else contextlib.nullcontext():
            yield stream.cuda_stream
        self._last[lane] = end = stream.record_event()
        self._ends.append(end)

    def meet(self) -> None:
        for end in self._last.values():
            self._origin.wait_event(end)
        self._ends, self._last = [], {}


class Recorder:
    """The graphs of one card. `follow` is its device's."""

    def __init__(self, place: torch.device, follow: Callable[[Any], Any]) -> None:
        self._place, self._workspaces = place, torch.cuda.MemPool()
        self._origin, self._streams = self._new_stream(), defaultdict[int, Any](self._new_stream)
        self._replaying, self._follow, self._last_stream = threading.Lock(), follow, None

    def record(
        self, work: Callable[[Lanes], object], library_lanes: Collection[int]
    ) -> Callable[[], None]:
        """If the work cannot be recorded, this raises a `RuntimeError` and leaves the card usable."""
        place, lanes = self._place, _Streams(self._origin, self._streams)
        # The collector might destroy an old graph, and that would spoil the recording.
        with _recording, collector_paused():
            for lane in library_lanes:
                self._claim_workspace(self._streams[lane])
            # The graph cannot use what the allocator has cached, nor free it while recording.
            torch.cuda.synchronize(place)
            torch.cuda.empty_cache()
            with torch.cuda.stream(self._origin):
                graph = _Graph(place.index, self._origin.cuda_stream, lambda: work(lanes))
        return functools.partial(self._replay_in_turn, graph) if library_lanes else graph.replay

    def _replay_in_turn(self, graph: "_Graph") -> None:
        with self._replaying:
            self._last_stream = self._follow(self._last_stream)
            graph.replay()

    def _claim_workspace(self, stream: Any) -> None:
        with self._replaying, torch.cuda.stream(stream):
            self._follow(self._last_stream)
            factor = torch.ones(2, 2, dtype=torch.float32, device=self._place)
            product = torch.empty_like(factor)
            with torch.cuda.use_mem_pool(self._workspaces, self._place.index):
                torch.mm(factor, factor, out=product)
            stream.synchronize()

    def _new_stream(self) -> Any:
        return torch.cuda.ExternalStream(cuda_driver.new_stream(), self._place)


class _Graph:
    """Holds the pool from which the library took memory while `work` was recorded on `stream`."""

    def __init__(self, card: int, stream: int, work: Callable[[], object]) -> None:
        self._card, pool = card, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(card, pool)
        _at_end(self, torch._C._cuda_releasePool, card, pool)
        try:
            self._handle = cuda_driver.record(stream, work)
        finally:
            torch._C._cuda_endAllocateToPool(card, pool)
        _at_end(self, cuda_driver.discard, self._handle)

    def replay(self) -> None:
        cuda_driver.replay(self._handle, torch._C._cuda_getCurrentRawStream(self._card))


def _at_end(owner: object, function: Callable[..., None], *arguments: object) -> None:
    weakref.finalize(owner, function, *arguments).atexit = False  # CUDA may be gone by then.
