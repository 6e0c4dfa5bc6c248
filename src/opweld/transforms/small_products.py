"""Gives each product with short axes the form that keeps its wide axis in the lanes."""

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ir.sizes import Shape
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.products import Matmul, UnrolledMatmul, is_narrow, is_short, is_wide
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import Reshape, broadcast_to, expand_dims, reshape, swap_axes
from opweld.transforms.rewriting import rewrite
from opweld.transforms.simplification import RULES


def shape_small_products(graph: Graph) -> Graph:
    return rewrite(graph, *RULES, _reshaped, _before_merging, are_pure=True)


def _reshaped(node: Node) -> Value | None:
    if type(node.op) is not Matmul or node.outputs[0].dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    (a, b), (*batch, rows, columns) = node.inputs, node.outputs[0].shape
    terms = a.shape[-1]
    if not batch and is_narrow(columns) and (shape := _unmerged(a)):
        table = broadcast_to(b, (shape[0], terms, columns))
        return reshape(UnrolledMatmul()(reshape(a, shape), table), (rows, columns))
    if is_short(terms):
        return UnrolledMatmul()(a, b)
    if len(batch) == 1 and is_short(batch[0]):
        # One weight for a few components: each row's components then lie together.
        if not is_short(rows) and _is_shared(b):
            return _by_rows(node.op, a, b)
        if not is_short(columns) and _is_shared(a):
            return swap_axes(_by_rows(node.op, swap_axes(b), swap_axes(a)))
    if is_short(rows) and is_short(columns) and not all(map(is_short, batch)):
        return reduce(expand_dims(a, -2) * expand_dims(swap_axes(b), -3), "sum", -1)
    return None


def _before_merging(node: Node) -> Value | None:
    shapes = filter(None, map(_unmerged, node.inputs)) if isinstance(node.op, Pointwise) else ()
    if (shape := next(iter(shapes), None)) is None:
        return None
    return reshape(node.op(*(reshape(x, shape) for x in node.inputs)), node.outputs[0].shape)


def _unmerged(x: Value) -> Shape | None:
    """`[rows, channels, components]`, if `x` is a matrix whose rows are merged from the first two."""
    if not isinstance(x.op, Reshape) or x.ndim != 2 or not is_narrow(x.shape[1]):
        return None
    shape = [n for n in x.operands[0].shape if n != 1]
    is_merged = len(shape) > 2 and is_wide(shape[1]) and sizes.product(shape[:2]) == x.shape[0]
    return (*shape[:2], x.shape[1]) if is_merged else None


def _is_shared(x: Value) -> bool:
    return unexpanded(x).shape[0] == 1


def _by_rows(matmul: Op, components: Value, weight: Value) -> Value:
    repeated = broadcast_to(unexpanded(weight), (components.shape[1], *weight.shape[1:]))
    return swap_axes(matmul(swap_axes(components, 0, 1), repeated), 0, 1)
