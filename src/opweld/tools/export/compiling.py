"""Compiles one version of an archive for a target, and does its one-time work ahead."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from opweld.backends.contract import Compilation, Job
from opweld.backends.cpu.backend import CpuBackend
from opweld.backends.cpu.host import host_target
from opweld.backends.cpu.planning import Planner
from opweld.backends.cpu.target import Target
from opweld.errors import Unsupported
from opweld.ir.graph import Graph
from opweld.ir.loops import Call, ReadSize
from opweld.ir.sizes import Atom
from opweld.runtime.archives.contents import Version
from opweld.runtime.driver import compile_job
from opweld.runtime.fingerprint import open_foreign_ops
from opweld.tools.export.interface import results_of


class CompiledVersion:
    """`plan.code` holds LLVM IR. `fixed` has what never changes, and `settled` such sizes."""

    def __init__(self, version: Version, state: Mapping[str, np.ndarray], target: Target) -> None:
        graph = open_foreign_ops(Graph(version.graph.inputs, tuple(results_of(version).values())))
        weights = {
            at: np.require(state[x.name], requirements=["C", "A"])
            for at, x in enumerate(version.state, len(version.arguments))
        }
        job = Job(graph, version.signature.symbols, {}, tuple(weights), None)
        compilation = compile_job(job, CpuBackend(target))
        self.version, self.results, self.program = version, compilation.results, compilation.program
        program = self.program
        for step in (*program.setup, *program.steps):
            if isinstance(step, Call):
                message = f"{step.node.op.title} runs in Python, so a C library cannot hold it"
                raise Unsupported(message, step.node.source)

        planner = Planner(job, compilation, target, lambda text, _: text.encode())
        self.plan, self.words = planner.plan(), planner.layout.words
        arrays = {self.words[program.inputs[at]]: x for at, x in weights.items()}
        kept, read = _set_up(job, compilation, target, weights)
        # A weight that setup has packed is not needed in its first form.
        used = {self.words.get(buffer) for step in program.steps for buffer in step.reads}
        self.fixed = {word: x for word, x in (arrays | kept).items() if word in used}
        sized = (step.size for step in program.setup if isinstance(step, ReadSize))
        self.settled: dict[Atom, int] = {size: read[self.words[size]] for size in sized}


def _set_up(
    job: Job, compilation: Compilation, target: Target, weights: Mapping[int, np.ndarray]
) -> tuple[dict[int, np.ndarray], dict[int, int]]:
    """This CPU runs the target's schedule, so what it leaves has the layout that the target needs."""
    program = dataclasses.replace(compilation.program, steps=())
    here = CpuBackend(dataclasses.replace(host_target(), machine=target.machine))
    executable = here.load(job, dataclasses.replace(compilation, program=program, results={}))
    addresses = [
        weights[at].ctypes.data if at in weights else 0 for at in range(len(program.inputs))
    ]
    executable.set_up(addresses, tuple(symbol.typical for symbol in job.symbols))
    return executable.held, executable.settled
