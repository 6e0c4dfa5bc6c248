"""Finds attention that a model writes out, so that it runs as one op.

This comes before differentiation, since that op's backward keeps no scores. Only values that nothing
else reads are fused, so weights that a model returns, or differentiates by, stay as they are.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.sizes import Shape, Size
from opweld.ir.source import at_source
from opweld.ops.math.contractions import Einsum
from opweld.ops.nn.softmaxes import Softmax
from opweld.ops.nn.written_attention import ARITIES, WrittenAttention
from opweld.ops.primitives.index_structure import unexpanded
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.sources import Full
from opweld.ops.primitives.views import Broadcast, Reshape, Transpose, reshape, transpose
from opweld.transforms.rewriting import replace_values

# A value or the result of a product, with a label for each axis.
_Term = tuple[Value, Sequence[Any]]


@dataclass(frozen=True)
class _Chain:
    """The way from queries and keys to some value. `batch` has the most axes that were met on it."""

    queries: Value
    keys: Value
    batch: Shape
    steps: tuple[Any, ...] = ()
    extras: tuple[Value, ...] = ()
    is_weights: bool = False
    dropped: bool = False


def fuse_attention(outputs: Sequence[Value], trained: Iterable[Value]) -> tuple[Value, ...]:
    """`trained` are the inputs whose gradients will be taken."""
    graph = Graph((), tuple(outputs))
    if not any(isinstance(node.op, Softmax) for node in graph.nodes):
        return graph.outputs
    uses, chains, fused, active = graph.uses(), dict[Value, _Chain](), {}, set(trained)
    for node in graph.nodes:
        result = node.outputs[0]
        if not active.isdisjoint(node.inputs):
            active.update(x for x in node.outputs if x.dtype in FLOATS)
        with at_source(node.source):
            if (whole := _finish(node, chains)) is not None:
                fused[result] = whole
            chain = _start(node) or _extend(node, chains) if uses[result] == 1 else None
        # The gradient of a learnt table needs all the scores at once, so nothing would be saved.
        if chain and all(1 in unexpanded(x).shape[-2:] for x in active & {*chain.extras}):
            chains[result] = chain
    return replace_values(graph, fused).outputs


def _start(node: Node) -> _Chain | None:
    if not (terms := _terms(node)):
        return None
    a, b, (scores, labels) = terms
    inner = {*a[1], *b[1]} - {*labels}
    # Without batch axes, it is mostly many rows and a few prototypes: too few keys for the threads.
    if len(inner) != 1 or scores.ndim < 3:
        return None
    *batch, row, column = labels
    a, b = (a, b) if row in a[1] else (b, a)
    pairs = (a, [*batch, row, *inner]), (b, [*batch, column, *inner])
    queries, keys = (_arranged(term, order, scores.shape[:-2]) for term, order in pairs)
    if queries is None or keys is None or queries.shape[-1] != keys.shape[-1]:
        return None
    return _Chain(queries, keys, scores.shape[:-2])


def _extend(node: Node, chains: Mapping[Value, _Chain]) -> _Chain | None:
    at = next((at for at, x in enumerate(node.inputs) if x in chains), None)
    if at is None:
        return None
    op, chain, shape = node.op, chains[node.inputs[at]], node.outputs[0].shape
    others = (*node.inputs[:at], *node.inputs[at + 1 :])
    if isinstance(op, Reshape) and shape[-2:] == node.inputs[0].shape[-2:]:
        return replace(chain, batch=max(chain.batch, shape[:-2], key=len))
    if chain.is_weights:
        is_dropout = op == Pointwise("multiply") and not chain.dropped and _is_choice(others[0])
        return replace(chain, extras=chain.extras + others, dropped=True) if is_dropout else None
    if isinstance(op, Pointwise) and (step := (op.function, at)) in ARITIES:
        return replace(chain, steps=(*chain.steps, step), extras=chain.extras + others)
    return replace(chain, is_weights=True) if op == Softmax(len(shape) - 1) else None


def _finish(node: Node, chains: Mapping[Value, _Chain]) -> Value | None:
    if not (terms := _terms(node)):
        return None
    a, b, (_, wanted) = terms
    (weights, labels), other = (a, b) if a[0] in chains and chains[a[0]].is_weights else (b, a)
    chain, outer = chains.get(weights), {*wanted} - {*labels}
    if chain is None or not chain.is_weights or len(outer) != 1:
        return None
    *batch, row, column = labels
    order = [*batch, row, *outer]
    values = _arranged(other, [*batch, column, *outer], weights.shape[:-2])
    if values is None or {*wanted} != {*order} or values.shape[-2] != weights.shape[-1]:
        return None
    inputs = chain.queries, chain.keys, values, *chain.extras
    op = WrittenAttention(chain.steps, chain.dropped)
    whole = op(*(_reshaped(x, (*chain.batch, *x.shape[-2:])) for x in inputs))
    whole = reshape(whole, (*weights.shape[:-1], values.shape[-1]))
    return transpose(whole, [order.index(label) for label in wanted])


def _terms(node: Node) -> list[_Term]:
    """The two operands and the result of a product, or nothing for another node."""
    labels: Sequence[Sequence[Any]] = ()
    if isinstance(node.op, Matmul):
        batch = range(node.outputs[0].ndim - 2)
        labels = [(*batch, *ends) for ends in ("ik", "kj", "ij")]
    elif isinstance(node.op, Einsum) and len(node.inputs) == 2:
        labels = node.op.equation.replace("->", ",").split(",")
    return list(zip((*node.inputs, *node.outputs), labels, strict=False))


def _arranged(term: _Term, order: Sequence[Any], batch: Shape) -> Value | None:
    """The term as a batch of matrices with its axes in `order`, if it has them and no others.

    These views are not shortened, which could open a path around a checkpoint's sources.
    """
    x, labels = term
    if len({*labels}) < len(labels) or not {*order[-2:]} <= {*labels} <= {*order}:
        return None
    extents: dict[Any, Size] = dict(zip(labels, x.shape, strict=True))
    shape = tuple(extents.get(label, 1) for label in order)
    if any(size not in (1, wanted) for size, wanted in zip(shape, batch, strict=False)):
        return None
    axes = tuple(labels.index(label) for label in order if label in labels)
    x = _reshaped(x if axes == tuple(range(x.ndim)) else Transpose(axes)(x), shape)
    return x if shape[:-2] == batch else Broadcast((*batch, *shape[-2:]))(x)


def _reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else Reshape(shape)(x)


def _is_choice(x: Value) -> bool:
    """Whether each element is one of two finite numbers, as in the factor of a dropout."""
    return x.op == Pointwise("where") and all(
        isinstance(y.op, Full) and isinstance(y.op.value, int | float) and math.isfinite(y.op.value)
        for y in x.operands[1:]
    )
