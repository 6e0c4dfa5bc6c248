"""Regularizers that only change a parameter after the optimizer."""

import math
from dataclasses import dataclass

from opweld.ir.graph import Value, reject
from opweld.ops.primitives.pointwise import maximum, minimum, sqrt, where
from opweld.ops.primitives.reductions import reduce
from opweld.training.regularizers.base import Progress, Regularizer, Strength


def soft_threshold(weight: Value, threshold: Value) -> Value:
    """Moves each element toward zero by `threshold`, and no further."""
    return weight - minimum(maximum(weight, -threshold), threshold)


@dataclass(eq=False)
class BoundedGradientProjection(Regularizer):
    """Clips to [lb, ub]. An open end moves inward by `epsilon`, and None means no bound."""

    lb: Strength = None
    ub: Strength = None
    left_open: bool = False
    right_open: bool = False
    epsilon: Strength = 1e-9
    strengths = ("lb", "ub", "epsilon")

    def validate(self) -> None:
        if not 0 < (margin := self._number("epsilon", math.ulp(0))) < math.inf:
            self._reject("epsilon", "finite and above 0")
        low = -math.inf if self.lb is None else self._number("lb", -math.inf)
        high = math.inf if self.ub is None else self._number("ub", math.inf)
        is_open = self.left_open or self.right_open
        has_room = low + margin * self.left_open <= high - margin * self.right_open
        if not has_room or (is_open and low == high):
            got = f"{'[('[self.left_open]}{low}, {high}{'])'[self.right_open]}"
            reject(type(self).__name__, "a range that is not empty", got)

    def after_optimizer(self, weight: Value, progress: Progress) -> Value:
        if self.lb is not None:
            weight = maximum(weight, self.lb + self.epsilon if self.left_open else self.lb)
        if self.ub is not None:
            weight = minimum(weight, self.ub - self.epsilon if self.right_open else self.ub)
        return weight


@dataclass(eq=False)
class _RowNorm(Regularizer):
    norm: Strength = 1.0
    strengths = ("norm",)

    def validate(self) -> None:
        if not 0 < self._number("norm") < math.inf:
            self._reject("norm", "finite and above 0")

    def _lengths(self, weight: Value) -> Value:
        return sqrt(reduce(weight * weight, "sum", range(1, weight.ndim), keepdims=True))


class MaxNorm(_RowNorm):
    """Scales each row that is longer than `norm` down to that length."""

    def after_optimizer(self, weight: Value, progress: Progress) -> Value:
        length = self._lengths(weight)
        return weight * where(length > self.norm, self.norm / (length + 1e-12), 1)


class ConstantNorm(_RowNorm):
    """Scales every row to the length `norm`."""

    def after_optimizer(self, weight: Value, progress: Progress) -> Value:
        return weight * (self.norm / (self._lengths(weight) + 1e-12))


@dataclass(eq=False)
class SparseLpNorm(Regularizer):
    """With p = 1, moves each element toward 0 by λ. With p = 2, scales it by 1 - λ."""

    p: float
    reg_lambda: Strength
    strengths = ("reg_lambda",)

    def validate(self) -> None:
        super().validate()
        if self._number("p") not in (1, 2):
            self._reject("p", "1 or 2")

    def after_optimizer(self, weight: Value, progress: Progress) -> Value:
        if self.p == 1:
            return soft_threshold(weight, self.reg_lambda)
        return (1 - self.reg_lambda) * weight


class SparseL1Norm(SparseLpNorm):
    """Moves each element toward 0 by λ."""

    def __init__(self, reg_lambda: Strength) -> None:
        super().__init__(1, reg_lambda)


class SparseL2Norm(SparseLpNorm):
    """Scales each element by 1 - λ."""

    def __init__(self, reg_lambda: Strength) -> None:
        super().__init__(2, reg_lambda)
