"""Attention as a model writes it out: a product, pointwise steps, a softmax and a product."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opweld.ir.dtypes import BOOL
from opweld.ir.graph import Type, Value, reject
from opweld.ops.control.within import Spans, spans_of, whole_spans
from opweld.ops.nn.attention_base import AttentionBase, Pulled
from opweld.ops.nn.softmaxes import Softmax
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.pointwise import (
    TABLE,
    Pointwise,
    cast,
    maximum,
    minimum,
    pointwise,
    stop_gradient,
    where,
    widen,
)
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import swap_axes

Function = Literal[
    "negative", "tanh", "add", "subtract", "multiply", "divide", "maximum", "minimum", "where"
]
# A function, and the position of the scores among its operands.
Step = tuple[Function, int]
# The number of operands of each step. All are monotonic in the scores, which bounds rely on.
ARITIES: dict[tuple[str, int], int] = {
    **{(name, 0): 1 for name in ("negative", "tanh")},
    **{(name, at): 2 for name in ("add", "subtract", "multiply") for at in (0, 1)},
    **{(name, at): 2 for name in ("maximum", "minimum") for at in (0, 1)},
    ("divide", 0): 2,
    ("where", 1): 3,
    ("where", 2): 3,
}
# A score this far below its row's highest has a weight of exactly 0, even in float64.
_NEGLIGIBLE = 800


@dataclass(frozen=True)
class WrittenAttention(AttentionBase):
    """After the values come the other operands of the `steps`, which lead from products to scores.

    If `dropped`, the last input is a finite constant that multiplies the weights.
    """

    steps: tuple[Step, ...]
    dropped: bool
    name = "written_attention"
    gives_zeros = False

    def infer(self, queries: Type, keys: Type, values: Type, *extras: Type) -> Type:
        is_known = all(step in ARITIES for step in self.steps)
        if not is_known or len(extras) != sum(ARITIES[x] - 1 for x in self.steps) + self.dropped:
            reject(self.name, "monotonic steps with their operands", self.steps)
        return super().infer(queries, keys, values)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        queries, keys, values, *extras = (x if x.dtype == BOOL else x.astype(float) for x in arrays)
        products = queries @ keys.swapaxes(-1, -2)
        scores = self._apply(lambda name, *x: TABLE[name].reference(*x), products, extras)
        weights = Softmax(scores.ndim - 1).reference(scores)
        return (weights * extras[-1] if self.dropped else weights) @ values

    def _apply(self, function: Callable[..., Any], scores: Any, extras: Sequence[Any]) -> Any:
        for (name, at), others in self._with_operands(extras):
            scores = function(name, *others[:at], scores, *others[at:])
        return scores

    def _with_operands(self, extras: Sequence[Any]) -> Iterator[tuple[Step, list[Any]]]:
        rest = iter(extras)
        return ((step, [next(rest) for _ in range(ARITIES[step] - 1)]) for step in self.steps)

    def _scores(self, products: Value, inputs: Sequence[Value]) -> Value:
        return self._apply(pointwise, products, [widen(x) for x in inputs[3:]])

    def _pull(self, products: Value, to_scores: Value, inputs: Sequence[Value]) -> Pulled:
        value, gradient = self._scores(products, inputs), to_scores
        to_extras: list[Value | None] = [None] * self.dropped
        for name, at in reversed(self.steps):
            assert value.node
            found = list(Pointwise(name).gradient(value.node, gradient))
            value, gradient = value.operands[at], found.pop(at)  # type: ignore[assignment]
            to_extras = found + to_extras
        return gradient, 1, to_extras

    def _drop(self, weights: Value, inputs: Sequence[Value]) -> Value:
        return weights * stop_gradient(widen(inputs[-1])) if self.dropped else weights

    def _spans_of_queries(self, inputs: Sequence[Value]) -> Spans | None:
        visible = self._visible(inputs)
        return None if visible is None else spans_of(visible, inputs[1].shape[-2])

    def _spans_of_keys(self, inputs: Sequence[Value], mean: Value) -> Spans:
        visible, length = self._visible(inputs), inputs[0].shape[-2]
        if visible is None:
            return whole_spans(mean.ndim, length)
        # A gradient that is not finite reaches even a key of no weight.
        starts, stops = spans_of(swap_axes(visible), length)
        is_finite = _largest(mean) < math.inf
        return where(is_finite, starts, 0), where(is_finite, stops, cast(length, stops.dtype))

    def _visible(self, inputs: Sequence[Value]) -> Value | None:
        """Where a weight may matter, or None if no operand tells keys apart.

        The steps are applied to the two ends of what a product can be, so a mask counts whatever
        number it fills in. A NaN or an infinity, which spreads through a weight of 0, hides nothing.
        """
        extras = [widen(unexpanded(x)) for x in inputs[3 : len(inputs) - self.dropped]]
        if all(x.shape[-1] == 1 for x in extras):
            return None
        queries, keys, values = (_largest(widen(x)) for x in inputs[:3])
        bound = queries * keys * (inputs[0].shape[-1] + 1)
        ends = [self._apply(pointwise, x, extras) for x in (bound, -bound)]
        floor = reduce(minimum(*ends), "max", -1, keepdims=True) - _NEGLIGIBLE
        floor = where(maximum(bound, values) < math.inf, floor, math.nan)
        return ~(maximum(*ends) < floor)


def _largest(x: Value) -> Value:
    return reduce(abs(stop_gradient(x)), "max", range(x.ndim), keepdims=True)
