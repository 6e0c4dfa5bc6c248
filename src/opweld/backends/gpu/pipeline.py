"""The GPU as the scheduler sees it, and where its own passes stand among the common ones."""

from collections.abc import Mapping

from opweld.backends.gpu.library import hand_over_product, keep_whole
from opweld.backends.gpu.scatters import parallelize_scatters
from opweld.ir.graph import Graph
from opweld.schedule.machine import Machine
from opweld.transforms import pipeline
from opweld.transforms.decomposition import decompose, to_prim
from opweld.transforms.log import RewriteLog
from opweld.transforms.rewriting import rewrite
from opweld.transforms.simplification import simplify
from opweld.transforms.totals import split_totals

# One description serves every card, so the order of a sum does not depend on which it is. A kernel
# wants four tasks for each of `cores`, and the first level of cache is a program's registers.
MACHINE = Machine(
    vector_bytes=64,
    registers=16,
    level1_bytes=2**15,
    level2_bytes=2**18,
    cores=64,
    grain=1000,
    chunks=512,
    is_gpu=True,
)


def optimize(graph: Graph, log: RewriteLog) -> Graph:
    return pipeline.optimize(rewrite(graph, keep_whole, decompose), log)


def prepare_loops(graph: Graph, updates: Mapping[int, int]) -> Graph:
    # Simplifying may turn one op into a scatter or a product, so it also comes first.
    graph = parallelize_scatters(simplify(split_totals(to_prim(graph))), updates)
    return rewrite(simplify(graph), hand_over_product)
