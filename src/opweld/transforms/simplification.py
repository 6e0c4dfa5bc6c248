"""Constant folding, and algebra that changes no bit of any result."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opweld.ir import dtypes
from opweld.ir.graph import Form, Graph, Node, Value
from opweld.ir.sizes import Poly, estimate
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.sources import Full, filled_with, full, full_like
from opweld.ops.primitives.views import Broadcast, Concat, broadcast_shapes, broadcast_to, narrow
from opweld.transforms.rewriting import rewrite


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, *RULES, are_pure=True)


def _ask_op(node: Node) -> Value | Sequence[Value] | None:
    if node.op.form not in (Form.HOST, Form.CONTROL) and all(0 in y.shape for y in node.outputs):
        return [full_like(y, 0) for y in node.outputs]
    return node.op.simplify(*node.inputs)


def _fold_fills(node: Node) -> Value | None:
    if not isinstance(node.op, (Pointwise, Cast)):
        return None
    numbers = [filled_with(x) for x in node.inputs]
    if any(n is None or isinstance(n, Poly) for n in numbers):
        return None
    arrays = (np.asarray(n).astype(x.dtype) for n, x in zip(numbers, node.inputs, strict=True))
    with np.errstate(all="ignore"):
        return full_like(node.outputs[0], node.op.reference(*arrays))  # type: ignore[arg-type]


def _drop_identity(node: Node) -> Value | None:
    if isinstance(node.op, Cast) and node.inputs[0].dtype == node.op.dtype:
        return node.inputs[0]
    if not isinstance(node.op, Pointwise):
        return None
    inputs, whole = node.inputs, node.outputs[0].dtype not in dtypes.FLOATS
    match node.op.function, *map(filled_with, inputs):
        case ("multiply", 1, _) | ("bitwise_and", True, _) | ("bitwise_or", False, _):
            return inputs[1]
        case ("multiply" | "divide", _, 1) | ("bitwise_and", _, True) | ("bitwise_or", _, False):
            return inputs[0]
        # For floats, adding zero turns -0.0 into 0.0.
        case ("add" | "subtract", _, 0) if whole:
            return inputs[0]
        case ("add", 0, _) if whole:
            return inputs[1]
        case ("divide", _, float(divisor)) if math.frexp(divisor)[0] == 0.5 and 1 < divisor < 2**64:
            return inputs[0] * (1 / divisor)
        case ("where", bool(condition), _, _):
            return inputs[1 if condition else 2]
        case ("where", *_) if inputs[1] is inputs[2]:
            return inputs[1]
    return None


def _add_pieces(node: Node) -> Value | None:
    """The gradients of slices are padded with zeros. Adding them piece by piece writes none."""
    ops = [x.op for x in node.inputs]
    if node.op.name != "add" or not isinstance(op := ops[0], Concat) or ops[1] != op:
        return None
    cuts = {cut for x in node.inputs for cut in op.starts(x.operands)}
    is_padded = all(any(filled_with(piece) == 0 for piece in x.operands) for x in node.inputs)
    if not is_padded or not all(isinstance(cut, int) for cut in cuts):
        return None
    spans = itertools.pairwise(sorted(map(estimate, cuts)))
    return op(*(node.op(*(narrow(x, op.axis, a, b - a) for x in node.inputs)) for a, b in spans))


def _add_zero_last(node: Node) -> Value | None:
    """Adding zero only turns -0.0 into 0.0, so one such addition serves a whole sum."""
    if node.op.name != "add" or node.outputs[0].dtype not in dtypes.FLOATS:
        return None
    a, b = map(without_zero, node.inputs)
    if (a, b) == node.inputs:
        return None
    terms = [x for x in (a, b) if not is_zero(x)] or [a]
    return node.op(node.op(*terms) if len(terms) == 2 else terms[0], full_like(a, 0))


def without_zero(x: Value) -> Value:
    if x.op is None or x.op.name != "add" or not any(map(is_zero, x.operands)):
        return x
    return x.operands[is_zero(x.operands[0])]


def is_zero(x: Value) -> bool:
    return isinstance(zero := filled_with(x), float) and zero == 0 and math.copysign(1, zero) > 0


def _compute_before_broadcast(node: Node) -> Value | None:
    """An op whose inputs all repeat along an axis need not be computed along it."""
    if not isinstance(node.op, Pointwise | Cast):
        return None
    small = [
        full((1,) * x.ndim, x.op.value, x.dtype) if isinstance(x.op, Full) else x
        for x in (x.operands[0] if isinstance(x.op, Broadcast) else x for x in node.inputs)
    ]
    shape = broadcast_shapes(node.op.name, *(x.shape for x in small))
    if shape == node.outputs[0].shape:
        return None
    return broadcast_to(node.op(*(broadcast_to(x, shape) for x in small)), node.outputs[0].shape)


RULES = (
    *(_ask_op, _fold_fills, _drop_identity),
    *(_compute_before_broadcast, _add_pieces, _add_zero_last),
)
