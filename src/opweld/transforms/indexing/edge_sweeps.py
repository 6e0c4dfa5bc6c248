"""Decides in which sweep over the sorted edges each value is computed.

A scatter whose messages need a matmul sweeps over its edges, a tile at a time. Work that is no part
of a message, such as the gradient of a weight or of an edge's length, joins the sweep that has its
operands. That fixes the order of sums, so it follows from the graph's structure and never from costs.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Graph, Node, Value
from opweld.ops.primitives.indexing import ScatterReduce, Take
from opweld.ops.primitives.pointwise import Pointwise
from opweld.ops.primitives.products import Matmul, is_wide
from opweld.ops.primitives.sources import Full
from opweld.ops.primitives.views import View
from opweld.transforms.indexing.edge_axes import Part, edge_operands, edge_parts, row_length


class Sweep(NamedTuple):
    """The edges in the order of `scatter`'s index, after `depth` scatters on end."""

    scatter: Node
    depth: int


class Place(NamedTuple):
    """A value's edges are on `axis`. It `follows` a value that the messages of a sweep need.

    If that is a gather of the rows that the sweep has waited for, it `is_anchored`.
    """

    is_anchored: bool
    follows: Sweep
    axis: int
    has_product: bool


def swept_scatters(nodes: Sequence[Node], scatters: Container[Node]) -> list[Node]:
    """Those whose messages need a matmul, and whose rows are not wanted in their own order anyway.

    They are if they come from another scatter, or are the gradient of a lookup in an input.
    """
    lookups = {
        (node.inputs[0].shape, node.inputs[1])
        for node in nodes
        if isinstance(node.op, Take) and _is_input(node.inputs[0])
    }

    def is_swept(node: Node) -> bool:
        base, index, source = node.inputs
        ops = [x.op for x, _ in edge_parts(source, node.op.attributes["axis"])]
        is_own = not any(isinstance(op, ScatterReduce) for op in ops)
        has_product = any(isinstance(op, Matmul) for op in ops)
        return has_product and is_own and (base.shape, index) not in lookups

    return [node for node in nodes if node in scatters and is_swept(node)]


def scatter_depths(nodes: Sequence[Node]) -> dict[Value, int]:
    """For each computed value, the most scatters of floats on end that it waits for."""
    depths: dict[Value, int] = {}
    for node in nodes:
        depth = max((depths.get(x, 0) for x in node.needs), default=0)
        is_scatter = isinstance(node.op, ScatterReduce) and node.outputs[0].dtype in FLOATS
        depths.update(dict.fromkeys(node.outputs, depth + is_scatter))
    return depths


def _is_input(x: Value) -> bool:
    return x.op is None or isinstance(x.op, View) and _is_input(x.operands[0])


class Sweeps:
    """`homes` has the values that are made of what one sweep gathers, and of nothing later."""

    def __init__(self, graph: Graph, swept: Sequence[Node]) -> None:
        nodes = graph.nodes
        self.of_scatter: dict[Node, Sweep] = {}
        self.places: dict[Value, Place] = {}
        self.homes: dict[Value, Sweep] = {}
        self._depths = scatter_depths(nodes if swept else ())
        self._of_product: dict[Node, Sweep] = {}
        if not swept:
            return
        claims: dict[Value, tuple[int, Sweep]] = {}
        sweeps = [Sweep(node, self._depths[node.inputs[2]]) for node in swept]
        # Of two sweeps side by side, the one in the oldest order leads: it reads stored rows on end.
        age = {x.scatter.inputs[1]: x.depth for x in sorted(sweeps, key=lambda x: -x.depth)}
        for sweep in sorted(sweeps, key=lambda x: (x.depth, age[x.scatter.inputs[1]])):
            self.of_scatter[node := sweep.scatter] = sweep
            pending: list[Part] = [(node.inputs[2], node.op.attributes["axis"])]
            while pending:
                value, axis = pending.pop()
                if value not in claims and value.dtype in FLOATS and value.operands:
                    claims[value] = axis, sweep
                    pending += edge_operands(value, axis)
        for node in nodes:
            if len(node.outputs) == 1 and not isinstance(node.op, Full):
                self._place(node.outputs[0], claims.get(node.outputs[0]))
        for terms in self._added_products(graph):
            # The last sweep has what the earlier ones' operands are made of, so none is kept for it.
            last = max(terms.values(), key=lambda x: x.depth)
            self._of_product.update(dict.fromkeys(terms, last))

    def for_operands(self, node: Node, axes: Sequence[int]) -> Sweep | None:
        """The sweep for an op that takes in whole operands, whose edges are on `axes`."""
        if node in self._of_product:
            return self._of_product[node]
        found = [self.places.get(x) for x in node.inputs]
        fitting = [x for x, at in zip(found, axes, strict=True) if x and x.axis == at]
        depth = max(self._depths.get(x, 0) for x in node.inputs)
        return Sweep(max(fitting, key=_rank).follows.scatter, depth) if fitting else None

    def read_later(self) -> set[Value]:
        """The values on edges that a value of a later sweep is made of."""
        depths = self._depths
        return {x for y in self.places for x in y.operands if depths.get(x, 0) < depths[y]}

    def for_value(self, value: Value) -> Sweep:
        return Sweep(self.places[value].follows.scatter, self._depths[value])

    def _added_products(self, graph: Graph) -> Iterable[dict[Node, Sweep]]:
        """The products over all edges that make up each sum, as those of a weight's gradient do."""
        uses, sums = graph.uses(), defaultdict[Value, dict[Node, Sweep]](dict)
        passing = (x for x in graph.nodes if isinstance(x.op, View) or x.op == Pointwise("add"))
        following = {x: node.outputs[0] for node in passing for x in node.inputs if uses[x] == 1}
        for node in (x for x in graph.nodes if isinstance(x.op, Matmul)):
            (x,) = node.outputs
            sweep = None if x in self.places else self.for_operands(node, [x.ndim - 1, x.ndim - 2])
            while x in following:
                x = following[x]
            if sweep:
                sums[x][node] = sweep
        return sums.values()

    def _place(self, value: Value, claim: tuple[int, Sweep] | None) -> None:
        if claim is None and self.places.keys().isdisjoint(value.operands):
            return
        depth = self._depths[value]
        for axis in [claim[0]] if claim else range(value.ndim):
            operands = edge_operands(value, axis) if value.shape[axis] != 1 else []
            before = [y for x, at in operands if (y := self.places.get(x)) and y.axis == at]
            is_product = isinstance(value.op, Matmul) or any(x.has_product for x in before)
            if claim:
                is_gather = isinstance(value.op, Take) and is_wide(row_length(value, axis))
                before.append(Place(is_gather and claim[1].depth == depth, claim[1], axis, False))
            if before:
                place = max(before, key=_rank)._replace(axis=axis, has_product=is_product)
                self.places[value] = place
                if place.is_anchored and place.follows.depth == depth:
                    self.homes[value] = place.follows
                return


def _rank(place: Place) -> tuple[bool, int]:
    return place.is_anchored, place.follows.depth
