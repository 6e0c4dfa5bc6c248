"""How a tensor's strides meet a graph, whose inputs and outputs are dense and row-major."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opweld.errors import Unsupported
from opweld.ir.graph import Type, Value
from opweld.ir.source import current_source
from opweld.ops.primitives.views import broadcast_to, inverse_order, transpose


@dataclass(frozen=True)
class Layout:
    """`order` lists the axes from the outermost in memory. `repeated` axes have stride 0.

    A tensor with gaps or overlaps is not `packed`: compiled code gets a copy of it. Its
    `gaps` are the axes whose stride is not the span of the next one in.
    """

    order: tuple[int, ...]
    repeated: tuple[int, ...] = ()
    packed: bool = True
    gaps: tuple[int, ...] = ()

    def receive(self, type: Type, name: str = "") -> tuple[Value, Value]:
        """A graph input for the tensor's memory, and the tensor as a view of that input."""
        shape = tuple(1 if axis in self.repeated else type.shape[axis] for axis in self.order)
        stored = Value(Type(shape, type.dtype), name=name)
        return stored, broadcast_to(self.load(stored), type.shape)

    def load(self, stored: Value) -> Value:
        return transpose(stored, inverse_order(self.order))

    def store(self, value: Value) -> Value:
        return transpose(value, self.order)

    def strides(self, shape: Sequence[Any]) -> list[Any]:
        strides, step = [0] * len(shape), 1
        for axis in reversed(self.order):
            if axis not in self.repeated:
                strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
        return strides

    def as_stored(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with the axes of its graph input, and with its history."""
        for axis in self.repeated:
            tensor = tensor.narrow(axis, 0, 1)
        return tensor.permute(self.order)

    def spread(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy with gaps in the same places, so that it allows the same views."""
        shape = [(tensor.shape[axis], 1 + (axis in self.gaps)) for axis in self.order]
        memory = tensor.new_zeros([size for pair in shape for size in pair])
        view = memory[(slice(None), 0) * tensor.ndim].permute(inverse_order(self.order))
        return view.copy_(tensor)

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's elements in this layout."""
        stored = tensor.detach().resolve_neg().permute(self.order).contiguous()
        return stored.permute(inverse_order(self.order))


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes by falling stride. One that never moves through memory keeps its place."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


def layout_of(tensor: torch.Tensor) -> Layout:
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided or tensor.is_nested:
        got = f"{tensor.layout} on {tensor.device}"
        message = f"needs dense or CSR tensors on the CPU or a CUDA device, got {got}"
        raise Unsupported(f"a compiled model {message}", current_source())
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        message = f"a compiled model needs plain tensors, got a {type(tensor).__name__}"
        raise Unsupported(message, current_source())
    if tensor.is_contiguous():
        return Layout(tuple(range(tensor.ndim)), packed=not tensor.is_neg())
    shape, strides = tensor.shape, tensor.stride()
    order = axis_order(shape, strides)
    repeated = tuple(axis for axis, size in enumerate(shape) if size > 1 and not strides[axis])
    dense = Layout(order, repeated).strides(shape)
    packed = all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))
    # Each copy of a repeated element has a gradient of its own.
    if packed and not tensor.is_neg() and not (repeated and tensor.requires_grad):
        return Layout(order, repeated)
    moving = [axis for axis in order if shape[axis] > 1]
    spans = [*(shape[axis] * strides[axis] for axis in moving[1:]), 1]
    gaps = (axis for axis, span in zip(moving, spans, strict=False) if strides[axis] != span)
    return Layout(order, packed=False, gaps=tuple(gaps))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements may share memory, as after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(tensor.numel())
        reach += (size - 1) * stride
    return False


def byte_span(tensor: torch.Tensor) -> int:
    """The distance from a tensor's first byte to just past its last."""
    if tensor.is_contiguous():  # as every empty one is
        return tensor.nbytes
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in pairs)) * tensor.element_size()
