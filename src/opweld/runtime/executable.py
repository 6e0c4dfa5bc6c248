"""A graph, compiled and ready to run on raw memory."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from opweld.backends.cpu.target import host_target
from opweld.ir.graph import Graph
from opweld.ir.loops import Program
from opweld.ir.sizes import Symbol
from opweld.runtime import cache, plan
from opweld.runtime.arena import Allocate, allocate_array
from opweld.runtime.compilation import Compilation, Job, compile_job
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.fingerprint import fingerprint, open_foreign_ops, source_files
from opweld.runtime.plan import Plan
from opweld.runtime.planning import Planner
from opweld.runtime.report import Fallback, Report, is_collective, join_reports
from opweld.runtime.runner import Observe, Runner
from opweld.transforms.log import RewriteLog

# Takes an executable and the first three arguments of its `run`, and gives the results.
StandIn = Callable[["Executable", Sequence[int], tuple[int, ...], Allocate], list[Any]]
_stand_in: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


class Executable:
    """Every input and output is dense and row-major.

    `updates` maps the position of an output to the position of an input that it overwrites.
    Those inputs are written only after the last check that can fail, and overlap no other input.
    `constants` lists inputs whose contents never change: work that depends only on them is done
    in the first run and kept. `symbols` names the run-time sizes, in the order that `run` takes.

    The code comes from the cache if it is there. Then the compiler's passes run only when
    `compilation`, `graph` or `program` is asked for.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        symbols: Sequence[Symbol] = (),
        updates: Mapping[int, int] | None = None,
        constants: Collection[int] = (),
        scratch_limit: int | None = None,
    ) -> None:
        self.symbols, self.updates = tuple(symbols), dict(updates or {})
        target, fixed = host_target(), tuple(sorted(constants))
        with compiler_settings():
            graph = open_foreign_ops(graph)
            self.job = Job(graph, self.symbols, self.updates, fixed, scratch_limit, target)
            self._runner = Runner(self._find_plan(), target)

    @cached_property
    def compilation(self) -> Compilation:
        return compile_job(self.job)

    @property
    def graph(self) -> Graph:
        """The optimized graph."""
        return self.compilation.optimized

    @property
    def program(self) -> Program:
        return self.compilation.program

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...] = (),
        allocate: Allocate = allocate_array,
        observe: Observe | None = None,
    ) -> list[Any]:
        """The outputs that are not updates, in order."""
        if stand_in := _stand_in.get():
            return stand_in(self, addresses, symbol_values, allocate)
        return self._runner.run(addresses, symbol_values, allocate, observe)

    def report(self) -> Report:
        made = self._runner.plan
        calls = [x.call for x in made.phases if x.call and not is_collective(x.call.node)]
        # A branch or a loop is no fallback: it runs compiled subgraphs.
        bodies = [call.node.op.attributes.get("subgraphs", ()) for call in calls]
        pairs = zip(calls, bodies, strict=True)
        fallbacks = tuple(Fallback(x.label, x.node.source) for x, body in pairs if not body)
        own = Report(made.kernels, made.rewrites, fallbacks, self._runner.scratch_bytes())
        return join_reports([own, *(x.executable.report() for body in bodies for x in body)], 0)

    def _find_plan(self) -> Plan:
        key = fingerprint(self.job) if cache.limit() else None
        files = source_files(self.job.graph)
        if key and (content := cache.read(key)):
            made, log = plan.from_bytes(content, files), RewriteLog()
            for rewrite in made.rewrites:
                log.note(rewrite.name, rewrite.source)
            return made
        made = Planner(self.job, self.compilation).plan()
        if key and not any(phase.call for phase in (*made.setup, *made.phases)):
            cache.write(key, plan.to_bytes(made, files))
        return made


def has_stand_in() -> bool:
    return _stand_in.get() is not None


@contextlib.contextmanager
def runs_replaced_by(stand_in: StandIn | None) -> Iterator[None]:
    """Inside, this thread calls `stand_in` wherever it would run an executable."""
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)
