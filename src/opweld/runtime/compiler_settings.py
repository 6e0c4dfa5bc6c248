"""The state of the process while it traces or compiles."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

from opweld.backends.cpu.jit import LLVM_LOCK
from opweld.process.forks import wait_at_forks
from opweld.process.progress import shown_if_slow

_compiling = threading.RLock()
wait_at_forks(LLVM_LOCK)
wait_at_forks(_compiling)


@contextlib.contextmanager
def compiler_settings() -> Iterator[None]:
    """One thread at a time traces or compiles, with a deeper stack and fewer collections.

    Passes recurse over expressions, whose depth is bounded but can pass Python's default. They also
    make many small objects, and collecting those each time would walk all of PyTorch's.
    Threads take short turns, since those that run LLVM wait for one between any two of its calls.
    """
    with _compiling, shown_if_slow():
        limit, thresholds = sys.getrecursionlimit(), gc.get_threshold()
        sys.setrecursionlimit(limit + 6000)
        gc.set_threshold(2_000_000, 1000)
        turn = sys.getswitchinterval()
        sys.setswitchinterval(min(turn, 0.0005))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            sys.setswitchinterval(turn)
            # A collection is due. Taking two generations at once walks the survivors only once.
            if gc.isenabled() and gc.get_count()[0] > thresholds[0] > 0:
                gc.collect(1)
            gc.set_threshold(*thresholds)
