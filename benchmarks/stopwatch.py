"""Times the phases of a call apart from the rest of it, and each of its kernels."""

import contextlib
import ctypes
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from opweld.backends.cpu import executable, frame
from opweld.backends.cpu.calling import long_function
from opweld.backends.cpu.jit import NativeCode, helper_code

_STAMPING = """
@next = global ptr null
declare i64 @llvm.readcyclecounter()

define void @rewind(ptr %stamps) {
  store ptr %stamps, ptr @next
  ret void
}

define void @stamp() {
  %now = call i64 @llvm.readcyclecounter()
  %at = load ptr, ptr @next
  store i64 %now, ptr %at
  %after = getelementptr i64, ptr %at, i64 1
  store ptr %after, ptr @next
  ret void
}
"""

# It adds the cycles of a phase to a total.
_TIMED = """
declare i64 @llvm.readcyclecounter()

define void @timed(ptr %frame) {{
  %observer = getelementptr i64, ptr %frame, i64 {word}
  store i64 {observer}, ptr %observer
  %start = call i64 @llvm.readcyclecounter()
  call void inttoptr (i64 {phase} to ptr)(ptr %frame)
  %end = call i64 @llvm.readcyclecounter()
  %cycles = sub i64 %end, %start
  atomicrmw add ptr inttoptr (i64 {total} to ptr), i64 %cycles monotonic
  ret void
}}
"""


class Stopwatch:
    """Reads the cycle counter in native code. A call back to Python would take longer than most
    that it is to measure."""

    def __init__(self) -> None:
        self._code, self._stamps = helper_code(_STAMPING), np.zeros(1 << 16, np.int64)
        self._rewind = long_function(self._code.address("rewind"))
        self._stamp = long_function(self._code.address("stamp"))
        self._total = ctypes.c_int64()
        self._rewind(self._stamps.ctypes.data)
        start, _, _, _, end = (
            time.perf_counter(),
            self._stamp(0),
            time.sleep(0.5),
            self._stamp(0),
            time.perf_counter(),
        )
        self._seconds_per_cycle = (end - start) / (self._stamps[1] - self._stamps[0])

    def installed(self) -> contextlib.AbstractContextManager[Any]:
        """Code that is loaded inside can be timed by `outside`."""
        return self._timing(0)

    def lapping(self) -> contextlib.AbstractContextManager[Any]:
        """Code that is loaded inside can be timed by `laps`."""
        return self._timing(self._code.address("stamp"))

    def outside(self, run: Callable[[], object]) -> tuple[float, float]:
        """The seconds of a run, and those of them that are in no phase."""
        self._total.value, start = 0, time.perf_counter()
        run()
        whole = time.perf_counter() - start
        return whole, whole - self._total.value * self._seconds_per_cycle

    def laps(self, run: Callable[[], object]) -> list[float]:
        """The seconds of each kernel, and then of the native code between them."""
        self._total.value, self._stamps[:] = 0, 0
        self._rewind(self._stamps.ctypes.data)
        run()
        laps = np.diff(np.trim_zeros(self._stamps))[::2]
        return [x * self._seconds_per_cycle for x in (*laps, self._total.value - laps.sum())]

    def _timing(self, observer: int) -> contextlib.AbstractContextManager[Any]:
        known = {
            "word": frame.OBSERVER,
            "observer": observer,
            "total": ctypes.addressof(self._total),
        }

        class TimedCode(NativeCode):
            def address(self, name: str) -> int:
                text = _TIMED.format(phase=super().address(name), **known)
                return helper_code(text).address("timed")

        return mock.patch.object(executable, "NativeCode", TimedCode)
