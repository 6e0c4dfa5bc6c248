"""Takes a destination's own row out of the sum of its messages.

With `g[i]` for a gather and `S` for the sum of rows by the same index, `S(g[i] * a) = g * S(a)`.
A backward has such sums, where `a` is the slope of the forward's message. The forward's pass over
the edges can then sum the slopes as it goes, and the backward needs only its pass by source.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from opweld.ir.dtypes import FLOAT32, FLOAT64
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.source import at_source
from opweld.ops.primitives.indexing import Take, count_writers
from opweld.ops.primitives.pointwise import cast, where
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.sources import filled_with, full, zeros_like
from opweld.transforms.indexing.edge_axes import edge_parts
from opweld.transforms.indexing.edge_sweeps import scatter_depths
from opweld.transforms.indexing.spreads import where_named
from opweld.transforms.rewriting import replace_values

_WITHIN_ONE = "logistic", "tanh", "erf", "normal_mass", "sin", "cos", "decay"
# The functions that are worth computing once for two sums.
_SLOW = *_WITHIN_ONE, "exp", "expm1", "log", "log1p", "log1p_exp", "power"
# A factor is looked for under at most this many ops.
_DEEPEST = 6


class Factored(NamedTuple):
    """A message as the product of gathered `rows` and the `rest`, which may be nothing."""

    rows: Value
    rest: Value | None = None


def factor_out_destinations(graph: Graph, scatters: Mapping[Value, Sequence[Node]]) -> Graph:
    """`scatters` has those of each index, in the order of the graph."""
    depths, same = scatter_depths(graph.nodes), dict[Value, Value]()
    for nodes in scatters.values():
        # For each slow part of a message, the depth of the first pass that computes it.
        passes: dict[Value, int] = {}
        for node in nodes:
            (base, index, message), axis = node.inputs, node.op.attributes["axis"]
            is_sum = node.op.attributes["kind"] == "sum" and base.dtype in (FLOAT32, FLOAT64)
            with at_source(node.source):
                for rows, rest in _factors(message, Take(axis), index, _DEEPEST) if is_sum else ():
                    if rows.operands[0].shape != base.shape:
                        continue
                    if rest is None or _joins(rest, axis, passes, depths, depths.get(rows, 0)):
                        if rest is not None:
                            same[message] = rows * rest
                        same[node.outputs[0]] = _factored_sum(node, rows.operands[0], rest)
                        break
            for part in _slow_parts(message, axis):
                passes.setdefault(part, depths.get(message, 0))
    return replace_values(graph, same)


def _factors(x: Value, take: Take, index: Value, depth: int) -> Iterator[Factored]:
    """The ways to write `x` as rows that `take` gathers by `index`, times the rest."""
    name = x.op.name if x.op and depth else None
    if x.op == take and x.operands[1] is index:
        yield Factored(x)
    elif name == "multiply":
        for one, other in (x.operands, x.operands[::-1]):
            for rows, rest in _factors(one, take, index, depth - 1):
                if rest is None:
                    yield Factored(rows, other)
                elif _is_within_one(rest) or _is_within_one(other):
                    # Any other product might overflow where a small row had kept it in range.
                    yield Factored(rows, rest * other)
    elif name == "where":
        condition, *sides = x.operands
        first, second = (dict(_factors(side, take, index, depth - 1)) for side in sides)
        for rows in (rows for rows in first if rows in second):
            rests = first[rows], second[rows]
            one = full(x.shape, 1, x.dtype)
            yield Factored(rows, where(condition, *(one if y is None else y for y in rests)))


def _is_within_one(x: Value) -> bool:
    name, operands = x.op.name if x.op else None, x.operands
    if name == "subtract" and filled_with(operands[0]) == 1:
        return operands[1].op is not None and operands[1].op.name == "logistic"
    return name in _WITHIN_ONE or name == "multiply" and all(map(_is_within_one, operands))


def _slow_parts(x: Value, axis: int) -> list[Value]:
    parts = (part for part, _ in edge_parts(x, axis))
    return [y for y in parts if y.op and (y.op.name in _SLOW or isinstance(y.op, Matmul))]


def _joins(
    rest: Value, axis: int, passes: Mapping[Value, int], depths: Mapping[Value, int], later: int
) -> bool:
    """Whether a pass before the depth `later` has all that `rest` needs, and a slow part of it."""
    depth = max(depths.get(part, 0) for part, _ in edge_parts(rest, axis))
    return depth < later and any(passes.get(x) == depth for x in _slow_parts(rest, axis))


def _factored_sum(node: Node, table: Value, rest: Value | None) -> Value:
    (base, index, _), axis = node.inputs, node.op.attributes["axis"]
    if rest is None:
        sums = cast(count_writers(index, axis, base.shape[axis]), base.dtype)
    else:
        sums = node.op(zeros_like(base), index, rest)
    total = where_named(index, table * sums, axis)
    return total if filled_with(base) == 0 else base + total
