"""Runs one phase many times in native code, with some addresses moving on after each time."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opweld.backends.cpu import frame
from opweld.backends.cpu.jit import CodeGenerator, NativeCode
from opweld.backends.cpu.target import Target

# After this many nanoseconds, Python gets a turn between two runs to handle its signals.
_LONGEST_STRETCH = 100_000_000
_CLOCK = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0
# The words of the native function's argument. Pairs of a word of the frame and its step follow.
_FINISHED, _COUNT, _FRAME, _PHASE, _GET_TIME, _STRETCH, _PAIRS = range(7)


@dataclass
class Series:
    """`count` runs, of which `finished` have succeeded.

    From one to the next, an input or a result lies so many bytes further as its position has here.
    """

    count: int
    input_steps: Mapping[int, int]
    result_steps: dict[int, int] = field(default_factory=dict)
    finished: int = 0

    def run(
        self, target: Target, phase: Callable[[int], None], steps: Mapping[int, int], address: int
    ) -> None:
        """Stops at the first run that fails. `steps` go by the words of the frame at `address`."""
        code = ctypes.cast(phase, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        pairs = (number for pair in steps.items() for number in pair)
        numbers = 0, self.count, address, code, _CLOCK, _LONGEST_STRETCH, *pairs, -1
        words = (ctypes.c_int64 * len(numbers))(*numbers)
        failed = ctypes.c_int64.from_address(address + 8 * frame.FAILED)
        _, repeat = _native(target)
        while self.finished < self.count and not failed.value:
            repeat(ctypes.addressof(words))
            self.finished = words[_FINISHED]


@functools.cache
def _native(target: Target) -> tuple[NativeCode, Callable[[int], None]]:
    with contextlib.closing(CodeGenerator(target)) as generator:
        generator.start(_REPEAT)
        code = NativeCode(generator.finish(), target)
    return code, code.function("repeat")


def _read(name: str, kind: str, word: int) -> str:
    place = f"%{name}.at = getelementptr i64, ptr %words, i64 {word}"
    return f"{place}\n  %{name} = load {kind}, ptr %{name}.at"


_REPEAT = f"""
define internal i64 @now(ptr %clock) {{
  %time = alloca [2 x i64]
  call i32 %clock(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %seconds = load i64, ptr %time
  %rest.at = getelementptr i64, ptr %time, i64 1
  %rest = load i64, ptr %rest.at
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %rest
  ret i64 %nanoseconds
}}

define void @repeat(ptr %words) {{
entry:
  {_read("count", "i64", _COUNT)}
  {_read("frame", "ptr", _FRAME)}
  {_read("phase", "ptr", _PHASE)}
  {_read("clock", "ptr", _GET_TIME)}
  {_read("stretch", "i64", _STRETCH)}
  %pairs = getelementptr i64, ptr %words, i64 {_PAIRS}
  %failed.at = getelementptr i64, ptr %frame, i64 {frame.FAILED}
  %start = call i64 @now(ptr %clock)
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
  {_read("before", "i64", _FINISHED)}
  %finished = add i64 %before, 1
  store i64 %finished, ptr %before.at
  %now = call i64 @now(ptr %clock)
  %elapsed = sub i64 %now, %start
  %has_more = icmp slt i64 %finished, %count
  %has_time = icmp slt i64 %elapsed, %stretch
  %goes_on = and i1 %has_more, %has_time
  br i1 %goes_on, label %run, label %done
done:
  ret void
}}
"""
