"""Ops that move no data: they only change which element is read."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.ir import sizes
from opweld.ir.graph import OPERATORS, Form, Node, Op, Reader, Type, Value, loops_over, reject
from opweld.ir.scalar import Expr, Write
from opweld.ir.sizes import Poly, Shape, Size
from opweld.ops.primitives.sources import Full, full


class View(Op):
    form = Form.VIEW

    def simplify(self, x: Value) -> Value | None:
        if isinstance(x.op, Full):
            return dataclasses.replace(x.op, shape=self.infer(x.type).shape)()  # type: ignore[union-attr]
        return self.shorten(x)

    def shorten(self, x: Value) -> Value | None:
        """The same view by a shorter chain of views."""
        return None


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats axes of size 1. The rank stays."""

    shape: Shape
    name = "broadcast"

    def infer(self, x: Type) -> Type:
        pairs = zip(x.shape, self.shape, strict=False)
        if len(x.shape) != len(self.shape) or any(old not in (1, new) for old, new in pairs):
            reject("broadcast", f"a shape that can grow to {self.shape}", x.shape)
        return Type(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)  # type: ignore[arg-type]

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        grown = [axis for axis, old in enumerate(node.inputs[0].shape) if old != self.shape[axis]]
        return [OPERATORS["reduce"](grad, "sum", grown, keepdims=True)]

    def shorten(self, x: Value) -> Value | None:
        if isinstance(x.op, Broadcast):
            return self(x.operands[0])
        return x if x.shape == self.shape else None

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        return x(broadcast_index(index, node.inputs[0].shape))

    def rereads(self, node: Node, position: int) -> bool:
        return True


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape
    name = "reshape"

    def infer(self, x: Type) -> Type:
        old, new = sizes.product(x.shape), sizes.product(self.shape)
        # A quotient such as n // 2 * 2 equals n only by a promise that the caller has checked.
        rounded = isinstance(gap := old - new, Poly) and gap.leaves != set(gap.atoms)
        if old != new and not rounded:
            reject("reshape", f"a shape with {old} elements", self.shape)
        return Type(self.shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)  # type: ignore[arg-type]

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [reshape(grad, node.inputs[0].shape)]

    def shorten(self, x: Value) -> Value | None:
        if isinstance(x.op, Reshape):
            return _view(self, x.operands[0])
        return x if x.shape == self.shape else None

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        # Each run of axes with the same number of elements on both sides is reshaped alone.
        old = node.inputs[0].shape
        result: list[Size] = []
        first_old = first_new = 0
        for last_old in range(1, len(old) + 1):
            count = sizes.product(old[first_old:last_old])
            ends: Iterable[int] = range(first_new, len(index) + 1)
            ends = [end for end in ends if sizes.product(self.shape[first_new:end]) == count]
            if last_old == len(old) or ends:
                last_new = len(index) if last_old == len(old) else ends[0]
                run = slice(first_new, last_new)
                position = sizes.flatten(index[run], self.shape[run])
                result.extend(sizes.unflatten(position, old[first_old:last_old]))
                first_old, first_new = last_old, last_new
        return x(broadcast_index(tuple(result), old))


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]
    name = "transpose"

    def infer(self, x: Type) -> Type:
        if sorted(self.axes) != list(range(len(x.shape))):
            reject("transpose", f"each of the {len(x.shape)} axes once", self.axes)
        return Type(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [transpose(grad, inverse_order(self.axes))]

    def shorten(self, x: Value) -> Value | None:
        if isinstance(x.op, Transpose):
            return transpose(x.operands[0], [x.op.axes[axis] for axis in self.axes])
        return x if list(self.axes) == sorted(self.axes) else None

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        return x(tuple(index[axis] for axis in inverse_order(self.axes)))


@dataclass(frozen=True)
class Slice(View):
    """`length` elements of one axis, from `start`. The step may be negative."""

    axis: int
    start: Size
    length: Size
    step: int = 1
    name = "slice"

    def infer(self, x: Type) -> Type:
        extent = x.shape[self.axis]
        for end in (self.start, self.start + (self.length - 1) * self.step):
            outside = sizes.known_at_most(end, -1) or sizes.known_at_most(extent, end)
            if outside and sizes.known_at_most(1, self.length):
                reject("slice", f"positions in [0, {extent}) along axis {self.axis}", end)
        return Type(replace_axis(x.shape, self.axis, self.length), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        start, length = (sizes.evaluate(size, {}) for size in (self.start, self.length))
        return x.take(start + self.step * np.arange(length), self.axis)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        axis, extent, step = self.axis, node.inputs[0].shape[self.axis], abs(self.step)
        span = sizes.maximum((self.length - 1) * step + 1, 0) if step > 1 else self.length
        start = self.start if self.step > 0 else self.start + 1 - span
        if self.step < 0:
            grad = flip(grad, axis)
        if step > 1:
            spread = pad_axis(expand_dims(grad, axis + 1), axis + 1, 0, step - 1)
            spread = reshape(spread, replace_axis(grad.shape, axis, self.length * step))
            grad = narrow(spread, axis, 0, span)
        return [pad_axis(grad, axis, start, extent - start - span)]

    def shorten(self, x: Value) -> Value | None:
        if (self.start, self.length, self.step) == (0, x.shape[self.axis], 1):
            return x
        if isinstance(x.op, Concat) and x.op.axis != self.axis:
            return x.op(*map(self, x.operands))
        if isinstance(x.op, Concat) and self.step == 1:
            for start, piece in zip(x.op.starts(x.operands), x.operands, strict=False):
                end = start + piece.shape[self.axis]
                if sizes.known_at_most(start, self.start) and sizes.known_at_most(
                    self.start + self.length, end
                ):
                    return narrow(piece, self.axis, self.start - start, self.length)
        return None

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        return x(replace_axis(index, self.axis, self.start + self.step * index[self.axis]))


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    name = "concat"
    form = Form.STORED

    def starts(self, pieces: Sequence[Any]) -> list[Size]:
        """Where each piece starts, then where the last one ends."""
        return list(itertools.accumulate((x.shape[self.axis] for x in pieces), initial=0))

    def infer(self, *pieces: Type) -> Type:
        if len({Type(replace_axis(x.shape, self.axis, 0), x.dtype) for x in pieces}) != 1:
            got = ", ".join(map(str, pieces))
            reject("concat", f"tensors that differ only along axis {self.axis}", got)
        shape = replace_axis(pieces[0].shape, self.axis, self.starts(pieces)[-1])
        return Type(shape, pieces[0].dtype)

    def reference(self, *pieces: np.ndarray) -> np.ndarray:
        return np.concatenate(pieces, self.axis)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        pairs = zip(self.starts(node.inputs), node.inputs, strict=False)
        return [narrow(grad, self.axis, start, x.shape[self.axis]) for start, x in pairs]

    def simplify(self, *pieces: Value) -> Value | None:
        kept = [x for x in pieces if x.shape[self.axis] != 0] or pieces[:1]
        return kept[0] if len(kept) == 1 else self(*kept) if len(kept) < len(pieces) else None

    def writes(self, node: Node, *readers: Reader) -> list[Write]:
        result = []
        for start, piece, read in zip(self.starts(node.inputs), node.inputs, readers, strict=False):
            loops, index = loops_over(piece.shape)
            target = replace_axis(index, self.axis, start + index[self.axis])
            result.append(Write(loops, target, read(index)))
        return result


def replace_axis(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """`index` for a tensor of `shape`, whose axes of size 1 are repeated."""
    return tuple(0 if size == 1 else at for at, size in zip(index, shape, strict=True))


def behind_views(x: Value, *, broadcasts: bool = False) -> tuple[Value, tuple[int, ...]]:
    """What `x` is a transpose of, or with `broadcasts` also a broadcast, and its axes' order in `x`."""
    order = tuple(range(x.ndim))
    while isinstance(op := x.op, Transpose) or broadcasts and isinstance(op, Broadcast):
        order = tuple(op.axes[axis] for axis in order) if isinstance(op, Transpose) else order
        (x,) = x.operands
    return x, order


def inverse_order(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def normalize_axis(op: str, axis: int, ndim: int) -> int:
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        reject(op, f"an axis in [{-ndim}, {ndim})", axis)
    return int(axis) % ndim


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    if len(distinct := set(shapes) - {()}) <= 1:
        return next(iter(distinct), ())
    result = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        grown = {size for size in column if size != 1}
        if len(grown) > 1:
            reject(op, "shapes that broadcast together", " and ".join(map(str, shapes)))
        result.append(grown.pop() if grown else 1)
    return tuple(result[::-1])


def _view(op: View, x: Value) -> Value:
    op.infer(x.type)
    shorter = op.simplify(x)
    return op(x) if shorter is None else shorter


def broadcast_to(x: Value, shape: Sequence[Size]) -> Value:
    """Repeats `x` to `shape` by NumPy's rule."""
    if x.shape == shape:
        return x
    return _view(Broadcast(tuple(shape)), reshape(x, (1,) * (len(shape) - x.ndim) + x.shape))


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """The same elements in row-major order. One size may be -1."""
    shape = tuple(shape)
    known = sizes.product(size for size in shape if size != -1)
    negative = [size for size in shape if isinstance(size, int) and size < 0]
    if negative and (negative != [-1] or known == 0):
        reject("reshape", "sizes of at least 0, or a single -1 beside nonzero sizes", shape)
    if negative:
        shape = replace_axis(shape, shape.index(-1), sizes.product(x.shape) // known)
    return _view(Reshape(shape), x)


def as_rows(x: Value) -> Value:
    """A matrix with the last axis of `x` as its columns."""
    return reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))


def expand_dims(x: Value, axis: int) -> Value:
    axis = normalize_axis("expand_dims", axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    """Drops the given axes, which have size 1."""
    dropped = {normalize_axis("squeeze", axis, x.ndim) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Axis `i` of the result is axis `axes[i]` of `x`. The default reverses them."""
    axes = range(x.ndim)[::-1] if axes is None else axes
    return _view(Transpose(tuple(normalize_axis("transpose", axis, x.ndim) for axis in axes)), x)


def swap_axes(x: Value, first: int = -2, second: int = -1) -> Value:
    axes = list(range(x.ndim))
    first, second = (normalize_axis("swap_axes", axis, x.ndim) for axis in (first, second))
    axes[first], axes[second] = second, first
    return transpose(x, axes)


def narrow(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    return _view(Slice(normalize_axis("slice", axis, x.ndim), start, length, step), x)


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    """Python's `start:stop:step` along one axis."""
    if step == 0:
        reject("slice", "a step other than 0", step)
    extent = x.shape[normalize_axis("slice", axis, x.ndim)]
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamp(end: Size | None, default: Size) -> Size:
        if end is None:
            return default
        end = end + extent if sizes.known_at_most(end, -1) else end
        return sizes.minimum(sizes.maximum(end, low), high)

    first = clamp(start, low if step > 0 else high)
    span = clamp(stop, high) - first if step > 0 else first - clamp(stop, low)
    return narrow(x, axis, first, sizes.ceil_divide(sizes.maximum(span, 0), abs(step)), step)


def flip(x: Value, axis: int) -> Value:
    extent = x.shape[normalize_axis("flip", axis, x.ndim)]
    return narrow(x, axis, extent - 1, extent, -1)


def concat(pieces: Sequence[Value], axis: int = 0) -> Value:
    """Joins tensors of one dtype along an existing axis."""
    if not pieces:
        reject("concat", "at least one tensor", "none")
    op = Concat(normalize_axis("concat", axis, min(x.ndim for x in pieces)))
    op.infer(*(x.type for x in pieces))
    shorter = op.simplify(*pieces)
    return op(*pieces) if shorter is None else shorter


def pad_axis(x: Value, axis: int, before: Size, after: Size, value: float = 0) -> Value:
    axis = normalize_axis("pad", axis, x.ndim)
    first, last = (full(replace_axis(x.shape, axis, n), value, x.dtype) for n in (before, after))
    return concat([first, x, last], axis)
