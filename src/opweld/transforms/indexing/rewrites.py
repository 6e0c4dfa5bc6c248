"""Rewrites of gathers and scatters, on a graph of primitives."""

import dataclasses
from functools import partial

from opweld.ir.graph import Graph, Node, Op, Value
from opweld.ir.sizes import Size
from opweld.ir.source import at_source
from opweld.ops.primitives.checks import Check
from opweld.ops.primitives.index_structure import unexpanded_across, without_unit_axes
from opweld.ops.primitives.indexing import ScatterReduce, Take, in_range, wrap_negative
from opweld.transforms.indexing.edge_matrices import regroup_products
from opweld.transforms.indexing.edge_products import (
    move_matmul_after_reductions,
    move_matmul_off_edges,
)
from opweld.transforms.indexing.flat_rows import flatten_rows
from opweld.transforms.log import RewriteLog
from opweld.transforms.rewriting import replace_values, rewrite


def rewrite_indexing(graph: Graph, log: RewriteLog) -> Graph:
    """Leaves each index in its smallest form, and as one value for all the ops that use it."""
    graph = _spread_memory_shares(graph)
    if any(isinstance(node.op, Take | ScatterReduce | Check) for node in graph.nodes):
        graph = rewrite(graph, partial(_remove_expansion, log))
        graph = flatten_rows(_share_checks(graph))
    graph = move_matmul_after_reductions(graph, log)
    return rewrite(graph, regroup_products, partial(move_matmul_off_edges, log))


def _spread_memory_shares(graph: Graph) -> Graph:
    """A hint makes a limited copy of its op. Other readers of the op must use that copy too."""

    def unlimited(node: Node) -> tuple[Op, tuple[Value, ...]]:
        return dataclasses.replace(node.op, memory_share=None), node.inputs  # type: ignore[call-arg]

    able = [node for node in graph.nodes if "memory_share" in node.op.attributes]
    shares: dict[tuple[Op, tuple[Value, ...]], float] = {}
    for node in able:
        if share := node.op.attributes["memory_share"]:
            shares[unlimited(node)] = min(share, shares.get(unlimited(node), 1.0))
    same = {}
    for node in able:
        if share := shares.get(unlimited(node)):
            with at_source(node.source):
                limited = dataclasses.replace(node.op, memory_share=share)  # type: ignore[call-arg]
                same[node.outputs[0]] = limited(*node.inputs)
    return replace_values(graph, same)


def _remove_expansion(log: RewriteLog, node: Node) -> Value | None:
    """Both primitives repeat an index of size 1 themselves, so it need not be expanded."""
    if not isinstance(node.op, Take | ScatterReduce):
        return None
    first, index, *rest = node.inputs
    small = unexpanded_across(index, node.op.axis)
    if small.shape == index.shape:
        return None
    picks_slices = isinstance(node.op, Take) and without_unit_axes(small).ndim <= 1
    log.note("gather_to_take" if picks_slices else "remove_index_expansion", node.source)
    return node.op(first, small, *rest)


def _share_checks(graph: Graph) -> Graph:
    """Ops that check one index against one bound use the first of those checks.

    Where one of them refuses negative indices, the others have none to wrap.
    """
    strict: dict[tuple[Value, Size], Value] = {}
    wrapping: dict[tuple[Value, Size], Value] = {}
    ranges: dict[Node, tuple[Value, Size]] = {}
    for node in (node for node in graph.nodes if isinstance(node.op, Check)):
        (index, valid), bound = node.inputs, node.op.attributes["bound"]
        for wrap, first in ((False, strict), (True, wrapping)):
            if valid is in_range(index, bound, wrap=wrap):
                ranges[node] = index, bound
                first.setdefault((index, bound), node.outputs[0])
    same: dict[Value, Value] = {}
    for node, (index, bound) in ranges.items():
        (checked,) = node.outputs
        if (index, bound) in strict:
            same[checked] = same[wrap_negative(checked, bound)] = strict[index, bound]
        else:
            same[checked] = wrapping[index, bound]
    return replace_values(graph, same)
