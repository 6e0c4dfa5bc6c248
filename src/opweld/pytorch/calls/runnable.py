"""One compiled version of a model, and how a call runs it."""

import functools
from collections.abc import Callable, Hashable, MutableSequence, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from opweld.errors import Unsupported
from opweld.ir.graph import Graph
from opweld.ir.source import at_source, current_source
from opweld.options import Options
from opweld.process.interrupts import is_interruption, pass_on_signal
from opweld.pytorch.calls.launch import Launcher, draw_seed
from opweld.pytorch.calls.overlaps import OverlapCheck
from opweld.pytorch.capture.forward import Capture, Output, with_seed
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.markers import is_constant
from opweld.runtime.driver import Driver

# From the tensors of a capture's inputs to the tensors of its outputs.
Run = Callable[[list[Tensor]], Sequence[Tensor]]


class RunFailed(Exception):
    """A run has raised `error`, and has written nothing."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Runnable:
    """Runs the forward with no gradients. Subclasses add to its graph.

    An input that the model changes is overwritten by the compiled code, unless it has gaps or the
    change has a gradient. Then its new value is one more output, which PyTorch copies back.
    """

    def __init__(
        self, capture: Capture, options: Options, tensors: Sequence[Tensor], frozen: Sequence[int]
    ) -> None:
        self.capture, self.options = capture, options
        self._check: OverlapCheck | None = None
        # It changes with the tensors that a subclass adds to a run.
        self.generation: Hashable = None
        inputs, changes = capture.inputs, capture.changes
        self.copied_in = [i for i, x in enumerate(inputs) if not x.layout.packed]
        self.copied_back = [i for i in changes if not self.overwrites(i, changes[i])]
        self.outputs = [*capture.outputs, *(changes[i] for i in self.copied_back)]
        self.writes = {i: x.stored for i, x in changes.items() if i not in self.copied_back}
        self.inputs = [x.stored for x in inputs]
        # Whether Python has its own part of the call's changes to make, after the compiled code's.
        self.has_effects = bool(self.copied_back or capture.has_effects)
        with at_source(current_source()):
            self.extend(tensors)

        declared = (i for i, tensor in enumerate(tensors) if is_constant(tensor) or i in frozen)
        fixed = [i for i in declared if i not in changes and i not in self.writes]
        self.constants = {i: (tensors[i], _contents(tensors[i])) for i in fixed}
        graph = self.graph()
        self.random = capture.seed in graph.inputs
        self.launcher = self.build(graph, fixed)

    def overwrites(self, position: int, change: Output) -> bool:
        layout = self.capture.inputs[position].layout
        return layout.packed and not layout.repeated

    def extend(self, tensors: Sequence[Tensor]) -> None:
        """Adds to `inputs` and `writes`."""

    def graph(self) -> Graph:
        outputs = (*(x.stored for x in self.outputs), *self.writes.values())
        return with_seed(Graph(tuple(self.inputs), outputs), self.capture.seed)

    def build(self, graph: Graph, constants: Sequence[int]) -> Launcher:
        updates = dict(enumerate(self.writes, start=len(self.outputs)))
        layouts = [x.layout for x in self.outputs]
        symbols, device = self.capture.sizes.symbols, self.capture.device
        return Launcher(graph, self.options, symbols, layouts, updates, constants, device=device)

    def drivers(self) -> list[Driver]:
        return [self.launcher.driver]

    def constants_hold(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the constants are those of the first call. They are kept, so none is reused."""
        for position, (_, contents) in self.constants.items():
            if _contents(tensors[position]) != contents:
                return False
        return True

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        """A function for calls with tensors like these, of which `count` are arguments."""
        check = self.overlap_check(tensors, count, [*self.writes, *self.copied_back])
        if not self.copied_back:
            return lambda tensors: self.launch(tensors, sizes, check)
        return lambda tensors: self.write_back(self.launch(tensors, sizes, check), tensors)

    def seal(self, seal: Seal, tensors: list[Tensor]) -> list[Tensor] | None:
        """Notes what else the latest binding's run checks, and gives the tensors that it adds.

        None if that run has more to do than `begin`, one launch, and `conclude`.
        """
        capture = self.capture
        is_special = self.copied_in or self.copied_back or capture.switched_on
        writes_arguments = any(position < capture.count for position in self.writes)
        is_plain = not (is_special or writes_arguments or capture.at_storage_start)
        return [] if is_plain else None

    def begin(self) -> bool:
        """False if a run cannot use the sealed tensors any longer."""
        return True

    def concludes(self) -> bool:
        """Whether `conclude` has anything to do in later runs of this `generation`."""
        return False

    def conclude(self, results: list[Tensor]) -> None:
        """Takes from a run's results what is not for the model's caller."""

    def overlap_check(
        self, tensors: Sequence[Tensor], count: int, written: Sequence[int]
    ) -> OverlapCheck | None:
        self._check = OverlapCheck(tensors, count, written, self._check) if written else None
        return self._check

    def launch(
        self,
        tensors: list[Tensor],
        sizes: tuple[int, ...],
        check: OverlapCheck | None,
        seed: Tensor | None = None,
    ) -> list[Tensor]:
        try:
            for position in self.capture.switched_on:
                tensors[position].requires_grad_()
            for position in self.capture.at_storage_start:
                if tensors[position].storage_offset():
                    message = "as_strided with an offset needs an argument that is not a slice"
                    raise Unsupported(f"{message}; pass a clone", current_source())
            address_of = self.launcher.address_of
            addresses = list(map(address_of, tensors))
            if check:
                check(addresses)
            copies = []  # alive until the run ends
            for position in self.copied_in:
                copies.append(self.capture.inputs[position].layout.pack(tensors[position]))
                addresses[position] = address_of(copies[-1])
        except Exception as error:
            pass_on_signal(error)
            raise RunFailed(error) from error
        written = list(map(tensors.__getitem__, self.writes))
        raise_versions = functools.partial(increment_version, written)
        return self.run_at(self.launcher.run, addresses, sizes, raise_versions, seed)

    def run_at(
        self,
        run: Callable[[Sequence[int], tuple[int, ...]], list[Tensor]],
        addresses: MutableSequence[int],
        sizes: tuple[int, ...],
        raise_versions: Callable[[], object],
        seed: Tensor | None = None,
    ) -> list[Tensor]:
        """Runs the compiled code on tensors that have passed every check."""
        try:
            if self.random:
                seed = draw_seed() if seed is None else seed
                addresses.append(self.launcher.address_of(seed))
            results = run(addresses, sizes)
            raise_versions()
        except BaseException as error:  # noqa: BLE001  (it is raised again)
            end_run(error, raise_versions)
        return results

    def write_back(self, results: Sequence[Tensor], tensors: list[Tensor]) -> Sequence[Tensor]:
        for index, position in enumerate(self.copied_back, start=len(self.capture.outputs)):
            with torch.set_grad_enabled(results[index].requires_grad):
                tensors[position].copy_(results[index])
        return results


def end_run(error: BaseException, raise_versions: Callable[[], object]) -> NoReturn:
    """Python sees a signal only once the compiled code has finished, and has written its updates."""
    if not isinstance(error, Exception) or is_interruption(error):
        raise_versions()
        raise error
    raise RunFailed(error) from error


def _contents(tensor: Tensor) -> tuple[int, Any]:
    return tensor.data_ptr(), None if tensor.is_inference() else tensor._version
