"""Puts values that have one row for each edge into the order of a sort.

The permutation moves down to the indices and weights that a message is made of. Those are small
and every layer shares them, and the message itself is then computed in sorted order.
"""

from collections.abc import Iterator

from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.dtypes import FLOATS, INT32, INT64
from opweld.ir.graph import Form, Value
from opweld.ir.sizes import Size
from opweld.ir.source import at_source, current_source
from opweld.ops.primitives.checks import Check, check
from opweld.ops.primitives.indexing import ScatterReduce, Take, along_axis
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.sources import Full, full, iota, zeros_like
from opweld.ops.primitives.views import Broadcast, Reshape, Transpose, reshape
from opweld.transforms.costs import Costs

MOST_EDGES = 2**31 - 2**16
# A row for each edge is the largest thing that a step can keep, so keeping it must clearly pay.
_MEMORY_PREMIUM = 1.5


class EdgeOrders:
    """A row that is dear to compute is computed in one order, its home, and fetched for others."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._moved: dict[tuple[Value, int, Value], Value] = {}
        self._homes: dict[tuple[Value, int], Value] = {}

    def reorder(self, value: Value, axis: int, order: Value) -> Value:
        """`value`, with position `i` of `axis` taken from position `order[i]`."""
        if (value, axis, order) not in self._moved:
            with at_source(value.node.source if value.node else current_source()):
                self._moved[value, axis, order] = self._move(value, axis, order)
        return self._moved[value, axis, order]

    def _move(self, value: Value, axis: int, order: Value) -> Value:
        op, inner = value.op, _edge_axes(value, axis)
        if isinstance(op, Full) or value.shape[axis] == 1:
            return value
        if op is None or inner is None:
            return _take(value, axis, order)
        if isinstance(op, Take) and op.axis == axis:
            table, index = value.operands
            if sizes.product(index.shape) == index.shape[axis]:
                sorted_index = Take(0)(as_int32(index, table.shape[axis]), order)
                return op(table, reshape(sorted_index, index.shape))
        if op.form is not Form.VIEW and self._is_dear(value, axis):
            home = self._homes[value, axis] = self._find_home(value, axis, order)
            if home is not order:
                places = ScatterReduce("set", 0)(
                    zeros_like(home), home, cast(iota(*home.shape), INT32)
                )
                return _take(self.reorder(value, axis, home), axis, Take(0)(places, order))
        pairs = zip(value.operands, inner, strict=True)
        return op(*(x if at is None else self.reorder(x, at, order) for x, at in pairs))

    def _is_dear(self, value: Value, axis: int) -> bool:
        """Whether computing a row again takes longer than storing it and fetching it."""
        costs, edges, functions = self._costs, sizes.estimate(value.shape[axis]), []
        again = 0.0
        for part, at in edge_parts(value, axis):
            operands = _edge_operands(part, at)
            if part.op is not None and part.op.form is Form.POINTWISE and operands:
                functions.append((part.op.name, _row_length(part, at)))
            elif isinstance(part.op, Reduce) and operands:
                functions.append(("add", 2 * _row_length(*operands[0])))
            elif isinstance(part.op, Take) and part.op.axis == at:
                rows = sizes.estimate(part.operands[0].shape[at])
                again += costs.fetch_row(_row_length(part, at) * part.dtype.itemsize, rows)
            elif (
                not operands and part.dtype in FLOATS and not isinstance(part.op, Full | Broadcast)
            ):
                again += costs.fetch_row(_row_length(part, at) * part.dtype.itemsize, edges)
        row_bytes = _row_length(value, axis) * value.dtype.itemsize
        kept = costs.store_row(row_bytes, edges) + costs.fetch_row(row_bytes, edges)
        return again + costs.compute_row(functions) > _MEMORY_PREMIUM * kept

    def _find_home(self, value: Value, axis: int, default: Value) -> Value:
        """The order in which the value, or else something that it is made of, is computed."""
        return next((self._homes[x] for x in edge_parts(value, axis) if x in self._homes), default)


def edge_parts(value: Value, axis: int) -> Iterator[tuple[Value, int]]:
    """The value and all that it is made of edge by edge, each with the axis of its edges."""
    stack, seen = [(value, axis)], set()
    while stack:
        if (part := stack.pop()) not in seen:
            seen.add(part)
            stack += _edge_operands(*part)
            yield part


def _row_length(value: Value, axis: int) -> int:
    return sizes.estimate(sizes.product(n for a, n in enumerate(value.shape) if a != axis))


def as_int32(index: Value, extent: Size) -> Value:
    """A checked index, flat and in half the bytes."""
    flat = reshape(index, (-1,))
    largest = sizes.maximum(flat.shape[0], extent)
    if not sizes.known_at_most(largest, MOST_EDGES):
        count = full((1,), largest, INT64)
        message = "a scatter of rows needs at most {bound} indices and rows, got {value}"
        flat = flat + (check(count, count <= MOST_EDGES, Unsupported, message, MOST_EDGES) - count)
    return cast(flat, INT32)


def _take(value: Value, axis: int, positions: Value) -> Value:
    return Take(axis)(value, along_axis(positions, axis, value.ndim))


def _edge_operands(value: Value, axis: int) -> list[tuple[Value, int]]:
    pairs = zip(value.operands, _edge_axes(value, axis) or (), strict=False)
    return [(x, at) for x, at in pairs if at is not None and x.shape[at] != 1]


def _edge_axes(value: Value, axis: int) -> list[int | None] | None:
    """Where each operand has the edges, if the op treats every edge alone and alike."""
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
    # A check stays where it is, so that it reports the user's own position.
    if isinstance(op, Broadcast | Reduce) or op and op.form is Form.POINTWISE:
        return None if isinstance(op, Check) else [axis] * len(operands)
    return None
