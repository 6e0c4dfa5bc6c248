"""One compiled version of a training step that runs whole, from forward to update."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Value
from opweld.ir.source import current_source
from opweld.pytorch.calls.overlaps import OverlapCheck
from opweld.pytorch.calls.program import Program, Run
from opweld.pytorch.capture.forward import Capture, Output
from opweld.pytorch.layouts import Layout
from opweld.pytorch.private import ACCUMULATE_HOOKS_OF, BACKWARD_HOOKS_OF
from opweld.pytorch.steps.settings import Settings
from opweld.pytorch.steps.updater import Updater
from opweld.training.loss_scaling import scaled_gradients
from opweld.training.step import Gradient, as_gradient, loss_gradients


class StepProgram(Program):
    """The inputs are the capture's, then the updater's. A penalty is the last output."""

    def __init__(self, capture: Capture, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._settings = settings
        super().__init__(capture, settings.options, tensors, ())

    def extend(self, tensors: Sequence[Tensor]) -> None:
        capture = self.capture
        self.updater = updater = Updater(self._settings, self.inputs, self.writes)
        self._trained = trained_inputs(tensors, self._settings)
        for member, position in self._trained.items():
            weight = capture.changes.get(position, capture.inputs[position]).value
            updater.use_input(member, position, weight)
        grads = member_gradients(capture, self._trained, updater.loss_scale)
        updater.apply(updater.finish_gradients(grads))
        if updater.penalty is not None:
            self.outputs.append(Output(Layout(()), updater.penalty))

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        settings, update = self._settings, self.updater.bind()
        parameters = [tensors[position] for position in self._trained.values()]
        extra, has_penalty = update.tensors, self.updater.penalty is not None
        check = OverlapCheck([*tensors, *extra], count, [*self.writes, *self.copied_back])

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            refuse_gradient_hooks(parameters)
            update.load()
            results = self.launch([*tensors, *extra], sizes, check)
            update.commit()
            settings.penalty = results.pop() if has_penalty else None
            return self.write_back(results, tensors)

        return run


def self_contained(versions: Sequence[tuple[Any, list[Tensor]]]) -> list[tuple[Any, list[Tensor]]]:
    """Step programs and their model's tensors, made ready to go on with no optimizer beside them."""
    complete, vector = [], None
    for program, tensors in versions:
        update, alone = program.updater.bind(), copy.copy(program)
        update.load()
        alone.writes = program.writes | program.updater.history_write()
        vector = update.tensors[0] if vector is None else vector
        complete.append((alone, [*tensors, vector, *update.tensors[1:]]))
    return complete


def trained_inputs(tensors: Sequence[Tensor], settings: Settings) -> dict[int, int]:
    """From each member that the forward reads and that takes a gradient, to its input's position."""
    positions = {id(x): position for position, x in enumerate(tensors) if x.requires_grad}
    members = enumerate(id(member.tensor) for member in settings.members)
    return {member: positions[key] for member, key in members if key in positions}


def member_gradients(
    capture: Capture, trained: Mapping[int, int], loss_scale: Value | None
) -> dict[int, Gradient]:
    """The gradient of each member that the loss depends on, times any loss scale."""
    loss, inputs = find_loss(capture), [capture.inputs[position] for position in trained.values()]
    weights = [x.stored for x in inputs]
    if loss_scale is None:
        grads = loss_gradients(loss, weights)
    else:
        grads = scaled_gradients(loss, weights, loss_scale)
    found = zip(trained, inputs, grads, strict=True)
    reached = {at: as_gradient(x.layout.load(grad)) for at, x, grad in found if grad is not None}
    if not reached:
        message = "the loss needs to depend on a parameter of the optimizer, and it does not"
        raise InvalidArgument(message, current_source())
    return reached


def refuse_gradient_hooks(parameters: Sequence[Tensor]) -> None:
    if any(map(BACKWARD_HOOKS_OF, parameters)) or any(map(ACCUMULATE_HOOKS_OF, parameters)):
        message = "a parameter's gradient hook cannot run in a fused step"
        raise Unsupported(f"{message}; use opweld.compile", current_source())


def find_loss(capture: Capture) -> Value:
    """What `identity_loss` marks, else the only output, else its `loss`, else its last element."""
    loss = capture.result if capture.marked_loss is None else capture.marked_loss
    while not isinstance(loss, Tensor):
        if isinstance(loss, Mapping) and "loss" in loss:
            loss = loss["loss"]
        elif hasattr(loss, "loss"):
            loss = loss.loss
        elif isinstance(loss, Mapping | list | tuple) and loss:
            loss = list(loss.values() if isinstance(loss, Mapping) else loss)[-1]
        else:
            break
    value = capture.value_of(loss) if isinstance(loss, Tensor) else None
    marked = capture.marked_loss is not None
    if value is not None and value.dtype in FLOATS and (marked or set(value.shape) <= {1}):
        return value
    raise InvalidArgument(
        f"training_model needs a floating scalar as the loss, got "
        f"{type(loss).__name__ if value is None else value.type}; "
        "pass loss_fn, or mark the loss with opweld.identity_loss",
        current_source(),
    )
