"""Tensors made from nothing: fills, ranges, constants, and sizes as values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import INT64, DType
from opweld.ir.graph import DataSize, Form, Node, Op, Type, Value, reject
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Poly, Shape, Size

Number = bool | int | float | Poly


@dataclass(frozen=True)
class Full(Op):
    value: Number
    shape: Shape
    dtype: DType
    name = "full"
    form = Form.VIEW

    def infer(self) -> Type:
        if any(isinstance(size, int) and size < 0 for size in self.shape):
            reject("full", "sizes of at least 0", self.shape)
        return Type(self.shape, self.dtype)

    def reference(self) -> np.ndarray:
        return np.full(self.shape, self.value)  # type: ignore[type-var]

    def element(self, node: Node, index: Shape) -> Expr:
        if isinstance(self.value, Poly):
            return scalar.cast(scalar.Index(self.value), self.dtype)
        return scalar.Const(dtypes.convert(self.value, self.dtype), self.dtype)


@dataclass(frozen=True)
class Iota(Op):
    length: Size
    name = "iota"
    form = Form.VIEW

    def infer(self) -> Type:
        return Type((self.length,), INT64)

    def reference(self) -> np.ndarray:
        return np.arange(sizes.evaluate(self.length, {}))

    def element(self, node: Node, index: Shape) -> Expr:
        return scalar.Index(index[0])


@dataclass(frozen=True)
class Constant(Op):
    array: np.ndarray
    name = "constant"
    form = Form.STORED

    def infer(self) -> Type:
        return Type(self.array.shape, self.array.dtype)

    def reference(self) -> np.ndarray:
        return self.array


def full(shape: Sequence[Size], value: Number, dtype: Any) -> Value:
    """A tensor filled with a number or a size."""
    dtype = dtypes.as_dtype(dtype)
    held = value if isinstance(value, Poly) else dtypes.convert(value, dtype)
    return Full(held, tuple(shape), dtype)()


def full_like(x: Value, value: Number) -> Value:
    return full(x.shape, value, x.dtype)


def zeros_like(x: Value) -> Value:
    return full_like(x, 0)


def iota(length: Size) -> Value:
    """0, 1, ..., length - 1 as int64."""
    return Iota(length)()


def constant(array: Any) -> Value:
    """A copy of an array, held by the graph."""
    array = np.array(array, order="C")
    dtype = dtypes.as_dtype(array.dtype)
    if array.size == 1:
        return full(array.shape, dtypes.convert(array.reshape(()), dtype), dtype)
    array = array.astype(dtype, copy=False)
    array.flags.writeable = False
    return Constant(array)()


def filled_with(x: Value) -> Number | None:
    """The number that fills `x`, if it is a `full`."""
    return x.op.value if isinstance(x.op, Full) else None


def as_size(count: Value, typical: Size = 1024) -> Size:
    """The content of an int64 scalar as a size. The caller makes sure that it is not negative."""
    if count.type != Type((), INT64):
        reject("a size", "an int64 scalar", count.type)
    known = filled_with(count)
    return DataSize(count, sizes.estimate(typical)).size if known is None else known  # type: ignore[return-value]
