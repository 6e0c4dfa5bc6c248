"""The one way from a graph to code that runs, for every back end."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from opweld.backends.contract import Allocate, Backend, Compilation, Executable, Job, Observe
from opweld.backends.cpu.backend import CpuBackend
from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.graph import Graph
from opweld.ir.graph_verifier import verify
from opweld.ir.interning import cached
from opweld.ir.loop_text import format_program
from opweld.ir.loops import Program
from opweld.ir.sizes import Symbol
from opweld.ir.source import current_source
from opweld.runtime import cache, stored_code
from opweld.runtime.backends import CPU, backend_for
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.fingerprint import fingerprint, open_foreign_ops, source_files
from opweld.runtime.report import Fallback, Report, join_reports
from opweld.schedule.pipeline import schedule
from opweld.transforms.log import RewriteLog
from opweld.transforms.norm_folding import fold_batch_norms
from opweld.transforms.pipeline import optimize
from opweld.transforms.precision.halves import widen_composites

STAGES = "captured", "optimized", "loops"
# Takes a driver and the first three arguments of its `run`, and gives the results.
StandIn = Callable[["Driver", Sequence[int], tuple[int, ...], Allocate | None], list[Any]]
current_stand_in: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


def makes_tables(backend: Backend, scratch_limit: int | None) -> bool:
    """A radial table takes memory, and a GPU would have to stop and tell its size."""
    return scratch_limit is None and not backend.machine.is_gpu


def compile_job(job: Job, backend: Backend) -> Compilation:
    log = RewriteLog()
    with compiler_settings():
        composites = widen_composites(fold_batch_norms(job.graph, job.constants, log))
        tables = makes_tables(backend, job.scratch_limit)
        optimized = optimize(backend.decompose(composites), log, tables=tables)
        lowest = backend.prepare_loops(optimized, job)
        verify(lowest, primitive=True, given=job.symbols)
        program = schedule(lowest, job.updates, job.constants, backend.machine, job.scratch_limit)
    results = {at: y.type for at, y in enumerate(lowest.outputs) if at not in job.updates}
    return Compilation(optimized, tuple(log), program, results)


class Driver:
    """Compiles a graph for a device, and runs it on raw memory. `Job` explains the settings.

    The code comes from the cache if it is there. Then the compiler's passes run only when
    `compilation` is asked for. The same goes for an `executable` that the caller has found,
    under a `cache_key` of its own that stands for the job.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        device: str = CPU,
        symbols: Sequence[Symbol] = (),
        updates: Mapping[int, int] | None = None,
        constants: Collection[int] = (),
        scratch_limit: int | None = None,
        executable: Executable | None = None,
        cache_key: str | None = None,
    ) -> None:
        self.backend, fixed = backend_for(device), tuple(sorted(constants))
        with compiler_settings():
            graph = open_foreign_ops(graph)
            self.job = Job(graph, tuple(symbols), dict(updates or {}), fixed, scratch_limit)
            self.executable = executable or self._load(cache_key)

    @cached
    def compilation(self) -> Compilation:
        return compile_job(self.job, self.backend)

    def show(self, stage: str, captured: Callable[[], Graph]) -> Any:
        """What `.graph(stage)` gives users: a graph, or for "loops" a text."""
        if stage not in STAGES:
            raise InvalidArgument(f'graph needs "captured", "optimized" or "loops", got {stage!r}')
        if stage == "loops":
            return format_program(self.program)
        return captured() if stage == "captured" else self.compilation.optimized

    @property
    def program(self) -> Program:
        return self.compilation.program

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...] = (),
        allocate: Allocate | None = None,
        observe: Observe | None = None,
    ) -> list[Any]:
        """The outputs that are not updates, in order."""
        if stand_in := current_stand_in.get():
            self.require_cpu()
            return stand_in(self, addresses, symbol_values, allocate)
        return self.executable.run(addresses, symbol_values, allocate, observe)

    def require_cpu(self) -> CpuBackend:
        if not isinstance(self.backend, CpuBackend):
            message = (
                "profile, verify and save need a model on the CPU; on a GPU use torch.profiler"
            )
            raise Unsupported(message, current_source())
        return self.backend

    def report(self) -> Report:
        code = self.executable
        # A branch or a loop is no fallback: it runs compiled subgraphs.
        bodies = {node: node.op.attributes.get("subgraphs", ()) for node in code.host_nodes}
        fallbacks = tuple(Fallback(x.op.title, x.source) for x, body in bodies.items() if not body)
        own = Report(code.kernels, code.rewrites, fallbacks, code.scratch_bytes)
        return join_reports(
            [own, *(x.driver.report() for body in bodies.values() for x in body)], 0
        )

    def _load(self, key: str | None) -> Executable:
        """Only a CPU's code goes into our cache. Triton has one of its own."""
        backend, files = self.backend, list[str]()
        if not (isinstance(backend, CpuBackend) and cache.limit()):
            return backend.load(self.job, self.compilation)
        if not key:
            key, files = fingerprint(self.job, backend.target), source_files(self.job.graph)
        if key and (found := stored_code.find(key, backend.target, files)):
            return found
        made = backend.load(self.job, self.compilation)
        if key:
            stored_code.keep(key, made, files)
        return made


@contextlib.contextmanager
def runs_replaced_by(stand_in: StandIn | None) -> Iterator[None]:
    """Inside, this thread calls `stand_in` wherever it would run compiled code."""
    token = current_stand_in.set(stand_in)
    try:
        yield
    finally:
        current_stand_in.reset(token)
