"""First values for a `Model`'s parameters.

An initialiser is a function from a random key, a shape and a dtype to a value of that type.
Where one is expected, a number or an array will do too.
"""

import math
from collections.abc import Callable

from opweld.ir import dtypes
from opweld.ir.dtypes import DType
from opweld.ir.graph import Value, reject
from opweld.ops.math import random
from opweld.ops.primitives.pointwise import cast

__all__ = ["fan_in_uniform", "he_normal", "normal", "uniform", "xavier_uniform"]

Initializer = Callable[[Value, tuple[int, ...], DType], Value]


def uniform(low: float, high: float) -> Initializer:
    if not low <= high:
        reject("uniform", "low <= high", f"{low} and {high}")
    return lambda key, shape, dtype: cast(
        low + (high - low) * random.uniform(key, shape, dtypes.accumulator(dtype)), dtype
    )


def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    if not std >= 0:
        reject("normal", "a std of at least 0", std)
    return lambda key, shape, dtype: cast(
        mean + std * random.normal(key, shape, dtypes.accumulator(dtype)), dtype
    )


def fan_in_uniform(key: Value, shape: tuple[int, ...], dtype: DType) -> Value:
    """Uniform within 1 / sqrt(fan_in), as in PyTorch's linear layer."""
    bound = _fans(shape)[0] ** -0.5
    return uniform(-bound, bound)(key, shape, dtype)


def xavier_uniform(key: Value, shape: tuple[int, ...], dtype: DType) -> Value:
    """Uniform within sqrt(6 / (fan_in + fan_out))."""
    bound = math.sqrt(6 / sum(_fans(shape)))
    return uniform(-bound, bound)(key, shape, dtype)


def he_normal(key: Value, shape: tuple[int, ...], dtype: DType) -> Value:
    """Normal with variance 2 / fan_in."""
    return normal(0.0, math.sqrt(2 / _fans(shape)[0]))(key, shape, dtype)


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many inputs feed one output of an [out, in, ...] weight, and the reverse."""
    outputs, inputs, *window = (*shape, 1, 1)
    return max(inputs * math.prod(window), 1), max(outputs * math.prod(window), 1)
