"""Prepares products of bfloat16 numbers for a CPU that has dot-product instructions."""

from opweld.ir import sizes
from opweld.ir.dtypes import BFLOAT16, FLOAT32
from opweld.ir.graph import Graph, Node, Value
from opweld.ops.primitives.pairs import Pair, PairedMatmul
from opweld.ops.primitives.pointwise import Cast
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.views import View, narrow, pad_axis
from opweld.transforms.rewriting import rewrite


def pair_products(graph: Graph) -> Graph:
    return rewrite(graph, _pair)


def _pair(node: Node) -> Value | None:
    if not isinstance(node.op, Matmul) or node.outputs[0].dtype != FLOAT32:
        return None
    a, b = map(_before_widening, node.inputs)
    if a is None or b is None:
        return None
    return PairedMatmul(node.op.memory_share)(_in_pairs(a, -1), _in_pairs(b, -2))


def _before_widening(x: Value) -> Value | None:
    if isinstance(x.op, View):
        inner = _before_widening(x.operands[0])
        return None if inner is None else x.op(inner)
    return x.operands[0] if isinstance(x.op, Cast) and x.operands[0].dtype == BFLOAT16 else None


def _in_pairs(x: Value, axis: int) -> Value:
    count = sizes.ceil_divide(x.shape[axis], 2)
    even = pad_axis(x, axis, 0, 2 * count - x.shape[axis])
    return Pair()(*(narrow(even, axis, first, count, 2) for first in (0, 1)))
