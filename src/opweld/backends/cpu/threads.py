"""The OpenMP runtime that kernels run on. A second pool beside PyTorch's would fight it."""

import ctypes
import ctypes.util
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

from threadpoolctl import ThreadpoolController


@dataclass
class Team:
    """`parallel` is the address of GOMP_parallel, which LLVM's runtime has too."""

    parallel: int
    size: Callable[[], int]


@functools.cache
def team() -> Team:
    """The runtime in this process, PyTorch's first, else the system's, else one thread."""
    loaded = [info["filepath"] for info in ThreadpoolController().select(user_api="openmp").info()]
    path = max(loaded, key=lambda path: "torch" in path, default=None)
    path = path or ctypes.util.find_library("gomp")
    library = ctypes.PyDLL(path) if path else None
    if library is None or not hasattr(library, "GOMP_parallel"):
        return Team(0, _one)
    address = ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
    return Team(address, _one if _forked else library.omp_get_max_threads)


def _one() -> int:
    return 1


def _after_fork() -> None:
    """The parent's workers do not exist in the child, so a team of two would wait forever."""
    global _forked
    _forked = True
    team.cache_clear()


_forked = False
os.register_at_fork(after_in_child=_after_fork)
