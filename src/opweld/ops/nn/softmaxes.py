"""Softmax and its logarithm."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opweld.ir.graph import Node, Op, Type, Value
from opweld.ops.math.formulas import as_floats
from opweld.ops.primitives.pointwise import (
    Operand,
    cast,
    equal,
    exp,
    log,
    stop_gradient,
    where,
    widen,
)
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import normalize_axis


@dataclass(frozen=True)
class Softmax(Op):
    """With `masked`, a line that is all -inf gives zeros instead of NaN."""

    axis: int
    masked: bool = False
    name = "softmax"

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        result = np.exp(LogSoftmax(self.axis).reference(x))
        hidden = (x == -np.inf).all(self.axis, keepdims=True)
        return np.where(hidden & self.masked, 0, result)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        g, y = widen(grad), widen(node.outputs[0])
        return [cast(y * (g - _total(g * y, self.axis)), grad.dtype)]

    def decompose(self, x: Value) -> Value:
        shift, scale = self.statistics(widen(x))
        return cast(exp(widen(x) - shift) * scale, x.dtype)

    def statistics(
        self,
        x: Value,
        hint: Callable[[Value], Value] = lambda x: x,
        weigh: Callable[[Value], Value] = exp,
    ) -> tuple[Value, Value]:
        """What each line is shifted by before it is weighed, and what it is scaled by after.

        What is reduced goes through `hint` first.
        """
        top = reduce(hint(stop_gradient(x)), "max", self.axis, keepdims=True)
        hidden = equal(top, -math.inf)
        shift = where(hidden, 0, top) if self.masked else top
        total = _total(hint(weigh(x - shift)), self.axis)
        return shift, 1 / (where(hidden, 1, total) if self.masked else total)


@dataclass(frozen=True)
class LogSoftmax(Op):
    axis: int
    name = "log_softmax"

    def infer(self, x: Type) -> Type:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64)
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        g, y = widen(grad), widen(node.outputs[0])
        return [cast(g - exp(y) * _total(g, self.axis), grad.dtype)]

    def decompose(self, x: Value) -> Value:
        shifted = widen(x) - _top(widen(x), self.axis)
        return cast(shifted - log(_total(exp(shifted), self.axis)), x.dtype)


def _top(x: Value, axis: int) -> Value:
    return reduce(stop_gradient(x), "max", axis, keepdims=True)


def _total(x: Value, axis: int) -> Value:
    return reduce(x, "sum", axis, keepdims=True)


def softmax(x: Operand, axis: int = -1) -> Value:
    (x,) = as_floats("softmax", x)
    return Softmax(normalize_axis("softmax", axis, x.ndim))(x)


def log_softmax(x: Operand, axis: int = -1) -> Value:
    (x,) = as_floats("log_softmax", x)
    return LogSoftmax(normalize_axis("log_softmax", axis, x.ndim))(x)
