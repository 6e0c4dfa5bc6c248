"""The `reduce` primitive."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.graph import OPERATORS, Form, Node, Op, Reader, Type, Value, loops_over, reject
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.pointwise import cast, equal, where
from opweld.ops.primitives.sources import full
from opweld.ops.primitives.views import broadcast_to, narrow, normalize_axis, squeeze

UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
Axes = int | Sequence[int] | None


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces `axes` to size 1, in the input's dtype.

    `kind` is sum, prod, max, min, or `deviation`: the sum of squared distances from the mean.
    That is a kind of its own so that it needs no second pass over memory. The caller subtracts
    one element first, which keeps the mean small beside the spread.
    """

    kind: str
    axes: tuple[int, ...]
    name = "reduce"
    form = Form.STORED

    def infer(self, x: Type) -> Type:
        if self.kind not in (*UFUNCS, "deviation"):
            reject("reduce", "sum, prod, max, min or deviation", self.kind)
        if x.dtype == dtypes.BOOL and self.kind not in ("max", "min"):
            reject(self.kind, "numbers", "bool")
        return Type(tuple(1 if a in self.axes else n for a, n in enumerate(x.shape)), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64) if x.dtype in dtypes.FLOATS else x
        if self.kind == "deviation":
            count = np.prod([x.shape[axis] for axis in self.axes])
            centred = x - x.sum(self.axes, keepdims=True) / count
            return np.square(centred).sum(self.axes, keepdims=True)
        start = scalar.neutral(self.kind, x.dtype)
        return UFUNCS[self.kind].reduce(x, self.axes, x.dtype, keepdims=True, initial=start)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        (x,), (y,) = node.inputs, node.outputs
        total = Reduce("sum", self.axes)
        if self.kind == "sum":
            return [broadcast_to(grad, x.shape)]
        if self.kind == "deviation":
            return [2 * grad * (x - total(x) / sizes.product(x.shape[a] for a in self.axes))]
        if self.kind == "prod":
            # The product of the others, without dividing by a zero.
            zero = equal(x, 0)
            nonzero, zeros = where(zero, 1, x), cast(zero, dtypes.INT64)
            lone = where(zero, 1, total(where(zero, x, 0)))
            others = self(nonzero) / nonzero * where(equal(total(zeros), 0), 1, lone)
            return [grad * where(total(zeros) > 1, 0, others)]
        winners = cast(equal(x, y), dtypes.accumulator(x.dtype))
        return [cast(grad / total(winners) * winners, x.dtype)]

    def simplify(self, x: Value) -> Value | None:
        if any(x.shape[axis] == 0 for axis in self.axes):
            return full(self.infer(x.type).shape, scalar.neutral(self.kind, x.dtype), x.dtype)
        kept = tuple(axis for axis in self.axes if x.shape[axis] != 1)
        if not kept:
            return x - x if self.kind == "deviation" else x
        return Reduce(self.kind, kept)(x) if kept != self.axes else None

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        loops, inner = loops_over([node.inputs[0].shape[axis] for axis in self.axes])
        reduced = dict(zip(self.axes, inner, strict=True))
        body = x(tuple(reduced.get(axis, at) for axis, at in enumerate(index)))
        return scalar.fold(self.kind, loops, body)


def chunk_terms(terms: Size, chunks: int = 64) -> Size:
    """How many terms of a long sum make a chunk: enough for `chunks`, in steps of 32 up to 1024."""
    return 32 * sizes.minimum(sizes.maximum(sizes.ceil_divide(terms, 32 * chunks), 1), 32)


def normalize_axes(op: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    """Sorted, distinct, non-negative axes. None means all of them."""
    given = range(ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    result = sorted(normalize_axis(op, axis, ndim) for axis in given)
    if len(set(result)) != len(result):
        reject(op, "each axis at most once", axes)
    return tuple(result)


def first_element(x: Value, axes: Sequence[int]) -> Value:
    """The first element along `axes`, which stay with size 1, or zero where one of them is empty.

    Distances from it stay small where the mean dwarfs the spread, and are exactly zero in a
    constant row.
    """
    for axis in axes:
        x = narrow(x, axis, 0, sizes.minimum(1, x.shape[axis]))
    return reduce(x, "sum", [axis for axis in axes if x.shape[axis] != 1], keepdims=True)


def reduce(x: Value, kind: str, axes: Axes = None, *, keepdims: bool = False) -> Value:
    """The primitive, with no promotion. An empty max or min is the dtype's far limit."""
    axes = normalize_axes(kind, axes, x.ndim)
    result = Reduce(kind, axes)(x) if axes or kind == "deviation" else x
    return result if keepdims else squeeze(result, axes)


OPERATORS["reduce"] = reduce
