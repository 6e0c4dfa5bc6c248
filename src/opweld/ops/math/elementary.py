"""Elementary functions that are built from the primitive ones without losing digits."""

import math

import numpy as np

from opweld.ir.graph import Value
from opweld.ops.math.activations import sigmoid
from opweld.ops.math.arithmetic import isinf, isnan, nonzero_or_one, rsqrt
from opweld.ops.math.formulas import Function, formula
from opweld.ops.primitives.pointwise import (
    cos,
    equal,
    exp,
    expm1,
    log,
    log1p,
    log1p_exp,
    maximum,
    minimum,
    pointwise,
    sin,
    sqrt,
    where,
)

# Past this, x * x + 1 equals x * x in float64, and x * x is still finite in float32.
_LARGE = 2.0**28


def _odd(x: Value, of_magnitude: Value) -> Value:
    return where(x < 0, -of_magnitude, where(equal(x, 0), x, of_magnitude))


def _half_exp(x: Value) -> Value:
    """`exp(x) / 2`, which is finite for a little longer than `exp(x)`."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def _sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return _odd(x, where(abs(x) > 20, _half_exp(abs(x)), 0.5 * (grown + grown / (grown + 1))))


def _asinh(x: Value) -> Value:
    moderate = log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)))
    return _odd(x, where(abs(x) > _LARGE, log(abs(x)) + math.log(2), moderate))


def _acosh(x: Value) -> Value:
    return where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def _other_leg(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def _hypot(a: Value, b: Value) -> Value:
    long, short = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = short / nonzero_or_one(long)
    return where(isinf(a) | isinf(b), math.inf, long * sqrt(1 + ratio * ratio))


def _logaddexp(a: Value, b: Value) -> Value:
    return maximum(a, b) + log1p_exp(where(equal(a, b), 0, -abs(a - b)))


def _whole_logarithm(x: Value, base: float) -> Value:
    """The logarithm to `base`, exact at its powers, since programs round it up or down."""
    rough = log(x) * (1 / math.log(base))
    whole = pointwise("round", rough)
    return where(equal(pointwise("power", base, whole), x), whole, rough)


def _times_unless_zero(a: Value, b: Value, logarithm: Value) -> Value:
    return where(equal(a, 0) & ~isnan(b), 0, a * logarithm)


tan = formula("tan", np.tan, lambda x: sin(x) / cos(x), lambda g, y, x: g * (1 + y * y))
asin = formula(
    "asin",
    np.arcsin,
    lambda x: pointwise("atan2", x, _other_leg(x)),
    lambda g, y, x: g / _other_leg(x),
)
acos = formula(
    "acos",
    np.arccos,
    lambda x: pointwise("atan2", _other_leg(x), x),
    lambda g, y, x: -g / _other_leg(x),
)
atan = formula(
    "atan", np.arctan, lambda x: pointwise("atan2", x, 1), lambda g, y, x: g / (1 + x * x)
)
sinh = formula("sinh", np.sinh, _sinh, lambda g, y, x: g * cosh(x))
cosh: Function = formula(
    "cosh", np.cosh, lambda x: _half_exp(x) + _half_exp(-x), lambda g, y, x: g * sinh(x)
)
asinh = formula("asinh", np.arcsinh, _asinh, lambda g, y, x: g * rsqrt(x * x + 1))
acosh = formula("acosh", np.arccosh, _acosh, lambda g, y, x: g * rsqrt(x * x - 1))
atanh = formula(
    "atanh", np.arctanh, lambda x: 0.5 * (log1p(x) - log1p(-x)), lambda g, y, x: g / (1 - x * x)
)
log2 = formula(
    "log2", np.log2, lambda x: _whole_logarithm(x, 2.0), lambda g, y, x: g / (x * math.log(2))
)
log10 = formula(
    "log10", np.log10, lambda x: _whole_logarithm(x, 10.0), lambda g, y, x: g / (x * math.log(10))
)
hypot = formula("hypot", np.hypot, _hypot, lambda g, y, a, b: [g * (a / y), g * (b / y)], inputs=2)
logaddexp = formula(
    "logaddexp",
    np.logaddexp,
    _logaddexp,
    lambda g, y, a, b: [g * sigmoid(a - b), g * sigmoid(b - a)],
    inputs=2,
)
xlogy: Function = formula(
    "xlogy",
    lambda a, b: np.where((a == 0) & ~np.isnan(b), 0, a * np.log(b)),
    lambda a, b: _times_unless_zero(a, b, log(b)),
    lambda g, y, a, b: [where(equal(a, 0) & (b <= 0), 0, xlogy(g, b)), g * a / b],
    inputs=2,
)
xlog1py: Function = formula(
    "xlog1py",
    lambda a, b: np.where((a == 0) & ~np.isnan(b), 0, a * np.log1p(b)),
    lambda a, b: _times_unless_zero(a, b, log1p(b)),
    lambda g, y, a, b: [where(equal(a, 0) & (b <= -1), 0, xlog1py(g, b)), g * a / (b + 1)],
    inputs=2,
)
logit = formula(
    "logit",
    lambda x: np.log(x / (1 - x)),
    lambda x: log(x / (1 - x)),
    lambda g, y, x: where((x < 0) | (x > 1), math.nan, g / abs(x * (1 - x))),
)


def clamped_logit(x: Value, eps: float) -> Value:
    """The logit of `x`, kept `eps` away from 0 and 1."""
    return logit(where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)))
