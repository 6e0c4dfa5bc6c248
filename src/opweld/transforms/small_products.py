"""Gives each product with short axes the form that keeps its wide axis in the lanes."""

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.products import Matmul, UnrolledMatmul, is_narrow, is_short, is_wide
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import Reshape, broadcast_to, expand_dims, reshape, swap_axes
from opweld.transforms.rewriting import rewrite


def shape_small_products(graph: Graph) -> Graph:
    return rewrite(graph, _reshaped, are_pure=True)


def _reshaped(node: Node) -> Value | None:
    if type(node.op) is not Matmul or node.outputs[0].dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    (a, b), (*batch, rows, columns) = node.inputs, node.outputs[0].shape
    terms = a.shape[-1]
    if not batch and is_narrow(terms) and is_narrow(columns) and (channels := _by_channel(a)):
        table = broadcast_to(b, (channels[0].shape[0], terms, columns))
        return reshape(UnrolledMatmul()(channels[0], table), (rows, columns))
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


def _by_channel(x: Value) -> list[Value]:
    """`x` as `[rows, channels, terms]`, if its rows are merged from those two axes."""
    shape = [n for n in x.operands[0].shape if n != 1] if isinstance(x.op, Reshape) else []
    if len(shape) < 3 or not is_wide(shape[1]) or sizes.product(shape[:2]) != x.shape[0]:
        return []
    return [reshape(x, (*shape[:2], x.shape[1]))]


def _is_shared(x: Value) -> bool:
    return unexpanded(x).shape[0] == 1


def _by_rows(matmul: Op, components: Value, weight: Value) -> Value:
    repeated = broadcast_to(unexpanded(weight), (components.shape[1], *weight.shape[1:]))
    return swap_axes(matmul(swap_axes(components, 0, 1), repeated), 0, 1)
