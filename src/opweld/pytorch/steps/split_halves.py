"""The two compiled halves of a step whose gradients pass through Python."""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import replace

from torch import Tensor
from torch.autograd.graph import increment_version

from opweld.ir.dtypes import FLOAT64, INT64
from opweld.ir.graph import Graph, Type, Value
from opweld.ir.sizes import Size, Symbol
from opweld.ops.indexing.row_sparse import Rows
from opweld.ops.primitives.pointwise import widen
from opweld.ops.primitives.reductions import reduce
from opweld.pytorch import placement
from opweld.pytorch.calls.launch import Launcher
from opweld.pytorch.calls.overlaps import OverlapCheck
from opweld.pytorch.calls.runnable import Run, Runnable
from opweld.pytorch.capture.forward import Capture, Output
from opweld.pytorch.dtypes import from_torch
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.layouts import Layout
from opweld.pytorch.ranks.gradient_sums import (
    Gradients,
    GradientSums,
    RowTensors,
    flatten_gradients,
    unflatten_gradients,
)
from opweld.pytorch.ranks.modules import in_lockstep
from opweld.pytorch.steps.autograd import has_gradient_hooks, through_autograd
from opweld.pytorch.steps.losses import require_gradients
from opweld.pytorch.steps.settings import LOSS_SCALE, Settings
from opweld.pytorch.steps.updater import BoundUpdater, Updater
from opweld.pytorch.steps.whole_step import gradients_of, loss_of, outside_inputs, trained_inputs
from opweld.training.step import Gradient


class GradientRunnable(Runnable):
    """One micro-batch's forward and backward. A run adds its gradients and loss to `sums`."""

    def __init__(
        self, capture: Capture, tensors: Sequence[Tensor], settings: Settings, sums: GradientSums
    ) -> None:
        self._settings, self._sums = settings, sums
        super().__init__(capture, settings.options, tensors, ())

    def extend(self, tensors: Sequence[Tensor]) -> None:
        scale = None
        if self._settings.scales_loss:
            self.inputs.append(scale := Value(Type((2,), FLOAT64), name=LOSS_SCALE))
        self._trained = trained_inputs(tensors, self._settings)
        positions = [*self._trained.values(), *outside_inputs(self.capture, self._trained)]
        self._grads = gradients_of(self.capture, positions, scale)
        self._first_added = len(self.outputs)
        added = (reduce(widen(loss_of(self.capture)), "sum"), *flatten_gradients(self._grads))
        self.outputs += map(_contiguous, added)

        count = len(self.outputs)
        values, last = in_lockstep([*(x.value for x in self.outputs), *self.writes.values()])
        pairs = zip(self.outputs, values[:count], strict=True)
        self.outputs = [*(replace(x, value=new) for x, new in pairs), *map(_contiguous, last)]
        self.writes = dict(zip(self.writes, values[count:], strict=True))

    def seal(self, seal: Seal, tensors: list[Tensor]) -> None:
        return None

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        members = {position: member for member, position in self._trained.items()}
        extra = [self._settings.counter(LOSS_SCALE)] if self._settings.scales_loss else []
        changed = list(self.capture.changes)
        check = self.overlap_check([*tensors, *extra], count, changed)

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            self._sums.remember(tensors[position] for position in changed)
            results = self.launch([*tensors, *extra], sizes, check)
            loss, *grads = results[self._first_added :]
            own, others = {}, []
            for position, grad in unflatten_gradients(self._grads, grads).items():
                if position in members and not has_gradient_hooks([tensors[position]]):
                    own[members[position]] = grad
                else:
                    others.append((tensors[position], grad))
            found = through_autograd(self._settings, others, is_scaled=True) if others else {}
            require_gradients(own or found)
            self._sums.add(own, loss)
            self._sums.add(found, 0.0)
            return self.write_back(results[: self._first_added], tensors)

        return run


def _contiguous(x: Value) -> Output:
    return Output(Layout(tuple(range(x.ndim))), x)


class Work(enum.Flag):
    FINISH = enum.auto()  # averaging, penalties and clipping
    APPLY = enum.auto()  # the rules and the constraints


def gradient_kinds(grads: Gradients) -> Hashable:
    """What an `UpdateRunnable` is compiled for. A kernel for a symbolic size needs an element."""
    return tuple(
        (member, isinstance(grad, RowTensors) and ("rows", len(grad.ids) > 0))
        for member, grad in grads.items()
    )


class UpdateRunnable:
    """Does `work` for gradients of the kinds of `example`, which are sums of `divisor` terms."""

    def __init__(self, settings: Settings, example: Gradients, work: Work, divisor: int) -> None:
        self._settings = settings
        self._symbols: dict[int, Symbol] = {}
        self._inputs: list[Value] = []
        self._writes: dict[int, Value] = {}
        grads = {member: self._receive(member, grad) for member, grad in example.items()}
        self._updater = updater = Updater(settings, self._inputs, self._writes)
        if Work.FINISH in work:
            grads = updater.finish_gradients(grads, divisor)
        if Work.APPLY in work:
            updater.apply(grads)
        self._returned = {} if Work.APPLY in work else grads
        results = flatten_gradients(self._returned)
        results += [] if updater.penalty is None else [updater.penalty]
        graph = Graph(tuple(self._inputs), (*results, *self._writes.values()))
        updates = dict(enumerate(self._writes, start=len(results)))
        symbols = list(self._symbols.values())
        device = placement.common_device(member.tensor for member in settings.members)
        self.launcher = Launcher(graph, settings.options, symbols, [], updates, device=device)
        self._finishes = Work.FINISH in work
        self._bound: tuple[BoundUpdater, OverlapCheck] | None = None

    def unbind(self) -> None:
        self._bound = None

    def run(self, grads: Gradients) -> Gradients:
        """The finished gradients, unless the runnable applies them itself."""
        given = [x for g in grads.values() for x in (g if isinstance(g, RowTensors) else [g])]
        if self._bound is None:
            update = self._updater.bind()
            written = [position - len(given) for position in self._writes]
            self._bound = update, OverlapCheck(update.tensors, 0, written)
        update, check = self._bound
        update.load()
        tensors = [*given, *update.tensors]
        addresses = list(map(self.launcher.address_of, tensors))
        check(addresses[len(given) :])
        counts = tuple(len(grads[member][0]) for member in self._symbols)
        results = self.launcher.run(addresses, counts)
        increment_version([tensors[position] for position in self._writes])
        update.commit()
        if self._finishes:
            self._settings.penalty = None if self._updater.penalty is None else results[-1]
        return unflatten_gradients(self._returned, results)

    def _receive(self, member: int, grad: Tensor | RowTensors) -> Gradient:
        name, parameter, *_ = self._settings.members[member]
        shape = tuple(parameter.shape)
        if not isinstance(grad, RowTensors):
            self._inputs.append(Value(Type(shape, from_torch(grad.dtype)), name=f"{name}.grad"))
            return self._inputs[-1]
        count: Size = 0
        if len(grad.ids):
            self._symbols[member] = Symbol(f"rows{member}", len(grad.ids), 1)
            count = self._symbols[member].size
        ids = Value(Type((count,), INT64), name=f"{name}.grad.ids")
        type = Type((count, *shape[1:]), from_torch(grad.values.dtype))
        self._inputs += [ids, Value(type, name=f"{name}.grad")]
        return Rows(ids, self._inputs[-1]).coalesced(shape[0])
