"""The table of pointwise primitives, with the functions that broadcast and promote for them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.ir import dtypes, scalar
from opweld.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, INTEGERS, DType
from opweld.ir.graph import OPERATORS, Form, Node, Op, Reader, Type, Value, reject
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Poly, Shape
from opweld.ops.primitives.sources import Full, constant, full, zeros_like
from opweld.ops.primitives.views import broadcast_shapes, broadcast_to

Operand = Value | bool | int | float | Poly | np.ndarray | np.generic
NUMBERS, BITS = (*INTEGERS, *FLOATS), (BOOL, *INTEGERS)
ANY = (BOOL, *NUMBERS)


@dataclass(frozen=True)
class Row:
    accepts: tuple[DType, ...]
    reference: Callable[..., Any]
    # From the output's gradient, the output and the inputs to the inputs' gradients.
    gradient: Callable[..., Sequence[Value | None]] | None = None


def _from_math(function: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    return np.vectorize(function, otypes=[np.float64])


def _winner_gradient(g: Value, a_wins: Value, b_wins: Value, tie: Value) -> list[Value]:
    shared = where(tie, g * 0.5, g)
    return [where(b_wins, 0, shared), where(a_wins, 0, shared)]


def _power_gradient(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    to_base = where(equal(b, 0), 0, g * (b * pointwise("power", a, b - 1)))
    return [to_base, g * where(equal(a, 0) & (b >= 0), 0, y * log(a))]


def logistic_gradient(g: Value, y: Value, x: Value) -> list[Value]:
    return [g * ((1 - y) * y)]


def _truncated_quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


def _flat(g: Value, *_: Value) -> list[Value]:
    return [zeros_like(g)]


# The gradients below use these, which are made at the end of the file.
exp: Callable[..., Value]
expm1: Callable[..., Value]
sin: Callable[..., Value]
cos: Callable[..., Value]
equal: Callable[..., Value]
where: Callable[..., Value]
_ERF_SLOPE, NORMAL_PEAK = 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)

TABLE = {
    "negative": Row(NUMBERS, np.negative, lambda g, y, x: [-g]),
    "abs": Row(NUMBERS, np.abs, lambda g, y, x: [g * sign(x)]),
    "floor": Row(FLOATS, np.floor, _flat),
    "ceil": Row(FLOATS, np.ceil, _flat),
    "trunc": Row(FLOATS, np.trunc, _flat),
    "round": Row(FLOATS, np.rint, _flat),
    "sqrt": Row(FLOATS, np.sqrt, lambda g, y, x: [g / (2 * y)]),
    "exp": Row(FLOATS, np.exp, lambda g, y, x: [g * y]),
    # exp(min(x, 0)), in fewer steps: a subnormal result may be 0. It suits weights beside one of 1.
    "decay": Row(
        FLOATS,
        lambda x: np.exp(np.minimum(x, x.dtype.type(0))),
        lambda g, y, x: [where(x > 0, 0, g * y)],
    ),
    "expm1": Row(FLOATS, np.expm1, lambda g, y, x: [g * (y + 1)]),
    "log": Row(FLOATS, np.log, lambda g, y, x: [g / x]),
    "log1p": Row(FLOATS, np.log1p, lambda g, y, x: [g / (x + 1)]),
    # log(1 + exp(x)), in fewer steps than its parts take.
    "log1p_exp": Row(
        FLOATS, lambda x: np.logaddexp(x, x.dtype.type(0)), lambda g, y, x: [-g * expm1(-y)]
    ),
    "logistic": Row(FLOATS, lambda x: 1 / (1 + np.exp(-x)), logistic_gradient),
    "tanh": Row(FLOATS, np.tanh, lambda g, y, x: [g * (1 - y * y)]),
    "erf": Row(FLOATS, _from_math(math.erf), lambda g, y, x: [g * exp(-x * x) * _ERF_SLOPE]),
    # The chance that a standard normal number lies between 0 and x, in fewer steps than by erf.
    "normal_mass": Row(
        FLOATS,
        _from_math(lambda x: math.erf(x * math.sqrt(0.5)) / 2),
        lambda g, y, x: [g * exp(x * x * -0.5) * NORMAL_PEAK],
    ),
    "sin": Row(FLOATS, np.sin, lambda g, y, x: [g * cos(x)]),
    "cos": Row(FLOATS, np.cos, lambda g, y, x: [-g * sin(x)]),
    "add": Row(NUMBERS, np.add, lambda g, y, a, b: [g, g]),
    "subtract": Row(NUMBERS, np.subtract, lambda g, y, a, b: [g, -g]),
    "multiply": Row(NUMBERS, np.multiply, lambda g, y, a, b: [g * b, g * a]),
    "divide": Row(FLOATS, np.divide, lambda g, y, a, b: [g / b, -g * (y / b)]),
    # Integer division toward zero. A divisor of 0 gives an unspecified number, never a trap.
    "quotient": Row(INTEGERS, _truncated_quotient),
    "fmod": Row(NUMBERS, np.fmod, lambda g, y, a, b: [g, -g * pointwise("trunc", a / b)]),
    "power": Row(FLOATS, np.power, _power_gradient),
    "atan2": Row(
        FLOATS, np.arctan2, lambda g, y, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)]
    ),
    "maximum": Row(
        ANY, np.maximum, lambda g, y, a, b: _winner_gradient(g, a > b, a < b, equal(a, b))
    ),
    "minimum": Row(
        ANY, np.minimum, lambda g, y, a, b: _winner_gradient(g, a < b, a > b, equal(a, b))
    ),
    # a * b + c with one rounding.
    "fma": Row(
        FLOATS,
        lambda a, b, c: a.astype(np.longdouble) * b + c,
        lambda g, y, a, b, c: [g * b, g * a, g],
    ),
    "equal": Row(ANY, np.equal),
    "not_equal": Row(ANY, np.not_equal),
    "less": Row(ANY, np.less),
    "less_equal": Row(ANY, np.less_equal),
    "invert": Row(BITS, np.invert),
    "bitwise_and": Row(BITS, np.bitwise_and),
    "bitwise_or": Row(BITS, np.bitwise_or),
    "bitwise_xor": Row(BITS, np.bitwise_xor),
    "shift_left": Row(INTEGERS, np.left_shift),
    "shift_right": Row(INTEGERS, np.right_shift),
    "where": Row(ANY, np.where, lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)]),
}


@dataclass(frozen=True)
class Pointwise(Op):
    """A row of `TABLE` on inputs of one shape and dtype."""

    function: str
    form = Form.POINTWISE

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.function

    def infer(self, *inputs: Type) -> Type:
        last, accepts = inputs[-1], TABLE[self.function].accepts
        wanted = [last] * len(inputs)
        if self.function == "where":
            wanted[0] = Type(last.shape, BOOL)
        if list(inputs) != wanted:
            reject(self.name, ", ".join(map(str, wanted)), ", ".join(map(str, inputs)))
        if last.dtype not in accepts:
            reject(self.name, f"one of {', '.join(d.name for d in accepts)}", last.dtype.name)
        return Type(last.shape, BOOL) if self.function in scalar.COMPARISONS else last

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        widened = (x.astype(dtypes.accumulator(x.dtype), copy=False) for x in arrays)
        return TABLE[self.function].reference(*widened)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        rule = TABLE[self.function].gradient
        assert rule, "only floating outputs receive gradients"
        return rule(grad, node.outputs[0], *node.inputs)

    def element(self, node: Node, index: Shape, *inputs: Reader) -> Expr:
        return scalar.apply(self.function, *(read(index) for read in inputs))


@dataclass(frozen=True)
class Cast(Op):
    dtype: DType
    name = "cast"
    form = Form.POINTWISE

    def infer(self, x: Type) -> Type:
        return Type(x.shape, self.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [cast(grad, node.inputs[0].dtype)]

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        return scalar.cast(x(index), self.dtype)


@dataclass(frozen=True)
class StopGradient(Op):
    name = "stop_gradient"

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def gradient(self, node: Node, grad: Value) -> list[None]:
        return [None]

    def decompose(self, x: Value) -> Value:
        return x


def as_value(x: Operand) -> Value:
    """A value for an operand. A Python number becomes a bool, int64 or float32 scalar."""
    if isinstance(x, Value):
        return x
    if isinstance(x, np.ndarray | np.generic) and not isinstance(x, float):
        return constant(x)
    if not isinstance(x, int | float | Poly):
        reject("an op", "a value, an array or a number", type(x).__name__)
    return full((), x, _number_dtype(x))


def _number_dtype(x: float | Poly) -> DType:
    return BOOL if isinstance(x, bool) else FLOAT32 if isinstance(x, float) else INT64


def result_dtype(*operands: Operand) -> DType:
    """The common dtype. A Python number counts only if it is of a higher kind, as in PyTorch."""
    numbers = [_number_dtype(x) for x in operands if isinstance(x, int | float | Poly)]
    tensors = [as_value(x).dtype for x in operands if not isinstance(x, int | float | Poly)]
    dtype = functools.reduce(dtypes.promote, tensors, BOOL)
    return max([dtype, *numbers], key=dtypes.category)


def pointwise(function: str, *operands: Operand) -> Value:
    """Applies a row of `TABLE`, with broadcasting and promotion."""
    conditions = [cast(operands[0], BOOL)] if function == "where" else []
    operands = operands[len(conditions) :]
    dtype = result_dtype(*operands)
    if dtype not in FLOATS and TABLE[function].accepts == FLOATS:
        dtype = FLOAT32
    if dtype == BOOL:
        function = {"add": "bitwise_or", "multiply": "bitwise_and"}.get(function, function)
    shapes = (() if isinstance(x, int | float | Poly) else as_value(x).shape for x in operands)
    shape = broadcast_shapes(function, *(x.shape for x in conditions), *shapes)

    def prepare(x: Operand) -> Value:
        if not isinstance(x, int | float | Poly):
            return broadcast_to(cast(x, dtype), shape)
        # Arithmetic on halves is done in float32, and takes a Python number at that precision.
        if dtype in dtypes.HALVES and function in ("add", "subtract", "multiply", "divide"):
            return Full(x, shape, dtype)()
        return full(shape, x, dtype)

    return Pointwise(function)(
        *(broadcast_to(c, shape) for c in conditions), *map(prepare, operands)
    )


def cast(x: Operand, dtype: Any) -> Value:
    """Converts to `dtype`. A narrower float really rounds."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(x, int | float | Poly):
        return full((), x, dtype)
    x = as_value(x)
    return x if x.dtype == dtype else Cast(dtype)(x)


def widen(x: Value) -> Value:
    """`x` in the dtype in which sums and long formulas on it are computed. A `full` stays one."""
    wide = dtypes.accumulator(x.dtype)
    return full(x.shape, x.op.value, wide) if isinstance(x.op, Full) else cast(x, wide)


def stop_gradient(x: Value) -> Value:
    """`x`, as a constant for differentiation."""
    return StopGradient()(x)


def sign(x: Value) -> Value:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _function(name: str) -> Callable[..., Value]:
    def function(*operands: Operand) -> Value:
        return pointwise(name, *operands)

    function.__name__ = function.__qualname__ = name
    return function


log1p_exp, decay, logistic = map(_function, ("log1p_exp", "decay", "logistic"))
exp, expm1, log, log1p = map(_function, ("exp", "expm1", "log", "log1p"))
sqrt, tanh, erf, sin, cos = map(_function, ("sqrt", "tanh", "erf", "sin", "cos"))
maximum, minimum, where = map(_function, ("maximum", "minimum", "where"))
equal, not_equal = map(_function, ("equal", "not_equal"))
OPERATORS.update({name: _function(name) for name in TABLE})
