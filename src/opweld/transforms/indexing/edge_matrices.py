"""Avoids the matrix that a linear layer makes for each edge, as in edge-conditioned convolutions.

With `m = h @ w` for that matrix and `⊗` for the outer product of two rows, the three factors are
grouped anew, so that `edge_products` can then take the large product to the nodes:

    S(u @ m)          = S((u ⊗ h) @ w)      the message, and the gradient of its input
    (x[i] ⊗ g) @ w.T  = g @ (x[i] @ w)      the gradient of `h`
    (x[i] ⊗ g).T @ h  = x[i].T @ (g ⊗ h)    the gradient of `w`
"""

from collections.abc import Iterator
from typing import NamedTuple

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.sizes import Size
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.indexing import ScatterReduce, Take
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS, Matmul
from opweld.ops.primitives.reductions import Reduce, reduce
from opweld.ops.primitives.views import (
    Reshape,
    Transpose,
    expand_dims,
    reshape,
    swap_axes,
    transpose,
)

# With fewer edges for each node, the nodes' matrices cost more in memory than they save in products.
_LEAST_DEGREE = 4


class _Applied(NamedTuple):
    """`rows` times the matrices `hidden @ weight + bias`. The weight is [rows' width, hidden's, result's]."""

    rows: Value
    hidden: Value
    weight: Value
    bias: Value | None


class _Outer(NamedTuple):
    """The factors of an outer product. It is a matmul's first operand, that transposed, or its second."""

    rows: Value
    grad: Value
    side: int


def regroup_products(node: Node) -> Value | None:
    if not (found := _candidate(node)) or sizes.estimate(found[0]) < 0:
        return None
    matmul, result = Matmul(), node.outputs[0]
    if isinstance(parts := found[1], _Applied):
        (base, index, _), weight = node.inputs, reshape(parts.weight, (-1, result.shape[1]))
        base = base if parts.bias is None else node.op(base, index, matmul(parts.rows, parts.bias))
        return node.op(base, index, matmul(_outer(parts.rows, parts.hidden), weight))
    (rows, grad, side), first = parts, node.inputs[0]
    if isinstance(node.op, Reduce):
        return reshape(matmul(swap_axes(rows), grad), result.shape)
    if side == 0:
        matrices = matmul(rows, reshape(node.inputs[1], (rows.shape[1], -1)))
        terms = expand_dims(grad, 2) * reshape(matrices, (*grad.shape, result.shape[1]))
        return reduce(terms, "sum", 1)
    hidden = node.inputs[1] if side == 1 else swap_axes(first)
    total = reshape(matmul(swap_axes(rows), _outer(grad, hidden)), (-1, hidden.shape[1]))
    return total if side == 1 else swap_axes(total)


def regrouping_choices(graph: Graph) -> Iterator[Size]:
    """Sizes whose signs decide what `regroup_products` does with a graph or with its gradient."""
    for excess, parts in filter(None, map(_candidate, graph.nodes)):
        yield excess
        if isinstance(parts, _Applied) and parts.rows.op == Take(0):
            yield _excess(*parts.rows.operands)


def _candidate(node: Node) -> tuple[Size, _Applied | _Outer] | None:
    """The edges beyond the fewest that pay, and the parts of a node that could be regrouped."""
    result = node.outputs[0]
    if result.ndim != 2 or result.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    if node.op == ScatterReduce("sum", 0):
        base, index, message = node.inputs
        applied = _as_applied(message) if unexpanded(index).shape[1] == 1 else None
        return applied and (_excess(base, index), applied)
    sides = list(node.inputs) if node.op == Reduce("sum", (0,)) else []
    if type(node.op) is Matmul:
        first, second = node.inputs
        sides = [first, *([swap_axes(first), second] if isinstance(first.op, Transpose) else ())]
    for side, found in enumerate(map(_factors, sides)):
        if found and (rows := found[0]).op == Take(0) and rows.operands[1].shape[1] == 1:
            return _excess(*rows.operands), _Outer(*found, side)
    return None


def _excess(table: Value, index: Value) -> Size:
    return index.shape[0] - _LEAST_DEGREE * table.shape[0]


def _outer(a: Value, b: Value) -> Value:
    product = expand_dims(a, 2) * expand_dims(b, 1)
    return reshape(product, (a.shape[0], a.shape[1] * b.shape[1]))


def _factors(x: Value) -> tuple[Value, Value] | None:
    """The two rows of which each row of `x` is the outer product."""
    if not isinstance(x.op, Reshape) or x.ndim != 2 or x.operands[0].op != Pointwise("multiply"):
        return None
    a, b = map(unexpanded, x.operands[0].operands)
    if a.ndim != 4 or (a.shape[2:], b.shape[1:3]) != ((1, 1), (1, 1)):
        return None
    is_whole = a.shape[0] == b.shape[0] == x.shape[0] and a.shape[1] * b.shape[3] == x.shape[1]
    return (_row(a), _row(b)) if is_whole and _are_wide(a.shape[1], b.shape[3]) else None


def _as_applied(x: Value) -> _Applied | None:
    total = x.operands[0] if isinstance(x.op, Reshape) else x
    # `regrouping_choices` sees a graph before it is simplified.
    if isinstance(total.op, Matmul) and (simple := total.op.simplify(*total.operands)) is not None:
        return _as_applied(reshape(simple, x.shape))
    if total.op != Reduce("sum", (2,)) or total.operands[0].op != Pointwise("multiply"):
        return None
    rows, matrices = total.operands[0].operands
    if (rows := unexpanded(rows)).ndim != 4 or not isinstance(matrices.op, Reshape):
        return None
    (edges, *_, terms, columns), matrices = matrices.shape, matrices.operands[0]
    if rows.shape != (edges, 1, terms, 1) or x.shape != (edges, columns):
        return None
    is_turned = matrices.op == Transpose((0, 2, 1)) and matrices.shape[1:] == (terms, columns)
    flat = reshape(matrices.operands[0] if is_turned else matrices, (edges, terms * columns))
    product, bias = flat.operands if flat.op == Pointwise("add") else (flat, None)
    if type(product.op) is not Matmul or not _are_wide(terms, columns):
        return None
    if bias is not None and (bias := unexpanded(bias)).shape != (1, terms * columns):
        return None

    def square(y: Value) -> Value:
        whole = reshape(y, (y.shape[0], *((columns, terms) if is_turned else (terms, columns))))
        return transpose(whole, (2, 0, 1) if is_turned else (1, 0, 2))

    hidden, weight = product.operands
    shared = None if bias is None else reshape(square(bias), (terms, columns))
    return _Applied(_row(rows), hidden, square(weight), shared)


def _row(x: Value) -> Value:
    """`x`, which has one long axis beside its edges, as a matrix."""
    while isinstance(x.op, Reshape | Transpose) and _long_axes(x) == _long_axes(x.operands[0]):
        if isinstance(x.op, Transpose) and x.op.axes[0] != 0:
            break
        (x,) = x.operands
    return reshape(x, _long_axes(x))


def _long_axes(x: Value) -> tuple[Size, ...]:
    return (*x.shape[:1], *(n for n in x.shape[1:] if n != 1))


def _are_wide(*lengths: Size) -> bool:
    return all(isinstance(n, int) and n >= SHORTEST_MATRIX_AXIS for n in lengths)
