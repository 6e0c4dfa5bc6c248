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
from opweld.ir.sizes import Shape, Size
from opweld.ops.pointwise import cast, check, equal, where
from opweld.ops.reductions import UFUNCS
from opweld.ops.sources import zeros_like
from opweld.ops.views import broadcast_index, normalize_axis, replace_axis, reshape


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
    name = "take"
    form = Form.VIEW

    def infer(self, x: Type, index: Type) -> Type:
        _require_index("take", index, x, self.axis)
        return Type(replace_axis(x.shape, self.axis, index.shape[self.axis]), x.dtype)

    def reference(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, index, self.axis)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        x, index = node.inputs
        return [ScatterReduce("sum", self.axis)(zeros_like(x), index, grad), None]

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
    """

    kind: str
    axis: int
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
        target = list(np.indices(source.shape))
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
        wide = dtypes.accumulator(grad.dtype)
        base_wins = cast(equal(base, result), wide)
        source_wins = cast(equal(source, take(result, index)), wide)
        share = grad / add(base_wins, index, source_wins)
        to_base, to_source = base_wins * share, source_wins * take(share, index)
        return [cast(to_base, grad.dtype), None, cast(to_source, grad.dtype)]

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

    def rereads(self, node: Node, position: int) -> bool:
        return position == 1 and node.inputs[1].shape != node.inputs[2].shape


def check_index(op: str, index: Value, extent: Size, *, wrap: bool = False) -> Value:
    """`index` as int64, failing the call unless it is in range. `wrap` allows negative ones."""
    if index.dtype not in dtypes.INTEGERS:
        reject(op, "an integer index", index.dtype.name)
    index = cast(index, INT64)
    valid = (index >= (-extent if wrap else 0)) & (index < extent)
    span = "[-{bound}, {bound})" if wrap else "[0, {bound})"
    message = f"{op} needs indices in {span}, got {{value}} at position {{position}}"
    checked = check(index, valid, IndexOutOfRange, message, extent)
    return where(checked < 0, checked + extent, checked) if wrap else checked


def along_axis(index: Value, axis: int, ndim: int) -> Value:
    """`index`, flattened and laid along one of `ndim` axes, so that it picks whole slices."""
    count = reshape(index, (-1,)).shape[0]
    return reshape(index, replace_axis((1,) * ndim, axis, count))


def take(x: Value, index: Value, axis: int = 0, *, op: str = "take", wrap: bool = False) -> Value:
    """NumPy's `take`: the axis is replaced by the axes of `index`. `op` names it in errors."""
    axis = normalize_axis(op, axis, x.ndim)
    checked = check_index(op, index, x.shape[axis], wrap=wrap)
    rows = Take(axis)(x, along_axis(checked, axis, x.ndim))
    return reshape(rows, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
