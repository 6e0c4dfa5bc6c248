"""Computes a branch once for edges of equal length.

A list of neighbours has each pair in both directions, and the two lengths have the same bits. So a
table has about half as many rows as there are edges. With `t[i]` for a lookup in it, and `S(g)` for the
sum of the rows of `g` that have the same length, the weights' gradients shrink too:

    t[i].T @ g  = t.T @ S(g)
    S(g * t[i]) = S(g) * t
    S(g @ w)    = S(g) @ w
"""

import dataclasses
from collections.abc import Sequence

from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ir.source import at_source
from opweld.ops.indexing.subscripts import flatten
from opweld.ops.primitives.indexing import ScatterReduce, along_axis, take_slices
from opweld.ops.primitives.pointwise import Cast, Pointwise
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import Reduce
from opweld.ops.primitives.sources import filled_with, full
from opweld.ops.primitives.views import Transpose, reshape, swap_axes
from opweld.transforms.decomposition import to_prim
from opweld.transforms.log import RewriteLog
from opweld.transforms.radial.branches import Branch, alike_rows, find_branches, row_operands
from opweld.transforms.radial.lengths import share_lengths
from opweld.transforms.rewriting import remake
from opweld.transforms.simplification import simplify

# For each pointwise op, the sets of operands in which it is linear while the others stay.
_LINEAR: dict[str, list[Sequence[int]]] = {
    "add": [(0, 1)],
    "subtract": [(0, 1)],
    "negative": [(0,)],
    "multiply": [(0,), (1,)],
    "divide": [(0,)],
    "where": [(1, 2)],
}


def tabulate_branches(graph: Graph, log: RewriteLog) -> Graph:
    """Takes and gives simplified primitives, with all gradients already in the graph."""
    branches = find_branches(graph.nodes)
    left = len(branches)
    while branches:
        origin = branches[0].root.node
        assert origin
        log.note("radial_table", origin.source)
        with at_source(origin.source):
            graph = simplify(to_prim(_Tabulation(graph, branches[0]).result))
        left -= 1
        # A table renews the nodes after it, which may be those of the next branch.
        branches = find_branches(graph.nodes) if left else []
    return graph


class _Tabulation:
    """Each of its mappings is from the values of the old graph."""

    def __init__(self, graph: Graph, branch: Branch) -> None:
        self.branch, self.new = branch, dict[Value, Value]()
        self.tabled = {*branch.work, *alike_rows(graph.nodes)}
        self.tables, self.sums = dict[Value, Value](), dict[Value, Value]()
        lengths, self.index = share_lengths(flatten(branch.root))
        self.count = lengths.shape[0]
        self.tables[branch.root] = reshape(lengths, (self.count, *branch.root.shape[1:]))
        # The gradients of the branch's products, and what follows from them by linear steps.
        sides = (x for node in graph.nodes for x in self._sides(node))
        self.summed = {x for x in sides if x not in branch.work}
        for node in graph.nodes:
            with at_source(node.source):
                self.new.update(zip(node.outputs, self._outputs(node), strict=True))
        self.result = graph.with_new(self.new)

    def _sides(self, node: Node) -> Sequence[Value]:
        """The operands of a product that sums over the edges, if just one is the branch's."""
        if not isinstance(node.op, Matmul) or node.inputs[0].op != Transpose((1, 0)):
            return ()
        sides = swap_axes(node.inputs[0]), node.inputs[1]
        return sides if sum(x in self.branch.work for x in sides) == 1 else ()

    def _outputs(self, node: Node) -> Sequence[Value]:
        y, op = node.outputs[0], node.op
        if y in self.branch.work:
            table = self._table(y)
            if self.branch.is_costly(y):
                return [take_slices(table, self.index, 0)]
        elif sides := self._sides(node):
            a, b = (self._table(x) if x in self.branch.work else self._sum(x) for x in sides)
            return [op(swap_axes(a), b)]
        elif isinstance(op, Reduce) and op.kind == "sum" and 0 in op.axes:
            if node.inputs[0] in self.summed:
                return [op(self._sum(node.inputs[0]))]
        elif linear := self._linear_operands(y):
            self.summed.add(y)
            rows = [
                self._sum(x) if at in linear else self._table(x)
                for at, x in enumerate(row_operands(y))
            ]
            self.sums[y] = self._on_few_rows(node, rows)
        return remake(node, self.new, {}).outputs

    def _linear_operands(self, y: Value) -> Sequence[int]:
        """The positions of the operands whose sums give that of `y`, if one of them is summed."""
        rows, op = row_operands(y), y.op
        if self.summed.isdisjoint(rows) or isinstance(op, Cast):
            return ()
        ways = _LINEAR.get(op.name, []) if isinstance(op, Pointwise) else [range(len(rows))]
        for linear in ways:
            if all(at in linear or x in self.tabled for at, x in enumerate(rows)):
                return linear
        return ()

    def _table(self, x: Value) -> Value:
        if x not in self.tables:
            assert x.node
            self.tables[x] = self._on_few_rows(x.node, list(map(self._table, row_operands(x))))
        return self.tables[x]

    def _sum(self, x: Value) -> Value:
        if x not in self.sums:
            rows = self.new.get(x, x)
            zeros = full((self.count, *rows.shape[1:]), 0, x.dtype)
            add, index = ScatterReduce("sum", 0), along_axis(self.index, 0, x.ndim)
            self.sums[x] = zeros if filled_with(x) == 0 else add(zeros, index, rows)
        return self.sums[x]

    def _on_few_rows(self, old: Node, rows: Sequence[Value]) -> Value:
        node = remake(old, self.new, {})
        op: Op = node.op
        if shape := op.attributes.get("shape"):
            op = dataclasses.replace(op, shape=(self.count, *shape[1:]))  # type: ignore[call-arg]
        return op(*rows, *node.inputs[len(rows) :])
