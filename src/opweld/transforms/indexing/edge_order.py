"""Puts values that have one row for each edge into the order of a sort.

The permutation moves down to the indices and weights that a message is made of. Those are small
and every layer shares them, and the message itself is then computed in sorted order.
"""

import functools

from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.dtypes import FLOATS, INT32, INT64
from opweld.ir.graph import Form, Value
from opweld.ir.sizes import Size
from opweld.ir.source import at_source, current_source
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import ScatterReduce, Take, along_axis
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.segments import Again
from opweld.ops.primitives.sources import Full, full, iota, zeros_like
from opweld.ops.primitives.views import Broadcast, Concat, reshape
from opweld.transforms.costs import Costs
from opweld.transforms.indexing.edge_axes import (
    Part,
    edge_axes,
    edge_operands,
    edge_parts,
    row_length,
)

MOST_EDGES = 2**31 - 2**16
# A row for each edge is the largest thing that a step can keep, so keeping it must clearly pay.
# Past so many bytes, it must pay twice as well.
_MEMORY_PREMIUM, _MANY_BYTES = 1.5, 64 << 20


class EdgeOrders:
    """A row that is dear to compute is computed in one order, its home, and fetched for others.

    An order that is marked `Again` shares only such rows with the other sweeps in that order.
    A maximum's gradient looks for the row that equals it, so all orders need a row's very bits. On a
    GPU those of a sum depend on its kernel, so there `repeats_sums` is off.
    """

    def __init__(self, costs: Costs, *, repeats_sums: bool) -> None:
        self._costs, self._repeats_sums = costs, repeats_sums
        self._moved: dict[tuple[Value, int, Value], Value] = {}
        self._dear: dict[tuple[Value, int, bool], bool] = {}
        # The walks from many values pass the same parts.
        self._operands, self._length = functools.cache(edge_operands), functools.cache(row_length)
        self.homes: dict[Part, Value] = {}
        self.shared: set[Value] = set()  # the values that have several readers
        self.read_later: set[Value] = set()  # those with a reader that waits for a later sweep

    def reorder(self, value: Value, axis: int, order: Value) -> Value:
        """`value`, with position `i` of `axis` taken from position `order[i]`."""
        if (value, axis, order) not in self._moved:
            with at_source(value.node.source if value.node else current_source()):
                self._moved[value, axis, order] = self._move(value, axis, order)
        return self._moved[value, axis, order]

    def restore(self, value: Value, axis: int, order: Value) -> Value:
        """`value` as it is, but computed in `order`."""
        return _take(self.reorder(value, axis, order), axis, _places(order))

    def _move(self, value: Value, axis: int, order: Value) -> Value:
        op, inner = value.op, edge_axes(value, axis)
        if isinstance(op, Full) or value.shape[axis] == 1:
            return value
        is_swept = isinstance(order.op, Again)
        if op is None or inner is None or self._stays(value) and not is_swept:
            return _take(value, axis, order)
        if isinstance(op, Take) and op.axis == axis:
            table, index = value.operands
            if sizes.product(index.shape) == index.shape[axis]:
                sorted_index = _in_order(as_int32(index, table.shape[axis]), order)
                return op(table, reshape(sorted_index, index.shape))
        if op.form is not Form.VIEW and self._is_dear(value, axis, is_swept):
            home = self.homes[value, axis] = self._find_home(value, axis, order)
            if home is not order:
                kept = self.reorder(value, axis, home)
                if _sort_of(home) is _sort_of(order):
                    return _marked_like(order, kept)
                return _take(kept, axis, _in_order(_places(home), order))
        pairs = zip(value.operands, inner, strict=True)
        return op(*(x if at is None else self.reorder(x, at, order) for x, at in pairs))

    def _stays(self, value: Value) -> bool:
        """Outside a sweep, it is computed in the given order alone."""
        if isinstance(op := value.op, Reduce) and not self._repeats_sums:
            return value.dtype in FLOATS and op.kind not in ("max", "min")
        return isinstance(op, Matmul | Concat)

    def _is_dear(self, value: Value, axis: int, is_swept: bool) -> bool:
        """Whether computing a row again takes longer than storing it and fetching it."""
        if (key := (value, axis, is_swept)) not in self._dear:
            costs, edges = self._costs, sizes.estimate(value.shape[axis])
            row_bytes = row_length(value, axis) * value.dtype.itemsize
            kept = costs.store_row(row_bytes, edges) + costs.fetch_row(row_bytes, edges)
            premium = _MEMORY_PREMIUM * (2 if row_bytes * edges > _MANY_BYTES else 1)
            again, fetched = self._time_again(*key)
            if is_swept:
                # One row is better kept than several that serve nothing else.
                is_fewer = value in self.read_later and fetched > row_bytes
                self._dear[key] = is_fewer or again > premium * kept
            else:
                self._dear[key] = again > premium * kept and not _outgrows_sources(value, axis)
        return self._dear[key]

    def _time_again(self, value: Value, axis: int, is_swept: bool) -> tuple[float, int]:
        """The time to compute one row again, and the bytes of other rows that are kept only for that.

        In a sweep, what others read decides for itself.
        """
        fetched: dict[Value, int] = {}
        costs, edges, functions = self._costs, sizes.estimate(value.shape[axis]), []
        total, pending, seen = 0.0, [(value, axis, row_length(value, axis), False)], set()
        while pending:
            part, at, used, is_shared = item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            op, operands, length = part.op, self._operands(part, at), self._length(part, at)
            used = min(used, length)
            is_shared |= part in self.shared and part is not value
            if not is_swept:
                is_kept = self._stays(part)
            else:
                is_computed = (
                    is_shared and bool(operands) and op is not None and op.form is not Form.VIEW
                )
                is_kept = is_computed and (type(op) is Matmul or self._is_dear(part, at, True))
            if is_kept:
                fetched[part] = length * part.dtype.itemsize * (part not in self.read_later)
                total += costs.fetch_row(used * part.dtype.itemsize, edges)
                continue
            if isinstance(op, Matmul):
                total += costs.product(1, sizes.estimate(part.operands[0].shape[-1]), length)
            elif op is not None and op.form is Form.POINTWISE and operands:
                # A sweep that needs this value is likely to compute the shared parts anyway.
                functions += [] if is_swept and is_shared else [(op.name, used)]
            elif isinstance(op, Reduce) and operands:
                functions.append(("add", 2 * row_length(*operands[0])))
            elif isinstance(op, Take) and op.axis == at:
                rows = sizes.estimate(part.operands[0].shape[at])
                total += costs.fetch_row(used * part.dtype.itemsize, rows)
            elif not operands and part.dtype in FLOATS and not isinstance(op, Full | Broadcast):
                total += costs.fetch_row(used * part.dtype.itemsize, edges)
            mixes = isinstance(op, Matmul | Reduce)
            pending += [(x, a, row_length(x, a) if mixes else used, is_shared) for x, a in operands]
        return total + costs.compute_row(functions), sum(fetched.values())

    def _find_home(self, value: Value, axis: int, default: Value) -> Value:
        """Outside a sweep, a value follows what it is made of."""
        parts = [(value, axis)] if isinstance(default.op, Again) else edge_parts(value, axis)
        return next((self.homes[x] for x in parts if x in self.homes), default)


def _outgrows_sources(value: Value, axis: int) -> bool:
    """Whether it is far larger than all that it is made of. The scheduler never keeps such a value."""
    sources = set()
    for part, at in edge_parts(value, axis):
        if part.op == Take(at):
            sources.add(part.operands[0])
        elif (
            isinstance(part.op, Matmul | Reduce | Concat)
            or not edge_operands(part, at)
            and not isinstance(part.op, Full | Broadcast)
        ):
            sources.add(part)
    return 4 * sum(map(_likely_bytes, sources)) < _likely_bytes(value)


def _likely_bytes(x: Value) -> int:
    """A sorted index is narrowed to 32 bits."""
    return (
        sizes.estimate(sizes.product(x.shape)) * (INT32 if x.dtype == INT64 else x.dtype).itemsize
    )


def _sort_of(order: Value) -> Value:
    return order.operands[0] if isinstance(order.op, Again) else order


def _marked_like(order: Value, value: Value) -> Value:
    return order.op(value) if isinstance(order.op, Again) else value


def _in_order(index: Value, order: Value) -> Value:
    return _marked_like(order, Take(0)(index, _sort_of(order)))


def _places(order: Value) -> Value:
    """Where each edge comes in the order."""
    numbers = cast(iota(*order.shape), INT32)
    return ScatterReduce("set", 0)(zeros_like(order), _sort_of(order), numbers)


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
