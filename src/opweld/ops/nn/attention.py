"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, FLOATS, INT32, accumulator
from opweld.ir.graph import Node, Op, Type, Value, reject
from opweld.ops.control.within import Spans, spans_of, whole_spans
from opweld.ops.math import random
from opweld.ops.math.statistics import positions
from opweld.ops.nn.attention_base import AttentionBase, Pulled
from opweld.ops.nn.softmaxes import Softmax
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.pointwise import cast, maximum, minimum, not_equal, sqrt, where
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import (
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    replace_axis,
    reshape,
    swap_axes,
)


@dataclass(frozen=True)
class Attention(AttentionBase):
    """Takes queries, keys and values with equal batch axes, then a mask and a random key.

    The mask is there if `masked`, and the key if `dropout` is not 0. A query that may see no key
    gives zeros. A `scale` of None is one over the root of the queries' width.
    """

    scale: float | None
    causal: bool
    masked: bool
    dropout: float
    name = "attention"
    gives_zeros = True

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        queries, keys, values = (x.astype(np.float64) for x in arrays[:3])
        scale = max(queries.shape[-1], 1) ** -0.5 if self.scale is None else self.scale
        scores = queries @ keys.swapaxes(-1, -2) * scale
        if self.masked:
            mask = arrays[3]
            scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == BOOL else mask)
        if self.causal:
            scores = np.where(np.tri(*scores.shape[-2:]) > 0, scores, -np.inf)
        weights = Softmax(scores.ndim - 1, masked=True).reference(scores)
        if self.dropout:
            bits = random.RandomBits(scores.shape).reference(arrays[-1])
            kept = bits < round((1 - self.dropout) * 2**32)
            weights = np.where(kept, weights / (1 - self.dropout), 0)
        return weights @ values

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        (result,), inputs = node.outputs, node.inputs
        whole = AttentionGradient(self.scale, self.causal, self.masked, self.dropout)
        has_floats = any(x.dtype in FLOATS for x in inputs[3:])
        rest = self.gradients(result, grad, inputs)[3:] if has_floats else [None] * len(inputs[3:])
        return [*whole(result, grad, *inputs), *rest]

    def _scores(self, products: Value, inputs: Sequence[Value]) -> Value:
        scores, last = products * self._factor(inputs[0]), products.ndim - 1
        if self.masked and inputs[3].dtype == BOOL:
            scores = where(inputs[3], scores, -math.inf)
        elif self.masked:
            scores = scores + cast(inputs[3], scores.dtype)
        if self.causal:
            key, query = (cast(positions(scores, axis), INT32) for axis in (last, last - 1))
            scores = where(key <= query, scores, -math.inf)
        return scores

    def _pull(self, products: Value, to_scores: Value, inputs: Sequence[Value]) -> Pulled:
        return to_scores, self._factor(inputs[0]), [to_scores for _ in inputs[3:]]

    def _factor(self, queries: Value) -> Value | float:
        width = cast(sizes.maximum(queries.shape[-1], 1), accumulator(queries.dtype))
        return 1 / sqrt(width) if self.scale is None else self.scale

    def _drop(self, weights: Value, inputs: Sequence[Value]) -> Value:
        return random.dropout(inputs[-1], weights, self.dropout) if self.dropout else weights

    def _spans_of_queries(self, inputs: Sequence[Value]) -> Spans | None:
        return self._spans(inputs, swapped=False) if self.causal or self.masked else None

    def _spans_of_keys(self, inputs: Sequence[Value], mean: Value) -> Spans:
        return self._spans(inputs, swapped=True)

    def _spans(self, inputs: Sequence[Value], *, swapped: bool) -> Spans:
        count, length = (x.shape[-2] for x in inputs[:2][:: -1 if swapped else 1])
        starts, stops = whole_spans(inputs[0].ndim, length)
        if self.masked:
            mask = unexpanded(inputs[3])
            visible = mask if mask.dtype == BOOL else not_equal(mask, -math.inf)
            starts, stops = spans_of(swap_axes(visible) if swapped else visible, length)
        if not self.causal:
            return starts, stops
        own = cast(reshape(iota(count), (1,) * (starts.ndim - 2) + (count, 1)), INT32)
        return (maximum(starts, own), stops) if swapped else (starts, minimum(stops, own + 1))


@dataclass(frozen=True)
class AttentionGradient(Op):
    """Takes the result of an `attention`, its gradient and its inputs.

    It gives the gradients of the queries, keys and values. A back end may keep it whole.
    """

    scale: float | None
    causal: bool
    masked: bool
    dropout: float
    name = "attention_gradient"

    @property
    def attention(self) -> Attention:
        return Attention(self.scale, self.causal, self.masked, self.dropout)

    def infer(self, result: Type, grad: Type, *inputs: Type) -> tuple[Type, ...]:
        return inputs[:3]

    def decompose(self, result: Value, grad: Value, *inputs: Value) -> list[Value]:
        return [x for x in self.attention.gradients(result, grad, inputs)[:3] if x is not None]


def _share_heads(x: Value, queries: Value) -> Value:
    """Repeats each head of `x` for its group of query heads."""
    heads = queries.shape[-3]
    group = sizes.exact_quotient(heads, x.shape[-3])
    if group is None:
        reject("attention", f"a number of key heads that divides {heads}", x.shape[-3])
    repeated = broadcast_to(expand_dims(x, -3), (*x.shape[:-2], group, *x.shape[-2:]))
    return reshape(repeated, replace_axis(x.shape, x.ndim - 3, heads))


def attention(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    dropout: float = 0.0,
    random_key: Value | None = None,
) -> Value:
    """`softmax(queries @ keys.T * scale + mask) @ values`. A bool mask marks what may be seen.

    With `grouped`, keys and values may have fewer heads (axis -3) than the queries.
    """
    inputs = queries, keys, values
    if (
        min(x.ndim for x in inputs) < (3 if grouped else 2)
        or {x.dtype for x in inputs} not in [{dtype} for dtype in FLOATS]
        or (queries.shape[-1], keys.shape[-2]) != (keys.shape[-1], values.shape[-2])
    ):
        got = ", ".join(str(x.type) for x in inputs)
        reject("attention", "floats of shapes [..., n, d], [..., m, d] and [..., m, e]", got)
    if dropout and random_key is None:
        reject("attention", "a random_key for its dropout", None)
    if grouped:
        inputs = queries, _share_heads(keys, queries), _share_heads(values, queries)
    masks = [] if mask is None else [mask]
    batch = broadcast_shapes("attention", *(x.shape[:-2] for x in (*inputs, *masks)))
    extras = [broadcast_to(x, (*batch, queries.shape[-2], keys.shape[-2])) for x in masks]
    if dropout and random_key is not None:
        extras.append(random_key)
    op = Attention(scale, causal, mask is not None, float(dropout))
    return op(*(broadcast_to(x, batch + x.shape[-2:]) for x in inputs), *extras)
