"""Finds out whether a very short run is quicker on one thread.

Between chiplets or sockets a cache line takes five times as long to change cores, and a virtual
machine's cores move. So only the clock can tell. The bits are the same either way.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

# A run that takes more seconds than this on all threads gains from them on any machine.
LONGEST = 300e-6
# A trial times so many runs each way, of which the first has to fetch its data from other cores.
TIMED = 4
# The runs before the first trial, and between two trials that find the ways equally quick.
FIRST, PAUSE = 16, 256
# On one thread, so many runs may pass before the clock can show that their work has grown.
_MOST_ALONE = 15


class Pace:
    """`is_alone` says how the next run goes. Once it `is_settled`, no run need be timed."""

    def __init__(self) -> None:
        self.is_alone, self.is_settled, self._waiting = False, False, FIRST
        self._seconds: list[float] = []

    def run(self, native: Callable[[Any], Any], argument: Any) -> Any:
        start = perf_counter()
        result = native(argument)
        seconds = perf_counter() - start
        if not self._waiting:
            self._try(seconds)
        elif self.is_alone and seconds > 4 * LONGEST:
            self.is_alone = False  # Another side of a branch may have far more work.
        else:
            self._waiting -= 1
        return result

    def skip(self) -> int:
        """How many runs may now go the same way without being timed."""
        count = min(self._waiting, _MOST_ALONE) if self.is_alone else self._waiting
        self._waiting -= count
        return count

    def _try(self, seconds: float) -> None:
        self._seconds.append(seconds)
        usual, other = min(self._seconds[:TIMED]), min(self._seconds[TIMED:], default=0)
        if len(self._seconds) == TIMED:
            if self.is_alone or usual < LONGEST:
                self.is_alone = not self.is_alone
            else:
                self.is_settled = usual > 8 * LONGEST
                self._pause(16)
        elif len(self._seconds) == 2 * TIMED:
            if other >= usual:
                self.is_alone = not self.is_alone
            # The more a trial loses, the longer until the next.
            self._pause(max(1, other / max(usual, 1e-9)))

    def _pause(self, times: float) -> None:
        self._seconds, self._waiting = [], int(PAUSE * min(times, 64))
