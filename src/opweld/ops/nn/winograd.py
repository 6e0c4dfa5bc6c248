"""Winograd's F(2, 3): two results of three taps each, from four products in place of six.

For the elements `d` and the taps `g` along an axis, the products and the results are

    m0 = (d0 - d2) g0                     y0 = m0 + m1 + m2
    m1 = (d1 + d2) (g0 + g1 + g2) / 2     y1 = m1 - m2 - m3
    m2 = (d2 - d1) (g0 - g1 + g2) / 2
    m3 = (d1 - d3) g2

The sums over channels and other axes come before those over `m`, as four groups of a convolution.
A result reads no element outside its window, and in a flat region only `m1` is left, so zeros and
ties stay exact. Longer forms save more, and keep neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from opweld.ir import sizes
from opweld.ir.graph import Value
from opweld.ir.sizes import Size
from opweld.ops.control.ordering import after
from opweld.ops.nn.convolutions import Convolution
from opweld.ops.nn.sliding import interleave
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS
from opweld.ops.primitives.reductions import first_element
from opweld.ops.primitives.views import (
    concat,
    expand_dims,
    narrow,
    replace_axis,
    reshape,
    squeeze,
    swap_axes,
    transpose,
)
from opweld.ops.primitives.windows import surround

TAPS = 3
# So many terms in each product repay the sums around it, for a first axis and for a second. A
# weight's gradient has sums of two large operands.
_FEWEST_TERMS = {"output": (96, 128), "input": (96, 128), "weight": (96, 192)}
# So many positions in a batch repay the sums of the weights, and so many elements the further nests.
_FEWEST = 512, 2**16
# The sums of a frozen weight are made once, and then only have to be read.
_FEWEST_IF_FROZEN = 32, 2**14
# The sums of an image of this many elements stay in the second cache, and half the terms repay them.
_SMALL_IMAGE = 2**14
# An odd axis ends in half a pair, which a short one would not repay.
_SHORTEST = 4


@dataclass(frozen=True)
class WinogradConvolution(Convolution):
    """A convolution whose terms may cancel, so that an infinity may become NaN."""

    is_frozen: bool = False

    def choices(self, first: Value, second: Value) -> list[Size]:
        """For each axis that may take the transform, a size that must not be negative for that."""
        shapes = dict(zip(self.given, (first.shape, second.shape), strict=True))
        shapes[self.result] = self.infer(first.type, second.type).shape
        count, widths = sizes.product(shapes["output"][:-1]), shapes["weight"][-2:]
        if not all(isinstance(n, int) and n >= SHORTEST_MATRIX_AXIS for n in widths):
            return []
        width, found = min(map(sizes.estimate, widths)), list[Size]()
        positions, elements = _FEWEST_IF_FROZEN if self.is_frozen else _FEWEST
        room = count - max(positions, elements // width)
        terms = width * sizes.estimate(sizes.product(self.kernel))
        for axis, fewest in zip(_axes(self), _FEWEST_TERMS[self.result], strict=False):
            terms //= TAPS
            if found and self.result != "weight" and fewest > terms >= fewest // 2:
                room = sizes.minimum(room, _SMALL_IMAGE // width - sizes.product(self.positions))
            elif terms < fewest:
                break
            found.append(sizes.minimum(room, self.positions[axis] - _SHORTEST))
        return found

    def decompose(self, first: Value, second: Value) -> Value:
        op = Convolution(**{x.name: getattr(self, x.name) for x in fields(Convolution)})
        pairs = zip(_axes(self), self.choices(first, second), strict=False)
        if not (axes := [axis for axis, room in pairs if sizes.estimate(room) >= 0]):
            return op(first, second)
        if op.result == "input":
            op, first, second = _turned(op), second, _flipped(first)
        # Each pair of positions reads four elements, the last pair too.
        ends = [n + op.positions[axis] % 2 * (axis in axes) for axis, n in enumerate(op.after)]
        x = surround(first, (0, *op.before, 0), (0, *ends, 0))
        if op.result == "weight":
            # The forward's own sums of `x` are twice its size, so they are not kept for this.
            x = after(x, first_element(second, range(1, second.ndim)))
        none = (0,) * op.rank
        return _along(replace(op, image=x.shape[1:-1], before=none, after=none), x, second, axes)


def _axes(op: Convolution) -> list[int]:
    is_dense = op.groups == 1 and {*op.stride, *op.dilation} == {1}
    parts = zip(op.image, op.kernel, op.positions, op.before, op.after, strict=True)
    if not is_dense or not all(_is_whole(*each) for each in parts):
        return []
    return [axis for axis, taps in enumerate(op.kernel) if taps == TAPS]


def _is_whole(image: Size, taps: Size, positions: Size, before: int, after: int) -> bool:
    """Whether the positions cover the image and its margins, and each meets the image."""
    is_inside = isinstance(taps, int) and 0 <= min(before, after) <= max(before, after) < taps
    return is_inside and before + image + after == positions + taps - 1


def _turned(op: Convolution) -> Convolution:
    """The op that gives the gradient of `op`'s input as its output, from flipped weights."""
    before, after = (
        tuple(sizes.estimate(taps) - 1 - n for taps, n in zip(op.kernel, side, strict=True))
        for side in (op.before, op.after)
    )
    sides = {"image": op.positions, "positions": op.image, "before": before, "after": after}
    return replace(op, result="output", **sides)  # type: ignore[arg-type]


def _flipped(weight: Value) -> Value:
    for axis, taps in enumerate(weight.shape[:-2]):
        weight = narrow(weight, axis, taps - 1, taps, -1)
    return swap_axes(weight)


def _along(op: Convolution, x: Value, second: Value, axes: Sequence[int]) -> Value:
    """`op` gives an output or a weight, and `x` has its margins."""
    if not axes:
        return op(x, second)
    axis, *rest = axes
    count, at = op.positions[axis], axis + 1
    pairs = sizes.ceil_divide(count, 2)
    d0, d1, d2, d3 = (narrow(x, at, start, pairs, 2) for start in range(4))
    x = _as_groups([d0 - d2, d1 + d2, d2 - d1, d1 - d3], 1)
    kernel, positions = replace_axis(op.kernel, axis, 1), replace_axis(op.positions, axis, pairs)
    op = replace(op, image=x.shape[1:-1], kernel=kernel, positions=positions, groups=4 * op.groups)

    if op.result == "output":
        g0, g1, g2 = (narrow(second, axis, tap, 1) for tap in range(TAPS))
        weight = _as_groups([g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2], 0)
        m0, m1, m2, m3 = _groups_of(_along(op, x, weight, rest))
        both = interleave([expand_dims(y, at + 1) for y in (m0 + m1 + m2, m1 - m2 - m3)], at + 1)
        return narrow(reshape(both, replace_axis(m0.shape, at, 2 * pairs)), at, 0, count)

    none = (0,) * second.ndim
    second = surround(second, none, replace_axis(none, at, 2 * pairs - count))
    y0, y1 = (narrow(second, at, start, pairs, 2) for start in range(2))
    u0, u1, u2, u3 = _groups_of(_along(op, x, _as_groups([y0, y0 + y1, y0 - y1, y1], 1), rest))
    return concat([u0 + (u1 + u2) * 0.5, (u1 - u2) * 0.5, (u1 + u2) * 0.5 - u3], axis)


def _as_groups(pieces: Sequence[Value], axis: int) -> Value:
    """Joins their channels. In memory they follow each other along `axis`, so inside each image,
    which lets one task take an image through the sums and the products."""
    *outer, channels = pieces[0].shape
    x = reshape(concat(pieces, axis), (*outer[:axis], len(pieces), *outer[axis:], channels))
    x = transpose(x, [*range(axis), *range(axis + 1, x.ndim - 1), axis, -1])
    return reshape(x, (*outer, len(pieces) * channels))


def _groups_of(x: Value) -> list[Value]:
    *outer, channels = x.shape
    x = reshape(x, (*outer, 4, channels // 4))
    return [squeeze(narrow(x, len(outer), at, 1), [len(outer)]) for at in range(4)]
