"""The read-only data of an object file."""

import hashlib

import numpy as np

from opweld.errors import InternalError, Unsupported
from opweld.schedule.machine import ALIGNMENT
from opweld.tools.export.routine import byte_array

# Code reaches its data through 32-bit offsets.
MAX_BYTES = 2_000_000_000
_MARK = hashlib.sha512(b"Here begin the weights.").digest()


class Weights:
    """LLVM is slow on long constants. So it gets a mark and zeros, which `fill` then overwrites."""

    DECLARATION = "@weights = external dso_local constant i8"

    def __init__(self) -> None:
        self._starts: dict[bytes, int] = {}
        self.length = len(_MARK)

    def place(self, array: np.ndarray) -> str:
        """The address of a copy of `array`. Equal arrays share one."""
        require_room(self.length + array.nbytes)
        if (content := array.tobytes()) not in self._starts:
            self._starts[content] = self.length
            self.length += (len(content) // ALIGNMENT + 1) * ALIGNMENT
        return f"ptr getelementptr (i8, ptr @weights, i64 {self._starts[content]})"

    def definition(self) -> str:
        zeros = f"[{self.length - len(_MARK)} x i8]"
        value = f"<{{{byte_array(_MARK)}, {zeros} zeroinitializer}}>"
        return f"@weights = constant <{{[{len(_MARK)} x i8], {zeros}}}> {value}, align {ALIGNMENT}"

    def fill(self, code: bytes) -> bytearray:
        if code.count(_MARK) != 1:
            raise InternalError("the object file has no one place for the weights")
        filled, first = bytearray(code), code.index(_MARK)
        for content, start in self._starts.items():
            filled[first + start : first + start + len(content)] = content
        return filled


def require_room(count: int) -> None:
    if count > MAX_BYTES:
        raise Unsupported(
            f"an object file holds at most {MAX_BYTES:,} bytes of weights, and this model has more"
        )
