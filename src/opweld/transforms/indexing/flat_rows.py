"""Shows rows that are gathered or scattered under more than two axes to be plain rows.

Layers with towers keep them as `[edges, 1, features]`, and those with lists of neighbours as
`[batch, nodes, neighbours, features]`. Behind such axes, a product would not see the gather.
"""

from opweld.ir import sizes
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Graph, Node, Value
from opweld.ops.primitives.index_structure import unexpanded_across
from opweld.ops.primitives.indexing import ScatterReduce, Take
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import (
    Broadcast,
    Concat,
    Reshape,
    Slice,
    as_rows,
    broadcast_to,
    concat,
    narrow,
    reshape,
)
from opweld.transforms.indexing.spreads import find_spread
from opweld.transforms.rewriting import rewrite

# The ops that make a sum, each with which of its operands it negates.
SIGNS = {"add": (False, False), "subtract": (False, True), "negative": (True,)}
# Sums are looked into this deep.
_DEEPEST = 4


def spread_rows(x: Value) -> Value:
    """The matrix `x`, with the gathers and repeats among its blocks of columns as matrices too."""
    whole = _behind_reshape(x)
    if whole is x or whole.op != Concat(whole.ndim - 1):
        found = _spread(x, 0)
        return x if found is None else found
    blocks = [(y, _spread(y, _DEEPEST)) for y in whole.operands]
    if all(found is None for _, found in blocks):
        return x
    return concat([as_rows(y) if found is None else found for y, found in blocks], 1)


def _spread(x: Value, depth: int) -> Value | None:
    """`x` as a matrix, if it is a gather, a repeat, or a sum of those."""
    x = _behind_reshape(x)
    if isinstance(x.op, Take) and x.ndim > 2:
        table, picks = x.operands
        index = row_index(table, picks, x.op.axis)
        return None if index is None else Take(0)(as_rows(table), index)
    if isinstance(x.op, Take | Broadcast):
        return as_rows(x) if find_spread(as_rows(x)) else None
    if not depth or x.op is None or x.op.name not in SIGNS:
        return None
    terms = [found for y in x.operands if (found := _spread(y, depth - 1)) is not None]
    return x.op(*terms) if len(terms) == len(x.operands) else None


def product_rows(x: Value, depth: int = _DEEPEST) -> Value:
    """`x` as a matrix, with its sums, biases and slices of columns taken of matrices too."""
    x = _behind_reshape(x)
    if x.ndim == 2 or x.op is None or not depth:
        return as_rows(x)
    if isinstance(x.op, Slice) and x.op.axis == x.ndim - 1:
        whole = product_rows(x.operands[0], depth - 1)
        return narrow(whole, 1, x.op.start, x.op.length, x.op.step)
    if isinstance(x.op, Broadcast) and sizes.product(x.operands[0].shape[:-1]) == 1:
        return broadcast_to(as_rows(x.operands[0]), as_rows(x).shape)
    if x.op.name in SIGNS:
        return x.op(*(product_rows(y, depth - 1) for y in x.operands))
    return as_rows(x)


def row_index(table: Value, index: Value, axis: int) -> Value | None:
    """The index into `table` as a matrix, if `index` picks whole rows of each of its matrices."""
    index, batch = unexpanded_across(index, axis), table.shape[:-2]
    if axis != table.ndim - 2 or index.shape[-1] != 1:
        return None
    if not batch:
        return index
    firsts = reshape(iota(sizes.product(batch)), (*batch, 1, 1)) * table.shape[-2]
    return as_rows(cast(index, INT64) + firsts)


def _behind_reshape(x: Value) -> Value:
    keeps_rows = isinstance(x.op, Reshape) and x.operands[0].shape[-1:] == x.shape[-1:]
    return x.operands[0] if keeps_rows else x


def flatten_rows(graph: Graph) -> Graph:
    has_towers = any(x.op == Take(0) and x.outputs[0].ndim == 3 for x in graph.nodes)
    return rewrite(graph, _flat_gather, _flat_scatter) if has_towers else graph


def _flat_gather(node: Node) -> Value | None:
    if not isinstance(node.op, Reshape) or not _has_one_tower(x := node.inputs[0]):
        return None
    return _gathered(x, 0) if node.outputs[0].shape == x.shape[::2] else None


def _gathered(x: Value, tower: int) -> Value | None:
    """`x[:, tower]`, if it is made of a gather."""
    if isinstance(x.op, Slice) and x.op.axis == 1 and x.shape[1] == 1:
        return _gathered(x.operands[0], x.op.start) if isinstance(x.op.start, int) else None
    if x.op == Take(0) and (index := unexpanded_across(x.operands[1], 0)).shape[1:] == (1, 1):
        return Take(0)(_tower(x.operands[0], tower), _tower(index, 0))
    blocks = {y: _gathered(y, tower) for y in x.operands} if x.op == Concat(2) else {}
    if all(found is None for found in blocks.values()):
        return None
    return concat(
        [_tower(y, tower) if (found := blocks[y]) is None else found for y in x.operands], 1
    )


def _flat_scatter(node: Node) -> Value | None:
    """For the gradient of such a gather, where it is a product or some of its columns."""
    if node.op != ScatterReduce("sum", 0) or not all(map(_has_one_tower, node.inputs)):
        return None
    base, index, source = node.inputs
    columns = source.op if isinstance(source.op, Slice) and source.op.axis == 2 else None
    whole = _tower(source.operands[0] if columns else source, 0)
    if not isinstance(whole.op, Matmul) or columns and columns.step != 1:
        return None
    rows = narrow(whole, 1, columns.start, source.shape[2]) if columns else whole
    return reshape(node.op(_tower(base, 0), _tower(index, 0), rows), base.shape)


def _has_one_tower(x: Value) -> bool:
    return x.ndim == 3 and x.shape[1] == 1


def _tower(x: Value, tower: int) -> Value:
    return reshape(narrow(x, 1, tower, 1), x.shape[::2])
