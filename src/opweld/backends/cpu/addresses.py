"""Arrays and the addresses that native code knows them by."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld.backends.cpu.calling import short_function
from opweld.backends.cpu.pools import address_of
from opweld.ir.dtypes import DType
from opweld.schedule.machine import ALIGNMENT

PAGE, STAGGER = 4096, 5 * ALIGNMENT
HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14
_LINUX = ctypes.CDLL(None) if sys.platform == "linux" else None


def allocate_array(position: int, shape: tuple[int, ...], dtype: DType) -> tuple[np.ndarray, int]:
    """A large one starts on a cache line, which stores past the caches need."""
    count = math.prod(shape) * dtype.itemsize
    is_large = count >= HUGE_PAGE
    array = aligned_bytes(count).view(dtype).reshape(shape) if is_large else np.empty(shape, dtype)
    return array, array.ctypes.data


def view(address: int, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """The memory at an address as an array, which does not keep that memory alive."""
    count = math.prod(shape) * dtype.itemsize
    memory: Any = (ctypes.c_char * count).from_address(address) if count else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)


def prefer_huge_pages(address: int, count: int) -> None:
    """Faulting in a large new result page by page takes longer than computing it."""
    if _LINUX:
        start = -address % HUGE_PAGE
        _advise()(address + start, count - start, _MADV_HUGEPAGE)


@functools.cache
def _advise() -> Callable[[int, int, int], int]:
    return short_function(address_of(_LINUX, "madvise"))


def aligned_bytes(count: int, stagger: int = 0) -> np.ndarray:
    """Memory that starts on a cache line.

    Large blocks come at one offset within a page, where they would compete for the same cache
    sets, so each `stagger` starts at another.
    """
    skip = stagger * STAGGER % PAGE if count >= PAGE else 0
    raw = np.empty(count + skip + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT + skip
    return raw[start : start + count]
