"""The scratch memory of a running call. Between calls it waits for the next one, of any model."""

import bisect
import weakref

import numpy as np

from opweld.backends.cpu.addresses import aligned_bytes

# A smaller block is kept whatever the calls need.
_SMALL_BYTES = 8 << 20
# A block shrinks after this many calls in a row have needed under half of it.
_PATIENCE = 4
# If its size is needed again within this many calls, that was too early.
_SOON = 64


class Arena:
    """Hands out parts of one block. What does not fit gets memory of its own until the call ends."""

    def __init__(self) -> None:
        self._resize(0)
        self._taken: list[tuple[int, int, int]] = []  # each part's start, end and address
        self._extra: dict[int, np.ndarray] = {}
        self._peak = self._calls = 0
        # The last call that needed half of the block, and the most that any has needed since.
        self._busy_at = self._recent = 0
        # The size that was last given up, the last call that needed it, and the calls to wait.
        self._dropped, self._patience = (0, 0), (0, _PATIENCE)

    def take(self, count: int) -> int:
        """The address of `count` bytes, which must be a multiple of the alignment."""
        start = 0
        for other, end, _ in self._taken:
            if start + count <= other:
                break
            start = end
        end = start + count
        if end > self._size and not self._taken:
            self._grow(end)
        address = self._address + start
        if end > self._size:
            block = aligned_bytes(count)
            self._extra[address := block.ctypes.data] = block
        bisect.insort(self._taken, (start, end, address))
        self._peak = max(self._peak, end)
        return address

    def give_back(self, address: int) -> None:
        self._taken = [part for part in self._taken if part[2] != address]
        self._extra.pop(address, None)

    def end_call(self) -> int:
        """Frees all parts, fits the block to what calls need, and gives what this one needed."""
        peak, self._peak, self._taken = self._peak, 0, []
        self._calls += 1
        self._extra.clear()
        if peak > self._size:
            self._grow(peak)
        if 2 * peak >= self._size or self._size <= _SMALL_BYTES:
            self._busy_at, self._recent = self._calls, 0
            return peak
        self._recent, (size, patience) = max(self._recent, peak), self._patience
        if self._calls - self._busy_at >= (patience if self._size <= 2 * size else _PATIENCE):
            self._dropped = self._size, self._busy_at
            self._resize(self._recent)
        return peak

    def _grow(self, count: int) -> None:
        size, needed_at = self._dropped
        if size <= 2 * count <= 4 * size and self._calls - needed_at <= _SOON:
            self._patience = size, 2 * (self._calls - needed_at)
        self._resize(max(count, self._size * 5 // 4))

    def _resize(self, count: int) -> None:
        # The old block goes first, and if there is no room for the new one, none is left.
        self._block: np.ndarray | None = None
        self._size = 0
        self._block = block = aligned_bytes(count)
        self._address, self._size = block.ctypes.data, count


class IdleArenas(list[Arena]):
    """Every executable holds this list, so its memory goes with the last of them."""


_shared: weakref.WeakValueDictionary[None, IdleArenas] = weakref.WeakValueDictionary()


def idle_arenas() -> IdleArenas:
    return _shared.setdefault(None, IdleArenas())
