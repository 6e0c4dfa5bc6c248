"""Activation functions. At a kink each takes the side that PyTorch takes."""

import math
from typing import Any

import numpy as np

from opweld.ir.graph import Value, reject
from opweld.ops.math.formulas import formula
from opweld.ops.primitives.pointwise import (
    NORMAL_PEAK,
    TABLE,
    Operand,
    decay,
    exp,
    expm1,
    log1p_exp,
    logistic,
    logistic_gradient,
    maximum,
    minimum,
    pointwise,
    tanh,
    where,
)

_HALF_ROOT = math.sqrt(0.5)
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


_logistic = TABLE["logistic"].reference


def _past_limit(x: Value, beta: float, limit: float, line: Value, curve: Value) -> Value:
    """Softplus's choice. There is none to make where the curve has long rounded to the line."""
    is_same = beta == 1 and math.exp(-max(limit, 0)) < np.finfo(x.dtype).eps / 8
    return curve if is_same else where(x * beta > limit, line, curve)


relu = formula(
    "relu", lambda x: np.maximum(x, 0), lambda x: maximum(x, 0), lambda g, y, x: where(y <= 0, 0, g)
)
sigmoid = formula("sigmoid", _logistic, logistic, logistic_gradient)
silu = formula(
    "silu",
    lambda x: x * _logistic(x),
    lambda x: x * sigmoid(x),
    lambda g, y, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
)
log_sigmoid = formula(
    "log_sigmoid",
    lambda x: -np.logaddexp(0, -x),
    lambda x: minimum(x, 0) - log1p_exp(-abs(x)),
    lambda g, y, x: g * sigmoid(-x),
)
_softplus = formula(
    "softplus",
    lambda x, beta, limit: np.where(x * beta > limit, x, np.logaddexp(0, x * beta) / beta),
    lambda x, beta, limit: _past_limit(x, beta, limit, x, log1p_exp(x * beta) * (1 / beta)),
    lambda g, y, x, beta, limit: _past_limit(x, beta, limit, g, g * sigmoid(x * beta)),
)
_elu = formula(
    "elu",
    lambda x, below, above, rate: np.where(x > 0, x * above, np.expm1(x * rate) * below),
    lambda x, below, above, rate: where(x > 0, x * above, expm1(x * rate) * below),
    lambda g, y, x, below, above, rate: (
        g * where(x > 0, above, exp(where(x > 0, 0, x) * rate) * (below * rate))
    ),
)
_hardtanh = formula(
    "hardtanh",
    np.clip,
    lambda x, low, high: minimum(maximum(x, low), high),
    lambda g, y, x, low, high: where((x <= low) | (x >= high), 0, g),
)
hardsigmoid = formula(
    "hardsigmoid",
    lambda x: np.clip(x + 3, 0, 6) / 6,
    lambda x: minimum(maximum(x + 3, 0), 6) * (1 / 6),
    lambda g, y, x: where((x > -3) & (x < 3), g * (1 / 6), 0),
)
hardswish = formula(
    "hardswish",
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda x: x * hardsigmoid(x),
    lambda g, y, x: where(x <= -3, 0, where(x < 3, g * (x * (1 / 3) + 0.5), g)),
)


def _normal_cdf(x: Value) -> Value:
    return pointwise("normal_mass", x) + 0.5


def _gelu_angle(x: Any) -> Any:
    return x * (x * x * (_GELU_SLOPE * _GELU_CUBIC) + _GELU_SLOPE)


def _tanh_gelu_gradient(g: Value, y: Value, x: Value) -> Value:
    curve = tanh(_gelu_angle(x))
    slope = x * x * (1.5 * _GELU_SLOPE * _GELU_CUBIC) + 0.5 * _GELU_SLOPE
    return g * (curve * 0.5 + 0.5 + x * (1 - curve * curve) * slope)


_gelu = formula(
    "gelu",
    lambda x: x * 0.5 * (1 + TABLE["erf"].reference(x * _HALF_ROOT)),
    lambda x: x * _normal_cdf(x),
    lambda g, y, x: g * (_normal_cdf(x) + x * NORMAL_PEAK * decay(x * x * -0.5)),
)
_tanh_gelu = formula(
    "gelu_tanh",
    lambda x: x * 0.5 * (1 + np.tanh(_gelu_angle(x))),
    lambda x: x * (tanh(_gelu_angle(x)) * 0.5 + 0.5),
    _tanh_gelu_gradient,
)


def gelu(x: Operand, approximate: str = "none") -> Value:
    """`x` times the normal distribution function, exact or in its `tanh` form."""
    if approximate not in ("none", "tanh"):
        reject("gelu", 'approximate to be "none" or "tanh"', repr(approximate))
    return _gelu(x) if approximate == "none" else _tanh_gelu(x)


def softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above the threshold."""
    return _softplus(x, beta, threshold)


def elu(x: Operand, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    return _elu(x, alpha * scale, scale, input_scale)


def hardtanh(x: Operand, low: float = -1.0, high: float = 1.0) -> Value:
    """Like `clamp`, but with no gradient at the ends of the range."""
    return _hardtanh(x, low, high)


def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return where(x > 0, x, x * slope)


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))
