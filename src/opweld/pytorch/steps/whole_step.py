"""One compiled version of a training step that runs whole, from forward to update."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from opweld.ir.graph import Value
from opweld.pytorch.calls.runnable import Run, Runnable
from opweld.pytorch.calls.saving import Part
from opweld.pytorch.capture.forward import Capture, Output
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.layouts import Layout
from opweld.pytorch.ranks.gradient_sums import flatten_gradients, unflatten_gradients
from opweld.pytorch.steps.autograd import (
    has_gradient_hooks,
    leads_to_members,
    pass_on,
    seal_gradient_hooks,
)
from opweld.pytorch.steps.losses import require_gradients
from opweld.pytorch.steps.settings import Settings
from opweld.pytorch.steps.updater import BoundUpdater, Updater
from opweld.training.loss_scaling import scaled_gradients
from opweld.training.step import Gradient, as_gradient, loss_gradients


class NeedsParts(Exception):
    """Python has work to do between the gradients and the update, so a step cannot be one runnable.

    Nothing has run.
    """


class StepRunnable(Runnable):
    """The inputs are the capture's, then the updater's. The last outputs are the gradients of
    tensors outside the optimizer, and a penalty."""

    def __init__(self, capture: Capture, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._settings = settings
        self._update: BoundUpdater
        super().__init__(capture, settings.options, tensors, ())

    def extend(self, tensors: Sequence[Tensor]) -> None:
        capture = self.capture
        self.updater = updater = Updater(self._settings, self.inputs, self.writes)
        self._trained = trained_inputs(tensors, self._settings)
        for member, position in self._trained.items():
            weight = capture.changes.get(position, capture.inputs[position]).value
            updater.use_input(member, position, weight)
        if not set(capture.rebound).isdisjoint(self._trained.values()):
            raise NeedsParts
        self._outside = outside_inputs(capture, self._trained)
        grads = gradients_of(capture, [*self._trained.values(), *self._outside], updater.loss_scale)
        own = {member: grads[at] for member, at in self._trained.items() if at in grads}
        require_gradients(own)
        updater.apply(updater.finish_gradients(own))
        self._passed_on = {at: grads[at] for at in self._outside if at in grads}
        self.has_effects |= bool(self._passed_on)
        self._first_added = len(self.outputs)
        self.outputs += as_outputs(self._passed_on)
        if updater.penalty is not None:
            self.outputs.append(Output(Layout(()), updater.penalty))

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        settings = self._settings
        # Batches of new sizes come here at every step.
        if self.generation != settings.epoch:
            self._update, self.generation = self.updater.bind(), settings.epoch
        update = self._update
        parameters = [tensors[position] for position in self._trained.values()]
        extra = update.tensors
        check = self.overlap_check([*tensors, *extra], count, [*self.writes, *self.copied_back])

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            if has_gradient_hooks(parameters):
                raise NeedsParts
            if self._outside and any(
                leads_to_members(tensors[at], settings) for at in self._outside
            ):
                raise NeedsParts
            update.load()
            scale = 1 / settings.loss_scale() if self._passed_on else 1.0
            results = self.launch([*tensors, *extra], sizes, check)
            self.conclude(results)
            if self._passed_on:
                grads = unflatten_gradients(self._passed_on, results[self._first_added :])
                pass_on([(tensors[at], grad) for at, grad in grads.items()], scale)
            return self.write_back(results, tensors)

        return run

    def seal(self, seal: Seal, tensors: list[Tensor]) -> list[Tensor] | None:
        parameters = [tensors[position] for position in self._trained.values()]
        seal_gradient_hooks(seal, parameters)
        is_steady = not (self._outside or has_gradient_hooks(parameters)) and self._update.fits()
        return self._update.tensors if is_steady and super().seal(seal, tensors) == [] else None

    def begin(self) -> bool:
        self._update.load_numbers()
        return True

    def concludes(self) -> bool:
        return self._update.has_commits or self.updater.penalty is not None

    def conclude(self, results: list[Tensor]) -> None:
        self._update.commit()
        self._settings.penalty = None if self.updater.penalty is None else results.pop()


def self_contained(parts: Sequence[Part]) -> list[Part]:
    """Step runnables and their model's tensors, made ready to go on with no optimizer beside them."""
    complete, vector = [], None
    for part in parts:
        runnable: Any = part.runnable
        update, alone = runnable.updater.bind(), copy.copy(runnable)
        update.load()
        alone.writes = runnable.writes | runnable.updater.history_write()
        vector = update.tensors[0] if vector is None else vector
        tensors = [*part.tensors, vector, *update.tensors[1:]]
        complete.append(replace(part, runnable=alone, tensors=tensors))
    return complete


def trained_inputs(tensors: Sequence[Tensor], settings: Settings) -> dict[int, int]:
    """From each member that the forward reads and that takes a gradient, to its input's position."""
    positions = {id(x): position for position, x in enumerate(tensors) if x.requires_grad}
    members = enumerate(id(member.tensor) for member in settings.members)
    return {member: positions[key] for member, key in members if key in positions}


def gradients_of(
    capture: Capture, positions: Sequence[int], loss_scale: Value | None
) -> dict[int, Gradient]:
    """The gradient of each of these inputs that the loss depends on, times any loss scale."""
    loss, inputs = loss_of(capture), [capture.inputs[position] for position in positions]
    weights = [x.stored for x in inputs]
    if loss_scale is None:
        grads = loss_gradients(loss, weights)
    else:
        grads = scaled_gradients(loss, weights, loss_scale)
    found = zip(positions, inputs, grads, strict=True)
    return {at: as_gradient(x.layout.load(grad)) for at, x, grad in found if grad is not None}


def loss_of(capture: Capture) -> Value:
    assert capture.loss is not None, "a step's trace picks its loss"
    return capture.loss


def outside_inputs(capture: Capture, trained: Mapping[int, int]) -> list[int]:
    """The positions of the inputs that take a gradient, and are not among the `trained`."""
    own = set(trained.values())
    return [at for at, x in enumerate(capture.inputs) if x.requires_grad and at not in own]


def as_outputs(grads: Mapping[int, Gradient]) -> list[Output]:
    return [Output(Layout(tuple(range(x.ndim))), x) for x in flatten_gradients(grads)]
