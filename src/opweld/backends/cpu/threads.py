"""The threads that kernels run on. A second pool beside PyTorch's would fight it."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

from threadpoolctl import ThreadpoolController

from opweld.backends.cpu import pools
from opweld.backends.cpu.calling import short_function
from opweld.backends.cpu.jit import helper_code
from opweld.process.forks import at_fork
from opweld.process.quota import cpu_quota

COUNT_VARIABLE = "OMP_NUM_THREADS"
# What each system has without PyTorch.
_SYSTEM_POOLS = {
    "darwin": ("Grand Central Dispatch", "libSystem.dylib", pools.DISPATCH),
    "win32": ("Windows thread pool", "kernel32", pools.WINDOWS),
}


@dataclass
class Team:
    """`parallel` is the address of a function like GOMP_parallel.

    `number` is that of a function which gives a thread the same number at each start, or 0.
    """

    name: str
    parallel: int
    size: Callable[[], int]
    number: int = 0


@functools.cache
def team() -> Team:
    """The OpenMP runtime in this process, PyTorch's first, else the system's threads."""
    found = _find_team()
    most = 1 if _forked else None if os.environ.get(COUNT_VARIABLE) else cpu_quota()
    if most:
        wanted = found.size
        found.size = lambda: min(wanted(), most)
    return found


def _find_team() -> Team:
    loaded = [info["filepath"] for info in ThreadpoolController().select(user_api="openmp").info()]
    path = max(loaded, key=lambda path: "torch" in path, default="libgomp.so.1")
    with contextlib.suppress(OSError):
        library = ctypes.PyDLL(path)
        if hasattr(library, "GOMP_parallel"):
            start, number = (
                pools.address_of(library, name) for name in ("GOMP_parallel", "omp_get_thread_num")
            )
            return Team("OpenMP", start, _openmp_size(library), number=number)
        if hasattr(library, "__kmpc_fork_call"):
            return on_pool("OpenMP", library, pools.INTEL_OPENMP, _openmp_size(library))
    if sys.platform not in _SYSTEM_POOLS:
        return Team("no OpenMP library", 0, lambda: 1)
    name, path, pool = _SYSTEM_POOLS[sys.platform]
    given = os.environ.get(COUNT_VARIABLE, "").partition(",")[0].strip()
    count = (int(given) if given.isdecimal() else os.cpu_count()) or 1
    return on_pool(name, ctypes.CDLL(path), pool, lambda: count)


def _openmp_size(library: object) -> Callable[[], int]:
    return short_function(pools.address_of(library, "omp_get_max_threads"), keeps=library)


def on_pool(name: str, library: object, pool: pools.Pool, size: Callable[[], int]) -> Team:
    return Team(name, helper_code(pool.bound_to(library)).address("parallel"), size)


def _after_fork() -> None:
    """The parent's workers do not exist in the child, so a team of two would wait forever."""
    global _forked
    _forked = True
    team.cache_clear()


_forked = False
at_fork(after_in_child=_after_fork)
