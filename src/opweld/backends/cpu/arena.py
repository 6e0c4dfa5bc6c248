"""The scratch memory of a running call. Between calls it waits for the next one, of any model."""

import contextlib
import weakref
from array import array

import numpy as np

from opweld.backends.cpu.addresses import aligned_bytes
from opweld.backends.cpu.calling import ASKED, OBJECT, ask, words_at
from opweld.backends.cpu.native import WORD, Word, native

# A smaller block is kept whatever the calls need.
_SMALL_BYTES = 8 << 20
# A block shrinks after this many calls in a row have needed under half of it.
_PATIENCE = 4
# If its size is needed again within this many calls, that was too early.
_SOON = 64

# An arena's words. `_BUSY_AT` is the last call that needed half of the block.
_OTHER, _IS_TAKEN, _BLOCK, _SIZE, _FIRST, _PEAK, _CALLS, _BUSY_AT, _LENGTH = range(ASKED + 1, 11)
# A part's words, which its taker provides. Parts are linked in the order of their starts.
_NEXT, _START, _COUNT, PART_WORDS = range(4)


class Arena:
    """Hands out parts of one block. What does not fit gets memory of its own until it is freed.

    Native code does that. It asks Python only when memory has to be allocated or freed.
    """

    def __init__(self) -> None:
        self.words = array("q", [0] * _LENGTH)
        self.words[OBJECT], self.address = id(self), self.words.buffer_info()[0]
        self._resize(0)
        self._extra: dict[int, np.ndarray] = {}
        # The most that any call has needed since the last busy one, and which that was.
        self._recent = 0, 0
        # The size that was last given up, the last call that needed it, and the calls to wait.
        self._dropped, self._patience = (0, 0), (0, _PATIENCE)

    def make_room(self) -> int:
        """The address for a part that ends outside the block."""
        part = words_at(address := self.words[ASKED], PART_WORDS)
        if self.words[_FIRST] == address and not part[_NEXT]:
            self._grow(part[_COUNT])
            return self.words[_BLOCK]
        self._extra[address] = block = aligned_bytes(part[_COUNT])
        return block.ctypes.data

    def free_room(self) -> None:
        del self._extra[self.words[ASKED]]

    def fit(self) -> None:
        """Fits the block to what calls need. The call has had its effects, so this cannot fail."""
        peak, now, busy_at = (self.words[at] for at in (ASKED, _SIZE, _BUSY_AT))
        self._extra.clear()
        self._recent = max(peak, self._recent[0] if self._recent[1] == busy_at else 0), busy_at
        size, patience = self._patience
        with contextlib.suppress(MemoryError):
            if peak > now:
                self._grow(peak)
                self.words[_BUSY_AT] = self.words[_CALLS]
            elif self.words[_CALLS] - busy_at >= (patience if now <= 2 * size else _PATIENCE):
                self._dropped = now, busy_at
                self._resize(self._recent[0])

    def _grow(self, count: int) -> None:
        (size, needed_at), calls = self._dropped, self.words[_CALLS]
        if size <= 2 * count <= 4 * size and calls - needed_at <= _SOON:
            self._patience = size, 2 * (calls - needed_at)
        self._resize(max(count, self.words[_SIZE] * 5 // 4))

    def _resize(self, count: int) -> None:
        # The old block goes first, and if there is no room for the new one, none is left.
        self.words[_SIZE] = 0
        self._block: np.ndarray | None = None
        self._block = block = aligned_bytes(count)
        self.words[_BLOCK] = block.ctypes.data
        self.words[_SIZE] = count


class Arenas:
    """One for each call that has run at the same time as others.

    Every executable holds them, so their memory goes with the last executable.
    """

    def __init__(self) -> None:
        self.words, self._all = array("q", [id(self), 0, 0]), list[Arena]()
        self.address = self.words.buffer_info()[0]

    def add(self) -> int:
        self._all.append(arena := Arena())
        return arena.address


_shared: weakref.WeakValueDictionary[None, Arenas] = weakref.WeakValueDictionary()
_ADD, _MAKE_ROOM, _FREE_ROOM, _FIT = map(
    id, (Arenas.add, Arena.make_room, Arena.free_room, Arena.fit)
)


def shared_arenas() -> Arenas:
    return _shared.get(None) or _shared.setdefault(None, Arenas())


@native
def begin_call(arenas: Word) -> Word:
    """An arena that no call is using, or -1 with an exception. So do the others here fail."""
    arena = arenas[_OTHER]
    while arena and arena[_IS_TAKEN]:
        arena = arena[_OTHER]
    if not arena:
        if (arena := ask(arenas, _ADD, 0)) < 0:
            return -1
        last = arenas
        while last[_OTHER]:
            last = last[_OTHER]
        last[_OTHER] = arena
    arena[_IS_TAKEN] = 1
    return arena


@native
def take(arena: Word, part: Word, count: Word) -> Word:
    """The address of `count` bytes, which must be a multiple of the alignment."""
    start, before = 0, arena + WORD * _FIRST
    while (after := before[_NEXT]) and count > after[_START] - start:
        start, before = after[_START] + after[_COUNT], after
    part[_NEXT], part[_START], part[_COUNT], before[_NEXT] = after, start, count, part
    if count <= arena[_SIZE] - start:
        address = arena[_BLOCK] + start
    elif (address := ask(arena, _MAKE_ROOM, part)) < 0:
        return -1
    arena[_PEAK] = max(arena[_PEAK], start + count)
    return address


@native
def give_back(arena: Word, part: Word) -> Word:
    before = arena + WORD * _FIRST
    while before[_NEXT] != part:
        before = before[_NEXT]
    before[_NEXT] = part[_NEXT]
    return part[_START] + part[_COUNT] > arena[_SIZE] and ask(arena, _FREE_ROOM, part)


@native
def end_call(arena: Word) -> Word:
    """Frees all parts, and gives the bytes that the call needed."""
    peak, arena[_PEAK], arena[_FIRST] = arena[_PEAK], 0, 0
    arena[_CALLS] += 1
    if peak <= arena[_SIZE] and (2 * peak >= arena[_SIZE] or arena[_SIZE] <= _SMALL_BYTES):
        arena[_BUSY_AT] = arena[_CALLS]
    elif ask(arena, _FIT, peak) < 0:
        peak = -1
    arena[_IS_TAKEN] = 0
    return peak
