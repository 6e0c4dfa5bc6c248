"""The op by which compiled code fails a call."""

from dataclasses import dataclass

import numpy as np

from opweld import errors
from opweld.ir import scalar, sizes
from opweld.ir.dtypes import BOOL, INTEGERS
from opweld.ir.graph import Form, Node, Op, Reader, Type, Value, reject
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Shape, Size
from opweld.ir.source import current_source
from opweld.ops.primitives.sources import filled_with


@dataclass(frozen=True)
class Check(Op):
    """Passes on integers `x` where `valid` holds, and fails the call elsewhere.

    `error` names a class in `opweld.errors`. `message` may name {value}, {position} and {bound}.
    A check runs only if its result is used.
    """

    error: str
    message: str
    bound: Size = 0
    name = "check"
    form = Form.POINTWISE

    def infer(self, x: Type, valid: Type) -> Type:
        if x.dtype not in INTEGERS or valid != Type(x.shape, BOOL):
            reject("check", "integers and a condition for each", f"{x} and {valid}")
        return x

    def reference(self, x: np.ndarray, valid: np.ndarray) -> np.ndarray:
        if not valid.all():
            position = int(valid.argmin())
            failure = scalar.Failure(getattr(errors, self.error), self.message, current_source())
            raise failure.exception(x.flat[position], position, sizes.estimate(self.bound))
        return x

    def simplify(self, x: Value, valid: Value) -> Value | None:
        return x if filled_with(valid) is True else None

    def element(self, node: Node, index: Shape, x: Reader, valid: Reader) -> Expr:
        failure = scalar.Failure(getattr(errors, self.error), self.message, node.source)
        position = sizes.flatten(index, node.outputs[0].shape)
        return scalar.Checked(x(index), valid(index), position, self.bound, failure)


def check(
    x: Value, valid: Value, error: type[errors.Error], message: str, bound: Size = 0
) -> Value:
    return Check(error.__name__, message, bound)(x, valid)
