"""A graph, compiled and ready to run on raw memory."""

import contextlib
import gc
import itertools
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from opweld.backends.cpu.target import host_target
from opweld.ir.graph import Graph
from opweld.ir.loops import Call, Kernel
from opweld.ir.sizes import Symbol
from opweld.ir.verifier import verify
from opweld.ops.segments import SegmentReduce
from opweld.runtime.arena import Allocate, allocate_array
from opweld.runtime.report import Fallback, KernelReport, Report
from opweld.runtime.runner import Runner
from opweld.schedule.program import schedule
from opweld.transforms.log import RewriteLog
from opweld.transforms.pipeline import optimize, prepare_loops

_compiling = threading.RLock()


class Executable:
    """Every input and output is dense and row-major.

    `updates` maps the position of an output to the position of an input that it overwrites.
    Those inputs are written only after the last check that can fail, and overlap no other input.
    `constants` lists inputs whose contents never change: work that depends only on them is done
    in the first run and kept. `symbols` names the run-time sizes, in the order that `run` takes.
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
        self._rewrites, target = RewriteLog(), host_target()
        with _compiler_settings():
            self.graph = optimize(graph, self._rewrites)
            lowest = prepare_loops(self.graph, scratch_limit)
            verify(lowest, primitive=True, given=self.symbols)
            self.program = schedule(lowest, self.updates, constants, target.machine)
            results = {at: y.type for at, y in enumerate(lowest.outputs) if at not in self.updates}
            self._runner = Runner(self.program, self.symbols, results, target)

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...] = (),
        allocate: Allocate = allocate_array,
    ) -> list[Any]:
        """The outputs that are not updates, in order."""
        return self._runner.run(addresses, symbol_values, allocate)

    def report(self) -> Report:
        steps = self.program.steps
        kernels = (step for step in steps if isinstance(step, Kernel))
        calls = (step.node for step in steps if isinstance(step, Call))
        return Report(
            kernels=tuple(itertools.starmap(_describe, enumerate(kernels))),
            rewrites=tuple(self._rewrites),
            fallbacks=tuple(
                Fallback(x.op.attributes.get("label", x.op.name), x.source) for x in calls
            ),
            scratch_bytes=self._runner.scratch_bytes(),
        )


def _describe(number: int, kernel: Kernel) -> KernelReport:
    # Users know a segment loop by the scatter that it carries out.
    ops = ("scatter_reduce" if isinstance(x.op, SegmentReduce) else x.op.name for x in kernel.nodes)
    sources = dict.fromkeys(node.source for node in kernel.nodes if node.source)
    return KernelReport(f"kernel{number}", tuple(ops), tuple(sources))


@contextlib.contextmanager
def _compiler_settings() -> Iterator[None]:
    """Passes recurse over expressions, whose depth is bounded but can pass Python's default.

    They also make many small objects, and collecting those each time would walk all of PyTorch's.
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
