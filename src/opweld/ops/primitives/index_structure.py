"""What the way an index was computed says about its values."""

import dataclasses

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Op, Value
from opweld.ir.sizes import Size
from opweld.ops.primitives.pointwise import Cast, Pointwise, cast
from opweld.ops.primitives.sources import Full, Iota
from opweld.ops.primitives.views import (
    Broadcast,
    Reshape,
    Slice,
    Transpose,
    View,
    broadcast_to,
    reshape,
)


class Positions(Op):
    """An op whose results are never negative and have a known limit."""

    def largest(self, *inputs: Value) -> Size:
        raise NotImplementedError


def known_in_range(index: Value, extent: Size) -> bool:
    """Whether `index` lies in [0, extent) for any data, so that it needs no check."""
    while isinstance(index.op, View):
        (index,) = index.operands
    if isinstance(index.op, Iota):
        return sizes.known_at_most(index.op.length, extent)
    if isinstance(index.op, Positions):
        return sizes.known_at_most(index.op.largest(*index.operands) + 1, extent)
    return False


def without_unit_axes(x: Value) -> Value:
    return reshape(x, [size for size in x.shape if size != 1])


def unexpanded(x: Value) -> Value:
    """The least part of `x` that broadcasts to it: size 1 on each axis that only repeats."""
    op = x.op
    if isinstance(op, Full):
        return dataclasses.replace(op, shape=(1,) * x.ndim)()
    if not isinstance(op, View | Cast):
        return x
    (whole,) = x.operands
    part = unexpanded(whole)
    if isinstance(op, Broadcast):
        return part
    if part is whole:
        return x
    if isinstance(op, Cast):
        return cast(part, op.dtype)
    if isinstance(op, Transpose):
        return op(part)
    if isinstance(op, Slice):
        return part if part.shape[op.axis] == 1 else op(part)
    if isinstance(op, Reshape) and without_unit_axes(x).shape == without_unit_axes(whole).shape:
        kept = (new for new, old in zip(part.shape, whole.shape, strict=True) if old != 1)
        return reshape(part, [1 if size == 1 else next(kept) for size in x.shape])
    return x


def unexpanded_across(index: Value, axis: int) -> Value:
    """`unexpanded`, but with its full length along `axis`, as `Take` and `ScatterReduce` want."""
    part = unexpanded(index)
    return broadcast_to(part, (*part.shape[:axis], index.shape[axis], *part.shape[axis + 1 :]))


def progression(x: Value) -> tuple[Size, Size] | None:
    """The start and step of flat integers that were made as an arithmetic progression."""
    op = x.op
    if x.dtype not in (dtypes.INT32, dtypes.INT64) or x.ndim != 1:
        return None
    if isinstance(op, Iota):
        return 0, 1
    if isinstance(op, Full):
        return op.value, 0  # type: ignore[return-value]
    if isinstance(op, Cast):
        return progression(x.operands[0])
    if isinstance(op, Pointwise) and op.function in ("add", "multiply"):
        left, right = map(progression, x.operands)
        if left and right:
            (a, a_step), (b, b_step) = left, right
            if op.function == "add":
                return a + b, a_step + b_step
            if 0 in (a_step, b_step):
                return a * b, a * b_step + b * a_step
    return None
