"""A hint that a reduction or a product may skip the ends of each row."""

from dataclasses import dataclass

import numpy as np

from opweld.ir import sizes
from opweld.ir.dtypes import INT32
from opweld.ir.graph import Form, Node, Op, Reader, Type, Value, reject
from opweld.ir.scalar import Expr
from opweld.ir.sizes import Shape
from opweld.ops.primitives.pointwise import cast, where
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.routines import Scan
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import flip, reshape

Spans = tuple[Value, Value]
# A matrix of up to this many elements can be held whole, and needs no hint.
LARGEST_SQUARE = 256 * 256


@dataclass(frozen=True)
class Within(Op):
    """`x`, whose reader gains nothing from the last axis outside `[starts, stops)`.

    Neither end may fall from one row to the next. So the first and the last of some rows bound all.
    A product that sums over the rows takes them to be too many to hold at once.
    """

    name = "within"
    form = Form.VIEW

    def infer(self, x: Type, starts: Type, stops: Type) -> Type:
        for ends in (starts, stops):
            pairs = zip(ends.shape, (*x.shape[:-1], 1), strict=False)
            fits = len(ends.shape) == len(x.shape) >= 2 and all(a in (1, b) for a, b in pairs)
            if not fits or ends.dtype != INT32:
                reject("within", f"an int32 for each row of {x}", ends)
        return x

    def reference(self, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
        return x

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        return [grad, None, None]

    def element(self, node: Node, index: Shape, x: Reader, *_: Reader) -> Expr:
        return x(index)


def spans_of(visible: Value, length: sizes.Size) -> Spans:
    """Ends for `Within` that take in all that is visible, in rows of this length."""
    place = cast(iota(length), INT32)
    starts = reduce(where(visible, place, length), "min", -1, keepdims=True)
    stops = reduce(where(visible, place + 1, 0), "max", -1, keepdims=True)
    return flip(_down_rows("min", flip(starts, -2)), -2), _down_rows("max", stops)


def whole_spans(ndim: int, length: sizes.Size) -> Spans:
    return full((1,) * ndim, 0, INT32), full((1,) * ndim, length, INT32)


def _down_rows(kind: str, x: Value) -> Value:
    if x.shape[-2] == 1:
        return x
    lines = reshape(x, (sizes.product(x.shape[:-2]), *x.shape[-2:]))
    return reshape(Scan(kind)(lines), x.shape)
