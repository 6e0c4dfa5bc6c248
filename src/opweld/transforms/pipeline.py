"""The order of the graph passes."""

import itertools

from opweld.ir.graph import Graph
from opweld.ir.sizes import Size
from opweld.transforms.blocks import separate_blocks
from opweld.transforms.costs import Costs
from opweld.transforms.decomposition import to_prim
from opweld.transforms.indexing.edge_matrices import regrouping_choices
from opweld.transforms.indexing.edge_products import fan_out_choices
from opweld.transforms.indexing.edge_softmax import divide_after_sums
from opweld.transforms.indexing.flat_rows import flatten_rows
from opweld.transforms.indexing.group_writes import join_writes, scatter_spans
from opweld.transforms.indexing.partitions import sort_partitions
from opweld.transforms.indexing.rewrites import rewrite_indexing
from opweld.transforms.indexing.scatter_groups import group_scatters
from opweld.transforms.indexing.segments import sort_scatters
from opweld.transforms.indexing.sparse_products import move_onto_few_edges, sparse_choices
from opweld.transforms.log import RewriteLog
from opweld.transforms.narrowing import narrow_products
from opweld.transforms.orientation import turn_products
from opweld.transforms.precision.halves import widen_halves
from opweld.transforms.precision.pairing import pair_products
from opweld.transforms.radial.tables import tabulate_branches
from opweld.transforms.simplification import simplify
from opweld.transforms.totals import split_totals
from opweld.transforms.winograd import winograd_choices


def optimize(graph: Graph, log: RewriteLog, *, tables: bool = False) -> Graph:
    """From primitives to the graph that users see as "optimized".

    Radial `tables` take memory, and end a phase, since their size comes from data.
    """
    # Widening comes before folding, which would round Python's numbers to half precision.
    graph = simplify(widen_halves(graph))
    graph = tabulate_branches(graph, log) if tables else graph
    graph = simplify(narrow_products(rewrite_indexing(graph, log), log))
    return group_scatters(divide_after_sums(graph, log), log)


def size_choices(graph: Graph) -> list[Size]:
    """Sizes whose signs decide whether products are moved across gathers and scatters, and whether
    convolutions take Winograd's transform.

    That changes the order of a sum, so code for symbolic sizes is used only while they keep the
    signs that they had when it was compiled.
    """
    convolutions, graph = winograd_choices(graph), to_prim(graph)
    found = (
        convolutions,
        fan_out_choices(flatten_rows(graph)),
        sparse_choices(sort_partitions(graph)),
    )
    return list(dict.fromkeys(itertools.chain(*found, regrouping_choices(graph))))


def prepare_loops(
    graph: Graph, costs: Costs, scratch_limit: int | None, bfloat16_dot: bool
) -> Graph:
    """The optimized graph, in the primitives that the scheduler does best with."""
    graph = sort_partitions(to_prim(graph))
    # Groups that are joined have all their rows in scratch memory at once.
    graph = scatter_spans(join_writes(graph)) if scratch_limit is None else graph
    graph = separate_blocks(turn_products(move_onto_few_edges(graph), costs))
    graph = sort_scatters(split_totals(graph), costs, scratch_limit)
    return simplify(pair_products(graph) if bfloat16_dot else graph)
