"""A graph, compiled into Triton kernels and ready to run on a GPU's memory."""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from opweld.backends.gpu import pipeline
from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.replay import Replay
from opweld.backends.gpu.runner import Runner
from opweld.errors import Unsupported
from opweld.ir.dtypes import DType
from opweld.ir.graph import Form, Graph
from opweld.ir.loops import Call, Kernel
from opweld.ir.sizes import Atom, Symbol
from opweld.ir.source import current_source
from opweld.ir.verifier import verify
from opweld.runtime.arena import Allocate
from opweld.runtime.compilation import Compilation
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.devices import HostAddress
from opweld.runtime.executable import Executable, has_stand_in
from opweld.runtime.report import Fallback, KernelReport, Report, describe_kernel, is_collective
from opweld.runtime.runner import Observe
from opweld.schedule.program import schedule
from opweld.transforms.log import RewriteLog
from opweld.transforms.norm_folding import fold_batch_norms


class GpuExecutable(Executable):
    """Addresses are the device's, except for each `HostAddress`. Results are tensors by default.

    `scratch_limit` has no effect: without its sort, a scatter would need atomics.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device,
        *,
        symbols: Sequence[Symbol] = (),
        updates: Mapping[int, int] | None = None,
        constants: Collection[int] = (),
        scratch_limit: int | None = None,
    ) -> None:
        self.symbols, self.updates, self.device = tuple(symbols), dict(updates or {}), device
        with compiler_settings():
            log = RewriteLog()
            optimized = pipeline.optimize(fold_batch_norms(graph, constants, log), log)
            lowest = pipeline.prepare_loops(optimized, self.updates)
            verify(lowest, primitive=True, given=self.symbols)
            program = schedule(lowest, self.updates, constants, pipeline.MACHINE)
            results = {at: y.type for at, y in enumerate(lowest.outputs) if at not in self.updates}
            self.compilation = Compilation(optimized, tuple(log), program, results)
            self.runner = Runner(program, results, device)
        waits = any(action.needs_host for action in self.runner.actions)
        self.replay = None if self.symbols or waits else Replay(self.runner)
        self._talks = waits or bool(self.runner.failures)
        self._is_set_up, self._setting_up = False, threading.Lock()

    @property
    def job(self) -> NoReturn:  # type: ignore[override]
        message = "profile, verify and save need a model on the CPU; on a GPU use torch.profiler"
        raise Unsupported(message, current_source())

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...] = (),
        allocate: Allocate | None = None,
        observe: Observe | None = None,
    ) -> list[Any]:
        """`observe` is not called: torch.profiler sees a GPU's kernels by itself."""
        if has_stand_in():
            return self.job
        known: dict[Atom, int] = dict(zip(self.symbols, symbol_values, strict=True))
        on_host = [at for at in self.runner.used if type(addresses[at]) is HostAddress]
        with self.device.selected():
            if (on_host or self._talks or not self._is_set_up) and self.device.is_recording():
                _refuse_recording()
            with self._setting_up:
                if not self._is_set_up:
                    self.runner.set_up(addresses, on_host, known)
                    self._is_set_up = True
            if self.replay:
                return self.replay.run(addresses, on_host, allocate or self._allocate)
            return self.runner.run(addresses, on_host, known, allocate or self._allocate)

    def report(self) -> Report:
        """A step that PyTorch's CUDA kernels do by design is a kernel, not a fallback."""
        kernels: list[KernelReport] = []
        fallbacks = []
        for step in self.program.steps:
            if isinstance(step, Kernel):
                kernels.append(describe_kernel(len(kernels), step))
            elif isinstance(step, Call):
                op, source = step.node.op, step.node.source
                if op.form is Form.HOST and not is_collective(step.node):
                    fallbacks.append(Fallback(op.title, source))
                else:
                    sources = (source,) if source else ()
                    kernels.append(KernelReport(f"library{len(kernels)}", (op.name,), sources))
        rewrites, scratch = self.compilation.rewrites, self.runner.scratch_bytes
        return Report(tuple(kernels), rewrites, tuple(fallbacks), scratch)

    def _allocate(self, position: int, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        tensor = self.device.empty(shape, dtype)
        return tensor, tensor.data_ptr()


def _refuse_recording() -> NoReturn:
    raise Unsupported(
        "this call cannot be part of your CUDA graph: it is the first, or it exchanges numbers or "
        "an error flag with the host; call it outside, where it is replayed as a graph of its own",
        current_source(),
    )
