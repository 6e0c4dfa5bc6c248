"""Primitives whose elements depend on each other, so each back end has an algorithm for them."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import dtypes
from opweld.ir.dtypes import BOOL, INT64
from opweld.ir.graph import Form, Op, Type, reject
from opweld.ir.sizes import Size
from opweld.ops.reductions import UFUNCS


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


@dataclass(frozen=True)
class Argsort(Op):
    """The stable order of each row of [rows, length]. NaN counts as the largest value."""

    descending: bool
    name = "argsort"
    form = Form.ROUTINE

    def infer(self, x: Type) -> Type:
        if len(x.shape) != 2 or x.dtype == BOOL or x.dtype in dtypes.HALVES:
            reject("argsort", "two axes of integers, float32 or float64", x)
        return Type(x.shape, INT64)

    def reference(self, x: np.ndarray) -> np.ndarray:
        if self.descending:
            return x.shape[1] - 1 - np.argsort(x[:, ::-1], 1, stable=True)[:, ::-1]
        return np.argsort(x, 1, stable=True)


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
