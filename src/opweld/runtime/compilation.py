"""What is asked of the compiler, and all that it works out on the way to a program."""

from collections.abc import Mapping
from dataclasses import dataclass

from opweld.backends.cpu.target import Target
from opweld.ir.graph import Graph, Type
from opweld.ir.loops import Program
from opweld.ir.sizes import Symbol
from opweld.ir.verifier import verify
from opweld.runtime.compiler_settings import compiler_settings
from opweld.schedule.program import schedule
from opweld.transforms.log import Rewrite, RewriteLog
from opweld.transforms.norm_folding import fold_batch_norms
from opweld.transforms.pipeline import optimize, prepare_loops


@dataclass(frozen=True)
class Job:
    """Everything that the compiled code depends on. `Executable` explains the fields."""

    graph: Graph
    symbols: tuple[Symbol, ...]
    updates: Mapping[int, int]
    constants: tuple[int, ...]
    scratch_limit: int | None
    target: Target


@dataclass(frozen=True)
class Compilation:
    """`results` gives the type of each output that is allocated for the caller, by position."""

    optimized: Graph
    rewrites: tuple[Rewrite, ...]
    program: Program
    results: Mapping[int, Type]


def compile_job(job: Job) -> Compilation:
    log, machine = RewriteLog(), job.target.machine
    with compiler_settings():
        optimized = optimize(fold_batch_norms(job.graph, job.constants, log), log)
        lowest = prepare_loops(optimized, job.scratch_limit, machine.bfloat16_dot)
        verify(lowest, primitive=True, given=job.symbols)
        program = schedule(lowest, job.updates, job.constants, machine)
    results = {at: y.type for at, y in enumerate(lowest.outputs) if at not in job.updates}
    return Compilation(optimized, tuple(log), program, results)
