"""Runs one phase many times in native code, with some addresses moving on after each time."""

import ctypes
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from opweld.backends.cpu import frame
from opweld.backends.cpu.calling import long_function
from opweld.backends.cpu.jit import helper_code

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
        repeat = long_function(helper_code(_REPEAT).address("repeat"))
        start = time.perf_counter()
        while self.finished < self.count and not failed.value:
            repeat(ctypes.addressof(words))
            self.finished = words[_FINISHED]
            pace = self.finished / (time.perf_counter() - start)
            words[_COUNT] = min(self.count, self.finished + 1 + int(pace * _LONGEST_STRETCH))


_REPEAT = f"""
define void @repeat(ptr %words) {{
entry:
  {frame.read_word("count", "i64", "words", _COUNT)}
  {frame.read_word("frame", "ptr", "words", _FRAME)}
  {frame.read_word("phase", "ptr", "words", _PHASE)}
  %pairs = getelementptr i64, ptr %words, i64 {_PAIRS}
  %failed.at = getelementptr i64, ptr %frame, i64 {frame.FAILED}
  br label %run
run:
  call void %phase(ptr %frame)
  %failed = load i64, ptr %failed.at
  %has_failed = icmp ne i64 %failed, 0
  br i1 %has_failed, label %done, label %each
each:
  %pair = phi ptr [%pairs, %run], [%next, %move]
  %word = load i64, ptr %pair
  %is_end = icmp slt i64 %word, 0
  br i1 %is_end, label %moved, label %move
move:
  %step.at = getelementptr i64, ptr %pair, i64 1
  %step = load i64, ptr %step.at
  %address.at = getelementptr i64, ptr %frame, i64 %word
  %address = load i64, ptr %address.at
  %further = add i64 %address, %step
  store i64 %further, ptr %address.at
  %next = getelementptr i64, ptr %pair, i64 2
  br label %each
moved:
  {frame.read_word("before", "i64", "words", _FINISHED)}
  %finished = add i64 %before, 1
  store i64 %finished, ptr %before.at
  %has_more = icmp slt i64 %finished, %count
  br i1 %has_more, label %run, label %done
done:
  ret void
}}
"""
