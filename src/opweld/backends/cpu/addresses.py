"""Arrays and the addresses that native code knows them by."""

import ctypes
import math
from typing import Any

import numpy as np

from opweld.ir.dtypes import DType
from opweld.schedule.machine import ALIGNMENT

PAGE, STAGGER = 4096, 5 * ALIGNMENT
HUGE_PAGE = 2 << 20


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


def aligned_bytes(count: int, stagger: int = 0) -> np.ndarray:
    """Memory that starts on a cache line.

    Large blocks come at one offset within a page, where they would compete for the same cache
    sets, so each `stagger` starts at another.
    """
    skip = stagger * STAGGER % PAGE if count >= PAGE else 0
    raw = np.empty(count + skip + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT + skip
    return raw[start : start + count]
