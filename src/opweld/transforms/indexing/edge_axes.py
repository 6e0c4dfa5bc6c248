"""Follows the axis of edges through the ops that treat every edge alone and alike."""

from collections.abc import Iterable, Iterator

from opweld.ir import sizes
from opweld.ir.graph import Form, Value
from opweld.ops.primitives.checks import Check
from opweld.ops.primitives.indexing import Take
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.views import Broadcast, Concat, Reshape, Slice, Transpose

# A value, and its axis of edges.
Part = tuple[Value, int]


def edge_axes(value: Value, axis: int) -> list[int | None] | None:
    """Where each operand has the edges. None if the op mixes them."""
    op, operands = value.op, value.operands
    if isinstance(op, Transpose):
        return [op.axes[axis]]
    if isinstance(op, Take):
        return [None if op.axis == axis else axis, axis]
    if isinstance(op, Reshape):
        before, old = sizes.product(value.shape[:axis]), operands[0].shape
        same = [
            a
            for a, n in enumerate(old)
            if (n, sizes.product(old[:a])) == (value.shape[axis], before)
        ]
        return [same[0]] if same else None
    if isinstance(op, Matmul):
        return [None if axis == value.ndim - 1 else axis, None if axis == value.ndim - 2 else axis]
    if isinstance(op, Slice | Concat):
        return None if op.axis == axis else [axis] * len(operands)
    # A check stays where it is, so that it reports the user's own position.
    if isinstance(op, Broadcast | Reduce) or op and op.form is Form.POINTWISE:
        return None if isinstance(op, Check) else [axis] * len(operands)
    return None


def edge_operands(value: Value, axis: int) -> list[Part]:
    pairs = zip(value.operands, edge_axes(value, axis) or (), strict=False)
    return [(x, at) for x, at in pairs if at is not None and x.shape[at] != 1]


def edge_parts(value: Value, axis: int, without: Iterable[Part] = ()) -> Iterator[Part]:
    """The value and all that it is made of edge by edge."""
    stack, seen = [(value, axis)], set(without)
    while stack:
        if (part := stack.pop()) not in seen:
            seen.add(part)
            stack += edge_operands(*part)
            yield part


def row_length(value: Value, axis: int) -> int:
    return sizes.estimate(sizes.product(n for a, n in enumerate(value.shape) if a != axis))
