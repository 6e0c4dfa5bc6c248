"""Turns scatters of rows into loops over each destination's own edges.

The edges are sorted once for each index. Then a destination is written by one thread, in the
order of its edges, and the messages are computed where they are summed. Messages that need a matmul
are computed for a tile of sorted edges at a time, and added to their destinations from there.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping

from opweld.ir import scalar, sizes
from opweld.ir.dtypes import INT32
from opweld.ir.graph import DataSize, Graph, Node, Value, nodes_behind
from opweld.ir.sizes import Size
from opweld.ir.source import at_source
from opweld.ops.primitives.indexing import ScatterReduce, Take, along_axis
from opweld.ops.primitives.pointwise import cast, minimum, pointwise, where
from opweld.ops.primitives.products import Matmul
from opweld.ops.primitives.reductions import Reduce, chunk_terms
from opweld.ops.primitives.segments import Again, GroupBy, ScatterChunks, SegmentReduce
from opweld.ops.primitives.sources import filled_with, full, iota
from opweld.ops.primitives.views import narrow, replace_axis, reshape
from opweld.transforms.costs import Costs
from opweld.transforms.indexing.destination_factors import factor_out_destinations
from opweld.transforms.indexing.edge_axes import edge_parts
from opweld.transforms.indexing.edge_order import EdgeOrders, as_int32
from opweld.transforms.indexing.edge_sweeps import Sweep, Sweeps, swept_scatters
from opweld.transforms.indexing.messages import shape_messages
from opweld.transforms.indexing.spreads import fans_out
from opweld.transforms.rewriting import remake, rewrite

# The edges of a destination beyond this many are summed in runs of this length, in parallel.
RUN = 1024
SHORTEST_GPU_RUN = 32
# On a GPU, runs suit a destination that has one in so many of the edges.
HUB_SHARE = 100
# A chunk of a sweep has at least this many edges, to outweigh its partial sums of weights' gradients.
SHORTEST_CHUNK = 256
# An index that moves fewer elements than this, in all its scatters, is not worth sorting.
WIDE_ROW = 8
# The sorted order, the sorted keys, and the index that messages are gathered by.
BYTES_PER_EDGE = 24


def sort_scatters(
    graph: Graph, costs: Costs, scratch_limit: int | None, *, for_gpu: bool = False
) -> Graph:
    """For a GPU, narrow rows are sorted too."""
    if not (scatters := _worth_sorting(graph, scratch_limit, for_gpu)):
        return graph
    wanted = () if for_gpu else set(itertools.chain(*scatters.values()))
    swept = {node.inputs[1] for node in swept_scatters(graph.nodes, wanted)}
    counts = {sizes.product(index.shape) for index in swept}
    looped = {index: nodes for index, nodes in scatters.items() if index.shape[0] not in counts}
    graph = rewrite(graph, functools.partial(_sum_by_destination, looped))
    if not for_gpu:
        graph = factor_out_destinations(graph, _worth_sorting(graph, scratch_limit, for_gpu))
        scatters = _worth_sorting(graph, scratch_limit, for_gpu)
        graph = shape_messages(graph, itertools.chain(*scatters.values()))
    return _Sorter(graph, _worth_sorting(graph, scratch_limit, for_gpu), costs, for_gpu).result


class _Sorter:
    def __init__(
        self, graph: Graph, scatters: Mapping[Value, list[Node]], costs: Costs, for_gpu: bool
    ) -> None:
        wanted = dict.fromkeys(node for nodes in scatters.values() for node in nodes)
        self._sweeps = Sweeps(graph, [] if for_gpu else swept_scatters(graph.nodes, wanted))
        self._orders = EdgeOrders(costs, repeats_sums=not for_gpu)
        self._sorts: dict[tuple[Value, Size, int], Value] = {}
        self._new: dict[Value, Value] = {x: x for x in graph.inputs}
        uses, later = graph.uses(), self._sweeps.read_later()
        # Indices come first, so that the order of a sweep is there for whatever joins it.
        indices = [node.inputs[1] for node in self._sweeps.of_scatter]
        for old in nodes_behind([*indices, *graph.outputs]):
            with at_source(old.source):
                node = remake(old, self._new, {})
                if sweep := self._sweeps.of_scatter.get(old):
                    results = [_by_chunks(self._orders, sweep.depth, node)]
                elif old in wanted:
                    results = [_by_segments(self._orders, for_gpu, self._joined(old, node))]
                else:
                    results = list(self._joined(old, node).outputs)
            self._new.update(zip(old.outputs, results, strict=True))
            self._orders.shared.update(self._new[x] for x in old.outputs if uses[x] > 1)
            self._orders.read_later.update(self._new[x] for x in old.outputs if x in later)
        self.result = graph.with_new({y: self._in_given_order(y) for y in graph.outputs})

    def _order(self, sweep: Sweep | None) -> Value | None:
        """None while the index is still to be computed."""
        if sweep is None or (index := self._new.get(sweep.scatter.inputs[1])) is None:
            return None
        count = sweep.scatter.outputs[0].shape[sweep.scatter.op.attributes["axis"]]
        if not all(self._new.get(x.value) is x.value for x in _data_sizes(count)):
            return None
        if (key := (index, count, sweep.depth)) not in self._sorts:
            self._sorts[key] = Again(sweep.depth)(GroupBy(count)(as_int32(index, count))[0])
        return self._sorts[key]

    def _joined(self, old: Node, node: Node) -> Node:
        """A sum over all edges joins a sweep. Other readers get the edges in the given order."""
        sweeps, value = self._sweeps, old.outputs[0]
        if place := sweeps.places.get(value):
            if (home := self._order(sweeps.homes.get(value))) is not None:
                self._orders.homes[node.outputs[0], place.axis] = home
            return node
        if sweeps.places.keys().isdisjoint(old.inputs):
            return node
        axes = []
        if isinstance(node.op, Matmul):
            axes = [value.ndim - 1, value.ndim - 2]
        elif isinstance(node.op, Reduce):
            axes = [x for x in node.op.axes if x == sweeps.places[old.inputs[0]].axis]
        if axes and (order := self._order(sweeps.for_operands(old, axes))) is not None:
            pairs = zip(node.inputs, axes, strict=True)
            return Node(node.op, tuple(self._orders.reorder(x, at, order) for x, at in pairs))
        return Node(node.op, tuple(map(self._in_given_order, old.inputs)))

    def _in_given_order(self, old: Value) -> Value:
        place = self._sweeps.places.get(old)
        order = self._order(self._sweeps.for_value(old)) if place and place.has_product else None
        if place and order is not None:
            return self._orders.restore(self._new[old], place.axis, order)
        return self._new.get(old, old)


def _data_sizes(size: Size) -> list[DataSize]:
    return [leaf for leaf in sizes.leaves(size) if isinstance(leaf, DataSize)]


def _worth_sorting(
    graph: Graph, scratch_limit: int | None, for_gpu: bool
) -> dict[Value, list[Node]]:
    """The scatters of each flat index."""
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        width = _row_width(node)
        may_share = for_gpu or width != 1 or _counts(node)
        if width != 0 and may_share and _affordable(node, scratch_limit):
            users[reshape(node.inputs[1], (-1,))].append(node)
    return {
        index: nodes
        for index, nodes in users.items()
        if for_gpu or not sizes.known_at_most(sum(map(_row_width, nodes)), WIDE_ROW - 1)
    }


def _sum_by_destination(scatters: Mapping[Value, list[Node]], node: Node) -> Value | None:
    """A sum of messages over all edges, such as a bias's gradient, sums each destination's first.

    That part joins a loop that computes those messages anyway.
    """
    if node.op != Reduce("sum", (0,)):
        return None
    (x,) = node.inputs
    if sizes.known_at_most(sizes.product(x.shape[1:]), WIDE_ROW - 1):
        return None
    if any(isinstance(part.op, Matmul) for part, _ in edge_parts(x, 0)):
        return None
    takes = (part for part, axis in edge_parts(x, 0) if part.op == Take(axis))
    gathered_by = {reshape(take.operands[1], (-1,)) for take in takes}
    for index, (first, *_) in scatters.items():
        count = first.outputs[0].shape[first.op.attributes["axis"]]
        column = along_axis(index, 0, x.ndim)
        if index in gathered_by and index.shape[0] == x.shape[0] and fans_out(column, count):
            nothing = full((count, *x.shape[1:]), 0, x.dtype)
            return node.op(ScatterReduce("sum", 0)(nothing, column, x))
    return None


def _row_width(node: Node) -> Size:
    """How many adjacent elements each index of a reducing scatter moves; 0 for any other node."""
    if not isinstance(node.op, ScatterReduce) or node.op.kind == "set":
        return 0
    (base, index, _), axis = node.inputs, node.op.axis
    edges = index.shape[axis]
    is_flat = sizes.product(index.shape) == edges and edges not in (0, 1)
    return sizes.product(base.shape[axis + 1 :]) if is_flat else 0


def _counts(node: Node) -> bool:
    """Whether the scatter only counts edges, which the sort does anyway."""
    return node.op.attributes["kind"] == "sum" and filled_with(node.inputs[2]) == 1


def _affordable(node: Node, scratch_limit: int | None) -> bool:
    if scratch_limit is None:
        return True
    share = node.op.attributes.get("memory_share") or 1
    return (
        sizes.estimate(sizes.product(node.inputs[1].shape)) * BYTES_PER_EDGE
        <= share * scratch_limit
    )


def _by_chunks(orders: EdgeOrders, depth: int, node: Node) -> Value:
    """Each chunk of sorted edges sums into rows of its own: its destinations, plus its number."""
    assert isinstance(node.op, ScatterReduce)
    (base, index, source), kind, axis = node.inputs, node.op.kind, node.op.axis
    count, edges = base.shape[axis], source.shape[axis]
    keys, length = as_int32(index, count), sizes.maximum(chunk_terms(edges), SHORTEST_CHUNK)
    order, offsets = GroupBy(count)(keys)

    def row(destination: Value, position: Value) -> Value:
        return destination + pointwise("quotient", position, length)

    rows = along_axis(row(Take(0)(keys, order), cast(iota(edges), INT32)), axis, base.ndim)
    shape = replace_axis(base.shape, axis, count + sizes.ceil_divide(edges, length))
    nothing = full(shape, scalar.neutral(kind, base.dtype), base.dtype)
    terms = orders.reorder(source, axis, Again(depth)(order))
    sums = ScatterChunks(kind, axis, chunk=length)(nothing, rows, terms)
    starts, stops = (narrow(offsets, 0, first, count) for first in (0, 1))
    first, last = (row(cast(iota(count), INT32), at) for at in (starts, stops - 1))
    return SegmentReduce(kind, axis, 1)(base, sums, first, where(stops > starts, last + 1, first))


def _gpu_run(edges: Size) -> int:
    """A kernel lasts as long as its longest loop, over a run or over one destination's runs."""
    balanced = math.isqrt(sizes.estimate(edges) // HUB_SHARE)
    return min(sizes.power_of_two(max(balanced, SHORTEST_GPU_RUN)), RUN)


def _by_segments(orders: EdgeOrders, for_gpu: bool, node: Node) -> Value:
    assert isinstance(node.op, ScatterReduce)
    (base, index, source), kind, axis = node.inputs, node.op.kind, node.op.axis
    count, edges = base.shape[axis], source.shape[axis]
    keys = as_int32(index, count)
    order, offsets = GroupBy(count)(keys)
    starts, stops = (narrow(offsets, 0, first, count) for first in (0, 1))
    if _counts(node):
        return base + cast(along_axis(stops - starts, axis, base.ndim), base.dtype)
    terms = orders.reorder(source, axis, order)
    degree = max(1, sizes.estimate(edges) // max(1, sizes.estimate(count)))
    run = _gpu_run(edges) if for_gpu else RUN
    if sizes.known_at_most(edges, run):
        return SegmentReduce(kind, axis, degree)(base, terms, starts, stops)

    # The sorted edges are cut at multiples of `run`. A destination sums its own edges up to the
    # first cut that is a whole run past its start, and takes the runs after that ready-made.
    def run_at(position: Value) -> Value:
        return (position + (run - 1)) >> run.bit_length() - 1

    runs = sizes.ceil_divide(edges, run)
    cuts = cast(iota(runs) * run, INT32)
    owners = Take(0)(keys, Take(0)(order, cuts))
    is_spare = cuts >= Take(0)(starts, owners) + run
    ends = where(is_spare, minimum(Take(0)(stops, owners), cuts + run), cuts)
    nothing = full(
        replace_axis(base.shape, axis, runs), scalar.neutral(kind, base.dtype), base.dtype
    )
    # Most of these are empty, but a GPU's kernel lasts as long as its longest.
    spare = SegmentReduce(kind, axis, run if for_gpu else 1)(nothing, terms, cuts, ends)
    first_spare = run_at(starts) + 1
    own = SegmentReduce(kind, axis, degree)(base, terms, starts, minimum(stops, first_spare * run))
    return SegmentReduce(kind, axis, degree if for_gpu else 1)(
        own, spare, first_spare, run_at(stops)
    )
