"""The small things that pass between host and device: one copy each way for a whole step."""

import ctypes
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.expressions import STATUS_WORDS
from opweld.backends.gpu.toolchain import ALIGNMENT
from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Failure

_STATUS = struct.Struct(f"{STATUS_WORDS}q")


class Mailbox:
    """The status words, the `counts` that give sizes, then the inputs that stay on the host.

    Those are seeds, hyperparameters, and an optimizer's step counts, all of fixed sizes. They go by
    their positions. Each call has `size` bytes of its own on the device, at some `address`.
    """

    def __init__(
        self,
        device: Device,
        inputs: Mapping[int, Buffer],
        written: Collection[int],
        failures: Sequence[Failure],
        counts: Collection[Buffer],
    ) -> None:
        self._device, self._failures, self._counts = device, failures, counts
        self.size = _STATUS.size if inputs or failures or counts else 0
        self.offsets: dict[Buffer, int] = {}
        for buffer in (*counts, *inputs.values()):
            self.offsets[buffer] = self.size
            self.size += -(-sizes.evaluate(buffer.bytes, {}) // ALIGNMENT) * ALIGNMENT
        self._spans = [(at, self.offsets[x], sizes.estimate(x.bytes)) for at, x in inputs.items()]
        self._returning = [span for span in self._spans if span[0] in written]
        self._content = ctypes.c_char * self.size

    def send(self, address: int, inputs: Sequence[int]) -> None:
        """Also clears the status."""
        if self.size:
            start = ctypes.addressof(content := self._content())
            for position, offset, count in self._spans:
                ctypes.memmove(start + offset, inputs[position], count)
            self._device.copy(address, start, len(content))

    def receive(self, address: int, inputs: Sequence[int] = ()) -> None:
        """Raises if a check has failed, and otherwise brings the `inputs` that were written home."""
        returning = self._returning if inputs else ()
        if returning or self._failures:
            start = ctypes.addressof(content := self._fetch(address))
            for position, offset, count in returning:
                ctypes.memmove(inputs[position], start + offset, count)
            del content

    def counts(self, address: int) -> dict[Buffer, int]:
        """Raises if a check has failed."""
        if not self._counts and not self._failures:
            return {}
        content = self._fetch(address)
        return {x: np.frombuffer(content, x.dtype, 1, self.offsets[x]).item() for x in self._counts}

    def _fetch(self, address: int) -> Any:
        content = self._content()
        self._device.copy(ctypes.addressof(content), address, self.size)
        self._device.wait()
        number, *details = _STATUS.unpack_from(content)
        if number:
            raise self._failures[number - 1].exception(*details)
        return content
