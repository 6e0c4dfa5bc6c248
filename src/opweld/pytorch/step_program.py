"""One compiled version of a training step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.dtypes import FLOAT64, FLOATS
from opweld.ir.graph import Type, Value
from opweld.ir.source import current_source
from opweld.ops.pointwise import where
from opweld.ops.views import narrow, reshape
from opweld.options import Options
from opweld.pytorch.capture import Capture
from opweld.pytorch.dtypes import from_torch
from opweld.pytorch.launch import OverlapCheck
from opweld.pytorch.layouts import Layout, layout_of
from opweld.pytorch.optimizers import new_state, stored_state
from opweld.pytorch.private import ACCUMULATE_HOOKS_OF, BACKWARD_HOOKS_OF, tensor_guard
from opweld.pytorch.program import Program, Run
from opweld.training.loss_scaling import ScaledGradients, was_skipped
from opweld.training.step import loss_gradients, update_parameter
from opweld.training.update_rules import UpdateRule


@dataclass
class Settings:
    """An optimizer, with the rule of each group and all their hyperparameters in one list."""

    optimizer: torch.optim.Optimizer
    rules: list[UpdateRule]
    values: list[float]
    loss_scale: Tensor | None = None


class StepProgram(Program):
    """The inputs are the capture's, then the optimizer's state, any loss scale, and one vector.

    The vector holds the hyperparameters, then a flag for each parameter that has no state yet.
    """

    def __init__(
        self, capture: Capture, options: Options, tensors: Sequence[Tensor], settings: Settings
    ) -> None:
        self._settings = settings
        # The position of each trained input, and the names of its state.
        self._trained: list[tuple[int, tuple[str, ...]]] = []
        super().__init__(capture, options, tensors, ())

    def extend(self, tensors: Sequence[Tensor]) -> None:
        capture, settings = self.capture, self._settings
        groups = settings.optimizer.param_groups
        group_of = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
        chosen = [i for i, x in enumerate(tensors) if x.requires_grad and id(x) in group_of]
        loss, weights = _find_loss(capture), [capture.inputs[i].stored for i in chosen]
        scaled = None if settings.loss_scale is None else ScaledGradients(loss, weights)
        grads = scaled.gradients if scaled else loss_gradients(loss, weights)
        self._applies = scaled.finite if scaled else None
        reached = [(i, grad) for i, grad in zip(chosen, grads, strict=True) if grad is not None]
        if not reached:
            message = "the loss needs to depend on a parameter of the optimizer, and it does not"
            raise InvalidArgument(message, current_source())

        self._length = len(settings.values) + len(reached)
        vector = Value(Type((self._length,), FLOAT64), name="hyperparameters")
        entries = (reshape(narrow(vector, 0, i, 1), ()) for i in range(self._length))
        given = [{name: next(entries) for name in rule.hyperparameters} for rule in settings.rules]
        for position, grad in reached:
            group = group_of[id(tensors[position])]
            numbers = {**given[group], "first": next(entries)}
            self._add_update(position, tensors[position], grad, settings.rules[group], numbers)
        if scaled:
            self.writes[len(self.inputs)] = scaled.next_state
            self.inputs.append(scaled.state)
        self.inputs.append(vector)

    def _add_update(
        self,
        position: int,
        parameter: Tensor,
        grad: Value,
        rule: UpdateRule,
        numbers: Mapping[str, Value],
    ) -> None:
        weight = self.capture.inputs[position]
        layout = _writable_layout(parameter, parameter.shape)
        state, places = {}, {}
        for name in rule.state:
            tensor = stored_state(self._settings.optimizer, parameter, name)
            tensor = new_state(parameter, name) if tensor is None else tensor
            shape = () if name == "step" else tuple(parameter.shape)
            places[name] = len(self.inputs), _writable_layout(tensor, shape)
            type = Type(shape, from_torch(tensor.dtype))
            stored, state[name] = places[name][1].receive(type, f"{weight.stored.name}.{name}")
            self.inputs.append(stored)
        current = self.capture.changes.get(position, weight).value
        update = update_parameter(rule, current, layout.load(grad), state, numbers)
        self.writes[position] = layout.store(self._unless_skipped(update.weight, current))
        for name, (place, state_layout) in places.items():
            new = self._unless_skipped(update.state[name], state[name])
            self.writes[place] = state_layout.store(new)
        self._trained.append((position, rule.state))

    def _unless_skipped(self, new: Value, old: Value) -> Value:
        return new if self._applies is None else where(self._applies, new, old)

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        settings = self._settings
        state: list[Any] = []
        missing, first = [], []
        parameters: list[Any] = [tensors[position] for position, _ in self._trained]
        for parameter, (_, names) in zip(parameters, self._trained, strict=True):
            found = {name: stored_state(settings.optimizer, parameter, name) for name in names}
            new = {name: new_state(parameter, name) for name in names if found[name] is None}
            state += (found | new).values()
            first.append(float(bool(new)))
            missing += [(parameter, new)] if new else []
        vector = torch.zeros(self._length, dtype=torch.float64, device="cpu")
        numbers = vector.numpy()
        numbers[len(settings.values) :] = first
        scale = [] if settings.loss_scale is None else [settings.loss_scale]
        extra: list[Any] = [*state, *scale, vector]
        check = OverlapCheck([*tensors, *extra], count, [*self.writes, *self.copied_back])
        state_fits = tensor_guard(extra)
        loaded = None

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            nonlocal loaded
            if any(map(BACKWARD_HOOKS_OF, parameters)) or any(map(ACCUMULATE_HOOKS_OF, parameters)):
                message = "a parameter's gradient hook cannot run in a fused step"
                raise Unsupported(f"{message}; use opweld.compile", current_source())
            if not state_fits(*extra):
                raise StateMoved
            if loaded is not settings.values:
                numbers[: len(settings.values)] = loaded = settings.values
            results = self.launch([*tensors, *extra], sizes, check)
            # New state reaches the optimizer only once a step has succeeded.
            while missing and not any(was_skipped(x.tolist()) for x in scale):
                parameter, new = missing.pop(0)
                settings.optimizer.state[parameter].update(new)
            return self.write_back(results, tensors)

        return run


class StateMoved(Exception):
    """A tensor of the optimizer's state was given another shape or dtype. Nothing has run."""


def _writable_layout(tensor: Tensor, shape: Sequence[int]) -> Layout:
    layout = layout_of(tensor) if isinstance(tensor, Tensor) and tensor.is_cpu else None
    if layout is None or not layout.packed or layout.repeated or tensor.shape != shape:
        raise Unsupported(
            f"a parameter and its optimizer state must be CPU tensors of shape {tuple(shape)} "
            "with no gaps in memory; call .contiguous() on them",
            current_source(),
        )
    return layout


def _find_loss(capture: Capture) -> Value:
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
