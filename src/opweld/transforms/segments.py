"""Turns scatters of rows into loops over each destination's own edges.

The edges are sorted once for each index. Then a destination is written by one thread, in the
order of its edges, and the messages are computed where they are summed.
"""

from collections import defaultdict

from opweld.errors import Unsupported
from opweld.ir import scalar, sizes
from opweld.ir.dtypes import INT32, INT64
from opweld.ir.graph import Form, Graph, Node, Value
from opweld.ir.sizes import Size
from opweld.ir.source import at_source
from opweld.ops.indexing import ScatterReduce, Take, along_axis
from opweld.ops.pointwise import Check, cast, check, minimum, where
from opweld.ops.segments import GroupBy, SegmentReduce
from opweld.ops.sources import Full, full, iota
from opweld.ops.views import Broadcast, Reshape, Transpose, narrow, replace_axis, reshape
from opweld.transforms.rewriting import rewrite_nodes

# The edges of a destination beyond this many are summed in runs of this length, in parallel.
RUN = 1024
# Narrower rows are scattered directly unless their index is sorted anyway.
WIDE_ROW = 8
# The sorted order, the sorted keys, and the index that messages are gathered by.
BYTES_PER_EDGE = 24


def sort_scatters(graph: Graph, scratch_limit: int | None) -> Graph:
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if _row_width(node) != 1 and _affordable(node, scratch_limit):
            users[reshape(node.inputs[1], (-1,))].append(node)
    wanted = [
        node
        for nodes in users.values()
        if any(not sizes.known_at_most(_row_width(node), WIDE_ROW - 1) for node in nodes)
        for node in nodes
    ]
    return rewrite_nodes(graph, set(wanted), _by_segments)


def _row_width(node: Node) -> Size:
    """How many adjacent elements each index of a reducing scatter moves; 1 for any other node."""
    if not isinstance(node.op, ScatterReduce) or node.op.kind == "set":
        return 1
    (base, index, _), axis = node.inputs, node.op.axis
    edges = index.shape[axis]
    is_flat = sizes.product(index.shape) == edges and edges not in (0, 1)
    return sizes.product(base.shape[axis + 1 :]) if is_flat else 1


def _affordable(node: Node, scratch_limit: int | None) -> bool:
    if scratch_limit is None:
        return True
    share = node.op.attributes.get("memory_share") or 1
    return (
        sizes.estimate(sizes.product(node.inputs[1].shape)) * BYTES_PER_EDGE
        <= share * scratch_limit
    )


def _by_segments(node: Node) -> Value:
    assert isinstance(node.op, ScatterReduce)
    (base, index, source), kind, axis = node.inputs, node.op.kind, node.op.axis
    keys, count, edges = reshape(index, (-1,)), base.shape[axis], source.shape[axis]
    order, offsets = GroupBy(count)(_fitting_int32(keys))
    terms = _reorder(source, axis, order)
    starts, stops = (narrow(offsets, 0, first, count) for first in (0, 1))
    degree = max(1, sizes.estimate(edges) // max(1, sizes.estimate(count)))
    if sizes.known_at_most(edges, RUN):
        return SegmentReduce(kind, axis, degree)(base, terms, starts, stops)

    # The sorted edges are cut at multiples of RUN. A destination sums its own edges up to the
    # first cut that is a whole run past its start, and takes the runs after that ready-made.
    def run_at(position: Value) -> Value:
        return (position + (RUN - 1)) >> RUN.bit_length() - 1

    runs = sizes.ceil_divide(edges, RUN)
    cuts = cast(iota(runs) * RUN, INT32)
    owners = Take(0)(keys, Take(0)(order, cuts))
    is_spare = cuts >= Take(0)(starts, owners) + RUN
    ends = where(is_spare, minimum(Take(0)(stops, owners), cuts + RUN), cuts)
    nothing = full(
        replace_axis(base.shape, axis, runs), scalar.neutral(kind, base.dtype), base.dtype
    )
    spare = SegmentReduce(kind, axis, 1)(nothing, terms, cuts, ends)
    first_spare = run_at(starts) + 1
    own = SegmentReduce(kind, axis, degree)(base, terms, starts, minimum(stops, first_spare * RUN))
    return SegmentReduce(kind, axis, 1)(own, spare, first_spare, run_at(stops))


def _fitting_int32(keys: Value) -> Value:
    limit = 2**31 - 4 * RUN
    if sizes.known_at_most(keys.shape[0], limit):
        return keys
    edges = full((1,), keys.shape[0], INT64)
    message = "a scatter needs at most {bound} indices, got {value}"
    return keys + (check(edges, edges <= limit, Unsupported, message, limit) - edges)


def _reorder(source: Value, axis: int, order: Value) -> Value:
    """`source` with its edges in sorted order.

    The permutation moves down to the indices and weights that the messages are made of. Those are
    small, and every layer shares them.
    """
    done: dict[tuple[Value, int], Value] = {}

    def visit(value: Value, axis: int) -> Value:
        if (value, axis) not in done:
            with at_source(value.node.source if value.node else order.node.source):  # type: ignore[union-attr]
                done[value, axis] = move(value, axis)
        return done[value, axis]

    def move(value: Value, axis: int) -> Value:
        op, operands = value.op, value.operands
        if isinstance(op, Full) or value.shape[axis] == 1:
            return value
        if isinstance(op, Transpose):
            return op(visit(operands[0], op.axes[axis]))
        if isinstance(op, Take):
            table = operands[0] if op.axis == axis else visit(operands[0], axis)
            return op(table, visit(operands[1], axis))
        if isinstance(op, Reshape) and (inner := _same_axis(value, axis, operands[0])) is not None:
            return op(visit(operands[0], inner))
        if op and (
            isinstance(op, Broadcast) or op.form is Form.POINTWISE and not isinstance(op, Check)
        ):
            return op(*(visit(x, axis) for x in operands))
        return Take(axis)(value, along_axis(order, axis, value.ndim))

    return visit(source, axis)


def _same_axis(value: Value, axis: int, other: Value) -> int | None:
    """The axis of `other` that a reshape carries unchanged to `axis` of `value`."""
    before = sizes.product(value.shape[:axis])
    for candidate, size in enumerate(other.shape):
        if size == value.shape[axis] and sizes.product(other.shape[:candidate]) == before:
            return candidate
    return None
