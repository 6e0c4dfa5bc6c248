"""Lookups in a table of vectors, one by one or in bags."""

from dataclasses import dataclass

import numpy as np

from opweld.ir.dtypes import BOOL, INT64
from opweld.ir.graph import Node, Op, Type, Value, reject
from opweld.ir.sizes import Size, product
from opweld.ops.indexing.lengths import with_length
from opweld.ops.indexing.row_sparse import Rows
from opweld.ops.indexing.runs import EvenRuns, Runs, runs_from_starts
from opweld.ops.indexing.search import searchsorted
from opweld.ops.indexing.sorting import argsort
from opweld.ops.primitives.indexing import (
    Take,
    along_axis,
    check_index,
    combine_at,
    count_writers,
    take_slices,
)
from opweld.ops.primitives.pointwise import (
    cast,
    equal,
    maximum,
    not_equal,
    stop_gradient,
    where,
    widen,
)
from opweld.ops.primitives.sources import full, iota, zeros_like
from opweld.ops.primitives.views import expand_dims, reshape


@dataclass(frozen=True)
class Embedding(Op):
    """Rows of `weight` for ids that have been checked. The attributes concern the gradient."""

    padding_idx: int | None = None
    scale_grad_by_freq: bool = False
    sparse: bool = False
    name = "embedding"

    def infer(self, weight: Type, ids: Type) -> Type:
        return Type((*ids.shape, *weight.shape[1:]), weight.dtype)

    def reference(self, weight: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return weight[ids]

    def decompose(self, weight: Value, ids: Value) -> Value:
        return take_slices(weight, ids, 0)

    def row_gradients(self, node: Node, grad: Value) -> tuple[Value, Value]:
        """The ids as a column, and for each of them what it adds to its row's gradient."""
        weight, ids = node.inputs
        rows = along_axis(ids, 0, 2)
        values = reshape(grad, (rows.shape[0], weight.shape[1]))
        if self.padding_idx is not None:
            values = where(equal(rows, self.padding_idx), 0, values)
        if self.scale_grad_by_freq:
            values = values / self._frequencies(rows, weight.shape[0])
        return rows, values

    def _frequencies(self, rows: Value, count: Size) -> Value:
        """How often each id occurs. A sparse gradient may not pay for a count of every row."""
        if not self.sparse:
            return Take(0)(count_writers(rows, 0, count), rows)
        ids = reshape(rows, rows.shape[:1])
        ordered = take_slices(ids, argsort(ids), 0)
        return searchsorted(ordered, rows, right=True) - searchsorted(ordered, rows)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        (weight, _), (ids, values) = node.inputs, self.row_gradients(node, grad)
        if not self.sparse:
            return [combine_at("sum", 0, zeros_like(weight), ids, values), None]
        rows = Rows(reshape(ids, ids.shape[:1]), values)
        rows = rows if self.padding_idx is None else rows.without(self.padding_idx)
        return [rows.table(weight.shape[0]), None]


def _padding_row(op: str, weight: Value, padding_idx: int | None) -> int | None:
    if weight.ndim != 2:
        reject(op, "a weight with two axes", weight.type)
    rows = weight.shape[0]
    if padding_idx is None or (padding_idx >= 0 and not isinstance(rows, int)):
        return padding_idx
    if not isinstance(rows, int) or not -rows <= padding_idx < rows:
        reject(op, f"a padding_idx that names one of {rows} rows", padding_idx)
    return padding_idx % rows


def embedding(
    weight: Value,
    ids: Value,
    *,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    """The row of `weight` for each id. The row `padding_idx` gets no gradient."""
    lookup = Embedding(_padding_row("embedding", weight, padding_idx), scale_grad_by_freq, sparse)
    return lookup(weight, check_index("embedding", ids, weight.shape[0]))


def embedding_bag(
    weight: Value,
    ids: Value,
    offsets: Value | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    """The sum, mean or max of each bag's rows, leaving out `padding_idx`. An empty bag gives 0.

    A bag is a row of `ids`, or the part of flat `ids` that starts at one of `offsets`.
    """
    op = "embedding_bag"
    if mode not in ("sum", "mean", "max"):
        reject(op, "the mode sum, mean or max", repr(mode))
    if per_sample_weights is not None and mode != "sum":
        reject(op, "the mode sum with per_sample_weights", repr(mode))
    if ids.ndim != (2 if offsets is None else 1):
        reject(op, "ids with two axes, or flat ids and offsets", ids.type)
    padding_idx = _padding_row(op, weight, padding_idx)
    count = product(ids.shape)
    bags: Runs = (
        EvenRuns(*ids.shape)
        if offsets is None
        else runs_from_starts(op, offsets, count, has_end=include_last_offset)
    )
    ids = reshape(check_index(op, ids, weight.shape[0]), (count,))
    rows = widen(Embedding(padding_idx, scale_grad_by_freq, sparse)(weight, ids))
    used = full((count,), True, BOOL) if padding_idx is None else not_equal(ids, padding_idx)
    used = expand_dims(used, 1)
    if mode == "max":
        return cast(_first_maximum(bags, rows, used), weight.dtype)
    if per_sample_weights is not None:
        scale = reshape(per_sample_weights, (product(per_sample_weights.shape), 1))
        rows = rows * cast(with_length(op, scale, 0, count), rows.dtype)
    total = bags.reduce(rows if padding_idx is None else where(used, rows, 0), "sum")
    if mode == "mean":
        members = bags.lengths(2) if padding_idx is None else bags.reduce(cast(used, INT64), "sum")
        total = total / maximum(members, 1)
    return cast(total, weight.dtype)


def _first_maximum(bags: Runs, rows: Value, used: Value) -> Value:
    """As in PyTorch, the first of several ties gets the gradient, and only a leading NaN wins."""
    count = rows.shape[0]
    if count == 0:
        return bags.reduce(rows, "sum")
    position, plain = along_axis(iota(count), 0, 2), stop_gradient(rows)
    leads = equal(position, bags.spread(bags.reduce(where(used, position, count), "min")))
    key = where(equal(plain, plain) & used, plain, -np.inf)
    key = where(leads & not_equal(plain, plain), np.inf, key)
    wins = used & equal(key, bags.spread(bags.reduce(key, "max")))
    winner = bags.reduce(where(wins, position, count), "min")
    return where(winner < count, Take(0)(rows, where(winner < count, winner, 0)), 0)
