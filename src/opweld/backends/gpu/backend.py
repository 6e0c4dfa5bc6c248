"""The GPU back end, as the driver sees it."""

from dataclasses import dataclass

from opweld.backends.contract import Compilation, Job
from opweld.backends.gpu.attention_rules import attend_in_blocks, attend_without_statistics
from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.executable import GpuExecutable
from opweld.backends.gpu.library_ops import hand_over_product, keep_whole
from opweld.backends.gpu.scatters import parallelize_scatters
from opweld.ir.graph import Graph
from opweld.schedule.cost import GraphCosts
from opweld.schedule.machine import Machine
from opweld.transforms.decomposition import decompose, to_prim
from opweld.transforms.indexing.partitions import sort_partitions
from opweld.transforms.indexing.sparse_products import move_onto_few_edges
from opweld.transforms.log import RewriteLog
from opweld.transforms.native_loops import compile_loops
from opweld.transforms.pipeline import optimize
from opweld.transforms.rewriting import rewrite
from opweld.transforms.simplification import simplify
from opweld.transforms.totals import split_totals

# One description, tuned on an H100, serves every card, so a sum has one order on all. A core is
# one of the Triton programs that run at once, and the first level of cache is its registers.
MACHINE = Machine(
    vector_bytes=64,
    registers=16,
    level1_bytes=2**15,
    level2_bytes=2**16,
    level3_bytes=2**25,
    cores=512,
    multiply_adds=2,
    bandwidths=(32, 8, 3),
    launch_cycles=2000,
    chunks=512,
    is_gpu=True,
    latency_cycles=500,
    fewest_points=128,
)


def _prepare_step(step: Graph) -> Graph:
    """One program runs a recurrent layer's step, products and all."""
    return optimize(to_prim(step), RewriteLog())


@dataclass(frozen=True)
class GpuBackend:
    """`scratch_limit` has no effect here: without its sort, a scatter would need atomics."""

    device: Device
    machine = MACHINE

    def decompose(self, graph: Graph) -> Graph:
        return rewrite(graph, attend_in_blocks, keep_whole, decompose)

    def prepare_loops(self, graph: Graph, job: Job) -> Graph:
        graph = compile_loops(graph, _prepare_step, None)
        # Simplifying may turn one op into a scatter or a product, so it also comes first.
        graph = simplify(split_totals(move_onto_few_edges(sort_partitions(to_prim(graph)))))
        graph = parallelize_scatters(graph, GraphCosts(MACHINE), job.updates)
        return rewrite(attend_without_statistics(simplify(graph)), hand_over_product)

    def load(self, job: Job, compilation: Compilation) -> GpuExecutable:
        return GpuExecutable(job, compilation, self.device)
