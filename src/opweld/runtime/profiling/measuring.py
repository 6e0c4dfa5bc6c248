"""Runs drivers under a clock, on copies of whatever they would change."""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.backends.contract import Allocate
from opweld.backends.cpu.addresses import aligned_bytes, view
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.planning import Planner
from opweld.backends.cpu.threads import team
from opweld.backends.kernel_reports import (
    FREE_OPS,
    KernelReport,
    describe_kernel,
    main_sources,
    op_name,
)
from opweld.errors import Unsupported
from opweld.ir import sizes
from opweld.ir.control import Control
from opweld.ir.dtypes import FLOAT32, UINT8
from opweld.ir.graph import Graph, Node, Type, Value
from opweld.ir.loops import Call, Kernel
from opweld.ir.scalar import Buffer, Fold
from opweld.ir.sizes import Atom
from opweld.ir.source import current_source
from opweld.ops.control.opaque import Opaque
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.driver import Driver, runs_replaced_by
from opweld.runtime.profiling.records import DrawnOp, KernelProfile
from opweld.runtime.profiling.results import Profile
from opweld.schedule.cost import PRODUCT_RATE, STORE_FACTOR
from opweld.schedule.machine import Machine
from opweld.schedule.prediction import predict
from opweld.transforms.log import Rewrite

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 100, 0.5


class _Measured(BaseException):
    """Ends a call before it can take note of having run."""


def profile_call(
    call: Callable[[], object], title: str, compilations: Sequence[str] = (), *, whole: bool = False
) -> Profile:
    """Times the first driver that `call` runs and stops there, or with `whole`, all of them.

    `compilations` is read afterwards, since the call may add to it.
    """
    session = _Session()

    def stand_in(*request: Any) -> list[Any]:
        with runs_replaced_by(None):
            results = session.measure(*request)
        if not whole:
            raise _Measured
        return results

    with contextlib.suppress(_Measured), runs_replaced_by(stand_in):
        call()
    if not session.kernels:
        raise Unsupported("profile needs a call that runs kernels on the CPU", current_source())
    notes = tuple(session.rewrites), tuple(session.refusals), tuple(compilations)
    return Profile(title, tuple(session.kernels), session.threads, *session.limits + notes)


class _Stopwatch:
    """Keeps the length of each block that it is entered for."""

    def __init__(self) -> None:
        self.laps: list[float] = []

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.laps.append(time.perf_counter() - self._start)


class _Session:
    def __init__(self) -> None:
        self.threads = team().size()
        self.kernels: list[KernelProfile] = []
        self.rewrites: list[Rewrite] = []
        self.refusals: list[str] = []

    @property
    def limits(self) -> tuple[float, float]:
        return machine_limits(self.threads)

    def measure(
        self,
        driver: Driver,
        addresses: Sequence[int],
        values: tuple[int, ...],
        allocate: Allocate | None,
    ) -> list[Any]:
        # The cache holds code alone, so the code to time is made from the program to describe.
        job, compilation = driver.job, driver.compilation
        target, addresses = driver.require_cpu().target, list(addresses)
        with compiler_settings():
            planner = Planner(job, compilation, target)
            runner = CpuExecutable(planner.plan(), target)
        known: dict[Atom, int] = dict(zip(job.symbols, values, strict=True))
        copies = []  # alive until the last run ends
        for position in job.updates.values():
            count = sizes.evaluate(compilation.program.inputs[position].bytes, known)
            copies.append(aligned_bytes(count, position))
            copies[-1][:] = view(addresses[position], (count,), UINT8)
            addresses[position] = copies[-1].ctypes.data

        results, runs, start = runner.run(addresses, values, allocate), [], time.perf_counter()
        for number in range(_MOST_RUNS):
            if number >= _LEAST_RUNS and time.perf_counter() > start + _SECONDS:
                break
            runs.append(_timed_run(runner, addresses, values, allocate))
        seconds = list(map(statistics.median, zip(*runs, strict=True)))

        frame, words = runner.latest_frame(), planner.layout.words
        known = {size: frame[word] for size, word in words.items() if isinstance(size, Atom)}
        self._describe(driver, planner, seconds, known)
        self.rewrites += compilation.rewrites
        self.refusals += compilation.program.refusals
        return results

    def _describe(
        self,
        driver: Driver,
        planner: Planner,
        seconds: Sequence[float],
        known: Mapping[Atom, int],
    ) -> None:
        program, (bandwidth, peak) = driver.program, self.limits
        pairs = enumerate(zip(program.inputs, driver.job.graph.inputs, strict=True))
        names = {buffer: x.name or f"input {at}" for at, (buffer, x) in pairs}
        machine, hertz = _as_measured(driver.backend.machine, self.threads)
        predictions = predict(program.steps, known, machine)
        writers: dict[Buffer, list[int]] = defaultdict(list)
        steps = (step for step in program.steps if isinstance(step, Kernel | Call))
        for step, took in zip(steps, seconds, strict=True):
            if isinstance(step, Kernel):
                report = describe_kernel(sum(bool(x.code) for x in self.kernels), step)
                nodes, main = step.nodes, main_sources(step.nodes)
                name = f"{main[0].module} {main[0].place}".strip() if main else report.name
                about = name, _summary(step, report), report.sources
                (cycles, moved, flops), code = predictions[step], planner.module.code_of(step)
            else:
                node, nodes, main = step.node, (step.node,), main_sources([step.node])
                kind = "fallback" if isinstance(node.op, Opaque) else "python"
                kind = "control" if isinstance(step, Control) else kind
                about = kind, node.op.title, (node.source,) if node.source else ()
                touched, cycles = (*step.reads, *step.writes[: len(node.outputs)]), 0
                moved, flops, code = sum(sizes.evaluate(x.bytes, known) for x in touched), 0, ""
            work = took, cycles / hertz, moved, flops, moved / took / bandwidth, flops / took / peak
            inputs = tuple(names[buffer] for buffer in step.reads if buffer in names)
            after = tuple(sorted({at for buffer in step.reads for at in writers[buffer]}))
            for buffer in step.writes:
                writers[buffer].append(len(self.kernels))
            modules = tuple(x.module for x in main) or ("",)
            drawn = inputs, after, _drawn(nodes), code
            self.kernels.append(KernelProfile(*about + work, modules, *drawn))


def _summary(kernel: Kernel, report: KernelReport) -> str:
    """A kernel that only lays out a product's operands counts as a part of that product."""
    exprs = (expr for nest in kernel.nests for expr in nest.exprs)
    multiplies = any(isinstance(expr, Fold) and expr.kind == "dot" for expr in exprs)
    return report.summary if multiplies else report.summary.replace("matmul", "matmul packing")


def _timed_run(runner: CpuExecutable, *arguments: Any) -> list[float]:
    watch = _Stopwatch()
    runner.run(*arguments, observe=lambda _: watch)  # type: ignore[misc]
    return watch.laps


def _drawn(nodes: Sequence[Node]) -> tuple[DrawnOp, ...]:
    """The ops that cost something, each joined to those that it reads through the others."""
    ops: list[DrawnOp] = []
    reaches: dict[Node | None, set[int]] = defaultdict(set)
    for node in sorted(nodes, key=lambda node: node.serial):
        reaches[node] = set().union(*(reaches[x.node] for x in node.inputs))
        if node.op.name not in FREE_OPS:
            operands, reaches[node] = tuple(sorted(reaches[node])), {len(ops)}
            ops.append(DrawnOp(op_name(node), str(node.outputs[0].type), node.source, operands))
    return tuple(ops)


def _as_measured(machine: Machine, threads: int) -> tuple[Machine, float]:
    """The description with this machine's own bandwidth, and the clock rate that its peak implies."""
    bandwidth, peak = machine_limits(threads)
    hertz = peak / (threads * 2 * machine.lanes(FLOAT32) * PRODUCT_RATE * machine.multiply_adds)
    # The measured pass reads and writes each byte, which the model takes as one store.
    memory = STORE_FACTOR * bandwidth / 2 / threads / hertz
    *caches, _ = (max(rate, memory) for rate in machine.bandwidths)
    return dataclasses.replace(
        machine, cores=threads, bandwidths=(caches[0], caches[1], memory)
    ), hertz


@functools.cache
def machine_limits(threads: int) -> tuple[float, float]:
    """The best rates of a pass over an array too large for the caches, and of a matrix product."""
    rows, width = 384 * threads, 256
    # A part of the array at a time: on a busy machine, only short runs go undisturbed.
    memory = np.ones((8, 2**22), FLOAT32)
    shapes = memory.shape[1:], (rows, width), (width, width)
    stream, matrix, weight = (Value(Type(shape, FLOAT32)) for shape in shapes)
    update = Driver(Graph((stream,), (stream + 1,)), updates={0: 0})
    product = Driver(Graph((matrix, weight), (matrix @ weight,)), constants=[1])

    def laps(driver: Driver, parts: int, count: int) -> Iterator[float]:
        for number in range(count):
            addresses = [memory[number % parts].ctypes.data] * len(driver.job.graph.inputs)
            start = time.perf_counter()
            driver.run(addresses)
            yield time.perf_counter() - start

    bandwidth = 2 * memory[0].nbytes / statistics.quantiles(laps(update, len(memory), 48))[0]
    return bandwidth, 2 * rows * width**2 / min(laps(product, 1, 200))
