"""Times native code apart from Python, and each of its kernels."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from opweld.backends.cpu import executable, frame
from opweld.backends.cpu.calling import long_function
from opweld.backends.cpu.jit import helper_code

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
        self._total, self._laps = ctypes.c_int64(), list[float]()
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
        return mock.patch.object(executable, "long_function", self._timed)

    def lapping(self) -> contextlib.AbstractContextManager[Any]:
        """Code that is loaded inside can be timed by `laps`."""
        return mock.patch.object(
            executable, "long_function", lambda x: functools.partial(self._lap, self._timed(x))
        )

    def outside(self, run: Callable[[], object]) -> tuple[float, float]:
        """The seconds of a run, and those of them that are not in native code."""
        self._total.value, start = 0, time.perf_counter()
        run()
        whole = time.perf_counter() - start
        return whole, whole - self._total.value * self._seconds_per_cycle

    def laps(self, run: Callable[[], object]) -> list[float]:
        """The seconds of each kernel, and then of the native code between them."""
        self._total.value, self._laps = 0, []
        run()
        return [*self._laps, self._total.value * self._seconds_per_cycle - sum(self._laps)]

    def _timed(self, phase: int) -> Callable[[int], object]:
        text = _TIMED.format(phase=phase, total=ctypes.addressof(self._total))
        return long_function(helper_code(text).address("timed"))

    def _lap(self, native: Callable[[int], object], address: int) -> None:
        observer = ctypes.c_int64.from_address(address + 8 * frame.OBSERVER)
        observer.value, self._stamps[:] = self._code.address("stamp"), 0
        self._rewind(self._stamps.ctypes.data)
        native(address)
        observer.value, cycles = 0, np.diff(np.trim_zeros(self._stamps))
        self._laps += list(cycles[::2] * self._seconds_per_cycle)
