"""A way to compute something again, later, instead of keeping it."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import scalar
from opweld.ir.dtypes import BOOL
from opweld.ir.graph import Form, Node, Op, Reader, Type, Value, reject
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Shape
from opweld.ops.primitives.views import broadcast_to


@dataclass(frozen=True)
class After(Op):
    """`x`, but not before `signal` is known.

    Equal nodes are one node, so work on `x` itself would be shared with the forward pass and kept.
    """

    name = "after"
    form = Form.VIEW

    def infer(self, x: Type, signal: Type) -> Type:
        if signal != x:
            reject("after", f"a signal of type {x}", signal)
        return x

    def reference(self, x: np.ndarray, signal: np.ndarray) -> np.ndarray:
        return x

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        return [grad, None]

    def element(self, node: Node, index: Shape, x: Reader, signal: Reader) -> Expr:
        return scalar.apply("where", scalar.Const(True, BOOL), x(index), signal(index))


def after(x: Value, signal: Value) -> Value:
    return After()(x, broadcast_to(signal, x.shape))
