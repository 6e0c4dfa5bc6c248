"""Runs one phase many times in native code, with some addresses moving on after each time."""

import ctypes
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from opweld.backends.cpu import frame
from opweld.backends.cpu.calling import long_function
from opweld.backends.cpu.native import WORD, Word, native

# After about this many seconds, Python gets a turn between two runs to handle its signals.
_LONGEST_STRETCH = 0.1
# The words of the native function's argument. Pairs of a word of the frame and its step follow.
_FINISHED, _COUNT, _FRAME, _PHASE, _PAIRS = range(5)


@dataclass
class Series:
    """`count` runs, of which `finished` have succeeded.

    From one to the next, an input or a result lies so many bytes further as its position has here.
    """

    count: int
    input_steps: Mapping[int, int]
    result_steps: dict[int, int] = field(default_factory=dict)
    finished: int = 0

    def run(self, phase: int, steps: Mapping[int, int], address: int) -> None:
        """Calls the code at `phase`, until a run fails. `steps` go by the words of the frame at `address`."""
        pairs = (number for pair in steps.items() for number in pair)
        numbers = 0, 1, address, phase, *pairs, -1
        words = (ctypes.c_int64 * len(numbers))(*numbers)
        failed = ctypes.c_int64.from_address(address + 8 * frame.FAILED)
        repeat = long_function(_repeat.address)
        start = time.perf_counter()
        while self.finished < self.count and not failed.value:
            repeat(ctypes.addressof(words))
            self.finished = words[_FINISHED]
            pace = self.finished / (time.perf_counter() - start)
            words[_COUNT] = min(self.count, self.finished + 1 + int(pace * _LONGEST_STRETCH))


@native
def _repeat(words: Word) -> None:
    own = words[_FRAME]
    while words[_FINISHED] < words[_COUNT]:
        words[_PHASE](own)
        if own[frame.FAILED]:
            return
        pair = words + WORD * _PAIRS
        while pair[0] >= 0:
            own[pair[0]] += pair[1]
            pair += 2 * WORD
        words[_FINISHED] += 1
