"""NumPy's names for what is one step from another op."""

from collections.abc import Sequence
from typing import Any

from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Poly, Size, known_at_most
from opweld.ops.primitives.pointwise import Operand, as_value, pointwise
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import concat, expand_dims


def zeros(shape: Sequence[Size], dtype: Any = "float32") -> Value:
    return full(shape, 0, dtype)


def ones(shape: Sequence[Size], dtype: Any = "float32") -> Value:
    return full(shape, 1, dtype)


def arange(length: Size) -> Value:
    """0, 1, ..., length - 1 as int64."""
    if not isinstance(length, int | Poly) or known_at_most(length, -1):
        reject("arange", "a length of at least 0", repr(length))
    return iota(length)


def stack(pieces: Sequence[Operand], axis: int = 0) -> Value:
    """Joins tensors of one type along a new axis."""
    return concat([expand_dims(as_value(x), axis) for x in pieces], axis)


def abs(x: Operand) -> Value:
    return pointwise("abs", x)


def floor(x: Operand) -> Value:
    return pointwise("floor", x)


def ceil(x: Operand) -> Value:
    return pointwise("ceil", x)


def round(x: Operand) -> Value:
    """The nearest whole number. A tie goes to the even one."""
    return pointwise("round", x)
