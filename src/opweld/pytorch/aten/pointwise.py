"""Pointwise ops. The trace gives each result's dtype, so promotion is exactly PyTorch's."""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes

from opweld.ir.dtypes import BOOL, FLOAT32, FLOATS, HALVES, DType
from opweld.ir.graph import Value
from opweld.ops.math import activations, arithmetic, elementary
from opweld.ops.math.arithmetic import clamp, isinf, isnan
from opweld.ops.math.error_function import erfc
from opweld.ops.primitives.pointwise import (
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    pointwise,
    sign,
    sin,
    stop_gradient,
    where,
    widen,
)
from opweld.ops.primitives.sources import zeros_like
from opweld.ops.primitives.views import broadcast_to
from opweld.pytorch.aten.table import Decline, Site, lowers


def promoted(dtype: DType, *operands: Any) -> list[Any]:
    """The tensors among the operands in `dtype`. Numbers stay numbers, unless all are."""
    if not any(isinstance(x, Value) for x in operands):
        return [cast(operands[0], dtype), *operands[1:]]
    return [cast(x, dtype) if isinstance(x, Value) else x for x in operands]


def in_result_dtype(function: Callable[..., Value]) -> Callable[..., Value]:
    """A lowering that converts every tensor to the result's dtype, then applies `function`."""

    def lowering(*operands: Any, site: Site, **options: Any) -> Value:
        dtype = site.dtype
        # A wider scalar keeps its range beside halves, as a loss scale must.
        if dtype in HALVES and any(_is_wide_scalar(x) for x in operands):
            dtype = FLOAT32
        return cast(function(*promoted(dtype, *operands), **options), site.dtype)

    return lowering


def _is_wide_scalar(x: Any) -> bool:
    return isinstance(x, Value) and not x.ndim and x.dtype not in HALVES


def _primitive(name: str) -> Callable[..., Value]:
    return lambda *operands: pointwise(name, *operands)


def _widened(function: Callable[..., Value]) -> Callable[..., Value]:
    """For formulas of several steps, which halves take in float32."""
    return lambda *operands, **options: function(
        *(widen(x) if isinstance(x, Value) else x for x in operands), **options
    )


def scaled(x: Any, factor: Any) -> Any:
    if not isinstance(factor, Value) and factor == 1:
        return x
    if isinstance(x, Value):
        return x * promoted(x.dtype, x, factor)[1]
    return (
        x * factor if isinstance(x, int | float) and isinstance(factor, int | float) else _decline()
    )


def _decline() -> Value:
    raise Decline


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return pointwise("divide", a, b)
    return (arithmetic.floor_divide if rounding_mode == "floor" else arithmetic.trunc_divide)(a, b)


def _rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: pointwise(name, x) if x.dtype in FLOATS else x


def _round(x: Value, *, decimals: int = 0) -> Value:
    if x.dtype not in FLOATS or not decimals:
        return _rounding("round")(x)
    unit = 10.0 ** abs(decimals)
    return (
        pointwise("round", x * unit) / unit if decimals > 0 else pointwise("round", x / unit) * unit
    )


def _sign(x: Value) -> Value:
    # A flat function of x, so that its gradient is zero and not missing.
    return (
        x if x.dtype == BOOL else _rounding("trunc")(where(not_equal(x, 0) | isnan(x), sign(x), x))
    )


def _lerp(start: Value, end: Value, weight: Any) -> Value:
    # Measuring from the nearer end gives exactly `end` at a weight of 1.
    weight, gap = cast(weight, start.dtype), end - start
    return where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def _sinc(x: Value) -> Value:
    angle = arithmetic.nonzero_or_one(x) * math.pi
    return where(equal(x, 0), 1, sin(angle) / angle)


def _nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if x.dtype not in FLOATS:
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    x = where(equal(x, math.inf), largest if high is None else high, x)
    x = where(equal(x, -math.inf), -largest if low is None else low, x)
    return where(isnan(x), nan or 0.0, x)


def _softshrink(x: Value, limit: float) -> Value:
    return where(x > limit, x - limit, where(x < -limit, x + limit, stop_gradient(x) * 0))


def _constants(function: Callable[..., Value]) -> Callable[..., Value]:
    """For ops whose scalars are attributes, and so must be known when compiling."""

    def lowering(x: Value, *constants: Any) -> Value:
        known = all(isinstance(constant, int | float) for constant in constants)
        return function(x, *constants) if known else _decline()

    return lowering


def _hardtanh(x: Value, low: float, high: float) -> Value:
    if x.dtype in FLOATS:
        return activations.hardtanh(x, low, high)
    return clamp(x, int(low), int(high))


_PROMOTING: dict[str, Callable[..., Value]] = {
    "add": lambda a, b, alpha=1: pointwise("add", a, scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: pointwise("subtract", a, scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: pointwise("subtract", b, scaled(a, alpha)),
    "mul": _primitive("multiply"),
    "div true_divide": _divide,
    "floor_divide": arithmetic.floor_divide,
    "remainder": arithmetic.remainder,
    "fmod": arithmetic.fmod,
    "pow": arithmetic.power,
    "addcmul": _widened(lambda x, a, b, value=1: x + scaled(a, value) * b),
    "addcdiv": _widened(lambda x, a, b, value=1: x + scaled(a, value) / b),
    "lerp": _widened(_lerp),
    "neg": operator.neg,
    "abs": lambda x: x if x.dtype == BOOL else abs(x),
    "sign sgn": _sign,
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "round": _widened(_round),
    "frac": lambda x: x - pointwise("trunc", x),
    **{
        x: _primitive(x)
        for x in ["sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan2"]
    },
    **{
        x: getattr(elementary, x)
        for x in ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
    },
    **{x: getattr(elementary, x) for x in ["log2", "log10", "hypot", "logaddexp", "xlogy"]},
    "erfc": erfc,
    "special_xlog1py": elementary.xlog1py,
    "exp2": lambda x: arithmetic.power(2.0, x),
    "ldexp": lambda x, exponent: x * arithmetic.power(2.0, exponent),
    "angle": lambda x: where(isnan(x), x, where(x < 0, math.pi, zeros_like(x))),
    "logaddexp2": _widened(
        lambda a, b: elementary.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)
    ),
    "logit": lambda x, eps: (
        elementary.logit(x) if eps is None else elementary.clamped_logit(x, eps)
    ),
    "sinc": _widened(_sinc),
    "square": lambda x: arithmetic.power(x, 2),
    "reciprocal": arithmetic.reciprocal,
    "rsqrt": arithmetic.rsqrt,
    "copysign": arithmetic.copysign,
    "maximum max.other": maximum,
    "minimum min.other": minimum,
    "nan_to_num": _nan_to_num,
    "bitwise_not": operator.invert,
    "bitwise_and __and__": _primitive("bitwise_and"),
    "bitwise_or __or__": _primitive("bitwise_or"),
    "bitwise_xor __xor__": _primitive("bitwise_xor"),
    "bitwise_left_shift __lshift__": _primitive("shift_left"),
    "bitwise_right_shift __rshift__": _primitive("shift_right"),
    "relu": lambda x: activations.relu(x) if x.dtype in FLOATS else maximum(x, 0),
    **{
        x: getattr(activations, x) for x in ["sigmoid", "silu", "gelu", "log_sigmoid", "leaky_relu"]
    },
    "hardsigmoid": activations.hardsigmoid,
    "hardswish": activations.hardswish,
    "mish": _widened(activations.mish),
    "_prelu_kernel": activations.leaky_relu,
    "softplus": _constants(activations.softplus),
    "elu": _constants(activations.elu),
    "celu": _constants(lambda x, alpha: activations.elu(x, alpha, 1, 1 / alpha)),
    "hardtanh": _constants(_hardtanh),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "hardshrink": lambda x, limit: where(abs(x) <= limit, 0, x),
    "softshrink": _softshrink,
}
for _names, _function in _PROMOTING.items():
    lowers(*_names.split())(in_result_dtype(_function))


def _comparison(name: str, swapped: bool = False) -> Callable[..., Value]:
    def lowering(a: Any, b: Any, *, site: Site) -> Value:
        operands = promoted(site.common_dtype, a, b)
        return pointwise(name, *(operands[::-1] if swapped else operands))

    return lowering


def _logical(name: str) -> Callable[..., Value]:
    return lambda *operands: pointwise(name, *(cast(x, BOOL) for x in operands))


for _name, _function in {
    "eq": _comparison("equal"),
    "ne": _comparison("not_equal"),
    "lt": _comparison("less"),
    "le": _comparison("less_equal"),
    "gt": _comparison("less", swapped=True),
    "ge": _comparison("less_equal", swapped=True),
    "logical_not": _logical("invert"),
    "logical_and": _logical("bitwise_and"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "isnan": isnan,
    "isinf": isinf,
    "isfinite": lambda x: abs(x) < math.inf if x.dtype in FLOATS else equal(x, x),
    "signbit": arithmetic.signbit,
}.items():
    lowers(_name)(_function)


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(condition: Value, a: Any, b: Any, *, site: Site) -> Value:
    return where(condition, cast(a, site.dtype), cast(b, site.dtype))


@lowers("masked_fill")
def _masked_fill(x: Value, mask: Value, value: Any) -> Value:
    return where(mask, cast(value, x.dtype), x)


@lowers("_to_copy", "prims::convert_element_type")
def _to_copy(x: Value, *_: Any, site: Site, dtype: DType | None = None) -> Value:
    return cast(x, site.dtype)


@lowers("copy")
def _copy(destination: Value, source: Any, non_blocking: bool) -> Value:
    return broadcast_to(cast(source, destination.dtype), destination.shape)


@lowers("detach", "detach_copy")
def _detach(x: Value) -> Value:
    return stop_gradient(x) if x.dtype in FLOATS else x
