"""`compile`, for code that may be a whole training step.

Each `optimizer.step()` in it is filled in by the same `Updater` as in `training_model`.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.graph import Value
from opweld.options import Options
from opweld.pytorch.calls.models import CompiledLayer
from opweld.pytorch.calls.runnable import Run, Runnable
from opweld.pytorch.calls.saving import Part, refuse
from opweld.pytorch.calls.stand_ins import standing_in
from opweld.pytorch.capture.backward import running_gradients
from opweld.pytorch.capture.forward import Capture, OpenUpdate
from opweld.pytorch.capture.recording import Request
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.guards.trust import watched
from opweld.pytorch.guards.watcher import running_watcher
from opweld.pytorch.steps.optimizers import RULES
from opweld.pytorch.steps.settings import Settings
from opweld.pytorch.steps.updater import StateMoved, Updater
from opweld.pytorch.survey import Survey
from opweld.training.step import as_gradient
from opweld.transforms.rewriting import replay


class UpdatingRunnable(Runnable):
    """The inputs are the capture's, then those of each updater."""

    def __init__(
        self, capture: Capture, options: Options, tensors: list[Tensor], settings: list[Settings]
    ) -> None:
        self._settings = settings
        super().__init__(capture, options, tensors, ())

    def extend(self, tensors: Sequence[Tensor]) -> None:
        self._updaters: list[Updater] = []
        filled: dict[Value, Value] = {}
        state_writes: dict[int, Value] = {}
        for update, settings in zip(self.capture.updates, self._settings, strict=True):
            self._updaters.append(updater := Updater(settings, self.inputs, state_writes))
            filled |= _fill(update, updater, filled)
            for position in update.positions:
                state_writes.pop(position, None)
        values = replay([*(x.value for x in self.outputs), *self.writes.values()], filled)
        self.outputs = [replace(x, value=y) for x, y in zip(self.outputs, values, strict=False)]
        self.writes = (
            dict(zip(self.writes, values[len(self.outputs) :], strict=True)) | state_writes
        )

    def bind(self, tensors: list[Tensor], count: int, sizes: tuple[int, ...]) -> Run:
        # Batches of new sizes come here at every step.
        if (epochs := self._epochs()) != self.generation:
            self._updates, self.generation = [updater.bind() for updater in self._updaters], epochs
        extra = self._added()
        check = self.overlap_check([*tensors, *extra], count, [*self.writes, *self.copied_back])

        def run(tensors: list[Tensor]) -> Sequence[Tensor]:
            if not (epochs == self.generation and self.begin() and self._state_fits()):
                raise StateMoved
            results = self.launch([*tensors, *extra], sizes, check)
            self.conclude(results)
            return self.write_back(results, tensors)

        return run

    def seal(self, seal: Seal, tensors: list[Tensor]) -> list[Tensor] | None:
        return self._added() if self._state_fits() and super().seal(seal, tensors) == [] else None

    def begin(self) -> bool:
        if any(map(Settings.follow, self._settings)) or self._epochs() != self.generation:
            return False
        for update in self._updates:
            update.load_numbers()
        return True

    def concludes(self) -> bool:
        return any(update.has_commits for update in self._updates)

    def conclude(self, results: list[Tensor]) -> None:
        for update in self._updates:
            update.commit()

    def _epochs(self) -> tuple[int, ...]:
        return tuple(settings.epoch for settings in self._settings)

    def _added(self) -> list[Tensor]:
        return [x for update in self._updates for x in update.tensors]

    def _state_fits(self) -> bool:
        return all(update.fits() for update in self._updates)


def _fill(update: OpenUpdate, updater: Updater, earlier: dict[Value, Value]) -> dict[Value, Value]:
    """The value of each of an update's new weights."""
    count, values = len(update.members), replay([*update.weights, *update.grads], earlier)
    for member, position, weight in zip(update.members, update.positions, values, strict=False):
        updater.use_input(member, position, weight)
    grads = dict(zip(update.members, map(as_gradient, values[count:]), strict=True))
    updater.apply(updater.finish_gradients(grads))
    return dict(zip(update.results, map(updater.new_weight, update.members), strict=True))


class CompiledFunction(CompiledLayer):
    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        super().__init__(model, options)
        self._settings: dict[torch.optim.Optimizer, Settings] = {}

    def _request(self, state: Survey) -> Request:
        for settings in self._settings.values():
            settings.refresh()
        request = super()._request(state)
        steps = {inspect.unwrap(kind.step): rule for kind, rule in RULES.items()}
        own = {step: functools.partial(_step, step, rule) for step, rule in steps.items()}
        return replace(request, substitutes={**request.substitutes, **own})

    def _settings_for(self, update: OpenUpdate) -> Settings:
        if update.optimizer not in self._settings:
            made = Settings(self.__wrapped__, update.optimizer, None, Options(), update.rule)
            self._settings[update.optimizer] = made
        (settings := self._settings[update.optimizer]).follow()
        return settings

    def _runnable_key(self, capture: Capture, tensors: list[Tensor]) -> Hashable:
        return tuple(self._settings_for(x).key for x in capture.updates)

    def _build(self, capture: Capture, tensors: list[Tensor]) -> Runnable:
        if not capture.updates:
            return super()._build(capture, tensors)
        if any(x.differentiable for x in capture.outputs):
            raise Unsupported("code that steps an optimizer cannot return a history; detach it")
        if self._options.precision == "float16":
            raise Unsupported("only training_model scales a loss for float16; use it, or bfloat16")
        settings = list(map(self._settings_for, capture.updates))
        return UpdatingRunnable(capture, self._options, tensors, settings)

    def _execute(self, binding: Any, found: Any, is_new: bool) -> Any:
        try:
            return super()._execute(binding, found, is_new)
        except StateMoved:
            for update in binding.version.capture.updates:
                self._settings[update.optimizer].refresh()
            binding.version.bindings.clear()
            self._last = binding = self._binding(binding.version, found)
            return super()._execute(binding, found, True)

    def _prepare_to_save(self, parts: list[Part]) -> tuple[str, list[Part]]:
        if self._settings:
            refuse("it steps an optimizer; save a training_model")
        return super()._prepare_to_save(parts)


@watched
def _step(original: Any, rule: Any, optimizer: Any, closure: Any = None) -> Any:
    """Takes the place of a known optimizer's own `step`, inside its hooks and wrappers."""
    if not _is_as_it_was(optimizer):
        return _as_written(original, optimizer, closure)
    with torch.enable_grad():
        loss = None if closure is None else closure()
    _leave_open(optimizer, rule, [x for group in optimizer.param_groups for x in group["params"]])
    return loss


def _is_as_it_was(optimizer: Any) -> bool:
    """An `Updater` reads the optimizer before the call, and so before the code's own writes."""
    ledger = running_watcher().ledger
    groups = vars(optimizer)["param_groups"]
    written = {id(owner) for owner, _, _ in ledger.journal.assignments()}
    is_written = not written.isdisjoint(map(id, groups)) or ledger.journal.has(groups)
    is_plain = not any(group.get("differentiable") for group in groups)
    is_seen = ledger.place_of(vars(optimizer)["state"]) is not None
    return ledger.place_of(optimizer) is not None and is_plain and not (is_written or is_seen)


def _as_written(original: Any, optimizer: Any, closure: Any) -> Any:
    return running_watcher().calls.call_as_it_is(original, optimizer, closure)


def _leave_open(optimizer: Any, rule: Any, parameters: list[Tensor]) -> None:
    watcher = running_watcher()
    watcher.ledger.pin(optimizer)
    with watcher.switched(False):
        running_gradients.get().step(optimizer, rule, parameters)


def compile(model: Callable[..., Any], *, options: Options | None = None) -> Any:
    """Compiles a module or a function. `.backward()` works through it, or inside it: a function
    with a backward and an optimizer's step becomes one runnable."""
    compiled = CompiledFunction(model, options)
    if options and options.freeze:
        raise InvalidArgument("Options.freeze needs inference_model: frozen weights cannot train")
    return standing_in(compiled)
