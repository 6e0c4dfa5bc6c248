"""Random numbers as a hash of a key and a position, so backward recomputes what forward drew.

A key is an int64 scalar. Two draws from one key are the same draw: `split` makes other keys.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opweld.ir import dtypes, sizes
from opweld.ir.dtypes import FLOAT64, FLOATS, INT32, INT64, UINT32
from opweld.ir.graph import Op, Type, Value, reject
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.pointwise import cast, cos, log, sqrt, where, widen
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import reshape


def _scramble(position: Any, low_key: Any, high_key: Any) -> Any:
    """Three rounds of multiply and xor-shift on uint32, with half a key before the first two."""
    x = position + low_key
    x = (x ^ (x >> 17)) * 0xED5AD4BB + high_key
    x = (x ^ (x >> 11)) * 0xAC4C1B51
    x = (x ^ (x >> 15)) * 0x31848BAB
    return x ^ (x >> 14)


@dataclass(frozen=True)
class RandomBits(Op):
    """32 random bits for each element. They repeat after 2**32 elements."""

    shape: Shape
    name = "random_bits"

    def infer(self, key: Type) -> Type:
        if key != Type((), INT64):
            reject("a random op", "an int64 scalar as its key", key)
        return Type(self.shape, UINT32)

    def reference(self, key: np.ndarray) -> np.ndarray:
        position = np.arange(sizes.product(self.shape)).astype(UINT32)  # type: ignore[arg-type]
        bits = _scramble(position, key.astype(UINT32), (key >> 32).astype(UINT32))
        return bits.reshape(self.shape)

    def decompose(self, key: Value) -> Value:
        position = cast(reshape(iota(sizes.product(self.shape)), self.shape), UINT32)
        return _scramble(position, cast(key, UINT32), cast(key >> 32, UINT32))


def split(key: Value, stream: int) -> Value:
    """A key that is unrelated to `key` and to its other streams: one step of SplitMix64."""

    def signed(number: int) -> int:
        return (number + 2**63) % 2**64 - 2**63

    def fold(x: Value, shift: int) -> Value:
        return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))

    x = key + signed((stream + 1) * 0x9E3779B97F4A7C15)
    x = fold(x, 30) * signed(0xBF58476D1CE4E5B9)
    return fold(fold(x, 27) * signed(0x94D049BB133111EB), 31)


def _wide_bits(key: Value, shape: Sequence[Size]) -> Value:
    """63 random bits, as an int64 that is never negative."""
    high, low = (RandomBits(tuple(shape))(split(key, half)) for half in (0, 1))
    return (cast(high, INT64) << 31) ^ cast(low, INT64)


def uniform(key: Value, shape: Sequence[Size], dtype: Any = "float32") -> Value:
    """Uniform in [0, 1)."""
    dtype = dtypes.as_dtype(dtype)
    if dtype not in FLOATS:
        reject("uniform", "a floating dtype", dtype.name)
    digits = ml_dtypes.finfo(dtype).nmant + 1
    if dtype == FLOAT64:
        whole = _wide_bits(key, shape) >> (63 - digits)
    else:
        whole = cast(RandomBits(tuple(shape))(key) >> (32 - digits), INT32)
    return cast(cast(whole, dtypes.accumulator(dtype)) * 2.0**-digits, dtype)


def normal(key: Value, shape: Sequence[Size], dtype: Any = "float32") -> Value:
    """Standard normal, by the Box-Muller transform."""
    wide = dtypes.accumulator(dtypes.as_dtype(dtype))
    radius, turn = (uniform(split(key, part), shape, wide) for part in (0, 1))
    return cast(sqrt(-2 * log(1 - radius)) * cos(turn * math.tau), dtype)


def randint(key: Value, shape: Sequence[Size], low: Size, high: Size) -> Value:
    """Uniform int64 in [low, high), for a range that is far narrower than 2**63."""
    if sizes.known_at_most(high, low):
        reject("randint", "low < high", f"{low} and {high}")
    return _wide_bits(key, shape) % (high - low) + low


def bernoulli(key: Value, shape: Sequence[Size], chance: float) -> Value:
    """Bools that hold with the given chance."""
    if not 0 <= chance <= 1:
        reject("bernoulli", "a probability in [0, 1]", chance)
    bits, limit = RandomBits(tuple(shape))(key), round(chance * 2**32)
    return bits <= limit - 1 if limit else bits < 0


def drop(x: Value, kept: Value, rate: float) -> Value:
    """`x` times the mask, scaled to keep its mean. A dropped NaN stays NaN, as in PyTorch."""
    wide = widen(x)
    scale = cast(1 / (1 - rate) if rate < 1 else 0.0, wide.dtype)
    return cast(wide * where(kept, scale, 0), x.dtype)


def dropout(key: Value, x: Value, rate: float = 0.5) -> Value:
    """Zeroes each element with chance `rate`, and scales the others up."""
    if not 0 <= rate <= 1:
        reject("dropout", "a rate in [0, 1]", rate)
    return drop(x, bernoulli(key, x.shape, 1 - rate), rate) if rate else x
