"""A bfloat16 matmul in the form that dot-product instructions take: two terms to a word."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import scalar
from opweld.ir.dtypes import BFLOAT16, FLOAT32, UINT32
from opweld.ir.graph import Form, Node, Op, Reader, Type, loops_over
from opweld.ir.scalar import Apply, Const, Expr
from opweld.ir.sizes import Shape


@dataclass(frozen=True)
class Pair(Op):
    """Two bfloat16 numbers in the low and the high half of a uint32."""

    name = "pair"
    form = Form.POINTWISE

    def infer(self, low: Type, high: Type) -> Type:
        return Type(low.shape, UINT32)

    def reference(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.stack([low, high], -1).view(UINT32)[..., 0]

    def element(self, node: Node, index: Shape, *halves: Reader) -> Expr:
        low, high = (Apply("bitcast", (scalar.cast(x(index), FLOAT32),), UINT32) for x in halves)
        return scalar.apply("bitwise_or", scalar.apply("shift_right", low, Const(16, UINT32)), high)


@dataclass(frozen=True)
class PairedMatmul(Op):
    """[..., m, k] times [..., k, n] in float32, where each element is a `Pair` of terms."""

    memory_share: float | None = None
    name = "matmul"
    form = Form.STORED

    def infer(self, a: Type, b: Type) -> Type:
        return Type((*a.shape[:-1], b.shape[-1]), FLOAT32)

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = (np.ascontiguousarray(x).view(BFLOAT16).astype(float) for x in (a, b.mT))
        return a @ b.mT

    def element(self, node: Node, index: Shape, a: Reader, b: Reader) -> Expr:
        *batch, row, column = index
        loops, (term,) = loops_over([node.inputs[0].shape[-1]])
        operands = a((*batch, row, term)), b((*batch, term, column))
        return scalar.fold("dot", loops, Apply("multiply_pairs", operands, FLOAT32))

    def rereads(self, node: Node, position: int) -> bool:
        return True
