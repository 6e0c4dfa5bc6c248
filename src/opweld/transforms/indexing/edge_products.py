"""Moves matrix products from the many rows of a gather or scatter to the few rows behind it.

With `x[i]` for a gather and `S(g)` for the sum of rows of `g` by the same index:

    x[i] @ w     = (x @ w)[i]        a linear layer on messages
    x[i].T @ g   = x.T @ S(g)        the gradient of its weight
    S(g @ w)     = S(g) @ w          the gradient of its input
"""

import functools
import operator

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.sizes import Size
from opweld.ops.primitives.indexing import ScatterReduce, Take, count_writers
from opweld.ops.primitives.pointwise import where
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.sources import filled_with, full
from opweld.ops.primitives.views import Concat, Slice, Transpose, concat, narrow, swap_axes
from opweld.transforms.log import RewriteLog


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


def size_choices(graph: Graph) -> list[Size]:
    """Sizes whose signs decide whether a product in a graph of primitives is moved.

    Moving it changes the order of a sum, so code for symbolic sizes is used only while they keep
    the signs that they had when it was compiled.
    """
    pairs = []
    for node in graph.nodes:
        if isinstance(node.op, Matmul):
            blocks = (y for x in node.inputs for y in (x.operands if x.op == Concat(1) else [x]))
            pairs += [x.operands for x in blocks if x.op == Take(0)]
        elif isinstance(node.op, ScatterReduce) and isinstance(node.inputs[2].op, Matmul):
            pairs.append(node.inputs[:2])
    return list(dict.fromkeys(index.shape[0] - 2 * rows.shape[0] for rows, index in pairs))


def _is_gather(x: Value) -> bool:
    return (
        isinstance(x.op, Take)
        and x.op.axis == 0
        and fans_out(x.operands[1], x.operands[0].shape[0])
    )


def _blocks(x: Value) -> list[Value]:
    """The blocks of columns that `x` is joined from, if one of them is a gather."""
    blocks = list(x.operands) if x.op == Concat(1) else [x]
    return blocks if any(map(_is_gather, blocks)) else []


def _with_gathered_left(matmul: Matmul, a: Value, b: Value) -> Value | None:
    if blocks := _blocks(a):
        starts = Concat(1).starts(blocks)
        parts = (
            _rows_times(matmul, block, narrow(b, 0, start, block.shape[1]))
            for block, start in zip(blocks, starts, strict=False)
        )
        return functools.reduce(operator.add, parts)
    if isinstance(a.op, Transpose) and (blocks := _blocks(swap_axes(a))):
        return concat([_columns_times(matmul, block, b) for block in blocks], 0)
    return None


def _rows_times(matmul: Matmul, block: Value, weight: Value) -> Value:
    if not _is_gather(block):
        return matmul(block, weight)
    table, index = block.operands
    return Take(0)(matmul(table, weight), index)


def _columns_times(matmul: Matmul, block: Value, grad: Value) -> Value:
    if not _is_gather(block):
        return matmul(swap_axes(block), grad)
    table, index = block.operands
    sums = _sum_rows(ScatterReduce("sum", 0), table.shape[0], index, grad)
    return matmul(swap_axes(_where_named(index, table)), sums)


def _after_scatter(add: ScatterReduce, base: Value, index: Value, source: Value) -> Value | None:
    columns = source.op if isinstance(source.op, Slice) and source.op.axis == 1 else None
    product = source.operands[0] if columns else source
    if not isinstance(product.op, Matmul) or not fans_out(index, base.shape[0]):
        return None
    rows, weight = product.operands
    sums = _sum_rows(add, base.shape[0], index, rows)
    result = _where_named(index, product.op(sums, columns(weight) if columns else weight))
    return result if filled_with(base) == 0 else base + result


def _sum_rows(add: ScatterReduce, count: Size, index: Value, rows: Value) -> Value:
    return add(full((count, rows.shape[1]), 0, rows.dtype), index, rows)


def _where_named(index: Value, x: Value) -> Value:
    """Zero in the rows that `index` never names, where infinity times an empty sum would be NaN."""
    return where(count_writers(index, 0, x.shape[0]) > 0, x, 0)
