"""Division, remainders, powers and clamping: the composites behind Python's operators."""

import math
from typing import Any

import numpy as np

from opweld.errors import DivisionByZero
from opweld.ir import dtypes
from opweld.ir.dtypes import BOOL, FLOATS, INT64
from opweld.ir.graph import OPERATORS, Value, reject
from opweld.ops.math.formulas import as_floats, formula
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.pointwise import (
    Operand,
    as_value,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    pointwise,
    result_dtype,
    sqrt,
    where,
    widen,
)
from opweld.ops.primitives.sources import filled_with, full_like, zeros_like

square = formula("square", np.square, lambda x: x * x, lambda g, y, x: g * (2 * x))
reciprocal = formula("reciprocal", np.reciprocal, lambda x: 1 / x, lambda g, y, x: -g * (y * y))
rsqrt = formula(
    "rsqrt", lambda x: 1 / np.sqrt(x), lambda x: 1 / sqrt(x), lambda g, y, x: -0.5 * g * (y * y * y)
)
# The square root in a norm or a standard deviation: its gradient at 0 is 0.
norm_root = formula(
    "norm_root", np.sqrt, sqrt, lambda g, y, x: where(equal(y, 0), 0, g / (2 * nonzero_or_one(y)))
)


def nonzero_or_one(x: Value) -> Value:
    return where(equal(x, 0), 1, x)


def isnan(x: Value) -> Value:
    return not_equal(x, x)


def isinf(x: Value) -> Value:
    return equal(abs(x), math.inf) if x.dtype in FLOATS else not_equal(x, x)


def signbit(x: Value) -> Value:
    """Whether `x` is below zero or is -0.0. The sign of a NaN is not seen."""
    return (x < 0) | (1 / x < 0) if x.dtype in FLOATS else x < 0


def _with_sign_of(x: Value, other: Value) -> Value:
    return where(signbit(other), -abs(x), abs(x))


copysign = formula(
    "copysign",
    np.copysign,
    _with_sign_of,
    lambda g, y, a, b: [where(equal(a, 0), 0, g * (y / a)), zeros_like(g)],
    inputs=2,
)


def _python_remainder(a: Value, b: Value) -> Value:
    rest = pointwise("fmod", a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return not_equal(rest, 0) & not_equal(rest < 0, divisor < 0)


def _floored_quotient(a: Value, b: Value) -> Value:
    # floor(a / b) is one too high where the quotient rounds up to a whole number.
    rest = pointwise("fmod", a, b)
    whole = pointwise("round", (a - rest) / b) - cast(_signs_differ(rest, b), a.dtype)
    return where(equal(b, 0), a / b, where(equal(whole, 0), 0 * (a / b), whole))


_floor_divide = formula(
    "floor_divide",
    np.floor_divide,
    _floored_quotient,
    lambda g, y, a, b: [zeros_like(g)] * 2,
    inputs=2,
)
_remainder = formula(
    "remainder",
    np.remainder,
    _python_remainder,
    lambda g, y, a, b: [g, -g * _floor_divide(a, b)],
    inputs=2,
)


def _integer_operands(op: str, a: Operand, b: Operand) -> tuple[Value, Value]:
    """The dividend, and a divisor that fails the call where it is zero."""
    dtype = result_dtype(a, b)
    if dtype == BOOL:
        reject(op, "numbers", "bool")
    a, b = cast(a, dtype), cast(b, dtype)
    known = filled_with(b)
    if isinstance(known, int) and known != 0:
        return a, b
    message = f"{op} needs integer divisors other than 0, got 0 at position {{position}}"
    return a, check(b, not_equal(b, 0), DivisionByZero, message)


def floor_divide(a: Operand, b: Operand) -> Value:
    """Python's `a // b`."""
    if result_dtype(a, b) in FLOATS:
        return _floor_divide(a, b)
    a, b = _integer_operands("floor_divide", a, b)
    quotient = pointwise("quotient", a, b)
    return quotient - cast(_signs_differ(a - quotient * b, b), a.dtype)


def trunc_divide(a: Operand, b: Operand) -> Value:
    """`a / b`, rounded toward zero."""
    if result_dtype(a, b) in FLOATS:
        return pointwise("trunc", pointwise("divide", a, b))
    return pointwise("quotient", *_integer_operands("trunc_divide", a, b))


def remainder(a: Operand, b: Operand) -> Value:
    """Python's `a % b`, which has the sign of `b`."""
    if result_dtype(a, b) in FLOATS:
        return _remainder(a, b)
    return _python_remainder(*_integer_operands("remainder", a, b))


def fmod(a: Operand, b: Operand) -> Value:
    """C's remainder, which has the sign of `a`."""
    if result_dtype(a, b) in FLOATS:
        return pointwise("fmod", a, b)
    return pointwise("fmod", *_integer_operands("fmod", a, b))


def _repeated_product(x: Value, count: int) -> Value:
    if count < 2:
        return x if count else full_like(x, 1)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _constant_power(x: Value, exponent: float) -> Value:
    # A chain of products loses one rounding for each factor, so long ones are left to `power`.
    if exponent.is_integer() and abs(exponent) <= 8:
        product = _repeated_product(x, int(abs(exponent)))
        return product if exponent >= 0 else 1 / product
    if abs(exponent) == 0.5:
        return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    return pointwise("power", x, exponent)


def _constant_power_gradient(g: Value, y: Value, x: Value, exponent: float) -> Value:
    return g * (exponent * power(x, exponent - 1)) if exponent else zeros_like(g)


_power_of = formula(
    "constant_power",
    lambda x, exponent: np.sqrt(x) ** (2 * exponent) if abs(exponent) == 0.5 else x**exponent,
    _constant_power,
    _constant_power_gradient,
)


def _integer_power(base: Value, exponent: Value) -> Value:
    result, squared = where(equal(exponent & 1, 1), base, 1), base
    for bit in range(1, 8 * exponent.dtype.itemsize):
        squared = squared * squared
        result = where(equal((exponent >> bit) & 1, 1), result * squared, result)
    return where((exponent < 0) & not_equal(abs(base), 1), 0, result)


def power(base: Operand, exponent: Operand) -> Value:
    """`base ** exponent`. An integer to a negative power is rounded toward zero."""
    dtype = result_dtype(base, exponent)
    if dtype == BOOL:
        return cast(power(cast(base, INT64), exponent), BOOL)
    if dtype in FLOATS and isinstance(exponent, int | float):
        x = cast(base, dtype)
        return x if exponent == 1 else square(x) if exponent == 2 else _power_of(x, exponent)
    if dtype in FLOATS:
        return cast(pointwise("power", *map(widen, as_floats("power", base, exponent))), dtype)
    if isinstance(exponent, int) and exponent >= 0:
        return _repeated_product(cast(base, dtype), exponent)
    return _integer_power(cast(base, dtype), cast(exponent, dtype))


def _clamp_gradient(g: Value, y: Value, x: Value, low: Value, high: Value) -> list[Value]:
    return [
        where((x >= low) & (x <= high), g, 0),
        where((x < low) & (low < high), g, 0),
        where((x > high) | (high < low), g, 0),
    ]


_clamp = formula(
    "clamp", np.clip, lambda x, low, high: minimum(maximum(x, low), high), _clamp_gradient, inputs=3
)
_clamp_min = formula(
    "clamp_min",
    np.maximum,
    maximum,
    lambda g, y, x, low: [where(x >= low, g, 0), where(x < low, g, 0)],
    inputs=2,
)
_clamp_max = formula(
    "clamp_max",
    np.minimum,
    minimum,
    lambda g, y, x, high: [where(x <= high, g, 0), where(x > high, g, 0)],
    inputs=2,
)


def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Value:
    """Limits `x` to a range. At either end of it the whole gradient goes to `x`."""
    bounds: list[Any] = [bound for bound in (low, high) if bound is not None]
    if not bounds:
        reject("clamp", "at least one bound", "none")
    dtype = result_dtype(x, *bounds)
    if dtype in FLOATS:
        return (_clamp_max if low is None else _clamp_min if high is None else _clamp)(x, *bounds)
    least, greatest = dtypes.limits(dtype)
    result = cast(as_value(x), dtype)
    if low is not None:
        result = maximum(result, max(low, least) if isinstance(low, int) else low)
    if high is not None:
        result = minimum(result, min(high, greatest) if isinstance(high, int) else high)
    return result


OPERATORS.update(floor_divide=floor_divide, remainder=remainder, power=power)
