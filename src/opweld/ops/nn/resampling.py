"""Interpolation, one axis at a time: each result is a weighted sum of a few whole slices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32, INT64, DType
from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Size
from opweld.ops.math.formulas import as_floats
from opweld.ops.nn.sliding import PerAxis, per_axis
from opweld.ops.primitives.indexing import take
from opweld.ops.primitives.pointwise import (
    Operand,
    as_value,
    cast,
    maximum,
    minimum,
    pointwise,
    where,
    widen,
)
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import (
    broadcast_to,
    expand_dims,
    narrow,
    replace_axis,
    reshape,
    squeeze,
)

# Up to this many taps are written out, so that vector lanes never run along them.
_UNROLLED = 4


def blend(x: Value, axis: int, index: Value, weight: Value, used: Value | None = None) -> Value:
    """For each row of `index`, [results, taps], the weighted sum of those slices of `x`."""

    def terms(taps: Callable[[Value], Value]) -> Value:
        def lined_up(table: Value) -> Value:
            return reshape(taps(table), (*taps(table).shape, *[1] * (x.ndim - axis - 1)))

        product = take(x, taps(index), axis) * lined_up(weight)
        return product if used is None else where(lined_up(used), product, 0)

    count = index.shape[1]
    if not isinstance(count, int) or count > _UNROLLED:
        return reduce(terms(lambda table: table), "sum", axis + 1)
    columns = (functools.partial(narrow, axis=1, start=at, length=1) for at in range(count))
    return squeeze(functools.reduce(operator.add, map(terms, columns)), [axis + 1])


def _triangle(distance: Value, _: float) -> Value:
    return maximum(1 - distance, 0)


def _cubic(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


# The reach of each filter, and its weight at a distance.
_FILTERS = {"linear": (1, _triangle), "cubic": (2, _cubic)}
_NEAREST = ("nearest", "nearest-exact")


@dataclass(frozen=True)
class _Resize:
    """One axis. The arithmetic on coordinates is PyTorch's, rounding included."""

    axis: int
    old: Size
    new: Size
    scale: float | None
    align_corners: bool

    def step(self, dtype: DType) -> Value:
        """How many old elements lie between two new ones."""
        if self.align_corners:
            step = cast(self.old - 1, dtype) / cast(sizes.maximum(self.new - 1, 1), dtype)
            return where(as_value(self.new) > 1, step, 0)
        return cast(1 / self.scale, dtype) if self.scale else cast(self.old, dtype) / self.new

    def numbers(self, dtype: DType) -> Value:
        return expand_dims(cast(iota(self.new), dtype), 1)

    def nearest(self, x: Value, exact: bool) -> Value:
        factor = sizes.exact_quotient(self.new, self.old)
        if isinstance(factor, int) and factor.bit_count() == 1 and self.scale in (None, factor):
            # With a power of two no coordinate is rounded, so every element repeats alike.
            x, axis = expand_dims(x, self.axis + 1), self.axis
            repeated = broadcast_to(x, replace_axis(x.shape, axis + 1, factor))
            return reshape(repeated, (*x.shape[:axis], self.new, *x.shape[axis + 2 :]))
        index = cast((self.numbers(FLOAT32) + 0.5 * exact) * self.step(FLOAT32), INT64)
        return take(x, squeeze(minimum(index, self.old - 1), [1]), self.axis)

    def filtered(self, x: Value, mode: str) -> Value:
        reach, weigh = _FILTERS[mode]
        number, step = self.numbers(x.dtype), self.step(x.dtype)
        centre = number * step if self.align_corners else (number + 0.5) * step - 0.5
        centre = maximum(centre, 0) if mode == "linear" else centre
        below = minimum(pointwise("floor", centre), self.old - 1)
        offsets = iota(2 * reach) - (reach - 1)
        index = minimum(maximum(cast(below, INT64) + offsets, 0), self.old - 1)
        distance = abs(minimum(centre - below, 1) - cast(offsets, x.dtype))
        return blend(x, self.axis, index, weigh(distance, -0.75))

    def antialiased(self, x: Value, mode: str) -> Value:
        """When shrinking, the filter widens to take in every old element."""
        reach, weigh = _FILTERS[mode]
        step = self.step(x.dtype)
        centre, stretch = (self.numbers(x.dtype) + 0.5) * step, maximum(step, 1)
        start = maximum(cast(centre - reach * stretch + 0.5, INT64), 0)
        end = minimum(cast(centre + reach * stretch + 0.5, INT64), self.old)
        index = start + iota(2 * reach * self._widest_step() + 1)
        distance = abs((cast(index, x.dtype) - centre + 0.5) / stretch)
        weight = where(index < end, weigh(distance, -0.5), 0)
        weight = weight / reduce(weight, "sum", 1, keepdims=True)
        return blend(x, self.axis, minimum(index, self.old - 1), weight, index < end)

    def _widest_step(self) -> Size:
        if self.scale and not self.align_corners:
            return math.ceil(1 / self.scale)
        return sizes.ceil_divide(self.old, sizes.maximum(self.new - int(self.align_corners), 1))


def interpolate(
    x: Operand,
    size: PerAxis,
    *,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    scales: Sequence[float | None] | None = None,
) -> Value:
    """Resizes the image of [batch, channels, *image], as PyTorch's `interpolate` does.

    `mode` is nearest, nearest-exact, linear or cubic, for any number of axes. `scales` places the
    new elements as if by those factors, where `size` is the rounded result of applying them.
    """
    if mode not in (*_NEAREST, *_FILTERS):
        reject("interpolate", f"a mode among {', '.join((*_NEAREST, *_FILTERS))}", repr(mode))
    if mode in _NEAREST and (align_corners or antialias):
        reject("interpolate", "the mode linear or cubic for align_corners or antialias", repr(mode))
    x = as_value(x) if mode in _NEAREST else as_floats("interpolate", x)[0]
    if x.ndim < 3 or 0 in x.shape[2:]:
        reject("interpolate", "[batch, channels, *image] with an image that is not empty", x.shape)
    new = per_axis("interpolate", "size", size, x.ndim - 2, 1)
    scales = [None] * len(new) if scales is None else scales
    if len(scales) != len(new) or not all(s is None or 0 < s < math.inf for s in scales):
        reject("interpolate", f"a scale above 0 for each of {len(new)} axes", scales)

    result = x if mode in _NEAREST else widen(x)
    for axis in reversed(range(2, x.ndim)):
        resize = _Resize(axis, x.shape[axis], new[axis - 2], scales[axis - 2], align_corners)
        if resize.old == resize.new:
            continue
        if mode in _NEAREST:
            result = resize.nearest(result, mode == "nearest-exact")
        else:
            result = (resize.antialiased if antialias else resize.filtered)(result, mode)
    return cast(result, x.dtype)
