"""Sums, means, extremes, variances and norms over axes."""

import math
from dataclasses import dataclass

import numpy as np

from opweld.errors import InvalidArgument
from opweld.ir import dtypes, sizes
from opweld.ir.dtypes import BOOL, FLOATS, INT64
from opweld.ir.graph import Node, Op, Type, Value, reject
from opweld.ir.sizes import Size
from opweld.ops.math.arithmetic import isinf, isnan, nonzero_or_one, norm_root, power, square
from opweld.ops.math.formulas import as_floats
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import Take
from opweld.ops.primitives.pointwise import (
    Operand,
    as_value,
    cast,
    equal,
    exp,
    log,
    maximum,
    not_equal,
    stop_gradient,
    where,
    widen,
)
from opweld.ops.primitives.reductions import Axes, first_element, normalize_axes, reduce
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import normalize_axis, replace_axis, reshape, squeeze


@dataclass(frozen=True)
class Pick(Op):
    """One element from each line along `axis`, at a trusted index that has size 1 there.

    It is `take` with a gradient that compares positions, so backward needs no scatter.
    """

    axis: int
    name = "pick"

    def infer(self, x: Type, index: Type) -> Type:
        return Take(self.axis).infer(x, index)

    def reference(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, index, self.axis)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        x, index = node.inputs
        return [where(equal(positions(x, self.axis), index), grad, 0), None]

    def decompose(self, x: Value, index: Value) -> Value:
        return Take(self.axis)(x, index)


@dataclass(frozen=True)
class Overall(Op):
    """The `max` or `min` of all elements. Ties share the gradient, and so do NaNs."""

    kind: str
    name = "overall_extreme"

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.max() if self.kind == "max" else x.min()

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        winners = equal(*node.inputs, *node.outputs) | isnan(*node.inputs)
        return [where(winners, cast(widen(grad) / sum(winners), grad.dtype), 0)]

    def decompose(self, x: Value) -> Value:
        return _extreme(x, self.kind, None, keepdims=False)


def positions(x: Value, axis: int) -> Value:
    """Each element's position along `axis`, in a shape that broadcasts against `x`."""
    return reshape(iota(x.shape[axis]), replace_axis((1,) * x.ndim, axis, x.shape[axis]))


def element_count(op: str, x: Value, axes: Axes) -> Size:
    """How many elements each result of a reduction over `axes` combines."""
    return sizes.product(x.shape[axis] for axis in normalize_axes(op, axes, x.ndim))


def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Integers and bools are summed as int64."""
    return reduce(_countable(as_value(x)), "sum", axis, keepdims=keepdims)


def prod(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return reduce(_countable(as_value(x)), "prod", axis, keepdims=keepdims)


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    (x,) = as_floats("mean", x)
    total = reduce(widen(x), "sum", axis, keepdims=keepdims)
    return cast(total / element_count("mean", x, axis), x.dtype)


def amax(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _extreme(as_value(x), "max", axis, keepdims)


def amin(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _extreme(as_value(x), "min", axis, keepdims)


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return reduce(cast(x, BOOL), "max", axis, keepdims=keepdims)


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return reduce(cast(x, BOOL), "min", axis, keepdims=keepdims)


def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The position of the first largest element. NaN beats every number."""
    return _position_of(as_value(x), "max", axis, keepdims)


def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Value:
    return _position_of(as_value(x), "min", axis, keepdims)


def var(x: Operand, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Value:
    """The sum of squared distances from the mean, divided by the count less `correction`."""
    (x,) = as_floats("var", x)
    return cast(_variance(widen(x), axis, correction, keepdims), x.dtype)


def std(x: Operand, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Value:
    (x,) = as_floats("std", x)
    return cast(norm_root(_variance(widen(x), axis, correction, keepdims)), x.dtype)


def norm(x: Operand, axis: Axes = None, *, order: float = 2, keepdims: bool = False) -> Value:
    """The vector norm. An element that is 0 gets no gradient."""
    (x,) = as_floats("norm", x)
    if math.isinf(order):
        return _extreme(abs(x), "max" if order > 0 else "min", axis, keepdims)

    def total(terms: Value) -> Value:
        return reduce(terms, "sum", axis, keepdims=keepdims)

    wide = widen(x)
    if order == 0:
        result = total(cast(not_equal(x, 0), wide.dtype))
    elif order == 1:
        result = total(abs(wide))
    elif order == 2:
        result = norm_root(total(square(wide)))
    else:
        result = _flat_at_zero(total(_flat_at_zero(abs(wide), order)), 1 / order)
    return cast(result, x.dtype)


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    (x,) = as_floats("logsumexp", x)
    axes, wide = normalize_axes("logsumexp", axis, x.ndim), widen(x)
    top = reduce(stop_gradient(wide), "max", axes, keepdims=True)
    top = where(isinf(top), 0, top)
    result = cast(log(reduce(exp(wide - top), "sum", axes, keepdims=True)) + top, x.dtype)
    return result if keepdims else squeeze(result, axes)


def _countable(x: Value) -> Value:
    return x if x.dtype in FLOATS else cast(x, INT64)


def _flat_at_zero(x: Value, exponent: float) -> Value:
    return where(equal(x, 0), 0 if exponent > 0 else math.inf, power(nonzero_or_one(x), exponent))


def _require_elements(op: str, result: Value, count: Size) -> Value:
    """`result`, which fails the call if it was reduced from no elements."""
    if count == 0:
        reject(op, "at least one element to choose from", "none")
    if sizes.known_at_most(1, count):
        return result
    found = full((), count, INT64)
    message = f"{op} needs at least one element to choose from, got none"
    return where(check(found, found > 0, InvalidArgument, message) > 0, result, False)


def _extreme(x: Value, kind: str, axes: Axes, keepdims: bool) -> Value:
    result = reduce(x, kind, axes, keepdims=keepdims)
    return _require_elements(kind, result, element_count(kind, x, axes))


def _position_of(x: Value, kind: str, axis: int | None, keepdims: bool) -> Value:
    if axis is None:
        flat = _position_of(reshape(x, (-1,)), kind, 0, False)
        return reshape(flat, (1,) * x.ndim) if keepdims else flat
    axis = normalize_axis(f"arg{kind}", axis, x.ndim)
    wins = equal(x, reduce(x, kind, axis, keepdims=True))
    wins = wins | isnan(x) if x.dtype in FLOATS else wins
    last = dtypes.limits(INT64)[1]
    first = reduce(where(wins, positions(x, axis), last), "min", axis, keepdims=keepdims)
    return _require_elements(f"arg{kind}", first, x.shape[axis])


def _variance(x: Value, axes: Axes, correction: float, keepdims: bool) -> Value:
    axes = normalize_axes("var", axes, x.ndim)
    first = first_element(stop_gradient(x), axes)
    freedom = maximum(full((), element_count("var", x, axes), x.dtype) - correction, 0)
    return reduce(x - first, "deviation", axes, keepdims=keepdims) / freedom
