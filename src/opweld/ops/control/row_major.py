"""A copy for a reader that would otherwise go across the rows of a table."""

from dataclasses import dataclass

import numpy as np

from opweld.ir.graph import Form, Node, Op, Reader, Type, Value, as_tuple
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Shape
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.views import View, broadcast_to, swap_axes


@dataclass(frozen=True)
class RowMajor(Op):
    """`x`, in memory of its own with the last axis innermost."""

    name = "row_major"
    form = Form.STORED

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [grad]

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        return x(index)


def by_columns(x: Value) -> Value:
    """`x`, such that the elements of a column are quick to read one after another."""
    if not _reads_table(x):
        return x
    return broadcast_to(swap_axes(RowMajor()(swap_axes(unexpanded(x)))), x.shape)


def _reads_table(x: Value) -> bool:
    """Whether `x` needs a matrix in memory, unlike a mask that is made from a row and a column."""
    pending, seen = [x], set()
    while pending:
        x = unexpanded(pending.pop())
        if x in seen or x.ndim < 2 or 1 in x.shape[-2:]:
            continue
        seen.add(x)
        if isinstance(x.op, Pointwise | Cast | View):
            pending += x.operands
        elif x.op and x.op.form is None:
            pending += as_tuple(x.op.decompose(*x.operands))
        else:
            return True
    return False
