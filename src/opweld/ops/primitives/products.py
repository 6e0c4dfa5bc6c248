"""Matrix products."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import dtypes, scalar
from opweld.ir.graph import OPERATORS, Form, Node, Op, Reader, Type, Value, loops_over, reject
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Shape, Size, estimate
from opweld.ops.primitives.pointwise import Operand, as_value, cast, result_dtype
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import (
    Transpose,
    as_rows,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    reshape,
    squeeze,
    swap_axes,
)

# A matrix axis shorter than this does not fill a register tile.
SHORTEST_MATRIX_AXIS = 16


def is_short(size: Size) -> bool:
    """Whether an axis is known to fill no vector, like the components of a tensor in space."""
    return isinstance(size, int) and size < 8


def is_narrow(size: Size) -> bool:
    """Whether an axis is known to fill only a few vectors, and the last of them in part."""
    return isinstance(size, int) and size < 64 and size % 8 != 0


def is_wide(size: Size) -> bool:
    return isinstance(size, int) and size >= 8 and not is_narrow(size)


@dataclass(frozen=True)
class Matmul(Op):
    """[..., m, k] times [..., k, n], with equal batch axes.

    `rows_first` is a hint for a result in which a row's columns of all the matrices lie together.
    """

    memory_share: float | None = None
    rows_first: bool = False
    name = "matmul"
    form = Form.STORED

    def infer(self, a: Type, b: Type) -> Type:
        fits = len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2]
        if not fits or a.shape[-1] != b.shape[-2] or a.dtype != b.dtype or a.dtype == dtypes.BOOL:
            reject("matmul", "numbers of shapes [..., m, k] and [..., k, n]", f"{a} and {b}")
        return Type((*a.shape[:-1], b.shape[-1]), a.dtype)

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a.astype(np.float64) @ b.astype(np.float64) if a.dtype in dtypes.FLOATS else a @ b

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        a, b = node.inputs
        # Each gradient is made in its operand's own memory order, which its update then shares.
        to_a = swap_axes(self(b, swap_axes(grad))) if _is_swapped(a) else self(grad, swap_axes(b))
        to_b = swap_axes(self(swap_axes(grad), a)) if _is_swapped(b) else self(swap_axes(a), grad)
        return [to_a, to_b]

    def simplify(self, a: Value, b: Value) -> Value | None:
        # With a single row, column or term, no operand is reused in two directions.
        if a.shape[-1] in (0, 1) or 1 in (a.shape[-2], b.shape[-1]):
            return reduce(expand_dims(a, -1) * expand_dims(b, -3), "sum", -2)
        return None

    def element(self, node: Node, index: Shape, a: Reader, b: Reader) -> Expr:
        *batch, row, column = index
        loops, (term,) = loops_over([node.inputs[0].shape[-1]])
        body = scalar.apply("multiply", a((*batch, row, term)), b((*batch, term, column)))
        return scalar.fold("dot", loops, body)

    def rereads(self, node: Node, position: int) -> bool:
        return True


@dataclass(frozen=True)
class UnrolledMatmul(Matmul):
    """A product of a few terms as one expression, which needs no loop or buffer of its own."""

    form = Form.POINTWISE

    def element(self, node: Node, index: Shape, a: Reader, b: Reader) -> Expr:
        *batch, row, column = index
        total: Expr = scalar.Const(0.0, node.outputs[0].dtype)
        for term in range(estimate(node.inputs[0].shape[-1])):
            total = scalar.apply("fma", a((*batch, row, term)), b((*batch, term, column)), total)
        return total


def _is_swapped(x: Value) -> bool:
    return isinstance(x.op, Transpose) and x.op.axes[-2] == x.ndim - 1


def matmul(a: Operand, b: Operand) -> Value:
    """NumPy's `a @ b`: batch axes broadcast, and a vector counts as one row or column."""
    a, b = (cast(as_value(x), result_dtype(a, b)) for x in (a, b))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        reject("matmul", "shapes [..., m, k] and [..., k, n]", f"{a.shape} and {b.shape}")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), [-1])
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), [-2])
    if b.ndim == 2:
        # One tall product, so that the gradient of `b` is one product too.
        return reshape(Matmul()(as_rows(a), b), (*a.shape[:-1], b.shape[1]))
    batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    return Matmul()(*(broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))


OPERATORS["matmul"] = matmul
