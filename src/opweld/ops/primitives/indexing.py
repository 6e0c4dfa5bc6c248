"""The primitives that read and write at positions held in a tensor.

They trust their indices: whoever builds one passes the index through `check_index` first.
"""

from dataclasses import dataclass

import numpy as np

from opweld.errors import IndexOutOfRange
from opweld.ir import dtypes, scalar
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Form, Node, Op, Reader, Type, Value, loops_over, reject
from opweld.ir.scalar import Expr, Write
from opweld.ir.sizes import Shape, Size, product
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.index_structure import (
    known_in_range,
    unexpanded,
    unexpanded_across,
    without_unit_axes,
)
from opweld.ops.primitives.pointwise import cast, equal, where, widen
from opweld.ops.primitives.reductions import UFUNCS
from opweld.ops.primitives.sources import full, zeros_like
from opweld.ops.primitives.views import (
    broadcast_index,
    broadcast_to,
    normalize_axis,
    replace_axis,
    reshape,
)


def _require_index(op: str, index: Type, like: Type, axis: int) -> None:
    """An index has the tensor's rank. Along each other axis it matches, or is 1 and repeats."""
    pairs = enumerate(zip(index.shape, like.shape, strict=False))
    fits = all(a == axis or mine in (1, theirs) for a, (mine, theirs) in pairs)
    if index.dtype not in dtypes.INTEGERS or len(index.shape) != len(like.shape) or not fits:
        reject(op, f"an integer index that lines up with {like} except along axis {axis}", index)


@dataclass(frozen=True)
class Take(Op):
    """`x` with its position along `axis` read from `index`: NumPy's `take_along_axis`."""

    axis: int
    memory_share: float | None = None
    name = "take"
    form = Form.VIEW

    def infer(self, x: Type, index: Type) -> Type:
        _require_index("take", index, x, self.axis)
        return Type(replace_axis(x.shape, self.axis, index.shape[self.axis]), x.dtype)

    def reference(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, index, self.axis)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        x, index = node.inputs
        return [combine_at("sum", self.axis, zeros_like(x), index, grad), None]

    def element(self, node: Node, index: Shape, x: Reader, positions: Reader) -> Expr:
        position = positions(broadcast_index(index, node.inputs[1].shape))
        if node.inputs[0].shape[self.axis] == 0:
            # Every index has failed its check, which runs because the result is made from it.
            return scalar.cast(position, node.outputs[0].dtype)
        return x(replace_axis(index, self.axis, scalar.as_size(position)))

    def rereads(self, node: Node, position: int) -> bool:
        return position == 0 or node.inputs[1].shape != node.outputs[0].shape


@dataclass(frozen=True)
class ScatterReduce(Op):
    """Combines each element of `source` into `base`, at the position along `axis` in `index`.

    `kind` is sum, prod, max, min, or set, under which the last of several writers wins.
    `memory_share` is the part of the scratch memory that its schedule may use.
    """

    kind: str
    axis: int
    memory_share: float | None = None
    name = "scatter_reduce"
    form = Form.STORED

    def infer(self, base: Type, index: Type, source: Type) -> Type:
        _require_index("scatter_reduce", index, base, self.axis)
        wanted = Type(replace_axis(base.shape, self.axis, index.shape[self.axis]), base.dtype)
        if source != wanted:
            reject("scatter_reduce", f"a source of type {wanted}", source)
        return base

    def reference(self, base: np.ndarray, index: np.ndarray, source: np.ndarray) -> np.ndarray:
        result = base.astype(np.float64 if base.dtype in dtypes.FLOATS else base.dtype)
        target: list[np.ndarray] = list(np.indices(source.shape, sparse=True))
        target[self.axis] = np.broadcast_to(index, source.shape)
        if self.kind == "set":
            result[tuple(target)] = source
        else:
            UFUNCS[self.kind].at(result, tuple(target), source.astype(result.dtype))
        return result

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        (base, index, source), (result,) = node.inputs, node.outputs
        take, add = Take(self.axis), ScatterReduce("sum", self.axis)
        if self.kind == "sum":
            return [grad, None, take(grad, index)]
        if self.kind == "set":
            return [self(grad, index, zeros_like(source)), None, take(grad, index)]
        if self.kind == "prod":
            # The product of the others, without dividing by a zero.
            nonzero = [where(equal(x, 0), 1, x) for x in (base, source)]
            zeros = [cast(equal(x, 0), INT64) for x in (base, source)]
            scaled, count = (
                grad * self(nonzero[0], index, nonzero[1]),
                add(zeros[0], index, zeros[1]),
            )
            to_base = where(count > zeros[0], 0, scaled / nonzero[0])
            to_source = where(take(count, index) > zeros[1], 0, take(scaled, index) / nonzero[1])
            return [to_base, None, to_source]
        to_base, to_source = share_among_winners(self.axis, base, index, source, result, grad)
        return [to_base, None, to_source]

    def writes(self, node: Node, *readers: Reader) -> list[Write]:
        base, positions, source = readers
        loops, index = loops_over(node.inputs[0].shape)
        copy = Write(loops, index, base(index))
        loops, index = loops_over(node.inputs[2].shape)
        position = scalar.as_size(positions(broadcast_index(index, node.inputs[1].shape)))
        return [
            copy,
            Write(loops, replace_axis(index, self.axis, position), source(index), self.kind),
        ]


@dataclass(frozen=True)
class SetRows(ScatterReduce):
    """A `set` along axis 0 whose index names no row twice, so the rows are independent."""


def combine_at(kind: str, axis: int, base: Value, index: Value, source: Value) -> Value:
    """`ScatterReduce` for every dtype: halves accumulate in float32, and bools as or and and."""
    if base.dtype == dtypes.BOOL:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    if kind not in ("sum", "prod"):
        return ScatterReduce(kind, axis)(base, index, source)
    return cast(ScatterReduce(kind, axis)(widen(base), index, widen(source)), base.dtype)


def count_writers(index: Value, axis: int, extent: Size) -> Value:
    """How often `index` names each position along `axis`. It has size 1 where `index` repeats."""
    index = unexpanded_across(index, axis)
    zeros = full(replace_axis(index.shape, axis, extent), 0, INT64)
    return ScatterReduce("sum", axis)(zeros, index, full(index.shape, 1, INT64))


def share_among_winners(
    axis: int, base: Value, index: Value, source: Value, result: Value, grad: Value
) -> tuple[Value, Value]:
    """The gradients of a scattered max or min: what equals the result shares it evenly."""
    take, wide = Take(axis), dtypes.accumulator(grad.dtype)
    base_wins = cast(equal(base, result), wide)
    source_wins = cast(equal(source, take(result, index)), wide)
    zeros = full(base.shape, 0, wide)
    share = grad / (base_wins + ScatterReduce("sum", axis)(zeros, index, source_wins))
    return cast(base_wins * share, grad.dtype), cast(source_wins * take(share, index), grad.dtype)


def in_range(index: Value, extent: Size, *, wrap: bool) -> Value:
    return (index >= (-extent if wrap else 0)) & (index < extent)


def wrap_negative(index: Value, extent: Size) -> Value:
    return where(index < 0, index + extent, index)


def check_index(op: str, index: Value, extent: Size, *, wrap: bool = False) -> Value:
    """`index` as int64, failing the call unless it is in range. `wrap` allows negative ones."""
    if index.dtype not in dtypes.INTEGERS:
        reject(op, "an integer index", index.dtype.name)
    if 0 in index.shape or known_in_range(index, extent):
        return cast(index, INT64)
    # Each distinct element is checked once, and by the same node however it is laid out.
    part = unexpanded(index)
    core = cast(without_unit_axes(part), INT64)
    span = "[-{bound}, {bound})" if wrap else "[0, {bound})"
    message = f"{op} needs indices in {span}, got {{value}} at position {{position}}"
    checked = check(core, in_range(core, extent, wrap=wrap), IndexOutOfRange, message, extent)
    checked = wrap_negative(checked, extent) if wrap else checked
    return broadcast_to(reshape(checked, part.shape), index.shape)


def along_axis(index: Value, axis: int, ndim: int) -> Value:
    """`index`, flattened and laid along one of `ndim` axes, so that it picks whole slices."""
    return reshape(index, replace_axis((1,) * ndim, axis, product(index.shape)))


def take_slices(x: Value, index: Value, axis: int) -> Value:
    """`take` for an index that is known to be in range."""
    rows = Take(axis)(x, along_axis(index, axis, x.ndim))
    return reshape(rows, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def take(x: Value, index: Value, axis: int = 0, *, op: str = "take", wrap: bool = False) -> Value:
    """NumPy's `take`: the axis is replaced by the axes of `index`. `op` names it in errors."""
    axis = normalize_axis(op, axis, x.ndim)
    return take_slices(x, check_index(op, index, x.shape[axis], wrap=wrap), axis)
