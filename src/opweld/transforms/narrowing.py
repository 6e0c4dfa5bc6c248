"""Computes only those rows or columns of a product that are read.

The gradient of `cat([x, given]) @ w` is one such product, and so is a layer whose result is cut short.
"""

import functools
from collections import defaultdict

from opweld.ir import sizes
from opweld.ir.graph import Graph, Node, Value
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.views import Slice, narrow
from opweld.transforms.log import RewriteLog
from opweld.transforms.rewriting import rewrite_nodes

# A product is looked for this many pointwise ops before a slice.
_FARTHEST = 8


def narrow_products(graph: Graph, log: RewriteLog) -> Graph:
    parts = _parts_read(graph)
    # How far each value that will be narrowed stands behind a product.
    distances: dict[Value, int] = {}
    for node in graph.nodes if parts else ():
        if (value := node.outputs[0]) in parts:
            before = (distances.get(x, _FARTHEST) + 1 for x in node.inputs)
            if (distance := 0 if type(node.op) is Matmul else min(before)) <= _FARTHEST:
                distances[value] = distance
    chosen = [x for x in graph.nodes if isinstance(x.op, Slice) and x.inputs[0] in distances]
    # Nodes are rewritten in the graph's order.
    pending = iter(chosen)

    def rule(node: Node) -> Value:
        cut = node.op
        assert isinstance(cut, Slice)
        log.note("narrow_product", node.source)

        def part(x: Value) -> Value:
            return narrow(x, cut.axis, cut.start, cut.length, cut.step)

        @functools.cache
        def narrowed(old: Value, new: Value) -> Value:
            if old not in distances or new.op is None:
                return part(new)
            if type(new.op) is not Matmul:
                return new.op(*map(narrowed, old.operands, new.operands))
            (a, b), is_rows = new.operands, cut.axis == new.ndim - 2
            return new.op(part(a), b) if is_rows else new.op(a, part(b))

        return narrowed(next(pending).inputs[0], node.inputs[0])

    return rewrite_nodes(graph, set(chosen), rule) if chosen else graph


def _parts_read(graph: Graph) -> set[Value]:
    """The products and pointwise values of which only slices are read, and less than the whole."""
    cuts: dict[Value, set[Slice | None]] = defaultdict(set, {y: {None} for y in graph.outputs})
    found = set()
    for node in reversed(graph.nodes):
        op, value = node.op, node.outputs[0]
        passed: set[Slice | None] = {op if isinstance(op, Slice) else None}
        is_able = isinstance(op, Pointwise | Cast) or type(op) is Matmul
        if is_able and _leave_some_out(cuts[value], value):
            found.add(value)
            passed = passed if type(op) is Matmul else cuts[value]
        for position, x in enumerate(node.needs):
            cuts[x] |= passed if position < len(node.inputs) else {None}
    return found


def _leave_some_out(cuts: set[Slice | None], value: Value) -> bool:
    slices = [cut for cut in cuts if cut is not None]
    if len(slices) < len(cuts) or len({cut.axis for cut in slices}) != 1:
        return False
    axis, length = slices[0].axis, sum(cut.length for cut in slices)
    is_less = len(slices) == 1 or sizes.known_at_most(length, value.shape[axis] - 1)
    return axis >= value.ndim - 2 and is_less and value.shape[axis] != 1
