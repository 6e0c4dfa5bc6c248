"""What is asked of the compiler, and all that it works out on the way to a program."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opweld.backends.cpu.jit import LLVM_LOCK
from opweld.backends.cpu.target import Target
from opweld.ir.graph import Graph, Type
from opweld.ir.loops import Program
from opweld.ir.sizes import Symbol
from opweld.ir.verifier import verify
from opweld.runtime.forks import wait_at_forks
from opweld.schedule.program import schedule
from opweld.transforms.log import Rewrite, RewriteLog
from opweld.transforms.norm_folding import fold_batch_norms
from opweld.transforms.pipeline import optimize, prepare_loops

_compiling = threading.RLock()
wait_at_forks(LLVM_LOCK)
wait_at_forks(_compiling)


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


@contextlib.contextmanager
def compiler_settings() -> Iterator[None]:
    """One thread at a time traces or compiles, with a deeper stack and fewer collections.

    Passes recurse over expressions, whose depth is bounded but can pass Python's default. They also
    make many small objects, and collecting those each time would walk all of PyTorch's.
    """
    with _compiling:
        limit, thresholds = sys.getrecursionlimit(), gc.get_threshold()
        sys.setrecursionlimit(limit + 6000)
        gc.set_threshold(200_000)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            gc.set_threshold(*thresholds)
