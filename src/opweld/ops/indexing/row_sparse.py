"""Tables that are zero outside a few rows, such as the gradient of a lookup."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opweld.ir import sizes
from opweld.ir.dtypes import INT32, INT64
from opweld.ir.graph import Node, Op, Type, Value, reject
from opweld.ir.sizes import Size
from opweld.ops.indexing.sorting import argsort
from opweld.ops.indexing.subscripts import flat_nonzero
from opweld.ops.indexing.unique import run_starts
from opweld.ops.math.scans import cumsum
from opweld.ops.primitives.indexing import SetRows, along_axis, combine_at, take_slices
from opweld.ops.primitives.pointwise import Cast, cast, not_equal, widen
from opweld.ops.primitives.sources import full
from opweld.ops.primitives.views import concat


@dataclass(frozen=True)
class RowSparse(Op):
    """A table of `count` rows that is zero, plus `values[i]` in the checked row `ids[i]`.

    Any op may read it as a whole table. `rows_of` gives its parts, so that none need be made.
    """

    count: Size
    name = "row_sparse"

    def infer(self, ids: Type, values: Type) -> Type:
        if not values.shape or ids != Type(values.shape[:1], INT64):
            reject(self.name, f"an int64 id for each row of {values}", ids)
        return Type((self.count, *values.shape[1:]), values.dtype)

    def reference(self, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        table = np.zeros((sizes.estimate(self.count), *values.shape[1:]))
        np.add.at(table, ids, values.astype(table.dtype))
        return table

    def decompose(self, ids: Value, values: Value) -> Value:
        zeros = full((self.count, *values.shape[1:]), 0, values.dtype)
        return combine_at("sum", 0, zeros, along_axis(ids, 0, values.ndim), values)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        return [None, take_slices(grad, node.inputs[0], 0)]


class Rows(NamedTuple):
    """The parts of a row-sparse table. An id may repeat, and then its values add up."""

    ids: Value
    values: Value

    def table(self, count: Size) -> Value:
        return RowSparse(count)(self.ids, self.values)

    def without(self, row: int) -> "Rows":
        kept = flat_nonzero(not_equal(self.ids, row))
        return Rows(*(take_slices(part, kept, 0) for part in self))

    def coalesced(self, count: Size) -> "Rows":
        """Each id once, in rising order. Values add up in their own order, halves in float32."""
        order, starts_run = _sorted_runs(self.ids, count)
        ids = take_slices(self.ids, take_slices(order, flat_nonzero(starts_run), 0), 0)
        values = take_slices(widen(self.values), order, 0)
        return Rows(ids, Rows(cumsum(starts_run) - 1, values).table(ids.shape[0]))


def rows_of(x: Value) -> Rows | None:
    """The parts of `x`, if it is row-sparse."""
    if isinstance(x.op, Cast) and (inner := rows_of(x.operands[0])):
        return Rows(inner.ids, cast(inner.values, x.dtype))
    return Rows(*x.operands) if isinstance(x.op, RowSparse) else None


def add_gradients(a: Value, b: Value) -> Value:
    """`a + b`, which is row-sparse if both are."""
    first, second = rows_of(a), rows_of(b)
    if first is None or second is None:
        return a + b
    return Rows(*map(concat, zip(first, second, strict=True))).table(a.shape[0])


def distinct(ids: Value, count: Size) -> Value:
    """Each of some flat ids in [0, count) once, in rising order."""
    return Rows(ids, ids).coalesced(count).ids


def put_rows(table: Value, ids: Value, values: Value) -> Value:
    """`table` with other values in some distinct rows. As an input's update, it runs in place."""
    return SetRows("set", 0)(table, along_axis(ids, 0, table.ndim), values)


def _sorted_runs(ids: Value, count: Size) -> tuple[Value, Value]:
    """The order that sorts `ids`, and where in that order each run of equal ones starts."""
    keys = cast(ids, INT32) if sizes.known_at_most(count, 2**31) else ids
    order = argsort(keys)
    return order, run_starts(take_slices(keys, order, 0))
