"""Gives messages a form that the loop over a destination's edges can compute as it goes.

That loop takes pointwise ops on gathered rows. It does not take a concatenation, a sum within a row,
or heads whose axis was merged away, so each of those would be stored with a row for each edge.
"""

import functools
import itertools
import operator
from collections.abc import Iterable

from opweld.ir import sizes
from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ir.sizes import Size
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.products import Matmul, is_short, is_wide
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.views import Concat, Reshape, Slice, concat, narrow, reshape
from opweld.transforms.indexing.edge_axes import edge_parts
from opweld.transforms.rewriting import rewrite_nodes
from opweld.transforms.simplification import simplify

# Each piece of a message repeats the code of its loop.
_MOST_PIECES = 8


def shape_messages(graph: Graph, scatters: Iterable[Node]) -> Graph:
    """A message with a product is left alone, since it is made a tile at a time anyway."""
    chosen: set[Node] = set()
    for node in scatters:
        parts = list(edge_parts(node.inputs[2], node.op.attributes["axis"]))
        if not any(isinstance(x.op, Matmul) for x, _ in parts):
            inner = (x.node for x, at in parts if _is_short_sum(x, at) or _is_piece(x, at))
            chosen.update([node, *filter(None, inner)])
    return simplify(rewrite_nodes(graph, chosen, _Shaper().replace))


def _is_short_sum(x: Value, edge_axis: int) -> bool:
    """Whether it adds up a few wide rows of each edge, such as those of a mixture's kernels."""
    if not isinstance(x.op, Reduce) or x.op.kind != "sum" or len(x.op.axes) != 1:
        return False
    count = x.operands[0].shape[x.op.axes[0]]
    return edge_axis < x.op.axes[0] and is_short(count) and count != 0 and is_wide(x.shape[-1])


def _is_piece(x: Value, edge_axis: int) -> bool:
    return isinstance(x.op, Slice) and x.op.axis > edge_axis and x.op.step == 1


class _Shaper:
    def __init__(self) -> None:
        self._piece = functools.cache(self._computed_piece)

    def replace(self, node: Node) -> Value:
        op, x = node.op, node.inputs[0]
        if isinstance(op, Slice):
            return self._piece(x, op.axis, op.start, op.length)
        if isinstance(op, Reduce):
            (axis,) = op.axes
            terms = (self._piece(x, axis, at, 1) for at in range(sizes.estimate(x.shape[axis])))
            return functools.reduce(operator.add, terms)
        return self._scatter(op, *node.inputs)

    def _computed_piece(self, x: Value, axis: int, start: Size, length: Size) -> Value:
        """Each piece is computed by itself. A value that several pieces read would be stored."""
        if isinstance(x.op, Pointwise | Cast):
            return x.op(*(self._piece(y, axis, start, length) for y in x.operands))
        return narrow(x, axis, start, length)

    def _scatter(self, op: Op, base: Value, index: Value, message: Value) -> Value:
        axis = op.attributes["axis"] + 1
        whole = [x for x, _ in edge_parts(message, axis - 1) if x.shape == message.shape]
        if cuts := _cuts(whole, axis):
            spans = ((axis, start, stop - start) for start, stop in itertools.pairwise(cuts))
            pieces = [op(narrow(base, *x), index, self._piece(message, *x)) for x in spans]
            return concat(pieces, axis)
        if message.ndim == axis + 1 and (row := _row_of_heads(whole)):
            split, terms = (reshape(x, (*x.shape[:-1], *row)) for x in (base, message))
            index = reshape(index, (*index.shape[:-1], *[1] * len(row)))
            return reshape(op(split, index, terms), base.shape)
        return op(base, index, message)


def _cuts(values: Iterable[Value], axis: int) -> list[Size]:
    """Where the concatenations among `values` join. Single numbers are not scattered by a sort."""
    joined = [x for x in values if x.op == Concat(axis)]
    found = {cut for x in joined for cut in Concat(axis).starts(x.operands)}
    if not 2 < len(found) <= _MOST_PIECES + 1 or not all(isinstance(x, int) for x in found):
        return []
    cuts, rest = sorted(found, key=sizes.estimate), sizes.product(joined[0].shape[axis + 1 :])
    are_rows = all(sizes.known_at_most(2, (b - a) * rest) for a, b in itertools.pairwise(cuts))
    return cuts if are_rows else []


def _row_of_heads(values: Iterable[Value]) -> tuple[Size, ...]:
    """The last axis as it was before a merge. A head's weight is then one number for a whole vector."""
    merged = ((x, x.operands[0].shape) for x in values if isinstance(x.op, Reshape))
    rows = [old[x.ndim - 1 :] for x, old in merged if old[: x.ndim - 1] == x.shape[:-1]]
    able = [row for row in rows if len(row) > 1 and is_wide(row[-1])]
    return min(able, key=lambda row: sizes.estimate(row[-1]), default=())
