"""The small things that pass between host and device: one copy each way for a whole step."""

import ctypes
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from opweld.backends.gpu.devices import Device, torch_dtype
from opweld.backends.gpu.expressions import STATUS_WORDS
from opweld.backends.gpu.toolchain import ALIGNMENT
from opweld.ir import sizes
from opweld.ir.dtypes import INT64, UINT8
from opweld.ir.scalar import Buffer, Failure
from opweld.ir.sizes import Atom


class Mailbox:
    """The status words, the `counts` that give sizes, then the inputs that stay on the host.

    Those are seeds, hyperparameters, and an optimizer's step counts. They go by their positions.
    """

    def __init__(
        self,
        device: Device,
        inputs: Mapping[int, Buffer],
        known: Mapping[Atom, int],
        failures: Sequence[Failure],
        counts: Sequence[Buffer],
    ) -> None:
        self._failures, self._spans = failures, {}
        header = STATUS_WORDS * INT64.itemsize if inputs or failures or counts else 0
        self._counts = {x: header + at * ALIGNMENT for at, x in enumerate(counts)}
        end = header + len(counts) * ALIGNMENT
        for position, buffer in inputs.items():
            count = sizes.evaluate(buffer.bytes, known)
            self._spans[position] = end, count
            end += -(-count // ALIGNMENT) * ALIGNMENT
        self._outgoing, self._incoming = np.zeros((2, end), UINT8)
        self._sent, self._fetched = self._outgoing.ctypes.data, self._incoming.ctypes.data
        self._device, self._memory = device, device.empty(end, UINT8)
        self.status = self._memory[:header].view(torch.int64)
        spans = {inputs[at]: span for at, span in self._spans.items()}
        spans |= {x: (start, x.dtype.itemsize) for x, start in self._counts.items()}
        self.tensors: dict[Buffer, Tensor] = {
            x: self._memory[start : start + count].view(torch_dtype(x.dtype))
            for x, (start, count) in spans.items()
        }

    def send(self, addresses: Sequence[int]) -> None:
        """Also clears the status."""
        for position, (start, count) in self._spans.items():
            ctypes.memmove(self._sent + start, addresses[position], count)
        if len(self._outgoing):
            self._device.copy(self._memory.data_ptr(), self._sent, len(self._outgoing))

    def receive(self, addresses: Sequence[int] = (), written: Collection[int] = ()) -> None:
        """Raises if a check has failed, and otherwise brings the `written` inputs home."""
        returning = [position for position in self._spans if position in written]
        if returning or self._failures:
            self._fetch()
            for position in returning:
                start, count = self._spans[position]
                ctypes.memmove(addresses[position], self._fetched + start, count)

    def counts(self) -> dict[Buffer, int]:
        """Raises if a check has failed."""
        if not self._counts and not self._failures:
            return {}
        content = self._fetch()
        return {
            x: content.view(x.dtype).item(at // x.dtype.itemsize) for x, at in self._counts.items()
        }

    def _fetch(self) -> np.ndarray:
        content = self._incoming
        self._device.copy(self._fetched, self._memory.data_ptr(), len(content))
        self._device.wait()
        number, *details = content.view(INT64)[:STATUS_WORDS].tolist()
        if number:
            raise self._failures[number - 1].exception(*details)
        return content
