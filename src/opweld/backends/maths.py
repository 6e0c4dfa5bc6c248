"""exp, log, tanh, erf and their kin as polynomials in scalar expressions, so they vectorise.

The coefficients are minimax or Chebyshev fits, or Taylor's. Each function is within a few units in
the last place, and treats NaN, infinities and subnormals as the C library does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opweld.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, convert
from opweld.ir.scalar import Apply, Const, Expr, apply, cast

# (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2
_EXP = (0.5, 0.1666652, 0.0416662, 0.00836883, 0.0013951046)
# exp(r) in the same range, with a relative error under 1e-7
_SHORT_EXP = (1.0, 0.9999997, 0.49999148, 0.16667639, 0.04189816, 0.008290272)
# (log(1 + r) - r) / r² for 1 + r in [sqrt(1/2), sqrt(2)]
_LOG = (-0.49999988, 0.33333308, -0.25001517, 0.20003006, -0.16611236, 0.14163691, -0.1320847,
        0.13003384, -0.07822151)  # fmt: skip
# f(x) / x as a quotient of polynomials in x², up to where f rounds to 1
_ERF = (
    (1.1283791, 0.19040728, 0.052748837, 0.0037656536, 0.00028488386, 2.050085e-06),
    (1.0, 0.5020768, 0.11410946, 0.014969289, 0.0011625449, 3.8091748e-05),
    3.92,
)
_NORMAL_MASS = (
    [x * 0.5 ** (degree + 1.5) for degree, x in enumerate(_ERF[0])],
    [x * 0.5**degree for degree, x in enumerate(_ERF[1])],
    _ERF[2] * math.sqrt(2),
)
_TANH = (
    (1.0, 0.13380371, 0.003494811, 2.0596275e-05, 1.3336851e-08),
    (1.0, 0.46713686, 0.025874026, 0.00032843632, 7.769284e-07),
    9.01,
)
# For float64: (2 atanh(s) - 2 s) / s³ in s²; erf(x) / x in x² up to 1; and from there to 6,
# erfc(x) exp(x²) in (x - 2.5) / (x + 2.5)
_ATANH = tuple(2 / n for n in range(3, 23, 2))
_ERF_NEAR = (1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
             0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707,
             -1.492473690741966e-05, 1.6447424703317362e-06, -1.6208483801871705e-07,
             1.3720064546777686e-08, -7.795898827002142e-10)  # fmt: skip
_ERF_FAR = (0.21080636406114356, -0.3717367339489732, 0.251713193217456, -0.12503305237885554,
            0.0399225390747838, -0.0039937011641469865, -0.002642365927759658,
            0.0008759154019168855, 0.00022837955896605415, -0.00012887649615317198,
            -3.4172229273553035e-05, 1.8609712314617464e-05, 7.48480117852628e-06,
            -2.2842173094341345e-06, -1.5625258507743158e-06, 8.134380709229634e-08)  # fmt: skip
# (log(1 + r) - r) / r² for r in [0, 1]
_LOG_UNIT = (-0.49999648, 0.3332132, -0.24857157, 0.19153629, -0.13753743, 0.07920378,
             -0.030065289, 0.0053646895)  # fmt: skip
# (sin(r) / r - 1) / r² and (cos(r) - 1) / r² as polynomials in r², for |r| <= 0.83
_SIN = (-0.1666665, 0.00833187, -0.00019477257)
_COS = (-0.5, 0.0416666, -0.0013886126, 2.433412e-05)
# pi / 2 in three positive parts, which are enough for an angle up to the second number
_QUARTER_TURN, _FAR_ANGLE = (1.57079625, 7.5497894e-08, 5.3903025e-15), 2.0**20


@dataclass(frozen=True)
class _Format:
    """What exp and log need to know of a floating type."""

    integer: DType
    fraction_bits: int
    bias: int
    # ln 2 in two parts, so that its product with a small integer is exact.
    ln2: tuple[float, float]
    exp: Sequence[float]
    # Outside this range exp is zero or infinite.
    least: float
    greatest: float
    # The bits of sqrt(1/2).
    root: int


_FORMATS = {
    FLOAT32: _Format(INT32, 23, 127, (0.693359375, -2.12194440e-4), _EXP, -104, 89, 0x3F3504F3),
    FLOAT64: _Format(
        INT64,
        52,
        1023,
        (0.6931471803691238, 1.9082149292705877e-10),
        [1 / math.factorial(n) for n in range(2, 14)],
        -746,
        710,
        0x3FE6A09E667F3BCD,
    ),
}


def expand(expr: Expr) -> Expr:
    """A rule for `Rewriter`: the polynomial for a function that has one.

    A `ratio` in it is a division that may be off by two units in the last place.
    """
    if isinstance(expr, Apply) and (function := _FUNCTIONS.get(expr.dtype, {}).get(expr.function)):
        return function(*expr.operands)
    return expr


def expand_on_cpu(can_scale: bool, expr: Expr) -> Expr:
    """The same, with functions that only a CPU's emitter has.

    `sin_if` and `cos_if` take a condition, an angle, and the result for where it does not hold.
    If the CPU `can_scale`, `scale_if` gives `m * 2**n` where a condition holds, and elsewhere 0.
    """
    match expr:
        case Apply("sin" | "cos" as name, (x,)) if x.dtype == FLOAT32:
            is_far = _do("less", _FAR_ANGLE, _do("abs", x))
            return apply(f"{name}_if", is_far, x, _sine(x, name == "cos"))
        case Apply("exp", (x,)) if can_scale and x.dtype == FLOAT32:
            return _scaled_exp(x)
    return expand(expr)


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


def _doublings(x: Expr, sign: int, offset: int) -> tuple[Expr, Expr]:
    """The whole number `n` nearest to `sign * x / ln 2`, and an integer that ends in `n + offset`."""
    form = _FORMATS[x.dtype]
    # Adding this rounds to an integer, which then stands in the low bits.
    rounder = 1.5 * 2**form.fraction_bits + offset
    rounded = _do("fma", x, sign / math.log(2), rounder)
    return _do("subtract", rounded, rounder), _bits(rounded, form.integer)


def _two_to(biased: Expr, dtype: DType) -> Expr:
    return _bits(_do("shift_left", biased, _FORMATS[dtype].fraction_bits), dtype)


def _exp_rest(x: Expr, offset: int) -> tuple[Expr, Expr, Expr]:
    """`p` with exp(x) = (1 + p) * 2**n, and then `n` as `_doublings` gives it."""
    form, (n, biased) = _FORMATS[x.dtype], _doublings(x, 1, offset)
    r = _do("fma", n, -form.ln2[1], _do("fma", n, -form.ln2[0], x))
    return _do("fma", _do("multiply", r, r), _polynomial(r, form.exp), r), n, biased


def _exp_parts(x: Expr) -> tuple[Expr, Expr, Expr]:
    """`p`, `a` and `b` with exp(x) = (1 + p) * a * b. Two factors reach subnormals and infinity."""
    p, _, biased = _exp_rest(x, 2 * _FORMATS[x.dtype].bias)
    half = _do("shift_right", biased, 1)
    return p, _two_to(half, x.dtype), _two_to(_do("subtract", biased, half), x.dtype)


def _exp(x: Expr) -> Expr:
    # Masked scores are common, and an underflow is slow, so those lanes compute exp(0) instead.
    form = _FORMATS[x.dtype]
    vanishes = _do("less", x, form.least)
    p, a, b = _exp_parts(_do("where", vanishes, 0, _do("minimum", x, form.greatest)))
    return _do("where", vanishes, 0, _do("multiply", _do("fma", p, a, a), b))


def _scaled_exp(x: Expr) -> Expr:
    """The same bits in fewer steps."""
    form = _FORMATS[x.dtype]
    p, n, _ = _exp_rest(_do("minimum", x, form.greatest), 0)
    return apply("scale_if", _do("invert", _do("less", x, form.least)), _do("add", p, 1), n)


def _raised_decay(x: Expr, doublings: int) -> Expr:
    """exp(x) * 2**doublings, for x <= 0. At the lower limit, the power of two has the bits of zero."""
    offset = _FORMATS[x.dtype].bias + doublings
    p, _, biased = _exp_rest(_do("maximum", x, -offset * math.log(2)), offset)
    power = _two_to(biased, x.dtype)
    return _do("fma", p, power, power)


def _log1p_exp(x: Expr) -> Expr:
    below = _do("negative", _do("abs", x))
    if x.dtype != FLOAT32:
        return _do("add", _do("maximum", x, 0), _log1p(_exp(below)))
    r = _do("multiply", _raised_decay(below, 32), 2.0**-32)
    # The square of a tiny r would underflow, which is slow.
    return _do("fma", r, _polynomial(r, (1, *_LOG_UNIT)), _do("maximum", x, 0))


def _logistic(x: Expr) -> Expr:
    """exp(-x) is twice a polynomial times 2**(n - 1), so it overflows only where it should."""
    form = _FORMATS[FLOAT32]
    held = _do("minimum", _do("maximum", x, -form.greatest), 60)
    n, biased = _doublings(held, -1, form.bias - 1)
    doubled = [2 * (-1) ** degree * factor for degree, factor in enumerate(_SHORT_EXP)]
    p = _polynomial(_do("fma", n, math.log(2), held), doubled)
    return _do("ratio", 1, _do("fma", p, _two_to(biased, FLOAT32), 1))


def _wide_logistic(x: Expr) -> Expr:
    return _do("divide", 1, _do("add", 1, _exp(_do("negative", x))))


def _expm1(x: Expr) -> Expr:
    p, a, b = _exp_parts(_do("maximum", _do("minimum", x, _FORMATS[x.dtype].greatest), -40))
    scale = _do("multiply", a, b)
    small = _do("where", _do("equal", x, 0), x, _do("fma", p, scale, _do("subtract", scale, 1)))
    return _do("where", _do("less", 40, x), _do("multiply", _do("fma", p, a, a), b), small)


def _log(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    shift, zero = form.fraction_bits, Const(0.0, x.dtype)
    tiny = _do("less", x, 2.0 ** (1 - form.bias))
    bits = _bits(_do("where", tiny, _do("multiply", x, 2.0**shift), x), form.integer)
    exponent = _do("shift_right", _do("subtract", bits, form.root), shift)
    near_one = _bits(_do("subtract", bits, _do("shift_left", exponent, shift)), x.dtype)
    r = _do("subtract", near_one, 1)
    n = _do("subtract", cast(cast(exponent, INT32), x.dtype), _do("where", tiny, shift, zero))
    if x.dtype == FLOAT32:
        factors = _do("multiply", r, r), _polynomial(r, _LOG)
    else:
        s = _do("divide", r, _do("add", r, 2))
        square = _do("multiply", s, s)
        factors = s, _do("fma", square, _polynomial(square, _ATANH), _do("negative", r))
    rest = _do("fma", *factors, _do("fma", n, form.ln2[1], r))
    regular = _do("where", _do("less", x, math.inf), _do("fma", n, form.ln2[0], rest), x)
    irregular = _do("where", _do("equal", x, 0), -math.inf, Const(math.nan, x.dtype))
    return _do("where", _do("less_equal", x, 0), irregular, regular)


def _log1p(x: Expr) -> Expr:
    # The second term makes up for the rounding of 1 + x.
    u = _do("add", x, 1)
    lost = _do("divide", _do("subtract", x, _do("subtract", u, 1)), u)
    result = _do("add", _log(u), _do("where", _do("equal", lost, lost), lost, 0))
    return _do("where", _do("equal", x, 0), x, result)


def _saturating(
    top: Sequence[float], bottom: Sequence[float], end: float, limit: float = 1
) -> Callable[[Expr], Expr]:
    def function(x: Expr) -> Expr:
        square = _do("multiply", x, x)
        ratio = _do(
            "ratio", _do("multiply", x, _polynomial(square, top)), _polynomial(square, bottom)
        )
        unclamped = _do("where", _do("less", square, end * end), ratio, x)
        return _do("maximum", _do("minimum", unclamped, limit), -limit)

    return function


def _with_sign(x: Expr, size: Expr) -> Expr:
    signed = _do("where", _do("less", x, 0), _do("negative", size), size)
    return _do("where", _do("equal", x, 0), x, signed)


def _wide_tanh(x: Expr) -> Expr:
    below = _expm1(_do("multiply", _do("abs", x), -2))
    return _with_sign(x, _do("divide", below, _do("subtract", -2, below)))


def _wide_erf(x: Expr) -> Expr:
    size = _do("minimum", _do("abs", x), 6)
    square = _do("multiply", size, size)
    near = _do("multiply", size, _polynomial(square, _ERF_NEAR))
    ratio = _do("divide", _do("subtract", size, 2.5), _do("add", size, 2.5))
    tail = _do("multiply", _exp(_do("negative", square)), _polynomial(ratio, _ERF_FAR))
    return _with_sign(x, _do("where", _do("less", size, 1), near, _do("subtract", 1, tail)))


def _wide_normal_mass(x: Expr) -> Expr:
    return _do("multiply", _wide_erf(_do("multiply", x, math.sqrt(0.5))), 0.5)


def _power(x: Expr, y: Expr) -> Expr:
    """In float64, which has digits enough for the product of `y` and the logarithm."""
    size = _do("abs", x)
    wide = _exp(_do("multiply", cast(y, FLOAT64), _log(cast(size, FLOAT64))))
    is_one = _do("bitwise_or", _do("equal", size, 1), _do("equal", y, 0))
    result, half = _do("where", is_one, 1, cast(wide, FLOAT32)), _do("multiply", y, 0.5)
    is_whole = _do("equal", _do("floor", y), y)
    is_odd = _do("bitwise_and", is_whole, _do("not_equal", _do("floor", half), half))
    flips = _do("bitwise_and", is_odd, _do("less", _bits(x, INT32), 0))
    is_negative = _do("bitwise_and", _do("less", x, 0), _do("less", size, math.inf))
    signed = _do("where", flips, _do("negative", result), result)
    return _do("where", is_whole, signed, _do("where", is_negative, math.nan, result))


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """The sine of `x` plus so many quarters of a turn."""
    rounder = 1.5 * 2**23
    rounded = _do("fma", x, 2 / math.pi, rounder)
    n, r = _do("subtract", rounded, rounder), x
    for part in _QUARTER_TURN:
        r = _do("fma", n, -part, r)
    square = _do("multiply", r, r)
    sine, cosine = (
        _do("multiply", r, _polynomial(square, (1, *_SIN))),
        _polynomial(square, (1, *_COS)),
    )
    quadrant = _do("add", _bits(rounded, INT32), quarter_turns)
    size = _do("where", _do("equal", _do("bitwise_and", quadrant, 1), 0), sine, cosine)
    sign = _do("shift_left", _do("bitwise_and", quadrant, 2), 30)
    return _bits(_do("bitwise_xor", _bits(size, INT32), sign), FLOAT32)


_SHARED: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "decay": lambda x: _raised_decay(_do("minimum", x, 0), 0),
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log1p_exp": _log1p_exp,
}
_FUNCTIONS: dict[DType, dict[str, Callable[..., Expr]]] = {
    FLOAT32: _SHARED
    | {
        "erf": _saturating(*_ERF),
        "normal_mass": _saturating(*_NORMAL_MASS, 0.5),
        "tanh": _saturating(*_TANH),
        "logistic": _logistic,
        "power": _power,
    },
    FLOAT64: _SHARED
    | {
        "erf": _wide_erf,
        "normal_mass": _wide_normal_mass,
        "tanh": _wide_tanh,
        "logistic": _wide_logistic,
    },
}
