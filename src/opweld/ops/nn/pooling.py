"""Max and average pooling, over a sliding kernel or into a given number of bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import FLOATS, INT32, INT64
from opweld.ir.graph import Node, Type, Value, reject
from opweld.ir.sizes import Shape, Size
from opweld.ops.math.arithmetic import isnan
from opweld.ops.math.formulas import as_floats
from opweld.ops.math.statistics import Pick, positions
from opweld.ops.nn.resampling import blend
from opweld.ops.nn.sliding import PerAxis, Sliding, channels_first, channels_last, per_axis, slide
from opweld.ops.primitives.indexing import take
from opweld.ops.primitives.pointwise import (
    Operand,
    as_value,
    cast,
    equal,
    maximum,
    minimum,
    pointwise,
    where,
    widen,
)
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import broadcast_to, expand_dims, reshape, squeeze


class PoolResult(NamedTuple):
    """`indices` holds each winner's row-major position in its image, as int64."""

    output: Value
    indices: Value


@dataclass(frozen=True)
class Pool(Sliding):
    def pooled(self, x: Type) -> Type:
        if x.shape[1:-1] != self.image:
            reject(self.name, f"[batch, *{self.image}, channels]", x)
        return Type((x.shape[0], *self.positions, x.shape[-1]), x.dtype)

    @property
    def tap_axes(self) -> range:
        return range(self.rank + 1, 2 * self.rank + 1)

    def gather_back(self, grad: Value, winner: Value | None = None) -> Value:
        """For each element, the sum of `grad` over the windows that hold it, or that it won."""
        rank, channels = self.rank, grad.shape[-1]

        def add_up(taps: Value, *met: Value) -> Value:
            # All as [batch, *places, *phases, *taps, channels].
            taps = expand_dims(taps, -1)
            places, rest = met[0].shape[: rank + 1], met[0].shape[rank + 1 :]
            terms, *won = (reshape(x, (*places, *[1] * rank, *x.shape[rank + 1 :])) for x in met)
            terms = where(equal(won[0], taps), terms, 0) if won else terms
            total = reduce(terms, "sum", range(2 * rank + 1, 2 * rank + len(rest)))
            return broadcast_to(total, (*places, *taps.shape[:rank], channels))

        sources = [grad] if winner is None else [grad, winner]
        return self.spread(sources, self.tap_numbers(), channels, add_up)

    def tap_numbers(self) -> Value:
        count = sizes.product(self.kernel)
        narrow = sizes.known_at_most(count, int(dtypes.limits(INT32)[1]))
        return reshape(cast(iota(count), INT32 if narrow else INT64), self.kernel)


@dataclass(frozen=True)
class SumPool(Pool):
    name = "sum_pool"

    def infer(self, x: Type) -> Type:
        return self.pooled(x)

    def reference(self, x: np.ndarray) -> np.ndarray:
        positions = (sizes.evaluate(size, {}) for size in self.positions)
        total = np.zeros((len(x), *positions, x.shape[-1]))
        for _, inside, places in self.reference_taps():
            total[inside] += x[places].astype(np.float64)
        return total

    def decompose(self, x: Value) -> Value:
        return reduce(self.windows(x), "sum", self.tap_axes)

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [self.gather_back(grad)]


@dataclass(frozen=True)
class MaxPool(Pool):
    """Gives each window's largest element, and the row-major number of the tap that met it.

    As in PyTorch, the last NaN wins, or else the first of equals. The margins never do.
    """

    name = "max_pool"

    def infer(self, x: Type) -> list[Type]:
        pooled = self.pooled(x)
        return [pooled, Type(pooled.shape, self.tap_numbers().dtype)]

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = x.astype(dtypes.accumulator(x.dtype))
        shape, nobody = (len(x), *self.positions, x.shape[-1]), sizes.product(self.kernel)
        best = np.full(shape, scalar.neutral("max", x.dtype), x.dtype)  # type: ignore[type-var]
        winner = np.full(shape, nobody)  # type: ignore[type-var]
        for number, (_, inside, places) in enumerate(self.reference_taps()):
            met = x[places]
            wins = (met > best[inside]) | np.isnan(met) | (winner[inside] == nobody)
            best[inside] = np.where(wins, met, best[inside])
            winner[inside] = np.where(wins, number, winner[inside])
        return best, winner

    def decompose(self, x: Value) -> tuple[Value, Value]:
        windows = self.windows(x, scalar.neutral("max", x.dtype))
        inside = self.windows(full((1, *self.image, 1), True, dtypes.BOOL), False)
        taps = expand_dims(self.tap_numbers(), -1)
        winner = _winner(windows, taps, self.tap_axes, inside)
        return reduce(windows, "max", self.tap_axes), squeeze(winner, self.tap_axes)

    def gradient(self, node: Node, grad: Value, _: None) -> list[Value]:
        return [self.gather_back(grad, node.outputs[1])]

    def flat_indices(self, winner: Value) -> Value:
        """From the numbers of taps to positions in the image."""
        rest, found = cast(winner, INT64), []
        for axis in range(self.rank):
            below = sizes.product(self.kernel[axis + 1 :])
            tap = pointwise("quotient", rest, below)
            rest = rest - tap * below
            start = positions(winner, axis + 1) * self.stride[axis] - self.before[axis]
            found.append(
                (start + tap * self.dilation[axis]) * sizes.product(self.image[axis + 1 :])
            )
        return sum(found[1:], found[0])


def _winner(windows: Value, taps: Value, axes: Sequence[int], inside: Value) -> Value:
    """The number of the winning tap, with `axes` kept."""
    count = sizes.product(windows.shape[axis] for axis in axes)
    best = reduce(windows, "max", axes, keepdims=True)
    rank = where(equal(windows, best) & inside, taps, count)
    # A NaN's rank is negative, and lower the later it comes.
    rank = where(isnan(windows), ~taps, rank) if windows.dtype in FLOATS else rank
    first = reduce(rank, "min", axes, keepdims=True)
    return maximum(first, ~first)


def max_pool(
    x: Operand,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> PoolResult:
    """PyTorch's `max_pool1d`, `2d` or `3d`, by the rank of `x`: [batch, channels, *image]."""
    x = as_value(x)
    op = MaxPool(*_sliding("max_pool", x, kernel, stride, padding, dilation, ceil_mode).geometry)
    best, winner = op(channels_last(x))
    return PoolResult(channels_first(best), channels_first(op.flat_indices(winner)))


def avg_pool(
    x: Operand,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Size | None = None,
) -> Value:
    """PyTorch's `avg_pool1d`, `2d` or `3d`, by the rank of `x`: [batch, channels, *image]."""
    (x,) = as_floats("avg_pool", x)
    op = SumPool(*_sliding("avg_pool", x, kernel, stride, padding, 1, ceil_mode).geometry)
    if divisor_override == 0:
        reject("avg_pool", "a divisor other than 0", 0)
    total = op(channels_last(widen(x)))
    divisor = as_value(1 if divisor_override is None else divisor_override)
    for axis in range(op.rank if divisor_override is None else 0):
        size, margin, taps = op.image[axis], op.before[axis], op.kernel[axis]
        if not ceil_mode and (count_include_pad or not margin):
            divisor = divisor * taps
            continue
        counted = margin if count_include_pad else 0
        start = positions(total, axis + 1) * op.stride[axis] - margin
        divisor = divisor * (minimum(start + taps, size + counted) - maximum(start, -counted))
    return channels_first(cast(total / cast(divisor, total.dtype), x.dtype))


def adaptive_avg_pool(x: Operand, size: PerAxis) -> Value:
    """Averages [batch, channels, *image] over bins that cut the image into `size`."""
    (x,) = as_floats("adaptive_avg_pool", x)
    bins = _bins("adaptive_avg_pool", x, size)
    if kernel := _even_kernel(x.shape[2:], bins):
        return avg_pool(x, kernel)
    wide = widen(x)
    for axis, count in enumerate(bins, 2):
        index, used = _bin_members(x.shape[axis], count)
        share = 1 / reduce(cast(used, wide.dtype), "sum", 1, keepdims=True)
        wide = blend(wide, axis, index, broadcast_to(share, index.shape), used)
    return cast(wide, x.dtype)


def adaptive_max_pool(x: Operand, size: PerAxis) -> PoolResult:
    """The largest element in each of the bins that cut [batch, channels, *image] into `size`."""
    x = as_value(x)
    bins, image = _bins("adaptive_max_pool", x, size), x.shape[2:]
    if kernel := _even_kernel(image, bins):
        return max_pool(x, kernel)
    flat = broadcast_to(reshape(iota(sizes.product(image)), image), x.shape)
    # From the last axis to the first, which keeps the row-major order among equals.
    for axis in reversed(range(2, x.ndim)):
        index, _ = _bin_members(x.shape[axis], bins[axis - 2])
        x, flat = take(x, index, axis), take(flat, index, axis)
        winner = _winner(x, positions(x, axis + 1), [axis + 1], as_value(True))
        x, flat = (squeeze(Pick(axis + 1)(y, winner), [axis + 1]) for y in (x, flat))
    return PoolResult(x, flat)


def _image_rank(op: str, x: Value) -> int:
    if not 3 <= x.ndim <= 5 or 0 in x.shape[2:]:
        reject(op, "[batch, channels, *image] with 1 to 3 image axes that are not empty", x.shape)
    return x.ndim - 2


def _sliding(
    op: str,
    x: Value,
    kernel: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Sliding:
    taps = per_axis(op, "kernel", kernel, _image_rank(op, x), 1)
    stride = taps if stride is None else stride
    sliding = slide(op, x.shape[2:], taps, stride, dilation, padding, padding, ceil_mode)
    for size, gap, margin in zip(taps, sliding.dilation, sliding.before, strict=True):
        if sizes.known_at_most((size - 1) * gap + 2, 2 * margin):
            reject(op, f"a padding of at most half the kernel {taps}", padding)
    return sliding


def _bins(op: str, x: Value, size: PerAxis) -> Shape:
    return per_axis(op, "size", size, _image_rank(op, x), 0)


def _even_kernel(image: Shape, bins: Shape) -> list[Size] | None:
    """The size of a bin, if they are all alike and can be a sliding kernel's stride."""
    kernel = [sizes.exact_quotient(size, count) for size, count in zip(image, bins, strict=True)]
    pairs = zip(kernel, bins, strict=True)
    return kernel if all(isinstance(k, int) or count == 1 for k, count in pairs) else None  # type: ignore[return-value]


def _bin_members(size: Size, count: Size) -> tuple[Value, Value]:
    """[bins, taps] of positions, and which are used. A short bin repeats its last position."""
    number, divisor = expand_dims(iota(count), 1), sizes.maximum(count, 1)
    start = pointwise("quotient", number * size, divisor)
    end = pointwise("quotient", (number + 1) * size + (divisor - 1), divisor)
    index = start + iota(sizes.ceil_divide(size, divisor) + 1)
    return minimum(index, end - 1), index < end
