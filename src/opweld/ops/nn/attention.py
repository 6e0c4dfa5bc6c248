"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, FLOATS, INT32, accumulator
from opweld.ir.graph import Node, Op, Type, Value, reject
from opweld.ops.control.ordering import after
from opweld.ops.control.within import LARGEST_SQUARE, Within, spans_of
from opweld.ops.math import random
from opweld.ops.math.statistics import positions
from opweld.ops.nn.softmaxes import Softmax
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.pointwise import (
    cast,
    decay,
    maximum,
    minimum,
    not_equal,
    sqrt,
    where,
    widen,
)
from opweld.ops.primitives.products import matmul
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import (
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    replace_axis,
    reshape,
    swap_axes,
)


@dataclass(frozen=True)
class Attention(Op):
    """Takes queries, keys and values with equal batch axes, then a mask and a random key.

    The mask is there if `masked`, and the key if `dropout` is not 0. A query that may see no key
    gives zeros. A `scale` of None is one over the root of the queries' width.
    """

    scale: float | None
    causal: bool
    masked: bool
    dropout: float
    name = "attention"

    def infer(self, queries: Type, keys: Type, values: Type, *extras: Type) -> Type:
        return Type((*queries.shape[:-1], values.shape[-1]), queries.dtype)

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

    def decompose(self, queries: Value, keys: Value, values: Value, *extras: Value) -> Value:
        scores = self._scores(matmul(widen(queries), swap_axes(widen(keys))), queries, extras)
        rows = self._hint(scores, extras, swapped=False)
        shift, scale = Softmax(scores.ndim - 1, masked=True).statistics(scores, rows, decay)
        weights = self._drop(decay(scores - shift), extras)
        return cast(matmul(rows(weights), widen(values)) * scale, queries.dtype)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        """Keeps two numbers for each query, and computes the weights again from them."""
        queries, keys, values, g = map(widen, (*node.inputs[:3], grad))
        extras = node.inputs[3:]
        kept = self._scores(matmul(queries, swap_axes(keys)), queries, extras)
        rows, columns = (self._hint(kept, extras, swapped=x) for x in (False, True))
        shift, scale = Softmax(kept.ndim - 1, masked=True).statistics(kept, rows, decay)
        g = g * scale  # which spares each weight that factor
        mean = reduce(g * widen(node.outputs[0]), "sum", -1, keepdims=True)

        # Short sequences hold one head's square in cache. Long ones take a block of keys at a time,
        # and add its share to the gradient of the queries. Both ways give a short one the same bits.
        is_short = _is_short(kept)

        def product(a: Value, b: Value) -> Value:
            return matmul(a, swap_axes(b)) if is_short else swap_axes(matmul(b, swap_axes(a)))

        weights = decay(self._scores(product(after(queries, mean), keys), queries, extras) - shift)
        to_scores = weights * (self._drop(product(g, values), extras) - mean)
        factor, by_key = self._factor(queries), columns(swap_axes(to_scores))
        if is_short:
            to_queries = matmul(to_scores, keys * factor)
        else:
            to_queries = swap_axes(matmul(swap_axes(keys * factor), by_key))
        gradients = [
            to_queries,
            matmul(by_key, queries) * factor,
            matmul(columns(swap_axes(self._drop(weights, extras))), g),
            *(to_scores for _ in extras),
        ]
        pairs = zip(node.inputs, gradients, strict=True)
        return [cast(gradient, x.dtype) if x.dtype in FLOATS else None for x, gradient in pairs]

    def _hint(
        self, scores: Value, extras: Sequence[Value], *, swapped: bool
    ) -> Callable[[Value], Value]:
        """Marks what each query can see, or if `swapped`, what can see each key.

        The latter is marked even without a mask, so that the keys are taken a block at a time.
        """
        if (
            _is_short(scores)
            or 1 in scores.shape[-2:]
            or not (self.causal or self.masked or swapped)
        ):
            return lambda x: x
        count, length = scores.shape[-2:][:: -1 if swapped else 1]
        shape = (1,) * (scores.ndim - 2) + (count, 1)
        starts, stops = (full((1,) * scores.ndim, end, INT32) for end in (0, length))
        if self.masked:
            mask = unexpanded(extras[0])
            visible = mask if mask.dtype == BOOL else not_equal(mask, -math.inf)
            starts, stops = spans_of(swap_axes(visible) if swapped else visible, length)
        if self.causal:
            own = cast(reshape(iota(count), shape), INT32)
            starts, stops = (
                (maximum(starts, own), stops) if swapped else (starts, minimum(stops, own + 1))
            )
        return lambda x: Within()(x, starts, stops)

    def _factor(self, queries: Value) -> Value | float:
        width = cast(sizes.maximum(queries.shape[-1], 1), accumulator(queries.dtype))
        return 1 / sqrt(width) if self.scale is None else self.scale

    def _scores(self, products: Value, queries: Value, extras: Sequence[Value]) -> Value:
        scores, last = products * self._factor(queries), products.ndim - 1
        if self.masked and extras[0].dtype == BOOL:
            scores = where(extras[0], scores, -math.inf)
        elif self.masked:
            scores = scores + cast(extras[0], scores.dtype)
        if self.causal:
            key, query = (cast(positions(scores, axis), INT32) for axis in (last, last - 1))
            scores = where(key <= query, scores, -math.inf)
        return scores

    def _drop(self, x: Value, extras: Sequence[Value]) -> Value:
        return random.dropout(extras[-1], x, self.dropout) if self.dropout else x


def _is_short(scores: Value) -> bool:
    return sizes.known_at_most(sizes.product(scores.shape[-2:]), LARGEST_SQUARE)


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
