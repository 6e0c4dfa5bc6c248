"""The CPU back end, as the driver sees it."""

from dataclasses import dataclass, replace

from opweld.backends.contract import Compilation, Job
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.planning import Planner
from opweld.backends.cpu.target import Target
from opweld.ir.graph import Graph
from opweld.schedule.cost import GraphCosts
from opweld.schedule.machine import Machine
from opweld.transforms import pipeline
from opweld.transforms.decomposition import to_prim
from opweld.transforms.log import RewriteLog
from opweld.transforms.native_loops import compile_loops


@dataclass(frozen=True)
class CpuBackend:
    target: Target

    @property
    def machine(self) -> Machine:
        return self.target.machine

    def decompose(self, graph: Graph) -> Graph:
        return to_prim(graph)

    def prepare_loops(self, graph: Graph, job: Job) -> Graph:
        # The graph does not depend on the number of threads.
        costs = GraphCosts(replace(self.machine, cores=1))

        def prepare_body(body: Graph) -> Graph:
            return self.prepare_loops(pipeline.optimize(to_prim(body), RewriteLog()), job)

        graph = compile_loops(graph, prepare_body, self.machine.level2_bytes)
        return pipeline.prepare_loops(graph, costs, job.scratch_limit, self.machine.bfloat16_dot)

    def load(self, job: Job, compilation: Compilation) -> CpuExecutable:
        return CpuExecutable(Planner(job, compilation, self.target).plan(), self.target)
