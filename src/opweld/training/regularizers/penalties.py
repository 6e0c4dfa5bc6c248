"""Regularizers that add a penalty to the loss."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT64
from opweld.ir.graph import Value, reject
from opweld.ops.indexing.row_sparse import Rows
from opweld.ops.indexing.sorting import topk
from opweld.ops.math.arithmetic import power
from opweld.ops.primitives.indexing import ScatterReduce, along_axis, take_slices
from opweld.ops.primitives.pointwise import (
    cast,
    equal,
    log,
    maximum,
    minimum,
    pointwise,
    sqrt,
    where,
)
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import constant, full
from opweld.ops.primitives.views import reshape
from opweld.training.regularizers.base import Progress, Regularizer, Strength
from opweld.training.regularizers.constraints import soft_threshold


@dataclass(eq=False)
class L1Norm(Regularizer):
    """λ Σ |w|. With `proximal`, weights move toward 0 by lr · λ instead, and stop there."""

    reg_lambda: Strength
    _: KW_ONLY
    proximal: bool = False
    strengths = ("reg_lambda",)

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        return self.reg_lambda * _total(abs(weight))

    def after_optimizer(self, weight: Value, progress: Progress) -> Value | None:
        return soft_threshold(weight, progress.lr * self.reg_lambda) if self.proximal else None


@dataclass(eq=False)
class L2Norm(Regularizer):
    """λ Σ w²."""

    reg_lambda: Strength
    strengths = ("reg_lambda",)

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        return self.reg_lambda * _total(weight * weight)


@dataclass(eq=False)
class ElasticNet(Regularizer):
    """l1 Σ |w| + l2 Σ w². With `proximal`, it is applied after the optimizer, with exact zeros."""

    l1: Strength
    l2: Strength
    _: KW_ONLY
    proximal: bool = False
    strengths = ("l1", "l2")

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        return self.l1 * _total(abs(weight)) + self.l2 * _total(weight * weight)

    def after_optimizer(self, weight: Value, progress: Progress) -> Value | None:
        if not self.proximal:
            return None
        return soft_threshold(weight, progress.lr * self.l1) / (1 + 2 * progress.lr * self.l2)


@dataclass(eq=False)
class LpNorm(Regularizer):
    """λ (Σ c^p)^(1/p), over the lengths c of the columns."""

    reg_lambda: Strength
    p_value: float = 0.5
    strengths = ("reg_lambda",)

    def validate(self) -> None:
        super().validate()
        if not 0 < self._number("p_value") < math.inf:
            self._reject("p_value", "finite and above 0")

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        p = float(self.p_value)
        return self.reg_lambda * _root(_total(_root(_column_squares(weight), p / 2)), 1 / p)


@dataclass(eq=False)
class L0ApproxNorm(Regularizer):
    """λ max(0, Σ min(c, α) / α - budget), over the lengths c of the columns."""

    reg_lambda: Strength
    alpha: Strength = 0.01
    budget: Strength = 0
    strengths = ("reg_lambda", "alpha", "budget")

    def validate(self) -> None:
        super().validate()
        if self._number("alpha") == 0:
            self._reject("alpha", "above 0")

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        lengths = _root(_column_squares(weight))
        excess = _total(minimum(lengths, self.alpha)) / self.alpha - self.budget
        return self.reg_lambda * where(excess <= 0, 0, excess)


class _Trimmed(Regularizer):
    k: int

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.k, numbers.Integral) or self.k < 0:
            self._reject("k", "an integer of at least 0")

    def _trimmed_total(self, weight: Value) -> Value:
        size = abs(reshape(weight, weight.shape or (1,)))
        largest = topk(size, sizes.minimum(int(self.k), size.shape[-1])).indices
        zeros = full(largest.shape, 0, size.dtype)
        return _total(ScatterReduce("set", size.ndim - 1)(size, largest, zeros))


@dataclass(eq=False)
class L1NormTrimmed(_Trimmed):
    """λ Σ |w|, without the `k` largest along the last axis."""

    reg_lambda: Strength
    k: int
    strengths = ("reg_lambda",)

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        return self.reg_lambda * self._trimmed_total(weight)


@dataclass(eq=False)
class ElasticNetL1NormTrimmed(_Trimmed):
    """l1 Σ |w| without the `k` largest along the last axis, plus l2 Σ w² over everything."""

    l1: Strength
    l2: Strength
    k: int
    strengths = ("l1", "l2")

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        return self.l1 * self._trimmed_total(weight) + self.l2 * _total(weight * weight)


@dataclass(eq=False)
class GroupL1Norm(Regularizer):
    """λ Σ sqrt(n) sqrt(‖group‖² + stabilizing_val). `groups` lists the sizes n of runs of columns.

    With `proximal`, each group shrinks after the optimizer instead, and can become exactly zero.
    """

    reg_lambda: Strength
    groups: Sequence[int]
    stabilizing_val: Strength = 0
    _: KW_ONLY
    proximal: bool = False
    strengths = ("reg_lambda", "stabilizing_val")

    def validate(self) -> None:
        super().validate()
        listed = self.groups if isinstance(self.groups, Sequence | np.ndarray) else ()
        if not len(listed) or not all(isinstance(n, numbers.Integral) and n > 0 for n in listed):
            self._reject("groups", "a list of positive integers")
        if self.proximal and self._number("stabilizing_val", 0):
            self._reject("stabilizing_val", "0 with proximal=True")

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        lengths = _root(self._group_squares(weight) + self.stabilizing_val)
        return self.reg_lambda * _total(self._size_factors(weight) * lengths)

    def after_optimizer(self, weight: Value, progress: Progress) -> Value | None:
        if not self.proximal:
            return None
        lengths = sqrt(self._group_squares(weight))
        threshold = progress.lr * self.reg_lambda * self._size_factors(weight)
        kept = take_slices(
            where(lengths <= threshold, 0, 1 - threshold / lengths), self._owners(), 0
        )
        matrix = _as_matrix(weight)
        return reshape(matrix * along_axis(kept, 1, matrix.ndim), weight.shape)

    def _owners(self) -> Value:
        return constant(np.repeat(np.arange(len(self.groups)), self.groups))

    def _size_factors(self, weight: Value) -> Value:
        return constant(np.sqrt(np.asarray(self.groups, FLOAT64)).astype(weight.dtype))

    def _group_squares(self, weight: Value) -> Value:
        squares = _column_squares(weight)
        if squares.shape[0] != (covered := int(sum(self.groups))):
            reject("GroupL1Norm", f"groups that add up to {squares.shape[0]} columns", covered)
        return Rows(self._owners(), squares).table(len(self.groups))


def _poly(t: Value, given: Mapping[str, float]) -> Value:
    return power(maximum(1 - t / given["max_iter"], 0), given["power"])


def _stairs(t: Value, given: Mapping[str, float]) -> Value:
    return pointwise("power", given["gamma"], pointwise("floor", t / given["stepsize"]))


# From a policy to the options that it cannot do without, and its discount at step t.
_DISCOUNTS: dict[str, tuple[set[str], Callable[[Value, Mapping[str, float]], Value]]] = {
    "fixed": (set(), lambda t, given: cast(1, t.dtype)),
    "inv": (set(), lambda t, given: power(1 + given["gamma"] * t, -given["power"])),
    "step": ({"stepsize"}, _stairs),
    "exp": (set(), lambda t, given: pointwise("power", given["gamma"], t)),
    "poly": ({"max_iter"}, _poly),
}
_DISCOUNT_DEFAULTS = {"gamma": 1.0, "power": 1.0}
_FLOOR = 1e-9


@dataclass(eq=False)
class LogBarrier(Regularizer):
    """-λ d(t) Σ log(w), with a discount d that fades. It also keeps each weight at 1e-9 or more."""

    reg_lambda: Strength
    discount_policy: str = "inv"
    discount_options: Mapping[str, float] | None = None
    strengths = ("reg_lambda",)

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.discount_policy, str) or self.discount_policy not in _DISCOUNTS:
            self._reject("discount_policy", f"one of {', '.join(_DISCOUNTS)}")
        needed, given = _DISCOUNTS[self.discount_policy][0], self.discount_options or {}
        allowed = needed | _DISCOUNT_DEFAULTS.keys()
        if not isinstance(given, Mapping) or not needed <= given.keys() <= allowed:
            wanted = "".join(f"{name} and " for name in needed)
            self._reject("discount_options", f"a dict with {wanted}at most gamma and power")
        for name, number in given.items():
            is_fit = isinstance(number, numbers.Real) and 0 <= float(number) < math.inf
            if not is_fit or (name in needed and number == 0):
                self._reject("discount_options", f"a dict whose {name} is a positive number")

    def on_loss(self, weight: Value, progress: Progress) -> Value:
        given = _DISCOUNT_DEFAULTS | {n: float(x) for n, x in (self.discount_options or {}).items()}
        discount = _DISCOUNTS[self.discount_policy][1](cast(progress.step, FLOAT64), given)
        # A weight on the floor gets no gradient, which would throw it by 1e9 · lr.
        barrier = _total(log(where(weight <= _FLOOR, _FLOOR, weight)))
        return -self.reg_lambda * cast(discount, weight.dtype) * barrier

    def after_optimizer(self, weight: Value, progress: Progress) -> Value:
        return maximum(weight, _FLOOR)


def _total(x: Value) -> Value:
    return reduce(x, "sum")


def _as_matrix(weight: Value) -> Value:
    """A vector counts as one row."""
    return reshape(weight, (1,) * (2 - weight.ndim) + weight.shape)


def _column_squares(weight: Value) -> Value:
    """The squared length of each column of [out, in], or each input channel of [out, in, ...]."""
    matrix = _as_matrix(weight)
    return reduce(matrix * matrix, "sum", [0, *range(2, matrix.ndim)])


def _root(x: Value, exponent: float = 0.5) -> Value:
    """`x ** exponent`, with a gradient of 0 instead of NaN at 0."""
    is_zero = equal(x, 0)
    return where(is_zero, 0, power(where(is_zero, 1, x), exponent))
