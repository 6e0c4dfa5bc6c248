"""Gives each batch of small matrix products the form that keeps its one wide axis in the lanes."""

from opweld.ir import dtypes
from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.products import Matmul, UnrolledMatmul, is_short
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import broadcast_to, expand_dims, swap_axes
from opweld.transforms.rewriting import rewrite


def shape_small_products(graph: Graph) -> Graph:
    if not any(map(_is_batched, graph.nodes)):
        return graph
    return rewrite(graph, _reshaped)


def _is_batched(node: Node) -> bool:
    result = node.outputs[0]
    is_float = result.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    return type(node.op) is Matmul and result.ndim > 2 and is_float


def _reshaped(node: Node) -> Value | None:
    if not _is_batched(node):
        return None
    (a, b), (*batch, rows, columns) = node.inputs, node.outputs[0].shape
    if len(batch) == 1 and is_short(batch[0]):
        # One weight for a few components: each row's components then lie together.
        if not is_short(rows) and _is_shared(b):
            return _by_rows(node.op, a, b)
        if not is_short(columns) and _is_shared(a):
            return swap_axes(_by_rows(node.op, swap_axes(b), swap_axes(a)))
    if all(map(is_short, batch)):
        return None
    if is_short(a.shape[-1]) and (is_short(rows) or is_short(columns)):
        return UnrolledMatmul()(a, b)
    if is_short(rows) and is_short(columns):
        return reduce(expand_dims(a, -2) * expand_dims(swap_axes(b), -3), "sum", -1)
    return None


def _is_shared(x: Value) -> bool:
    return unexpanded(x).shape[0] == 1


def _by_rows(matmul: Op, components: Value, weight: Value) -> Value:
    repeated = broadcast_to(unexpanded(weight), (components.shape[1], *weight.shape[1:]))
    return swap_axes(matmul(swap_axes(components, 0, 1), repeated), 0, 1)
