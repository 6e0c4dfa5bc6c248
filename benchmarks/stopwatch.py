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


class Stopwatch:
    """Times all native code that is loaded once it is `installed`.

    Between kernels it reads the cycle counter in native code. A call back to Python would take
    longer than most that it is to measure.
    """

    def __init__(self) -> None:
        self._seconds, self._laps, self._is_lapping = 0.0, list[float](), False
        self._code, self._stamps = helper_code(_STAMPING), np.zeros(1 << 16, np.int64)
        self._rewind = long_function(self._code.address("rewind"))

    def installed(self) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.object(
            executable, "long_function", lambda x: functools.partial(self._run, long_function(x))
        )

    def outside(self, run: Callable[[], object]) -> tuple[float, float]:
        """The seconds of a run, and those of them that are not in native code."""
        self._seconds, start = 0.0, time.perf_counter()
        run()
        whole = time.perf_counter() - start
        return whole, whole - self._seconds

    def laps(self, run: Callable[[], object]) -> list[float]:
        """The seconds of each kernel, and then of the native code between them."""
        self._seconds, self._laps, self._is_lapping = 0.0, [], True
        run()
        self._is_lapping = False
        return [*self._laps, self._seconds - sum(self._laps)]

    def _run(self, native: Callable[[int], None], address: int) -> None:
        if self._is_lapping:
            return self._run_in_laps(native, address)
        start = time.perf_counter()
        native(address)
        self._seconds += time.perf_counter() - start

    def _run_in_laps(self, native: Callable[[int], None], address: int) -> None:
        observer = ctypes.c_int64.from_address(address + 8 * frame.OBSERVER)
        observer.value, self._stamps[:] = self._code.address("stamp"), 0
        self._rewind(self._stamps.ctypes.data)
        stamp = ctypes.CFUNCTYPE(None)(observer.value)
        start, _, _, _, end = (
            time.perf_counter(),
            stamp(),
            native(address),
            stamp(),
            time.perf_counter(),
        )
        observer.value, cycles = 0, np.diff(np.trim_zeros(self._stamps))
        self._laps += list(cycles[1::2] * (end - start) / cycles.sum())
        self._seconds += end - start
