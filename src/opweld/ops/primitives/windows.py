"""The two primitives under convolution and pooling: sliding windows, and a constant border."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.graph import Form, Node, Op, Reader, Type, Value, loops_over, reject
from opweld.ir.scalar import Expr, Write
from opweld.ir.sizes import Shape, Size
from opweld.ops.primitives.indexing import along_axis, combine_at
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import View, narrow, replace_axis, reshape, transpose


@dataclass(frozen=True)
class Window(View):
    """Turns an axis into [positions, taps], reading `start + position * stride + tap * dilation`.

    The dilation may be negative. The stride may not.
    """

    axis: int
    positions: Size
    taps: Size
    stride: Size = 1
    dilation: int = 1
    start: Size = 0
    name = "window"

    def overshoot(self, extent: Size) -> Size:
        """At most 0 if every read is inside an axis of `extent`."""
        reach = (self.taps - 1) * self.dilation
        low = self.start + (reach if self.dilation < 0 else 0)
        high = self.start + (self.positions - 1) * self.stride + (reach if self.dilation > 0 else 0)
        outside = sizes.maximum(-low, high + 1 - extent)
        return sizes.minimum(sizes.minimum(self.positions, self.taps), outside)

    def infer(self, x: Type) -> Type:
        extent = x.shape[self.axis]
        if sizes.known_at_most(1, self.overshoot(extent)):
            got = f"{self.positions} windows of {self.taps} taps"
            reject("window", f"windows inside the {extent} elements of axis {self.axis}", got)
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        return Type((*before, self.positions, self.taps, *after), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        position, tap = np.indices((self.positions, self.taps))  # type: ignore[arg-type]
        return x.take(self.start + position * self.stride + tap * self.dilation, self.axis)  # type: ignore[operator]

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [self.overlap_add(grad, node.inputs[0].shape[self.axis])]

    def overlap_add(self, windows: Value, extent: Size) -> Value:
        """Adds each tap to the place that it is read from."""
        axis = self.axis
        places = Window(0, self.positions, self.taps, self.stride, self.dilation, self.start)
        shape = (*windows.shape[:axis], extent, *windows.shape[axis + 2 :])
        index = along_axis(places(iota(extent)), axis, len(shape))
        source = reshape(windows, replace_axis(shape, axis, self.positions * self.taps))
        return combine_at("sum", axis, full(shape, 0, windows.dtype), index, source)

    def element(self, node: Node, index: Shape, x: Reader) -> Expr:
        position, tap = index[self.axis : self.axis + 2]
        at = self.start + position * self.stride + tap * self.dilation
        return x((*index[: self.axis], at, *index[self.axis + 2 :]))

    def rereads(self, node: Node, position: int) -> bool:
        span = (self.taps - 1) * abs(self.dilation) + 1
        return self.positions != 1 and not sizes.known_at_most(span, self.stride)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds `x` with `value`. Each axis has a margin of at least 0 `before` and `after` it."""

    before: Shape
    after: Shape
    value: bool | int | float = 0
    name = "pad"
    form = Form.STORED

    def infer(self, x: Type) -> Type:
        margins = (*self.before, *self.after)
        fits = len(self.before) == len(self.after) == len(x.shape)
        if not fits or any(sizes.known_at_most(margin, -1) for margin in margins):
            got = f"{self.before} and {self.after}"
            reject("pad", f"two margins of at least 0 for each axis of {x}", got)
        parts = zip(self.before, x.shape, self.after, strict=True)
        return Type(tuple(before + size + after for before, size, after in parts), x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        shape = self.infer(Type(x.shape, x.dtype)).shape
        result = np.full(shape, dtypes.convert(self.value, x.dtype), x.dtype)  # type: ignore[type-var]
        result[tuple(slice(at, at + n) for at, n in zip(self.before, x.shape, strict=True))] = x
        return result

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        for axis, size in enumerate(node.inputs[0].shape):
            grad = narrow(grad, axis, self.before[axis], size)
        return [grad]

    def simplify(self, x: Value) -> Value | None:
        shape = self.infer(x.type).shape
        return x if shape == x.shape else full(shape, self.value, x.dtype) if 0 in x.shape else None

    def writes(self, node: Node, *readers: Reader) -> list[Write]:
        inside, outside, dtype = node.inputs[0].shape, node.outputs[0].shape, node.inputs[0].dtype
        border = scalar.Const(dtypes.convert(self.value, dtype), dtype)

        def box(corner: Shape, shape: Shape, read: Reader) -> Write:
            loops, index = loops_over(shape)
            target = tuple(start + at for start, at in zip(corner, index, strict=True))
            return Write(loops, target, read(index))

        # An axis's borders span the inside of the axes before it, and the whole of those after.
        borders = [
            box(
                (*self.before[:axis], start, *(0 for _ in outside[axis + 1 :])),
                (*inside[:axis], width, *outside[axis + 1 :]),
                lambda _: border,
            )
            for axis, (before, after) in enumerate(zip(self.before, self.after, strict=True))
            for start, width in ((0, before), (before + inside[axis], after))
            if width != 0
        ]
        return [*borders, box(self.before, inside, readers[0])]


def surround(x: Value, before: Sequence[Size], after: Sequence[Size], value: float = 0) -> Value:
    """`Pad`, or `x` itself where there is no margin."""
    op = Pad(tuple(before), tuple(after), dtypes.convert(value, x.dtype))
    shorter = op.simplify(x)
    return op(x) if shorter is None else shorter


def windows_over(x: Value, windows: Sequence[Window]) -> Value:
    """Applies windows to adjacent axes. All their positions come first, then all their taps."""
    for window in reversed(windows):
        x = window(x)
    first, end = windows[0].axis, windows[0].axis + 2 * len(windows)
    order = [*range(first), *range(first, end, 2), *range(first + 1, end, 2), *range(end, x.ndim)]
    return transpose(x, order)
