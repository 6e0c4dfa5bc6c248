"""Runs the ops that stay whole with PyTorch's kernels, on the current stream."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional, grad

from opweld.backends.gpu.attention import BlockedAttention, BlockedGradient, attend
from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.grouping import group_by
from opweld.backends.gpu.library_ops import Library
from opweld.backends.gpu.scatters import LastEqual
from opweld.ir.graph import Op
from opweld.ops.nn.attention import Attention
from opweld.ops.nn.convolutions import Convolution
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.routines import Argsort, Nonzero, Scan
from opweld.ops.primitives.segments import GroupBy
from opweld.ops.primitives.views import inverse_order


class Site(NamedTuple):
    """Where a routine runs, and the shapes of its results in this call."""

    device: Device
    shapes: Sequence[tuple[int, ...]]


def run_routine(op: Op, site: Site, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """New tensors, in any dtype and layout."""
    # PyTorch only moves uint32 about.
    operands = [x.long() if x.dtype is torch.uint32 else x for x in inputs]
    results = _ROUTINES[type(op)](op, site, *operands)
    return (results,) if isinstance(results, Tensor) else results


def _library(op: Library, site: Site, *operands: Tensor) -> Tensor | list[Tensor]:
    if isinstance(op.inner, BlockedAttention | BlockedGradient):
        return attend(op.inner, *site, operands)
    if isinstance(op.inner, Convolution):
        shape = [site.shapes[0][axis] for axis in inverse_order(op.result_order)]
        return _convolve(op.inner, shape, *operands).permute(op.result_order)
    result = _ROUTINES[type(op.inner)](op.inner, site, *operands)
    return result if isinstance(op.inner, Matmul) else result.permute(op.result_order)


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
    op: Attention, _: Site, queries: Tensor, keys: Tensor, values: Tensor, *mask: Tensor
) -> Tensor:
    return functional.scaled_dot_product_attention(
        queries, keys, values, next(iter(mask), None), is_causal=op.causal, scale=op.scale
    )


def _scan(op: Scan, _: Site, x: Tensor) -> Tensor:
    if op.kind in ("max", "min"):
        return (torch.cummax if op.kind == "max" else torch.cummin)(x, 1).values
    scan = torch.cumsum if op.kind == "sum" else torch.cumprod
    if not x.is_floating_point():
        return scan(x, 1)
    # PyTorch scans a lone row in an order that changes from run to run, but not one of two.
    rows = x.expand(2, -1, -1) if x.numel() == x.shape[1] else x
    return scan(rows, 1, dtype=torch.float64)[: len(x)]


def _last_equal(op: LastEqual, _: Site, keys: Tensor) -> Tensor:
    ordered, order = keys.sort(stable=True)
    return order.take(torch.searchsorted(ordered, keys, right=True) - 1)


_ROUTINES: dict[type, Callable[..., Any]] = {
    Library: _library,
    Matmul: lambda op, _, a, b: torch.matmul(a, b),
    Attention: _attend,
    Scan: _scan,
    Argsort: lambda op, _, x: x.argsort(dim=1, descending=op.descending, stable=True)[:, : op.keep],
    # A plain `nonzero` would wait for the device to count them again.
    Nonzero: lambda op, site, mask: mask.nonzero_static(size=site.shapes[0][0]),
    GroupBy: lambda op, site, keys: group_by(site.device, keys, site.shapes[1][0] - 1),
    LastEqual: _last_equal,
}
