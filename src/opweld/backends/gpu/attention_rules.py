"""Chooses the attentions that our own kernels take, and brings their operands into shape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opweld.backends.gpu.attention import RESULT_ORDER, BlockedAttention, BlockedGradient
from opweld.backends.gpu.library_ops import Library, call_on_views, unviewed, whole
from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT64, HALVES
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.sizes import Shape
from opweld.ops.nn.attention import Attention, AttentionGradient
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.pointwise import widen
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import broadcast_to, reshape
from opweld.transforms.rewriting import rewrite_nodes

# Wider heads would not fit the shared memory.
WIDEST_HEAD = 128


def attend_in_blocks(node: Node) -> Value | Sequence[Value] | None:
    op = node.op
    if isinstance(op, Attention) and _has_blocks(op, node.inputs):
        return reshape(_in_blocks(op, node.inputs)[0], node.outputs[0].shape)
    if isinstance(op, AttentionGradient) and _has_blocks(op.attention, node.inputs[2:]):
        return _gradient_in_blocks(op.attention, *node.inputs)
    return None


def attend_without_statistics(graph: Graph) -> Graph:
    """Plain attention in halves stays with PyTorch's kernels where no gradient needs ours."""

    def is_plain(node: Node) -> bool:
        if not isinstance(node.op, Library) or not isinstance(node.op.inner, BlockedAttention):
            return False
        is_half = node.outputs[0].dtype in HALVES
        return is_half and len(node.inputs) == 3 and not uses[node.outputs[1]]

    def rule(node: Node) -> list[Value]:
        op: Any = node.op
        plain = replace(op, inner=op.inner.attention, results=op.results[:1])
        return [plain(*node.inputs), node.outputs[1]]

    uses = graph.uses()
    return rewrite_nodes(graph, set(filter(is_plain, graph.nodes)), rule)


def _has_blocks(op: Attention, inputs: Sequence[Value]) -> bool:
    widths = (x.shape[-1] for x in inputs[:3])
    fits = all(isinstance(n, int) and n <= WIDEST_HEAD for n in widths)
    is_finite = op.scale is None or math.isfinite(op.scale)
    is_empty = any(0 in x.shape for x in inputs)
    return fits and is_finite and not is_empty and op.dropout < 1 and inputs[0].dtype != FLOAT64


def _in_blocks(op: Attention, inputs: Sequence[Value]) -> list[Value]:
    return _blocked(BlockedAttention(op), inputs)


def _gradient_in_blocks(op: Attention, result: Value, grad: Value, *inputs: Value) -> list[Value]:
    mean = reduce(widen(grad) * widen(result), "sum", -1, keepdims=True)
    operands = *inputs[:3], grad, _in_blocks(op, inputs)[1], mean, *inputs[3:]
    found = _blocked(BlockedGradient(op), operands)
    return [reshape(y, x.shape) for x, y in zip(inputs, found, strict=False)]


def _blocked(op: BlockedAttention | BlockedGradient, inputs: Sequence[Value]) -> list[Value]:
    """Rows must lie along memory. Only a mask may be broadcast along them."""
    mask_at = len(inputs) - 1 - bool(op.attention.dropout) if op.attention.masked else None
    operands, views = [], []
    for at, x in enumerate(inputs):
        small = _with_four_axes(unexpanded(x) if at == mask_at else x, x.shape) if x.ndim else x
        source, order = view = unviewed(small)
        is_dense = not x.ndim or order[-1] == 3 and source.shape[-1] == small.shape[-1]
        operands.append(_with_four_axes(x, x.shape) if x.ndim else x)
        views.append(view if is_dense else whole(small))
    return call_on_views(op, operands, views, RESULT_ORDER)


def _with_four_axes(x: Value, full: Shape) -> Value:
    """`x` broadcasts to `full`, and still does once both have their leading axes merged."""
    if x.ndim > 4:
        x = broadcast_to(x, (*full[:-3], *x.shape[-3:]))
        return reshape(x, (sizes.product(x.shape[:-3]), *x.shape[-3:]))
    return reshape(x, (1,) * (4 - x.ndim) + x.shape)
