"""Moves matrix products from the many rows of a gather or scatter to the few rows behind it.

With `x[i]` for a gather and `S(g)` for the sum of rows of `g` by the same index:

    x[i] @ w     = (x @ w)[i]        a linear layer on messages
    x[i].T @ g   = x.T @ S(g)        the gradient of its weight
    S(g @ w)     = S(g) @ w          the gradient of its input

Each also holds term by term for a sum, and block by block for joined columns. Second
gradients have blocks of zeros among those, which need no product.
"""

import functools
import operator

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.indexing import ScatterReduce, Take, count_writers
from opweld.ops.primitives.pointwise import cast, where
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS, Matmul
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import filled_with, full
from opweld.ops.primitives.views import (
    Broadcast,
    Concat,
    Slice,
    Transpose,
    broadcast_to,
    concat,
    narrow,
    swap_axes,
)
from opweld.transforms.log import RewriteLog
from opweld.transforms.simplification import is_zero, without_zero

# A value as values to add, each with whether it is negated.
Terms = list[tuple[Value, bool]]
_MOST_TERMS = 8
_SIGNS = {"add": (False, False), "subtract": (False, True), "negative": (True,)}


def move_matmul_off_edges(log: RewriteLog, node: Node) -> Value | None:
    result = node.outputs[0]
    # A product of halves rounds its operands and its result, so moving it would round elsewhere.
    if result.ndim != 2 or result.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    if isinstance(node.op, Matmul):
        a, b = node.inputs
        moved = _with_gathered_left(node.op, a, b)
        if moved is None:
            mirrored = _with_gathered_left(node.op, swap_axes(b), swap_axes(a))
            moved = None if mirrored is None else swap_axes(mirrored)
        name = "matmul_before_gather"
    elif isinstance(node.op, ScatterReduce) and (node.op.kind, node.op.axis) == ("sum", 0):
        moved, name = _after_scatter(node.op, *node.inputs), "matmul_after_scatter"
    else:
        return None
    if moved is not None:
        log.note(name, node.source)
    return moved


def fans_out(index: Value, rows: Size) -> bool:
    """Whether `index` names whole rows, each twice or more on average."""
    return index.shape[1] == 1 and sizes.estimate(index.shape[0]) >= 2 * sizes.estimate(rows) > 0


def fan_out_choices(graph: Graph) -> list[Size]:
    """Sizes whose signs decide whether a product in a graph of primitives is moved off its edges."""
    pairs = []
    for node in graph.nodes:
        if isinstance(node.op, Matmul) and node.outputs[0].ndim == 2:
            sides = (y for x in node.inputs for y in (x, swap_axes(x)))
            terms = (x for side in sides for block in _columns(side) for x, _ in _terms(block))
            pairs += [x.operands for x in terms if x.op == Take(0)]
        elif isinstance(node.op, ScatterReduce) and node.inputs[2].ndim == 2:
            has_product = any(_as_product(x) for x, _ in _terms(node.inputs[2]))
            pairs += [node.inputs[:2]] * has_product
    return [index.shape[0] - 2 * rows.shape[0] for rows, index in pairs]


def _is_gather(x: Value) -> bool:
    return (
        isinstance(x.op, Take)
        and x.op.axis == 0
        and fans_out(x.operands[1], x.operands[0].shape[0])
    )


def _terms(x: Value) -> Terms:
    """A slice of columns is taken of each term. A long sum counts as one."""
    found: Terms = []
    pending = [(x, False)]
    while pending and len(found) + len(pending) <= _MOST_TERMS:
        term, is_negated = pending.pop()
        columns = term.op if isinstance(term.op, Slice) and term.op.axis == 1 else None
        inner = term.operands[0] if columns else term
        if inner.op is None or (signs := _SIGNS.get(inner.op.name)) is None:
            found.append((term, is_negated))
        else:
            parts = (columns(part) if columns else part for part in inner.operands)
            pending += [(part, is_negated != x) for part, x in zip(parts, signs, strict=True)][::-1]
    return [(x, False)] if pending else found


def _total(terms: Terms) -> Value:
    return functools.reduce(operator.add, (-x if is_negated else x for x, is_negated in terms))


def _columns(x: Value) -> list[Value]:
    return list(map(without_zero, x.operands)) if x.op == Concat(1) else [x]


def _blocks(x: Value) -> list[Terms]:
    """The blocks of columns that `x` is joined from, if one of them is a gather or zeros.

    A difference of near rows would lose digits if their products were subtracted. So a sum is taken
    apart only where the rows are a block of their own too, whose product rounds as much.
    """
    tables = {block.operands[0] for block in _columns(x) if _is_gather(block)}

    def apart(block: Value) -> Terms:
        terms = _terms(block)
        is_safe = all(_is_gather(term) and term.operands[0] in tables for term, _ in terms)
        is_wide = sizes.estimate(block.shape[1]) >= SHORTEST_MATRIX_AXIS
        return terms if is_safe and is_wide else [(block, False)]

    blank: Size = sum([y.shape[1] for y in _columns(x) if is_zero(y)], start=0)
    is_worth = tables or sizes.known_at_most(SHORTEST_MATRIX_AXIS, blank)
    return list(map(apart, _columns(x))) if is_worth else []


def _with_gathered_left(matmul: Matmul, a: Value, b: Value) -> Value | None:
    if blocks := _blocks(a):
        # The terms that read the same rows share one product, with the sum of their weights.
        weights: dict[Value, Terms] = {}
        for terms, start in zip(blocks, Concat(1).starts(_columns(a)), strict=False):
            for x, is_negated in terms:
                weights.setdefault(x, []).append((narrow(b, 0, start, x.shape[1]), is_negated))
        return _total([(_rows_times(matmul, x, _total(own)), False) for x, own in weights.items()])
    if isinstance(a.op, Transpose) and (blocks := _blocks(swap_axes(a))):
        parts = ([(_columns_times(matmul, x, b), sign) for x, sign in terms] for terms in blocks)
        return concat(list(map(_total, parts)), 0)
    return None


def _rows_times(matmul: Matmul, block: Value, weight: Value) -> Value:
    if is_zero(block):
        return times_zeros(weight, (block.shape[0], weight.shape[1]))
    if not _is_gather(block):
        return matmul(block, weight)
    table, index = block.operands
    return Take(0)(matmul(table, weight), index)


def _columns_times(matmul: Matmul, block: Value, grad: Value) -> Value:
    if is_zero(block):
        return times_zeros(grad, (block.shape[1], grad.shape[1]))
    if not _is_gather(block):
        return matmul(swap_axes(block), grad)
    table, index = block.operands
    sums = _sum_rows(ScatterReduce("sum", 0), table.shape[0], index, grad)
    return matmul(swap_axes(where_named(index, table)), sums)


def times_zeros(factor: Value, shape: Shape) -> Value:
    """The product of zeros and `factor`: zero, or NaN in a column that is not finite."""
    return broadcast_to(reduce(factor * 0, "sum", 0, keepdims=True), shape)


def _as_product(x: Value) -> tuple[Op, Value, Value] | None:
    """The op, the rows and the weight of a product, or of some of its columns."""
    columns = x.op if isinstance(x.op, Slice) and x.op.axis == 1 else None
    product = x.operands[0] if columns else x
    if not isinstance(product.op, Matmul):
        return None
    rows, weight = product.operands
    return product.op, rows, columns(weight) if columns else weight


def _after_scatter(add: ScatterReduce, base: Value, index: Value, source: Value) -> Value | None:
    """Every term must be a product or a bias."""
    terms, count = _terms(source), base.shape[0]
    if not fans_out(index, count) or not any(_as_product(x) for x, _ in terms):
        return None
    moved = []
    for x, is_negated in terms:
        if product := _as_product(x):
            matmul, rows, weight = product
            moved.append((matmul(_sum_rows(add, count, index, rows), weight), is_negated))
        elif isinstance(x.op, Broadcast) and x.operands[0].shape[0] == 1:
            times = cast(count_writers(index, 0, count), x.dtype)
            moved.append((broadcast_to(times * x.operands[0], base.shape), is_negated))
        else:
            return None
    result = where_named(index, _total(moved))
    return result if filled_with(base) == 0 else base + result


def _sum_rows(add: ScatterReduce, count: Size, index: Value, rows: Value) -> Value:
    return add(full((count, rows.shape[1]), 0, rows.dtype), index, rows)


def where_named(index: Value, x: Value, axis: int = 0) -> Value:
    """Zero in the rows that `index` never names, where infinity times an empty sum would be NaN."""
    return where(count_writers(index, axis, x.shape[axis]) > 0, x, 0)
