"""Primitives whose elements depend on each other, so each back end has an algorithm for them."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import dtypes
from opweld.ir.dtypes import BOOL, INT64
from opweld.ir.graph import Form, Node, Op, Type, Value, reject
from opweld.ir.sizes import Size, minimum
from opweld.ops.primitives.indexing import ScatterReduce, along_axis
from opweld.ops.primitives.pointwise import cast, equal, not_equal, where
from opweld.ops.primitives.reductions import UFUNCS
from opweld.ops.primitives.sources import iota, zeros_like
from opweld.ops.primitives.views import flip


@dataclass(frozen=True)
class Scan(Op):
    """The running sum, prod, max or min down the middle axis of [outer, length, inner]."""

    kind: str
    name = "scan"
    form = Form.ROUTINE

    def infer(self, x: Type) -> Type:
        if len(x.shape) != 3 or x.dtype == BOOL or x.dtype in dtypes.HALVES:
            reject("scan", "three axes of integers, float32 or float64", x)
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        wide = np.float64 if x.dtype in dtypes.FLOATS else x.dtype
        return UFUNCS[self.kind].accumulate(x, 1, wide)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        (x,), (y,) = node.inputs, node.outputs
        if self.kind == "sum":
            return [_sum_to_end(grad)]
        if self.kind == "prod":
            # Up to the first zero a factor can be divided out, and after it none matters.
            zero = equal(x, 0)
            zeros_so_far = Scan("sum")(cast(zero, INT64))
            first_zero = zero & equal(zeros_so_far, 1)
            at_first_zero = where(first_zero, _sum_to_end(grad * self(where(first_zero, 1, x))), 0)
            divided = _sum_to_end(grad * y) / where(zero, 1, x)
            return [where(equal(zeros_so_far, 0), divided, at_first_zero)]
        return [ScatterReduce("sum", 1)(zeros_like(x), running_winner(x, y), grad)]


def _sum_to_end(x: Value) -> Value:
    return flip(Scan("sum")(flip(x, 1)), 1)


def running_winner(x: Value, running: Value) -> Value:
    """Where each element of a running max or min comes from: the latest tie, or the latest NaN."""
    wins = equal(x, running) | not_equal(x, x)
    return Scan("max")(where(wins, along_axis(iota(x.shape[1]), 1, 3), 0))


@dataclass(frozen=True)
class Argsort(Op):
    """The stable order of each row of [rows, length], or only the first `keep` places of it.

    NaN counts as the largest value.
    """

    descending: bool
    keep: int | None = None
    name = "argsort"
    form = Form.ROUTINE

    def infer(self, x: Type) -> Type:
        if len(x.shape) != 2 or x.dtype == BOOL or x.dtype in dtypes.HALVES:
            reject("argsort", "two axes of integers, float32 or float64", x)
        if self.keep is None:
            return Type(x.shape, INT64)
        if self.keep < 1:
            reject("argsort", "at least one place to keep", self.keep)
        return Type((x.shape[0], minimum(self.keep, x.shape[1])), INT64)

    def reference(self, x: np.ndarray) -> np.ndarray:
        if self.descending:
            order = x.shape[1] - 1 - np.argsort(x[:, ::-1], 1, stable=True)[:, ::-1]
        else:
            order = np.argsort(x, 1, stable=True)
        return order[:, : self.keep]


@dataclass(frozen=True)
class Nonzero(Op):
    """The positions at which a flat mask holds. `count` is the mask's sum, as a size."""

    count: Size
    name = "nonzero"
    form = Form.ROUTINE

    def infer(self, mask: Type) -> Type:
        if len(mask.shape) != 1 or mask.dtype != BOOL:
            reject("nonzero", "a flat mask", mask)
        return Type((self.count,), INT64)

    def reference(self, mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(mask)
