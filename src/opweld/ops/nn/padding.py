"""Margins around a tensor: constant, or made from the tensor itself."""

from collections.abc import Sequence

from opweld.ir import sizes
from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Poly, Size
from opweld.ops.primitives.pointwise import Operand, as_value
from opweld.ops.primitives.views import broadcast_to, concat, narrow, replace_axis
from opweld.ops.primitives.windows import surround

_MODES = ("constant", "reflect", "replicate", "circular")


def pad(
    x: Operand, widths: Sequence[tuple[Size, Size]], *, mode: str = "constant", value: float = 0
) -> Value:
    """Adds a margin before and after each of the last `len(widths)` axes. A negative one crops.

    `mode` is constant, reflect (without repeating the edge), replicate or circular.
    """
    x = as_value(x)
    if mode not in _MODES:
        reject("pad", f"a mode among {', '.join(_MODES)}", repr(mode))
    if len(widths) > x.ndim or not all(map(_is_pair, widths)):
        reject("pad", f"a pair of widths for each of at most {x.ndim} axes", widths)
    pairs = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    if any(sizes.known_at_most(size, -1) for size in shape):
        reject("pad", f"widths that crop no more than {x.shape}", widths)

    if mode == "constant":
        before, after = ([sizes.maximum(pair[side], 0) for pair in pairs] for side in (0, 1))
        x = surround(x, before, after, value)
    for axis, (first, last) in enumerate(pairs):
        cropped = sizes.maximum(-first, 0)
        if mode == "circular":
            # It wraps around what the cropping leaves. The other modes crop afterwards.
            x = narrow(x, axis, cropped, x.shape[axis] - cropped - sizes.maximum(-last, 0))
            cropped = 0
        if mode != "constant":
            x = _extend(x, axis, sizes.maximum(first, 0), sizes.maximum(last, 0), mode)
        x = narrow(x, axis, cropped, shape[axis])
    return x


def _is_pair(pair: object) -> bool:
    is_two = isinstance(pair, Sequence) and len(pair) == 2
    return is_two and all(isinstance(width, int | Poly) for width in pair)  # type: ignore[attr-defined]


def _extend(x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    if before == after == 0:
        return x
    size, widest = x.shape[axis], sizes.maximum(before, after)
    least = {"reflect": widest + 1, "replicate": 1, "circular": widest}[mode]
    if sizes.known_at_most(size + 1, least):
        reject("pad", f"at least {least} elements along axis {axis} in the mode {mode}", size)
    if mode == "reflect":
        first, last = narrow(x, axis, before, before, -1), narrow(x, axis, size - 2, after, -1)
    elif mode == "circular":
        first, last = narrow(x, axis, size - before, before), narrow(x, axis, 0, after)
    else:
        first, last = (
            broadcast_to(narrow(x, axis, edge, 1), replace_axis(x.shape, axis, width))
            for edge, width in ((0, before), (size - 1, after))
        )
    return concat([first, x, last], axis)
