"""What every attention shares: a forward and a backward that never hold a long square of scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from opweld.ir import sizes
from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Node, Op, Type, Value
from opweld.ops.control.ordering import after
from opweld.ops.control.row_major import by_columns
from opweld.ops.control.within import LARGEST_SQUARE, Spans, Within
from opweld.ops.nn.softmaxes import Softmax
from opweld.ops.primitives.pointwise import Operand, cast, decay, widen
from opweld.ops.primitives.products import matmul
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import swap_axes

# The gradient of the products, a factor that it still lacks, and those of the other inputs.
Pulled = tuple[Value, Operand, Sequence[Value | None]]


@dataclass(frozen=True)
class AttentionBase(Op):
    """Takes queries, keys and values with equal batch axes, then what its scores and dropout need."""

    # Whether a query that may see no key gives zeros, and not NaN.
    gives_zeros: ClassVar[bool]

    def infer(self, queries: Type, keys: Type, values: Type, *extras: Type) -> Type:
        return Type((*queries.shape[:-1], values.shape[-1]), queries.dtype)

    def decompose(self, *inputs: Value) -> Value:
        scores, rows, shift, scale = self._statistics(inputs)
        weights = self._drop(decay(scores - shift), inputs)
        return cast(matmul(rows(weights), widen(inputs[2])) * scale, inputs[0].dtype)

    def gradient(self, node: Node, grad: Value) -> list[Value | None]:
        return self.gradients(node.outputs[0], grad, node.inputs)

    def gradients(self, result: Value, grad: Value, inputs: Sequence[Value]) -> list[Value | None]:
        """Keeps two numbers for each query, and computes the weights again from them."""
        queries, keys, values = map(widen, inputs[:3])
        scores, _, shift, scale = self._statistics(inputs)
        g = widen(grad) * scale  # which spares each weight that factor
        mean = reduce(g * widen(result), "sum", -1, keepdims=True)
        columns = _hint(self._spans_of_keys(inputs, mean) if _has_spans(scores) else None)

        # Short sequences hold one head's square in cache. Long ones take a block of keys at a time,
        # and add its share to the gradient of the queries. Both ways give a short one the same bits.
        is_short = _is_short(scores)

        def product(a: Value, b: Value) -> Value:
            return matmul(a, swap_axes(b)) if is_short else swap_axes(matmul(b, swap_axes(a)))

        if not is_short:
            inputs = (*inputs[:3], *map(by_columns, inputs[3:]))
        products = product(after(queries, mean), keys)
        weights = decay(self._scores(products, inputs) - shift)
        to_scores = weights * (self._drop(product(g, values), inputs) - mean)
        to_products, factor, to_extras = self._pull(products, to_scores, inputs)
        by_key = columns(swap_axes(to_products))
        if is_short:
            to_queries = matmul(to_products, keys * factor)
        else:
            to_queries = swap_axes(matmul(swap_axes(keys * factor), by_key))
        gradients = [
            to_queries,
            matmul(by_key, queries) * factor,
            matmul(columns(swap_axes(self._drop(weights, inputs))), g),
            *to_extras,
        ]
        return [
            cast(gradient, x.dtype) if gradient is not None and x.dtype in FLOATS else None
            for x, gradient in zip(inputs, gradients, strict=True)
        ]

    def _statistics(
        self, inputs: Sequence[Value]
    ) -> tuple[Value, Callable[[Value], Value], Value, Value]:
        """The scores, the hint for their rows, and each row's shift and scale."""
        scores = self._scores(matmul(widen(inputs[0]), swap_axes(widen(inputs[1]))), inputs)
        rows = _hint(self._spans_of_queries(inputs) if _has_spans(scores) else None)
        softmax = Softmax(scores.ndim - 1, masked=self.gives_zeros)
        return scores, rows, *softmax.statistics(scores, rows, decay)

    def _scores(self, products: Value, inputs: Sequence[Value]) -> Value:
        """What the softmax takes, from the products of queries and keys."""
        raise NotImplementedError

    def _pull(self, products: Value, to_scores: Value, inputs: Sequence[Value]) -> Pulled:
        """Takes a gradient back through `_scores`."""
        raise NotImplementedError

    def _drop(self, weights: Value, inputs: Sequence[Value]) -> Value:
        raise NotImplementedError

    def _spans_of_queries(self, inputs: Sequence[Value]) -> Spans | None:
        """The keys that each query can see, or None if there is no mask."""
        raise NotImplementedError

    def _spans_of_keys(self, inputs: Sequence[Value], mean: Value) -> Spans:
        """The queries that can see each key. `mean` is the mean gradient of each query's weights.

        They are marked even without a mask, so that the keys are taken a block at a time.
        """
        raise NotImplementedError


def _hint(spans: Spans | None) -> Callable[[Value], Value]:
    return lambda x: x if spans is None else Within()(x, *spans)


def _is_short(scores: Value) -> bool:
    return sizes.known_at_most(sizes.product(scores.shape[-2:]), LARGEST_SQUARE)


def _has_spans(scores: Value) -> bool:
    return not _is_short(scores) and 1 not in scores.shape[-2:]
