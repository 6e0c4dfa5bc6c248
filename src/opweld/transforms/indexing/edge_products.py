"""Moves matrix products from the many rows of a gather or scatter to the few rows behind it.

With `x[i]` for a gather and `S(g)` for the sum of rows of `g` by the same index:

    x[i] @ w     = (x @ w)[i]        a linear layer on messages
    x[i].T @ g   = x.T @ S(g)        the gradient of its weight
    S(g @ w)     = S(g) @ w          the gradient of its input

A row that is repeated along an axis counts as gathered, and a sum along an axis as `S`.
Each also holds term by term for a sum, and block by block for joined columns. Second
gradients have blocks of zeros among those, which need no product.
"""

import dataclasses
import functools
import operator

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.indexing import ScatterReduce
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS, Matmul
from opweld.ops.primitives.reductions import Reduce, reduce
from opweld.ops.primitives.sources import filled_with
from opweld.ops.primitives.views import (
    Broadcast,
    Concat,
    Slice,
    Transpose,
    broadcast_to,
    concat,
    narrow,
    reshape,
    swap_axes,
)
from opweld.transforms.indexing.flat_rows import SIGNS, product_rows, row_index, spread_rows
from opweld.transforms.indexing.spreads import ByIndex, Repeated, Spread, find_spread, where_used
from opweld.transforms.log import RewriteLog
from opweld.transforms.rewriting import rewrite_nodes
from opweld.transforms.simplification import is_zero, without_zero

# A value as values to add, each with whether it is negated.
Terms = list[tuple[Value, bool]]
_MOST_TERMS = 8
# A product of halves rounds its operands and its result, so moving it would round elsewhere.
_WIDE = dtypes.FLOAT32, dtypes.FLOAT64


def move_matmul_off_edges(log: RewriteLog, node: Node) -> Value | None:
    if node.outputs[0].dtype not in _WIDE:
        return None
    if isinstance(node.op, Matmul) and node.outputs[0].ndim == 2:
        a, b = node.inputs
        moved = _with_gathered_left(node.op, _flat_operand(a), b)
        if moved is None:
            mirrored = _with_gathered_left(node.op, _flat_operand(swap_axes(b)), swap_axes(a))
            moved = None if mirrored is None else swap_axes(mirrored)
        name = "matmul_before_gather"
    elif isinstance(node.op, ScatterReduce):
        moved, name = _after_sum(node), "matmul_after_scatter"
    else:
        return None
    if moved is not None:
        log.note(name, node.source)
    return moved


def move_matmul_after_reductions(graph: Graph, log: RewriteLog) -> Graph:
    """For sums along axes. Rows that are needed anyway are cheaper to sum as they are."""
    uses = graph.uses()
    sums = (x for x in graph.nodes if isinstance(x.op, Reduce) and uses[x.inputs[0]] == 1)
    chosen = {x for x in sums if x.outputs[0].dtype in _WIDE and _after_sum(x) is not None}

    def rule(node: Node) -> Value:
        log.note("matmul_after_scatter", node.source)
        moved = _after_sum(node)
        return node.outputs[0] if moved is None else moved

    return rewrite_nodes(graph, chosen, rule) if chosen else graph


def fan_out_choices(graph: Graph) -> list[Size]:
    """Sizes whose signs decide whether a product in a graph of primitives is moved off its edges."""
    spreads = []
    for node in graph.nodes:
        if isinstance(node.op, Matmul) and node.outputs[0].ndim == 2:
            sides = (y for x in map(_flat_operand, node.inputs) for y in (x, swap_axes(x)))
            terms = (x for side in sides for block in _columns(side) for x, _ in _terms(block))
            spreads += [found[1] for x in terms if (found := find_spread(x))]
        elif found_sum := _summed_products(node):
            spreads.append(found_sum[1])
    return [spread.excess for spread in spreads]


def _flat_operand(x: Value) -> Value:
    if isinstance(x.op, Transpose):
        return swap_axes(spread_rows(x.operands[0]))
    return spread_rows(x)


def _gathered(x: Value) -> tuple[Value, Spread] | None:
    found = find_spread(x)
    return found if found and found[1].pays else None


def _terms(x: Value) -> Terms:
    """A slice of columns is taken of each term. A long sum counts as one."""
    found: Terms = []
    pending = [(x, False)]
    while pending and len(found) + len(pending) <= _MOST_TERMS:
        term, is_negated = pending.pop()
        columns = term.op if isinstance(term.op, Slice) and term.op.axis == 1 else None
        inner = term.operands[0] if columns else term
        if inner.op is None or (signs := SIGNS.get(inner.op.name)) is None:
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
    tables = {found[0] for block in _columns(x) if (found := _gathered(block))}

    def apart(block: Value) -> Terms:
        terms = _terms(block)
        is_safe = all((found := _gathered(term)) and found[0] in tables for term, _ in terms)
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
    if not (found := _gathered(block)):
        return matmul(block, weight)
    return found[1].spread(matmul(found[0], weight))


def _columns_times(matmul: Matmul, block: Value, grad: Value) -> Value:
    if is_zero(block):
        return times_zeros(grad, (block.shape[1], grad.shape[1]))
    if not (found := _gathered(block)):
        return matmul(swap_axes(block), grad)
    table, spread = found
    return matmul(swap_axes(where_used(spread.times(), table)), spread.sums(grad))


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


def _summed_products(node: Node) -> tuple[Terms, Spread] | None:
    """The terms of the rows that a node sums, if a product is among them, and which it sums."""
    op, result = node.op, node.outputs[0]
    if not isinstance(op, ScatterReduce | Reduce) or op.kind != "sum" or result.ndim < 2:
        return None
    source = node.inputs[-1]
    if isinstance(op, Reduce) and (result.ndim - 1 in op.axes or result.shape == source.shape):
        return None
    terms = _terms(product_rows(source))
    if not any(_as_product(x) for x, _ in terms):
        return None
    if isinstance(op, Reduce):
        return terms, Repeated(result.shape[:-1], source.shape[:-1])
    if (index := row_index(result, node.inputs[1], op.axis)) is None:
        return None
    return terms, ByIndex(index, sizes.product(result.shape[:-1]), dataclasses.replace(op, axis=0))


def _after_sum(node: Node) -> Value | None:
    """Every term must be a product or a bias."""
    if not (found := _summed_products(node)) or not found[1].pays:
        return None
    (terms, spread), shape, moved = found, node.outputs[0].shape, []
    for x, is_negated in terms:
        if product := _as_product(x):
            matmul, rows, weight = product
            moved.append((matmul(spread.sums(rows), weight), is_negated))
        elif isinstance(x.op, Broadcast) and x.operands[0].shape[0] == 1:
            moved.append((cast(spread.times(), x.dtype) * x.operands[0], is_negated))
        else:
            return None
    result = reshape(where_used(spread.times(), _total(moved)), shape)
    has_base = isinstance(node.op, ScatterReduce) and filled_with(node.inputs[0]) != 0
    return node.inputs[0] + result if has_base else result
