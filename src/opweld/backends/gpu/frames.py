"""What one running call has: flat tensors, run-time sizes, and its line to the host."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.mailbox import Mailbox
from opweld.ir import sizes
from opweld.ir.graph import Type
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Atom, Shape, Size


@dataclass
class Frame:
    """Kernels get a copy of each input in `copied`, which has them by their positions."""

    device: Device
    tensors: dict[Buffer, Tensor]
    known: dict[Atom, int]
    mailbox: Mailbox
    tf32: bool
    copied: dict[int, Buffer] = field(default_factory=dict)
    evaluated: dict[Size, int] = field(default_factory=dict)

    def fork(self, known: Mapping[Atom, int]) -> "Frame":
        """One that knows more sizes, and may take and drop tensors without changing this one."""
        both = {**self.known, **known}
        return replace(self, tensors=dict(self.tensors), known=both, evaluated=dict(self.evaluated))

    def size(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if (found := self.evaluated.get(size)) is None:
            found = self.evaluated[size] = sizes.evaluate(size, self.known)
        return found

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def count(self, buffer: Buffer) -> int:
        return self.size(_elements(buffer.shape))

    def view(self, buffer: Buffer, type: Type) -> Tensor:
        tensor, shape = self.tensors[buffer], self.shape(type.shape)
        return (tensor[:0] if 0 in shape else tensor).view(shape)

    def borrow(self, buffer: Buffer, address: int) -> Tensor:
        if count := self.count(buffer):
            return self.device.borrow(address, count, buffer.dtype)
        return self.new(buffer)

    def copy_in(self, buffer: Buffer, address: int) -> None:
        if count := self.size(buffer.bytes):
            self.device.copy(self.tensors[buffer].data_ptr(), address, count)

    def copy_out(self, buffer: Buffer, address: int) -> None:
        if count := self.size(buffer.bytes):
            self.device.copy(address, self.tensors[buffer].data_ptr(), count)

    def new(self, buffer: Buffer) -> Tensor:
        """Even an empty buffer is read at 0, for an index that has failed its check."""
        count = self.count(buffer) or math.prod(n or 1 for n in self.shape(buffer.shape))
        return self.device.empty(count, buffer.dtype)


_elements = functools.lru_cache(maxsize=2**12)(sizes.product)
