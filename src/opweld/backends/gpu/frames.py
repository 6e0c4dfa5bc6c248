"""What one running call has: addresses, run-time sizes, and its line to the host."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.mailbox import Mailbox
from opweld.ir import sizes
from opweld.ir.dtypes import UINT8
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Atom, Size
from opweld.schedule.memory import capacity

# The key of the mailbox's address, which is that of the status words.
STATUS = "status"


@dataclass
class Frame:
    """`words` has each buffer's address, and the `Numbers` of the leg that is running.

    `owners` keep the call's own memory alive. Kernels get a copy of each input in `copied`, which
    has them by their positions.
    """

    device: Device
    words: dict[Any, int]
    known: dict[Atom, int]
    mailbox: Mailbox
    owners: dict[Hashable, Tensor] = field(default_factory=dict)
    copied: dict[int, Buffer] = field(default_factory=dict)
    evaluated: dict[Size, int] = field(default_factory=dict)

    def fork(self, known: Mapping[Atom, int]) -> "Frame":
        """One that knows more sizes, and may take and drop memory without changing this one."""
        return replace(
            self,
            words=dict(self.words),
            known={**self.known, **known},
            owners=dict(self.owners),
            evaluated=dict(self.evaluated),
        )

    def size(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if (found := self.evaluated.get(size)) is None:
            found = self.evaluated[size] = sizes.evaluate(size, self.known)
        return found

    def hold(self, key: Hashable, memory: Tensor) -> None:
        self.owners[key], self.words[key] = memory, memory.data_ptr()

    def provide(self, buffer: Buffer) -> None:
        self.hold(buffer, self.device.empty(self.size(capacity(buffer)), UINT8))

    def free(self, buffer: Buffer) -> None:
        del self.owners[buffer], self.words[buffer]

    def copy_in(self, buffer: Buffer, address: int) -> None:
        if count := self.size(buffer.bytes):
            self.device.copy(self.words[buffer], address, count)

    def copy_out(self, buffer: Buffer, address: int) -> None:
        if count := self.size(buffer.bytes):
            self.device.copy(address, self.words[buffer], count)
