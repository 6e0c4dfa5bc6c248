"""The part of a step that follows the gradients: its graph, and the tensors that it runs on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.dtypes import FLOAT64
from opweld.ir.graph import Type, Value, reject
from opweld.ir.source import current_source
from opweld.ops.primitives.pointwise import cast, where
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import narrow, reshape
from opweld.pytorch.dtypes import from_torch
from opweld.pytorch.layouts import Layout, layout_of
from opweld.pytorch.private import tensor_guard
from opweld.pytorch.steps.optimizers import new_state, stored_state
from opweld.pytorch.steps.settings import LOSS_SCALE, STEP_COUNT, Settings
from opweld.training import loss_scaling
from opweld.training.regularizers.base import strengths_of, with_strengths
from opweld.training.step import Gradient, Parameter, regularize, scaled, values_of

# Where an input comes from: a member's position or None, and a name.
Origin = tuple[int | None, str]
_WEIGHT, _NUMBERS = "", "hyperparameters"


class StateMoved(Exception):
    """A tensor of the optimizer's state was given another shape or dtype. Nothing has run."""


class Updater:
    """Adds to a graph's `inputs`, and to `writes`, the new value for the input at a position.

    Parameters go by their positions among the settings' members. One input is a vector with the
    settings' values, then the history of each member.
    """

    def __init__(self, settings: Settings, inputs: list[Value], writes: dict[int, Value]) -> None:
        self._settings, self._inputs, self._writes = settings, inputs, writes
        self._origins: list[Origin] = []
        # For each tensor that may be written: its input's position, its layout and its value.
        self._places: dict[Origin, tuple[int, Layout, Value]] = {}
        self._applies: Value | None = None
        self.penalty: Value | None = None

        length = len(settings.values) + len(settings.members)
        vector = self._add((None, _NUMBERS), Layout((0,)), Type((length,), FLOAT64))
        entries = (reshape(narrow(vector, 0, i, 1), ()) for i in range(length))
        self._given = [{x: next(entries) for x in rule.hyperparameters} for rule in settings.rules]
        self._regularizers = [
            with_strengths(x, {name: next(entries) for name in strengths_of(x)})
            for x in settings.regularizers
        ]
        self._histories = list(entries)
        self._steps_taken = self._counter(STEP_COUNT) if settings.regularizers else None
        self.loss_scale = self._counter(LOSS_SCALE) if settings.scales_loss else None

    def use_input(self, member: int, position: int, weight: Value) -> None:
        """Says that a parameter is an input already, and has the value `weight` by now."""
        name, tensor, *_ = self._settings.members[member]
        self._places[member, _WEIGHT] = position, _writable_layout(name, tensor), weight

    def finish_gradients(
        self, grads: Mapping[int, Gradient], divisor: int = 1
    ) -> dict[int, Gradient]:
        """Divides by the loss scale and `divisor`, adds the penalties' gradients, and clips."""
        if (scale := self.loss_scale) is not None or divisor != 1:
            factor = 1 / (cast(divisor, FLOAT64) if scale is None else scale[0] * divisor)
            grads = {member: scaled(grad, factor) for member, grad in grads.items()}
        if scale is not None:
            self._applies = loss_scaling.all_finite(map(values_of, grads.values()))
            self._write((None, LOSS_SCALE), loss_scaling.next_state(scale, self._applies))
        limit = self._settings.options.max_grad_norm
        finished, self.penalty = regularize(self._parameters(grads), grads, limit)
        return finished

    def apply(self, grads: Mapping[int, Gradient]) -> None:
        """Writes the weights and state that the rules and constraints give."""
        for member, parameter in self._parameters(grads).items():
            names = parameter.rule.state if member in grads else ()
            state = {name: self._state(member, name, parameter) for name in names}
            weight, new_state = parameter.updated(grads.get(member), state, self._applies)
            for name, new in {_WEIGHT: weight, **new_state}.items():
                self._write((member, name), new)
        if (taken := self._steps_taken) is not None:
            counted = taken + 1 if self._applies is None else where(self._applies, taken + 1, taken)
            self._write((None, STEP_COUNT), counted)

    def new_weight(self, member: int) -> Value:
        position, layout, old = self._places[member, _WEIGHT]
        return layout.load(self._writes[position]) if position in self._writes else old

    def history_write(self) -> dict[int, Value]:
        """One more write, for a step that runs without us: it keeps the histories itself."""
        position, _, vector = self._places[None, _NUMBERS]
        counts = iota(vector.shape[0]) >= len(self._settings.values)
        counts = counts if self._applies is None else counts & self._applies
        return {position: where(counts, vector + 1, vector)}

    def bind(self) -> "BoundUpdater":
        return BoundUpdater(self._settings, self._origins)

    def _parameters(self, grads: Mapping[int, Gradient]) -> dict[int, Parameter]:
        """Those with a gradient, and those that only a regularizer trains."""
        found = {}
        for at, (name, tensor, group, chosen) in enumerate(self._settings.members):
            if at in grads or (chosen and tensor.requires_grad and not is_lazy(tensor)):
                if (at, _WEIGHT) not in self._places:
                    self._add_tensor((at, _WEIGHT), tensor)
                found[at] = Parameter(
                    name,
                    self._places[at, _WEIGHT][2],
                    self._settings.rules[group],
                    {**self._given[group], "history": self._histories[at]},
                    [self._regularizers[position] for position in chosen],
                    1 if self._steps_taken is None else self._steps_taken + 1,
                )
        return found

    def _state(self, member: int, name: str, parameter: Parameter) -> Value:
        like = self._settings.state_like(self._settings.members[member], name)
        shape = parameter.rule.state_shape(name, parameter.weight.shape)
        if like.shape != shape:
            owner = f"the optimizer's {name} for {parameter.name}"
            reject(owner, f"the shape {shape}", tuple(like.shape))
        return self._add_tensor((member, name), like)

    def _counter(self, name: str) -> Value:
        return self._add_tensor((None, name), self._settings.counter(name))

    def _add_tensor(self, origin: Origin, like: Tensor) -> Value:
        layout = _writable_layout(_name_of(origin, self._settings), like)
        return self._add(origin, layout, Type(tuple(like.shape), from_torch(like.dtype)))

    def _add(self, origin: Origin, layout: Layout, type: Type) -> Value:
        stored, value = layout.receive(type, _name_of(origin, self._settings))
        self._places[origin] = len(self._inputs), layout, value
        self._inputs.append(stored)
        self._origins.append(origin)
        return value

    def _write(self, origin: Origin, new: Value) -> None:
        position, layout, old = self._places[origin]
        if new is not old:
            self._writes[position] = layout.store(new)


class BoundUpdater:
    """`tensors` are the inputs that an `Updater` added, starting with the vector.

    A run stands between `load` and `commit`.
    """

    def __init__(self, settings: Settings, origins: Sequence[Origin]) -> None:
        self._settings = settings
        self._first_history = len(settings.values)
        self._vector = torch.ones(
            self._first_history + len(settings.members), dtype=torch.float64, device="cpu"
        )
        self._numbers = self._vector.numpy()
        self._values: Any = self._numbers.data[: self._first_history]
        self._missing: list[tuple[Tensor, str, Tensor]] = []
        self.tensors = [self._find(*origin) for origin in origins]
        holders: dict[int, Origin] = {}
        for origin, tensor in zip(origins, self.tensors, strict=True):
            if (first := holders.setdefault(id(tensor), origin)) != origin:
                both = " and ".join(_name_of(x, settings) for x in (first, origin))
                reject("the optimizer's state", "a tensor for each entry", f"one for {both}")
        self._fit = tensor_guard(self.tensors)
        with_state = {at for at, name in origins if at is not None and name != _WEIGHT}
        self._counted = sorted(with_state) if settings.counts_in_python else []

    def load(self) -> None:
        if not self.fits():
            raise StateMoved
        self.load_numbers()

    def fits(self) -> bool:
        return self._fit(*self.tensors)

    def load_numbers(self) -> None:
        settings = self._settings
        self._values[:] = settings.values
        for at in self._counted:
            state = settings.optimizer.state.get(settings.members[at].tensor, {})
            self._numbers[self._first_history + at] = state.get("step", 0)

    @property
    def has_commits(self) -> bool:
        return bool(self._missing or self._counted)

    def commit(self) -> None:
        """New state reaches the optimizer only once a step has succeeded."""
        if self.has_commits and not self._settings.step_was_skipped():
            state = self._settings.optimizer.state
            for at in self._counted:
                taken = int(self._numbers[self._first_history + at]) + 1
                state[self._settings.members[at].tensor]["step"] = taken
            for parameter, name, tensor in self._missing:
                state[parameter][name] = tensor
            self._missing = []
            self._numbers[self._first_history :] = 1

    def _find(self, at: int | None, name: str) -> Tensor:
        settings = self._settings
        if at is None:
            return self._vector if name == _NUMBERS else settings.counter(name)
        _, parameter, group, _ = settings.members[at]
        if name == _WEIGHT:
            return parameter
        if (tensor := stored_state(settings.optimizer, parameter, name)) is None:
            rule, optimizer = settings.rules[group], settings.optimizer
            tensor = new_state(parameter, name, rule, optimizer.param_groups[group])
            self._missing.append((parameter, name, tensor))
            self._numbers[self._first_history + at] = 0
        if tensor.device != parameter.device and (tensor.ndim or not tensor.is_cpu):
            message = f"the optimizer's {name} needs to be on {parameter.device} with its parameter"
            raise InvalidArgument(f"{message}, got {tensor.device}", current_source())
        return tensor


def _name_of(origin: Origin, settings: Settings) -> str:
    member, name = origin
    return name if member is None else f"{settings.members[member].name}.{name}".rstrip(".")


def _writable_layout(name: str, tensor: Tensor) -> Layout:
    layout = layout_of(tensor)
    if not layout.packed or layout.repeated:
        message = f"a step cannot update {name}, which has gaps or repeats in memory"
        raise Unsupported(f"{message}; call .contiguous() on it", current_source())
    return layout
