"""Saves a pass over the edges in each direction, where a softmax weighs the messages.

With `S` for the sum by destination, `t[i]` for a gather by the same index, and `a = e / t[i]`:

    S(a * v)               = S(e * v) / t         the sum need not wait for `t = S(e)`
    a * g[i]               = e * (g / t)[i]       the gradient of `v`
    sum(g[i] * v) / t[i]   = sum((g / t)[i] * v)  that of `e`
    S(a * sum(g[i] * v))   = sum(g * S(a * v))    that of `t` needs only the forward's result
"""

import math
from collections.abc import Container

from opweld.ir import sizes
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.source import at_source
from opweld.ops.primitives.indexing import ScatterReduce, Take, along_axis, count_writers
from opweld.ops.primitives.pointwise import Pointwise, where
from opweld.ops.primitives.products import Matmul, is_wide
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.sources import filled_with, full_like, zeros_like
from opweld.ops.primitives.views import Broadcast, Reshape, broadcast_to, reshape
from opweld.transforms.indexing.edge_axes import edge_parts
from opweld.transforms.log import RewriteLog
from opweld.transforms.rewriting import replace_values

_SUM, _MAX = ScatterReduce("sum", 0), ScatterReduce("max", 0)
_MULTIPLY, _DIVIDE = Pointwise("multiply"), Pointwise("divide")
# A factor is looked for under at most this many ops.
_DEEPEST = 8


def divide_after_sums(graph: Graph, log: RewriteLog) -> Graph:
    found = [x.outputs[0] for x in graph.nodes if x.op == _DIVIDE and _is_softmax(*x.inputs)]
    same, nodes = dict[Value, Value](), set(graph.nodes)
    for weights in found:
        softmax, made = _Softmax(weights, nodes), {weights, weights.operands[1]}
        for node in graph.nodes:
            if made.isdisjoint(node.inputs):
                continue
            # Nothing past the sums is part of it.
            made.update(() if isinstance(node.op, ScatterReduce) else node.outputs)
            with at_source(node.source):
                if (better := softmax.rewritten(node)) is not None:
                    same[node.outputs[0]] = better
        if softmax.sums and weights.node:
            log.note("divide_after_sum", weights.node.source)
    return replace_values(graph, same)


class _Softmax:
    def __init__(self, weights: Value, nodes: Container[Node]) -> None:
        self._weights, self._nodes = weights, nodes
        total, self._index = weights.operands[1].operands
        # A row that has edges has a total of at least 1.
        self._total = where(total < 0.5, 1, total)
        # The sum of each weighted message.
        self.sums: dict[Value, Value] = {}

    def rewritten(self, node: Node) -> Value | None:
        if node.op == _SUM and self._is_indexed(base := node.inputs[0], node.inputs[1]):
            total = self._sum(*node.inputs)
            return total if total is None or filled_with(base) == 0 else base + total
        if not self.sums:
            return None  # This is still the forward, or the weights serve something else.
        if node.op == _DIVIDE and node.inputs[1] is self._weights.operands[1]:
            return self._divided(node.inputs[0], self._total, _DEEPEST)
        for rows, other in (node.inputs, node.inputs[::-1]) if node.op == _MULTIPLY else ():
            table, found = self._table(rows), self._undivided(other, _DEEPEST)
            if table is not None and found:
                return self._gather(table / found[1]) * found[0]
        return None

    def _sum(self, base: Value, index: Value, message: Value) -> Value | None:
        slope = _DIVIDE(self._weights, self._weights.operands[1])
        if self.sums and message.op == _MULTIPLY and message.operands[1] is slope:
            if (negated := message.operands[0]).op != Pointwise("negative"):
                return None
            total = self._weighted_sum(negated.operands[0], self._weights, _DEEPEST)
            is_named = count_writers(self._index, 0, base.shape[0]) > 0
            return None if total is None else where(is_named, -total / self._total, 0)
        # A pass that has only a few numbers for each edge costs too little to be worth saving.
        parts = (x for x, _ in edge_parts(message, 0, [(self._weights, 0)]))
        is_worth = is_wide(sizes.product(self._weights.shape[1:])) or any(
            isinstance(x.op, Matmul) for x in parts
        )
        if not is_worth or not (found := self._undivided(message, _DEEPEST)):
            return None
        total, product = _SUM(zeros_like(base), index, found[0]) / found[1], _unshaped(message)
        self.sums[product] = reshape(total, (base.shape[0], *product.shape[1:]))
        return total

    def _undivided(self, x: Value, depth: int) -> tuple[Value, Value] | None:
        """`x` without the softmax's division, and each destination's divisor in the same shape."""
        if x is self._weights:
            return x.operands[0], self._total
        if not depth or not (x.op == _MULTIPLY or isinstance(x.op, Reshape | Broadcast)):
            return None
        for at, y in enumerate(x.operands):
            if y.shape[:1] == x.shape[:1] and (found := self._undivided(y, depth - 1)):
                assert x.op
                operands = *x.operands[:at], found[0], *x.operands[at + 1 :]
                return x.op(*operands), _like(x, found[1])
        return None

    def _divided(self, x: Value, total: Value, depth: int) -> Value | None:
        """`x / total[i]`, by dividing a table that `x` gathers from."""
        if (table := self._table(x)) is not None:
            return self._gather(table / total)
        for at, y in enumerate(x.operands if depth and (x.op == _MULTIPLY or _is_total(x)) else ()):
            if (found := self._divided(y, _before(x, total), depth - 1)) is not None:
                assert x.op
                return x.op(*x.operands[:at], found, *x.operands[at + 1 :])
        return None

    def _weighted_sum(self, x: Value, weights: Value, depth: int) -> Value | None:
        """The sum of `x * weights`, from one that the forward has made."""
        if depth and _is_total(x):
            found = self._weighted_sum(x.operands[0], _before(x, weights), depth - 1)
            return None if found is None else _like(x, found)
        for one, other in (x.operands, x.operands[::-1]) if depth and x.op == _MULTIPLY else ():
            for product in (y for y in (other * weights, weights * other) if y.node in self._nodes):
                if product in self.sums and (table := self._table(one)) is not None:
                    return table * self.sums[product]
                if (found := self._weighted_sum(one, product, depth - 1)) is not None:
                    return found
        return None

    def _table(self, x: Value) -> Value | None:
        """The rows that `x` gathers by the index."""
        rows = _unshaped(x)
        if rows.op != Take(0) or not self._is_indexed(*rows.operands):
            return None
        return reshape(rows.operands[0], (self._total.shape[0], *x.shape[1:]))

    def _gather(self, table: Value) -> Value:
        return Take(0)(table, along_axis(self._index, 0, table.ndim))

    def _is_indexed(self, table: Value, index: Value) -> bool:
        """Whether `table` has a row for each destination, and `index` is the softmax's."""
        is_same = index is along_axis(self._index, 0, index.ndim)
        return is_same and table.shape[0] == self._total.shape[0]


def _is_total(x: Value) -> bool:
    """Whether it sums or reshapes each edge's own elements."""
    is_sum = isinstance(x.op, Reduce) and x.op.kind == "sum" and 0 not in x.op.axes
    return (is_sum or isinstance(x.op, Reshape)) and x.operands[0].shape[:1] == x.shape[:1]


def _unshaped(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, Reshape) and _is_total(x) else x


def _like(x: Value, rows: Value) -> Value:
    """`rows`, with the shape of each changed as the op of `x` changes an edge's."""
    if isinstance(x.op, Reduce):
        return x.op(rows)
    shape = rows.shape[0], *x.shape[1:]
    return reshape(rows, shape) if isinstance(x.op, Reshape) else broadcast_to(rows, shape)


def _before(x: Value, rows: Value) -> Value:
    """A factor of `x`, as a factor of its operand."""
    shape = rows.shape[0], *x.operands[0].shape[1:]
    return reshape(rows, shape) if isinstance(x.op, Reshape) else broadcast_to(rows, shape)


def _is_softmax(terms: Value, divisor: Value) -> bool:
    """The terms must be `exp(s - max(s)[i])`. Others might be out of range until they are divided."""
    if divisor.op != Take(0) or terms.op != Pointwise("exp"):
        return False
    (total, index), (shifted,) = divisor.operands, terms.operands
    if shifted.op != Pointwise("subtract") or any(n != 1 for n in index.shape[1:]):
        return False
    scores, shift = shifted.operands
    zeros = zeros_like(total)
    small = filled_with(total.operands[1]) if total.op == Pointwise("add") else None
    total = total.operands[0] if isinstance(small, float) and 0 <= small < 0.25 else total
    peak = _MAX(full_like(total, -math.inf), index, scores)
    masked = where(count_writers(index, 0, total.shape[0]) > 0, peak, zeros)
    is_shifted = any(shift is Take(0)(x, index) for x in (peak, masked))
    return is_shifted and total is _SUM(zeros, index, terms)
