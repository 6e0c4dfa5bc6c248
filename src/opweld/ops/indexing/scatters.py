"""Gathers and scatters along one axis, with PyTorch's rules."""

from dataclasses import dataclass

import numpy as np

from opweld.errors import IndexOutOfRange
from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64
from opweld.ir.graph import Node, Op, Type, Value, reject
from opweld.ir.sizes import Size
from opweld.ops.indexing.lengths import prefix, require_at_most, with_length
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import (
    ScatterReduce,
    Take,
    along_axis,
    check_index,
    combine_at,
    count_writers,
    share_among_winners,
    take,
)
from opweld.ops.primitives.pointwise import Operand, cast, maximum, pointwise, where, widen
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import as_size, full, full_like
from opweld.ops.primitives.views import (
    broadcast_to,
    concat,
    narrow,
    normalize_axis,
    replace_axis,
    reshape,
)

KINDS = ("set", "sum", "prod", "mean", "max", "min")


@dataclass(frozen=True)
class Scatter(Op):
    """`ScatterReduce` with a mean, and without `include_self`: then a slot that is written to
    ignores the base, and the others keep it."""

    kind: str
    axis: int
    include_self: bool
    name = "scatter"

    @property
    def primitive(self) -> ScatterReduce:
        return ScatterReduce("sum" if self.kind == "mean" else self.kind, self.axis)

    def infer(self, base: Type, index: Type, source: Type) -> Type:
        if self.kind == "mean" and base.dtype == BOOL:
            reject("a scattered mean", "numbers", "bool")
        return self.primitive.infer(base, index, source)

    def reference(self, base: np.ndarray, index: np.ndarray, source: np.ndarray) -> np.ndarray:
        ones = np.ones(source.shape, INT64)
        count = ScatterReduce("sum", self.axis).reference(np.zeros(base.shape, INT64), index, ones)
        neutral = np.full_like(base, scalar.neutral(self.kind, base.dtype))
        result = self.primitive.reference(base if self.include_self else neutral, index, source)
        if self.kind == "mean":
            divisor = np.maximum(count + self.include_self, 1)
            result = result / divisor if base.dtype in FLOATS else result // divisor
        return np.where(count > 0, result, base)

    def _count(self, base: Value, index: Value) -> Value:
        return count_writers(index, self.axis, base.shape[self.axis])

    def _divisor(self, base: Value, index: Value) -> Value:
        count = self._count(base, index)
        return count + 1 if self.include_self else maximum(count, 1)

    def _start(self, base: Value) -> Value:
        return base if self.include_self else full_like(base, scalar.neutral(self.kind, base.dtype))

    def decompose(self, base: Value, index: Value, source: Value) -> Value:
        start = self._start(base)
        if self.kind == "mean":
            total = self.primitive(widen(start), index, widen(source))
            result = cast(_divide(total, self._divisor(base, index)), base.dtype)
        else:
            result = combine_at(self.kind, self.axis, start, index, source)
        return result if start is base else where(self._count(base, index) > 0, result, base)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        (base, index, source), (result,) = node.inputs, node.outputs
        if self.kind in ("max", "min"):
            # As in PyTorch, a base that equals the result counts as a tie even when left out.
            to_base, to_source = share_among_winners(self.axis, base, index, source, result, grad)
        else:
            wide = widen(grad)
            wide = wide / self._divisor(base, index) if self.kind == "mean" else wide
            inner = Node(self.primitive, (widen(self._start(base)), index, widen(source)))
            to_base, _, to_source = self.primitive.gradient(inner, wide)  # type: ignore[assignment]
            to_base, to_source = cast(to_base, grad.dtype), cast(to_source, grad.dtype)
        if not self.include_self:
            to_base = where(self._count(base, index) > 0, 0, grad)
        return [to_base, None, to_source]


def _divide(total: Value, count: Value) -> Value:
    """An integer mean is rounded down."""
    if total.dtype in FLOATS:
        return total / count
    return pointwise("quotient", total, count) - cast(pointwise("fmod", total, count) < 0, INT64)


def _scatter_checked(
    op: str, kind: str, axis: int, include_self: bool, base: Value, index: Value, source: Value
) -> Value:
    if kind not in KINDS:
        reject(op, f"one of {', '.join(KINDS)}", repr(kind))
    if source.dtype != base.dtype:
        reject(op, f"a source of dtype {base.dtype.name}", source.dtype.name)
    if kind == "set" or (include_self and kind != "mean"):
        return combine_at(kind, axis, base, index, source)
    return Scatter(kind, axis, include_self)(base, index, source)


def _lined(x: Value) -> Value:
    """A scalar counts as one element along one axis."""
    return reshape(x, x.shape or (1,))


def _require_same_rank(op: str, what: str, x: Value, like: Value) -> None:
    if x.ndim != like.ndim:
        reject(op, f"{what} with as many axes as {like.type}", x.type)


def gather(x: Value, index: Value, axis: int = 0) -> Value:
    """For each element of `index`, the element of `x` at that position along `axis`.

    An index that is narrower than `x` on another axis reads the leading part, and is not repeated.
    """
    shape, x, index = index.shape, _lined(x), _lined(index)
    axis = normalize_axis("gather", axis, x.ndim)
    if 0 in shape:
        return full(shape, 0, x.dtype)
    _require_same_rank("gather", "an index", index, x)
    for other in range(x.ndim):
        x = x if other == axis else prefix("gather", x, other, index.shape[other])
    return reshape(Take(axis)(x, check_index("gather", index, x.shape[axis])), shape)


def index_select(x: Value, index: Value, axis: int = 0) -> Value:
    """The slices of `x` along `axis` that a flat `index` names."""
    if index.ndim > 1:
        reject("index_select", "a flat index", index.type)
    slices = take(_lined(x), _lined(index), axis, op="index_select")
    return slices if x.ndim else reshape(slices, ())


def scatter(
    base: Value,
    index: Value,
    source: Operand,
    axis: int = 0,
    *,
    kind: str = "set",
    include_self: bool = True,
    op: str = "scatter",
) -> Value:
    """`base` with each element of `source` combined in at the position along `axis` in `index`.

    `kind` is set, sum, prod, mean, max or min. An index that is narrower than the source covers
    its leading part, and is not repeated. `op` names it in errors.
    """
    shape, base, index = base.shape, _lined(base), _lined(index)
    axis = normalize_axis(op, axis, base.ndim)
    if 0 in index.shape:
        return reshape(base, shape)
    _require_same_rank(op, "an index", index, base)
    if not isinstance(source, Value):
        source = broadcast_to(cast(source, base.dtype), index.shape)
    source = _lined(source)
    _require_same_rank(op, "a source", source, base)
    index = check_index(op, index, base.shape[axis])
    for other, length in enumerate(index.shape):
        for limit in [source.shape[other]] + [base.shape[other]] * (other != axis):
            what = f"an index with a length along axis {other}"
            index = require_at_most(op, what, index, length, limit)
            length = sizes.minimum(length, limit)
        index, source = (narrow(x, other, 0, length) for x in (index, source))

    def update(part: Value, other: int) -> Value:
        """Scatters into the corner of `part` that the index covers, from axis `other` on."""
        if other == part.ndim:
            return _scatter_checked(op, kind, axis, include_self, part, index, source)
        covered, extent = index.shape[other], part.shape[other]
        if other == axis or covered == extent:
            return update(part, other + 1)
        updated = update(narrow(part, other, 0, covered), other + 1)
        return concat([updated, narrow(part, other, covered, extent - covered)], other)

    return reshape(update(base, 0), shape)


def scatter_slices(
    base: Value,
    index: Value,
    source: Value,
    axis: int = 0,
    *,
    kind: str = "sum",
    include_self: bool = True,
    op: str = "scatter_slices",
) -> Value:
    """`scatter` of whole slices: slice `i` of `source` along `axis` goes to `index[i]`."""
    shape, base, index, source = base.shape, _lined(base), _lined(index), _lined(source)
    axis = normalize_axis(op, axis, base.ndim)
    if index.ndim != 1:
        reject(op, "a flat index", index.type)
    _require_same_rank(op, "a source", source, base)
    for other, length in enumerate(replace_axis(base.shape, axis, index.shape[0])):
        source = with_length(op, source, other, length)
    rows = along_axis(check_index(op, index, base.shape[axis]), axis, base.ndim)
    return reshape(_scatter_checked(op, kind, axis, include_self, base, rows, source), shape)


def index_fill(base: Value, index: Value, value: Operand, axis: int = 0) -> Value:
    """`base` with the slices along `axis` that a flat `index` names set to a scalar."""
    lined = _lined(base)
    axis = normalize_axis("index_fill", axis, lined.ndim)
    if index.ndim > 1:
        reject("index_fill", "a flat index", index.type)
    checked = check_index("index_fill", index, lined.shape[axis], wrap=True)
    named = count_writers(along_axis(checked, axis, lined.ndim), axis, lined.shape[axis]) > 0
    return reshape(where(named, cast(value, base.dtype), lined), base.shape)


def bincount(x: Value, weights: Value | None = None, *, minlength: Size = 0) -> Value:
    """How often each number from 0 up occurs in flat `x`, or the sum of its `weights`."""
    if x.ndim != 1 or x.dtype not in dtypes.INTEGERS:
        reject("bincount", "flat integers", x.type)
    x = cast(x, INT64)
    message = "bincount needs numbers in [0, 2**40), got {value} at position {position}"
    x = check(x, (x >= 0) & (x < 2**40), IndexOutOfRange, message)
    bins = as_size(maximum(maximum(reduce(x, "max"), -1) + 1, minlength))
    if weights is None:
        return count_writers(x, 0, bins)
    weights = cast(weights, FLOAT32 if weights.dtype == FLOAT32 else FLOAT64)
    weights = with_length("bincount", weights, 0, x.shape[0])
    return combine_at("sum", 0, full((bins,), 0, weights.dtype), x, weights)
