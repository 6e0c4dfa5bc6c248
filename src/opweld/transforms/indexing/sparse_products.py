"""Moves matrix products onto the edges of an index that leaves most rows alone, as one relation does.

With `x[i]` for a gather and `S(m)` for the sum or mean of rows of `m` by an index:

    S(m) @ w     = S(m @ w)          a linear layer after a sum
    S(m).T @ g   = m.T @ g[i]        the gradient of its weight
    (g @ w)[i]   = g[i] @ w          the gradient of its input

Where a loop over relations or experts adds up such scatters, they then become one. So its work grows
with the edges, and not with the groups times the rows.
"""

import functools
import operator
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opweld.ir import dtypes, sizes
from opweld.ir.graph import DataSize, Graph, Node, Value
from opweld.ir.sizes import Size
from opweld.ops.primitives.indexing import ScatterReduce, Take
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS, Matmul
from opweld.ops.primitives.sources import filled_with, zeros_like
from opweld.ops.primitives.views import (
    Broadcast,
    Reshape,
    Transpose,
    broadcast_to,
    concat,
    swap_axes,
)
from opweld.transforms.indexing.edge_products import times_zeros
from opweld.transforms.indexing.group_writes import FEWEST_GROUPS, is_span
from opweld.transforms.indexing.partitions import mean_length
from opweld.transforms.rewriting import rewrite, rewrite_nodes

_SUM, _ADD = ScatterReduce("sum", 0), Pointwise("add")


class _Sparse(NamedTuple):
    """`rows` summed into zeros at `places`."""

    places: Value
    rows: Value


def move_onto_few_edges(graph: Graph) -> Graph:
    if not any(node.op == _SUM or node.op == Take(0) for node in graph.nodes):
        return graph
    uses = graph.uses()
    gathers = {x for x in graph.nodes if x.op == Take(0) and _reads_little(x, uses)}
    graph = rewrite_nodes(graph, gathers, _gather_first) if gathers else graph
    return _join_scatters(rewrite(graph, _multiply_first))


def sparse_choices(graph: Graph) -> Iterator[Size]:
    """Sizes whose signs decide what `move_onto_few_edges` does with a graph or with its gradient."""
    for node in graph.nodes:
        if node.op in (Take(0), _SUM):
            table, index = node.inputs[:2]
            if mean_length(index.shape[0]) is not None or _product_behind(table):
                yield _excess(index, table)
        elif type(node.op) is Matmul:
            sides = map(_upright, node.inputs)
            totals = (x.operands[0] if x.op == Pointwise("divide") else x for x in sides)
            yield from (_excess(x.operands[1], x) for x in totals if x.op == _SUM)


def _excess(index: Value, table: Value) -> Size:
    """Negative where products on the edges win. Those pay for a gather or a scatter of each row.

    It is 0 where they are ruled out, as by a length that only data decides.
    """
    if table.ndim != 2 or index.shape[0] == 1:
        return 0
    # A product of halves rounds its operands and its result, so moving it would round elsewhere.
    is_exact = table.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    is_wide = sizes.estimate(table.shape[1]) >= SHORTEST_MATRIX_AXIS
    mean = mean_length(index.shape[0])
    excess = 4 * (index.shape[0] if mean is None else mean) - 3 * table.shape[0]
    is_known = not any(isinstance(x, DataSize) for x in sizes.leaves(excess))
    return excess if is_exact and is_wide and is_known else 0


def _is_sparse(index: Value, table: Value) -> bool:
    return sizes.estimate(_excess(index, table)) < 0 and index.shape[1] == 1


def _product_behind(x: Value) -> list[Value]:
    """The values from `x` back to a product, if no more than a factor for each row lies between."""
    if x.op in (Pointwise("multiply"), Pointwise("divide")) and _is_column(x.operands[1]):
        return [x, x.operands[0]] if type(x.operands[0].op) is Matmul else []
    return [x] if type(x.op) is Matmul else []


def _is_column(x: Value) -> bool:
    return isinstance(x.op, Broadcast) and x.operands[0].shape == (x.shape[0], 1)


def _reads_little(take: Node, uses: Counter[Value]) -> bool:
    table, index = take.inputs
    chain = _product_behind(table)
    return bool(chain) and all(uses[x] == 1 for x in chain) and _is_sparse(index, table)


def _gather_first(take: Node) -> Value:
    (*scaled, product), index = _product_behind(take.inputs[0]), take.inputs[1]
    left, right = product.operands
    assert product.op
    rows = product.op(Take(0)(left, index), right)
    return _scaled_like(scaled[0], rows, index) if scaled else rows


def _scaled_like(scaled: Value, rows: Value, index: Value) -> Value:
    assert scaled.op
    factors = Take(0)(scaled.operands[1].operands[0], index)
    if _without_mean(scaled) is not scaled:
        # Dividing a row takes as long as its product. A count's reciprocal is always in range.
        return rows * broadcast_to(1 / factors, rows.shape)
    return scaled.op(rows, broadcast_to(factors, rows.shape))


def _upright(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, Transpose) else x


def _without_mean(x: Value) -> Value:
    """Only a divisor that is a count of at least 1 is sure to leave a row of zeros as it is."""
    if x.op != Pointwise("divide") or not _is_column(x.operands[1]):
        return x
    (divisor,) = x.operands[1].operands
    while isinstance(divisor.op, Reshape | Cast):
        (divisor,) = divisor.operands
    if divisor.op != Pointwise("maximum") or filled_with(divisor.operands[1]) != 1:
        return x
    count = divisor.operands[0]
    is_count = count.op == _SUM and [filled_with(y) for y in count.operands[::2]] == [0, 1]
    return x.operands[0] if is_count else x


def _as_sparse(x: Value) -> _Sparse | None:
    total = _without_mean(x)
    if total.op != _SUM or filled_with(total.operands[0]) != 0:
        return None
    _, index, rows = total.operands
    if not _is_sparse(index, total):
        return None
    return _Sparse(index, rows if total is x else _scaled_like(x, rows, index))


def _multiply_first(node: Node) -> Value | None:
    if type(node.op) is not Matmul or node.outputs[0].ndim != 2:
        return None
    (a, b), result = node.inputs, node.outputs[0]
    if found := _as_sparse(a):
        total = _SUM(zeros_like(result), found.places, node.op(found.rows, b))
        return total + times_zeros(b, result.shape)
    if isinstance(a.op, Transpose) and (found := _as_sparse(_upright(a))):
        return node.op(swap_axes(found.rows), Take(0)(b, found.places)) + times_zeros(
            b, result.shape
        )
    if isinstance(a.op, Transpose) and (found := _as_sparse(b)):
        product = node.op(swap_axes(Take(0)(_upright(a), found.places)), found.rows)
        return product + swap_axes(times_zeros(_upright(a), result.shape[::-1]))
    return None


def _join_scatters(graph: Graph) -> Graph:
    """In a sum of values that nothing else reads. A scatter's base counts as one of its terms."""
    uses = graph.uses()
    sums = [node for node in graph.nodes if _summands(node.outputs[0])]
    inner = {
        x for node in sums for x in _summands(node.outputs[0]) if uses[x] == 1 and _summands(x)
    }
    # For each whole sum, which of the values on the way to its terms are taken apart.
    roots = {}
    for node in (node for node in sums if node.outputs[0] not in inner):
        parts, pending = list[tuple[Value, bool]](), [node.outputs[0]]
        while pending:
            x = pending.pop()
            parts.append((x, x in inner or not parts))
            pending += _summands(x) if parts[-1][1] else ()
        if sum(x.op == _SUM for x, is_open in parts if is_open) >= FEWEST_GROUPS:
            roots[node] = [is_open for _, is_open in parts]
    # Nodes are rewritten in the graph's order.
    shapes = iter(roots.values())
    return rewrite_nodes(graph, roots, lambda node: _joined(node, next(shapes))) if roots else graph


def _summands(x: Value) -> Sequence[Value]:
    if x.op == _SUM:
        index = x.operands[1]
        is_group = mean_length(index.shape[0]) is not None and _is_sparse(index, x)
        return x.operands[:1] if is_group or is_span(index) else ()
    return x.operands if x.op == _ADD and x.ndim >= 2 else ()


def _joined(node: Node, are_open: Sequence[bool]) -> Value:
    pending, scatters, terms = [node.outputs[0]], deque[Value](), deque[Value]()
    for is_open in are_open:
        x = pending.pop()
        if not is_open:
            terms.appendleft(x)
        else:
            scatters.extendleft([x] * (x.op == _SUM))
            pending += x.operands[: 1 if x.op == _SUM else 2]
    # Terms that are the same in every row come first, where they are added only once.
    ordered = sorted(terms, key=lambda x: not isinstance(x.op, Broadcast))
    base = functools.reduce(
        operator.add, [x for x in ordered if filled_with(x) != 0] or ordered[:1]
    )
    index, rows = (concat([x.operands[at] for x in scatters]) for at in (1, 2))
    return _SUM(base, index, rows)
