"""float32 exp, log, sin, cos, tanh and erf as polynomials in scalar expressions, so they vectorise.

Most coefficients are minimax fits for relative error. Each function is within a few units in the
last place, and treats NaN, infinities and subnormals as the C library does.
"""

import functools
import math
from collections.abc import Callable, Sequence

from opweld.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, convert
from opweld.ir.scalar import Apply, Const, Expr, apply, cast

# ln 2 in two parts, so that its product with a small integer is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
# Adding this rounds a float32 to an integer, which then stands in its low bits.
_ROUNDER = 1.5 * 2**23

# (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2
_EXP = (0.5, 0.1666652, 0.0416662, 0.00836883, 0.0013951046)
# (log(1 + r) - r) / r² for 1 + r in [sqrt(1/2), sqrt(2)]
_LOG = (-0.49999988, 0.33333308, -0.25001517, 0.20003006, -0.16611236, 0.14163691, -0.1320847,
        0.13003384, -0.07822151)  # fmt: skip
# f(x) / x as a quotient of polynomials in x², up to where f rounds to 1
_ERF = (
    (1.1283791, 0.19040728, 0.052748837, 0.0037656536, 0.00028488386, 2.050085e-06),
    (1.0, 0.5020768, 0.11410946, 0.014969289, 0.0011625449, 3.8091748e-05),
    3.92,
)
_TANH = (
    (1.0, 0.13380371, 0.003494811, 2.0596275e-05, 1.3336851e-08),
    (1.0, 0.46713686, 0.025874026, 0.00032843632, 7.769284e-07),
    9.01,
)
# sin(r) / r as a polynomial in r², for |r| <= pi / 2
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
# 2**203 / (2 pi), which is cut into seven pieces of 29 bits
_TURNS_PER_RADIAN = 0x145F306DC9C882A53F84EAFA3EA69BB81B6C52B3278872083FC


def expand(expr: Expr) -> Expr:
    """A rule for `Rewriter`: the polynomial for a float32 function that has one."""
    if isinstance(expr, Apply) and expr.dtype == FLOAT32 and expr.function in _FUNCTIONS:
        return _FUNCTIONS[expr.function](expr.operands[0])
    return expr


def _do(function: str, *operands: Expr | float) -> Expr:
    dtype = next((x.dtype for x in operands[function == "where" :] if isinstance(x, Expr)), FLOAT32)
    return apply(
        function, *(x if isinstance(x, Expr) else Const(convert(x, dtype), dtype) for x in operands)
    )


def _bits(x: Expr, dtype: DType) -> Expr:
    return Apply("bitcast", (x,), dtype)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = _do("fma", x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = _do("fma", result, x, coefficient)
    return result


def _exp_parts(x: Expr) -> tuple[Expr, Expr, Expr]:
    """`p`, `a` and `b` with exp(x) = (1 + p) * a * b. Two factors reach subnormals and infinity."""
    rounded = _do("fma", x, 1 / math.log(2), _ROUNDER)
    n = _do("subtract", rounded, _ROUNDER)
    r = _do("fma", n, -_LN2_LOW, _do("fma", n, -_LN2_HIGH, x))
    p = _do("fma", _do("multiply", r, r), _polynomial(r, _EXP), r)
    biased = _do("add", _bits(rounded, INT32), 2 * 127)
    half = _do("shift_right", biased, 1)
    a, b = (_do("shift_left", k, 23) for k in (half, _do("subtract", biased, half)))
    return p, _bits(a, FLOAT32), _bits(b, FLOAT32)


def _exp(x: Expr) -> Expr:
    # Masked scores are common, and an underflow is slow, so those lanes compute exp(0) instead.
    vanishes = _do("less", x, -104)
    p, a, b = _exp_parts(_do("where", vanishes, 0, _do("minimum", x, 89)))
    return _do("where", vanishes, 0, _do("multiply", _do("fma", p, a, a), b))


def _expm1(x: Expr) -> Expr:
    p, a, b = _exp_parts(_do("maximum", _do("minimum", x, 89), -20))
    scale = _do("multiply", a, b)
    small = _do("where", _do("equal", x, 0), x, _do("fma", p, scale, _do("subtract", scale, 1)))
    return _do("where", _do("less", 20, x), _do("multiply", _do("fma", p, a, a), b), small)


def _log(x: Expr) -> Expr:
    tiny = _do("less", x, 2.0**-126)
    bits = _bits(_do("where", tiny, _do("multiply", x, 2.0**23), x), INT32)
    exponent = _do("shift_right", _do("subtract", bits, 0x3F3504F3), 23)
    r = _do("subtract", _bits(_do("subtract", bits, _do("shift_left", exponent, 23)), FLOAT32), 1)
    n = _do("subtract", cast(exponent, FLOAT32), _do("where", tiny, 23, 0))
    rest = _do("fma", _do("multiply", r, r), _polynomial(r, _LOG), _do("fma", n, _LN2_LOW, r))
    regular = _do("where", _do("less", x, math.inf), _do("fma", n, _LN2_HIGH, rest), x)
    irregular = _do("where", _do("equal", x, 0), -math.inf, math.nan)
    return _do("where", _do("less_equal", x, 0), irregular, regular)


def _log1p(x: Expr) -> Expr:
    # The second term makes up for the rounding of 1 + x.
    u = _do("add", x, 1)
    lost = _do("divide", _do("subtract", x, _do("subtract", u, 1)), u)
    result = _do("add", _log(u), _do("where", _do("equal", lost, lost), lost, 0))
    return _do("where", _do("equal", x, 0), x, result)


def _saturating(
    top: Sequence[float], bottom: Sequence[float], end: float
) -> Callable[[Expr], Expr]:
    def function(x: Expr) -> Expr:
        square = _do("multiply", x, x)
        ratio = _do(
            "divide", _do("multiply", x, _polynomial(square, top)), _polynomial(square, bottom)
        )
        unclamped = _do("where", _do("less", square, end * end), ratio, x)
        return _do("maximum", _do("minimum", unclamped, 1), -1)

    return function


def _turns(x: Expr) -> Expr:
    """The angle as a fraction of a turn in [-1/2, 1/2], in float64.

    Each piece's product with a float32 is exact, so no angle is too large.
    """

    def fraction(turns: Expr) -> Expr:
        return _do("subtract", turns, _do("round", turns))

    pieces = (math.ldexp(_TURNS_PER_RADIAN >> 203 - n & 2**29 - 1, -n) for n in range(29, 204, 29))
    parts = (fraction(_do("multiply", cast(x, FLOAT64), piece)) for piece in pieces)
    return fraction(functools.reduce(functools.partial(_do, "add"), parts))


def _sine_of_turns(turns: Expr) -> Expr:
    """For up to a quarter of a turn either way."""
    r = _do("multiply", turns, math.tau)
    return cast(_do("multiply", r, _polynomial(_do("multiply", r, r), _SIN)), FLOAT32)


def _sin(x: Expr) -> Expr:
    turns = _turns(x)
    below = _do("minimum", turns, _do("subtract", 0.5, turns))
    result = _sine_of_turns(_do("maximum", below, _do("subtract", -0.5, turns)))
    return _do("where", _do("less", _do("abs", x), 1e-4), x, result)


def _cos(x: Expr) -> Expr:
    return _sine_of_turns(_do("subtract", 0.25, _do("abs", _turns(x))))


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": _sin,
    "cos": _cos,
    "erf": _saturating(*_ERF),
    "tanh": _saturating(*_TANH),
}
