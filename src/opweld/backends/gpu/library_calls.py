"""Runs the ops that stay whole with PyTorch's kernels, on the current stream."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from opweld.backends.gpu.library_ops import Library
from opweld.backends.gpu.scatters import LastEqual
from opweld.ir.graph import Op, as_tuple
from opweld.ir.sizes import Shape
from opweld.ops.nn.attention import Attention
from opweld.ops.nn.convolutions import Convolution
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.routines import Argsort, Nonzero, Scan
from opweld.ops.primitives.segments import GroupBy
from opweld.ops.primitives.views import inverse_order

# From a shape to its numbers in this call.
Evaluate = Callable[[Shape], tuple[int, ...]]


def run_routine(op: Op, inputs: Sequence[Tensor], evaluate: Evaluate) -> Sequence[Tensor]:
    """New tensors, in any dtype and layout."""
    # PyTorch only moves uint32 about.
    operands = (x.long() if x.dtype == torch.uint32 else x for x in inputs)
    return as_tuple(_ROUTINES[type(op)](op, evaluate, *operands))


def _library(op: Library, evaluate: Evaluate, *inputs: Tensor) -> Tensor:
    views = zip(inputs, op.orders, op.operands, strict=True)
    operands = [_expanded(_permuted(x, order), evaluate(to.shape)) for x, order, to in views]
    if isinstance(op.inner, Convolution):
        stored = evaluate(op.result.shape)
        shape = [stored[axis] for axis in inverse_order(op.result_order)]
        return _convolve(op.inner, shape, *operands).permute(op.result_order)
    return _permuted(_ROUTINES[type(op.inner)](op.inner, evaluate, *operands), op.result_order)


def _permuted(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return x if order == tuple(range(len(order))) else x.permute(order)


def _expanded(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.expand(shape)


def _convolve(op: Convolution, shape: list[Any], first: Tensor, second: Tensor) -> Tensor:
    def image(x: Tensor) -> Tensor:
        return x.movedim(-1, 1)

    def weight(x: Tensor) -> Tensor:
        return image(x.movedim(-1, 0).contiguous())

    def settings(channels: int, per_group: int) -> tuple[Any, ...]:
        return op.stride, op.before, op.dilation, channels // per_group

    name = f"conv{op.rank}d"
    with _deterministic_cudnn():
        if op.result == "output":
            given = image(first), weight(second), None
            rest = settings(first.shape[-1], second.shape[-2])
            return getattr(functional, name)(*given, *rest).movedim(1, -1)
        if op.result == "input":
            wanted = shape[0], shape[-1], *shape[1:-1]
            rest = settings(shape[-1], first.shape[-2])
            found = getattr(grad, f"{name}_input")(wanted, weight(first), image(second), *rest)
            return found.movedim(1, -1)
        wanted, rest = (shape[-1], shape[-2], *shape[:-2]), settings(first.shape[-1], shape[-2])
        found = getattr(grad, f"{name}_weight")(image(first), wanted, image(second), *rest)
        return found.permute(*range(2, found.ndim), 1, 0)


@contextlib.contextmanager
def _deterministic_cudnn() -> Iterator[None]:
    """PyTorch's own test helpers forbid assigning to the public flag."""
    before = torch.backends.cudnn.deterministic
    torch._C._set_cudnn_deterministic(True)
    try:
        yield
    finally:
        torch._C._set_cudnn_deterministic(before)


def _attend(
    op: Attention, _: Evaluate, queries: Tensor, keys: Tensor, values: Tensor, *mask: Tensor
) -> Tensor:
    return functional.scaled_dot_product_attention(
        queries, keys, values, next(iter(mask), None), is_causal=op.causal, scale=op.scale
    )


def _scan(op: Scan, _: Evaluate, x: Tensor) -> Tensor:
    if op.kind in ("max", "min"):
        return (torch.cummax if op.kind == "max" else torch.cummin)(x, 1).values
    scan = torch.cumsum if op.kind == "sum" else torch.cumprod
    if not x.is_floating_point():
        return scan(x, 1)
    # PyTorch scans a lone row in an order that changes from run to run, but not one of two.
    rows = x.expand(2, -1, -1) if x.numel() == x.shape[1] else x
    return scan(rows, 1, dtype=torch.float64)[: len(x)]


def _group_by(op: GroupBy, evaluate: Evaluate, keys: Tensor) -> tuple[Tensor, Tensor]:
    (count,) = evaluate((op.count,))
    # A radix sort takes a pass for each byte of its keys.
    dtype = next(x for x in (torch.uint8, torch.int16, keys.dtype) if count <= torch.iinfo(x).max)
    ordered, order = keys.to(dtype).sort(stable=True)
    every = torch.arange(count + 1, dtype=dtype, device=keys.device)
    return order, torch.searchsorted(ordered, every, out_int32=True)


def _last_equal(op: LastEqual, _: Evaluate, keys: Tensor) -> Tensor:
    ordered, order = keys.sort(stable=True)
    return order.take(torch.searchsorted(ordered, keys, right=True) - 1)


_ROUTINES: dict[type, Callable[..., Any]] = {
    Library: _library,
    Matmul: lambda op, _, a, b: a @ b,
    Attention: _attend,
    Scan: _scan,
    Argsort: lambda op, _, x: x.argsort(dim=1, descending=op.descending, stable=True)[:, : op.keep],
    # A plain `nonzero` would wait for the device to count them again.
    Nonzero: lambda op, evaluate, mask: mask.nonzero_static(size=evaluate((op.count,))[0]),
    GroupBy: _group_by,
    LastEqual: _last_equal,
}
