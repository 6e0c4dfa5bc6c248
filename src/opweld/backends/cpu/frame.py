"""The frame: an array of 64-bit words through which Python and native code talk."""

from collections.abc import Hashable

from opweld.ir.scalar import Failure
from opweld.schedule.machine import THREADS

# The addresses of GOMP_parallel and of omp_get_thread_num or 0, the thread count, the first failed
# check's number and details, and the address of a function to call before and after each kernel, or 0.
PARALLEL, THREAD_NUMBER, THREAD_COUNT, FAILED, VALUE, POSITION, BOUND, OBSERVER, HEADER = range(9)


class FrameLayout:
    """Says which word holds each size and each buffer's address, and numbers the checks."""

    def __init__(self) -> None:
        self.words: dict[Hashable, int] = {THREADS.atoms[0]: THREAD_COUNT}
        self.length = HEADER
        self.failures: dict[Failure, int] = {}

    def word(self, key: Hashable, *sharers: Hashable) -> int:
        if key not in self.words:
            self.words.update(dict.fromkeys((key, *sharers), self.length))
            self.length += 1
        return self.words[key]


def read_word(name: str, kind: str, words: str, word: int) -> str:
    """LLVM's text that loads one of `words` into the register `name`."""
    place = f"%{name}.at = getelementptr i64, ptr %{words}, i64 {word}"
    return f"{place}\n  %{name} = load {kind}, ptr %{name}.at"
