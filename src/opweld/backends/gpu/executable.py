"""A program as Triton kernels, ready to run on a GPU's memory."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from opweld.backends.contract import Allocate, Compilation, HostAddress, Job, Observe
from opweld.backends.gpu.devices import Device
from opweld.backends.gpu.replay import Replay
from opweld.backends.gpu.runner import Runner
from opweld.backends.gpu.slots import can_gain
from opweld.backends.kernel_reports import KernelReport, describe_kernel, is_collective
from opweld.errors import Unsupported
from opweld.ir.dtypes import DType
from opweld.ir.graph import Form
from opweld.ir.loops import Call, Kernel, Step
from opweld.ir.sizes import Atom
from opweld.ir.source import current_source


class GpuExecutable:
    """Addresses are the device's, except for each `HostAddress`. Results are tensors by default."""

    def __init__(self, job: Job, compilation: Compilation, device: Device) -> None:
        self.symbols, self.device, steps = job.symbols, device, compilation.program.steps
        self.kernels, self.rewrites = tuple(_describe(steps)), compilation.rewrites
        self.host_nodes = tuple(x.node for x in steps if isinstance(x, Call) and _is_python(x))
        self.runner = Runner(compilation.program, compilation.results, device)
        waits = any(action.needs_host for action in self.runner.actions)
        self.replay = Replay(self.runner) if not waits and can_gain(self.runner) else None
        self._talks = waits or bool(self.runner.failures) or any(x.sizes for x in self.runner.legs)
        self._is_set_up, self._setting_up = False, threading.Lock()

    @property
    def scratch_bytes(self) -> int:
        known = self.runner.latest
        return 0 if known is None else self.runner.scratch_bytes(known)

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...] = (),
        allocate: Allocate | None = None,
        observe: Observe | None = None,
    ) -> list[Any]:
        """`observe` is not called: torch.profiler sees a GPU's kernels by itself."""
        known: dict[Atom, int] = dict(zip(self.symbols, symbol_values, strict=True))
        on_host = tuple([at for at in self.runner.used if type(addresses[at]) is HostAddress])
        with self.device.selected():
            is_recording = self.device.is_recording()
            if is_recording and (on_host or self._talks or not self._is_set_up):
                _refuse_recording()
            if not self._is_set_up:
                with self._setting_up:
                    if not self._is_set_up:
                        self.runner.set_up(addresses, on_host, known)
                        self._is_set_up = True
            run = self.replay.run if self.replay and not is_recording else self.runner.run
            return run(addresses, on_host, known, allocate or self._allocate)

    def _allocate(self, position: int, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        tensor = self.device.empty(shape, dtype)
        return tensor, tensor.data_ptr()


def _is_python(call: Call) -> bool:
    return call.node.op.form is Form.HOST and not is_collective(call.node)


def _describe(steps: Sequence[Step]) -> Iterator[KernelReport]:
    """A step that PyTorch's CUDA kernels do by design is a kernel, not a fallback."""
    native = (
        x for x in steps if isinstance(x, Kernel) or isinstance(x, Call) and not _is_python(x)
    )
    for number, step in enumerate(native):
        if isinstance(step, Kernel):
            yield describe_kernel(number, step)
        else:
            sources = (step.node.source,) if step.node.source else ()
            yield KernelReport(f"library{number}", (step.node.op.name,), sources)


def _refuse_recording() -> NoReturn:
    raise Unsupported(
        "this call cannot be part of your CUDA graph: it is the first, or it exchanges numbers or "
        "an error flag with the host; call it outside, where it is replayed as a graph of its own",
        current_source(),
    )
