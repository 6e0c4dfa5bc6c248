"""Chooses the work that PyTorch's CUDA kernels do for us: products, convolution, some attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, FLOATS, HALVES
from opweld.ir.graph import Form, Node, Op, Type, Value, as_tuple
from opweld.ops.nn.attention import Attention
from opweld.ops.nn.convolutions import Convolution
from opweld.ops.primitives.pointwise import cast, not_equal, where
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import (
    behind_views,
    inverse_order,
    transpose,
)

Order = tuple[int, ...]
# The multiply-adds in a small product, and in each of a batch of matrices with two narrow sides.
_SMALL_PRODUCT, _SMALL_MATRIX, _NARROW = 2**21, 2**13, 16


@dataclass(frozen=True)
class Library(Op):
    """`inner` on views: each input is transposed by its `orders`, then broadcast to its `operands`.

    Each result's axes come in `result_order`, which is how the library lays them out.
    """

    inner: Op
    orders: tuple[Order, ...]
    operands: tuple[Type, ...]
    result_order: Order
    results: tuple[Type, ...]
    form = Form.ROUTINE

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return self.results


def keep_whole(node: Node) -> Value | None:
    """A rule for composites, and for half products before those are widened to float32."""
    op, shapes = node.op, [x.shape for x in (*node.inputs, *node.outputs)]
    if node.outputs[0].dtype not in FLOATS or any(0 in shape for shape in shapes):
        return None
    if isinstance(op, Convolution) and _is_regular(op):
        # Channels stay last between layers, where cuDNN is quickest.
        views = [view if not (view := unviewed(x))[0].node else whole(x) for x in node.inputs]
        last = op.rank + 1
        return _call(node, views, (last, *range(last)) if op.result == "weight" else None)
    if isinstance(op, Attention) and not op.dropout and not (op.masked and op.causal):
        return _attend(node, op)
    if isinstance(op, Matmul) and node.outputs[0].dtype in HALVES:
        return hand_over_product(node)
    return None


def hand_over_product(node: Node) -> Value | None:
    """CUDA has no products of integers, and takes longer over a small one than a fused loop does."""
    if not isinstance(node.op, Matmul):
        return None
    a, b = node.inputs
    is_theirs = a.dtype in HALVES or a.dtype in FLOATS and not _is_small(a, b)
    return _call(node, [unviewed(a), unviewed(b)]) if is_theirs else None


def _is_small(a: Value, b: Value) -> bool:
    *batch, rows, terms = a.shape
    sides = rows, terms, b.shape[-1]
    if sizes.known_at_most(sizes.product((*batch, *sides)), _SMALL_PRODUCT):
        return True
    narrow = [n for n in sides if sizes.known_at_most(n, _NARROW)]
    return len(narrow) >= 2 and sizes.known_at_most(sizes.product(sides), _SMALL_MATRIX)


def _is_regular(op: Convolution) -> bool:
    """Whether PyTorch's padding, which is the same on both sides, gives these positions.

    The margin after the image may differ from it by a part that no position reaches.
    """
    axes = zip(op.image, op.kernel, op.stride, op.dilation, op.before, strict=True)
    usual = tuple(
        (size + 2 * margin - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, gap, margin in axes
    )
    fixed = all(isinstance(margin, int) and margin >= 0 for margin in op.before)
    return fixed and op.positions == usual and op.rank <= 3


def _attend(node: Node, op: Attention) -> Value:
    inputs, dtype = list(node.inputs), node.outputs[0].dtype
    views, order = list(map(unviewed, inputs)), (0, 2, 1, 3) if inputs[0].ndim == 4 else None
    if not op.masked:
        return _call(node, views, order)
    mask, axes = views[3]
    if mask.dtype not in (BOOL, dtype):
        views[3] = cast(mask, dtype), axes
    # PyTorch's kernels do not all give zeros for a query that may see no key.
    seen = transpose(mask if mask.dtype == BOOL else not_equal(mask, -math.inf), axes)
    return where(reduce(seen, "max", -1, keepdims=True), _call(node, views, order), 0)


def _call(node: Node, views: Sequence[tuple[Value, Order]], order: Order | None = None) -> Value:
    order = order or tuple(range(node.outputs[0].ndim))
    return call_on_views(node.op, node.inputs, views, order)[0]


def call_on_views(
    op: Op, inputs: Sequence[Value], views: Sequence[tuple[Value, Order]], order: Order
) -> list[Value]:
    types, (sources, orders) = tuple(x.type for x in inputs), zip(*views, strict=True)
    results = as_tuple(op.infer(*types))
    stored = tuple(Type(tuple(y.shape[axis] for axis in order), y.dtype) for y in results)
    found = as_tuple(Library(op, orders, types, order, stored)(*sources))
    return [transpose(y, inverse_order(order)) for y in found]


def whole(x: Value) -> tuple[Value, Order]:
    return x, tuple(range(x.ndim))


def unviewed(x: Value) -> tuple[Value, Order]:
    return behind_views(x, broadcasts=True)
