"""The memory of one running call: its frame and its scratch slots."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweld.ir.dtypes import DType
from opweld.schedule.memory import ALIGNMENT

# From an output's position, shape and dtype to a new row-major array and its address.
Allocate = Callable[[int, tuple[int, ...], DType], tuple[Any, int]]

HUGE_PAGE, _MADV_HUGEPAGE, _LIBC = 2 << 20, 14, ctypes.CDLL(None)


def allocate_array(position: int, shape: tuple[int, ...], dtype: DType) -> tuple[np.ndarray, int]:
    array = np.empty(shape, dtype)
    return array, array.ctypes.data


def view(address: int, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """The memory at an address as an array, which does not keep that memory alive."""
    count = math.prod(shape) * dtype.itemsize
    memory: Any = (ctypes.c_char * count).from_address(address) if count else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)


def prefer_huge_pages(address: int, count: int) -> None:
    """Faulting in a large new result page by page takes longer than computing it."""
    start = -address % HUGE_PAGE
    _LIBC.madvise(ctypes.c_void_p(address + start), ctypes.c_size_t(count - start), _MADV_HUGEPAGE)


def aligned_bytes(count: int, stagger: int = 0) -> np.ndarray:
    """Memory that starts on a cache line.

    Large blocks come at one offset within a page, where they would compete for the same cache
    sets, so each `stagger` starts at another.
    """
    skip = stagger * 5 * ALIGNMENT % 4096 if count >= 4096 else 0
    raw = np.empty(count + skip + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT + skip
    return raw[start : start + count]


class Arena:
    def __init__(self, words: int) -> None:
        self.frame = (ctypes.c_int64 * words)()
        self.address = ctypes.addressof(self.frame)
        self._blocks: dict[int, np.ndarray] = {}
        # The run-time sizes in the frame, and for each phase, those that it was last prepared for.
        self.key: tuple[int, ...] = ()
        self.prepared: dict[object, tuple[Any, Any, Any]] = {}

    def reserve(self, needs: Sequence[tuple[int, int]]) -> None:
        """Makes the slot at each word at least so many bytes long, keeping what it holds."""
        for word, count in needs:
            old = self._blocks.get(word)
            if old is None or len(old) < count:
                new = aligned_bytes(count if old is None else max(count, len(old) * 5 // 4), word)
                if old is not None:
                    new[: len(old)] = old
                self._blocks[word], self.frame[word] = new, new.ctypes.data
