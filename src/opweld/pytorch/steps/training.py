"""`training_model`: forward, backward, regularizers and optimizer in one call."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opweld.errors import InvalidArgument, Unsupported
from opweld.options import Options
from opweld.pytorch import private
from opweld.pytorch.calls.compiled import CompiledModel, Versions
from opweld.pytorch.calls.micro_batches import split_call
from opweld.pytorch.calls.program import Program
from opweld.pytorch.calls.saving import refuse
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.ranks.group import find_ranks
from opweld.pytorch.ranks.modules import traceable
from opweld.pytorch.steps.program import StepProgram, self_contained
from opweld.pytorch.steps.settings import LOSS_SCALE, Settings
from opweld.pytorch.steps.split_programs import GradientProgram
from opweld.pytorch.steps.split_step import SplitStep
from opweld.pytorch.steps.updater import StateMoved
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.interrupts import uninterrupted
from opweld.runtime.report import Report, join_reports


class TrainingModel(CompiledModel):
    """One call is one step of `optimizer`, or `device_iterations` of them.

    A step is one compiled program. With accumulation, several ranks or an optimizer that is not
    fused, it is a `SplitStep`.
    """

    # Whether gradients are averaged over micro-batches and ranks, or else summed.
    _averages = True

    def __init__(
        self,
        model: Callable[..., Any],
        optimizer: torch.optim.Optimizer | None,
        loss_fn: Callable[..., Tensor] | None,
        options: Options | None,
        regularizers: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, options)
        options = self._options
        if options.freeze:
            raise InvalidArgument(
                "Options.freeze needs inference_model: frozen weights cannot train"
            )
        if loss_fn is not None:
            self._function, self._takes_target = _with_loss(model, loss_fn), True
        survey = Survey(self._function)
        parameters = [x for x in survey.tensors if isinstance(x, nn.Parameter)]
        self._ranks = ranks = find_ranks(survey.modules)
        with self._together():
            if optimizer is None:
                if not parameters:
                    raise InvalidArgument("training_model needs a model with parameters, got none")
                optimizer = torch.optim.SGD(parameters, lr=0.01)
            self.optimizer = optimizer
            self._settings = settings = Settings(model, optimizer, regularizers, options)
            is_whole = settings.is_fused and options.gradient_accumulation == 1 and not ranks
            self._split = None if is_whole else SplitStep(settings, ranks)
            if ranks:
                ranks.start_equal([*parameters, *(member.tensor for member in settings.members)])
        self._is_plain = is_whole and options.device_iterations == 1

    @property
    def loss_scale(self) -> float:
        """What the next step multiplies the loss by. It is 1 unless the precision is float16."""
        self._read_settings()
        return self._settings.counter(LOSS_SCALE)[0].item() if self._settings.scales_loss else 1.0

    @property
    def penalty(self) -> Tensor:
        """The total penalty of the last update, on the weights before it."""
        penalty = self._settings.penalty
        return torch.zeros(()) if penalty is None else penalty

    def report(self) -> Report:
        if self._split is None:
            return super().report()
        parts = super().report(), *self._split.reports()
        return join_reports(parts, self._compilations + self._split.compilations)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if marked_losses.get() is not None:
            raise Unsupported("a training step cannot be called inside compiled code")
        if self._is_plain:
            with self._lock:
                return self._update(((args, kwargs),))[0]
        return self._run_all(args, kwargs)[-1]

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return self._ranks.together() if self._ranks else contextlib.nullcontext()

    def _run_all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Makes all the updates of a call, and gives the result of every micro-batch."""
        size = self._options.gradient_accumulation
        with self._lock, self._together():
            calls = split_call((args, kwargs), self._options.device_iterations * size)
            updates = [self._update(calls[at : at + size]) for at in range(0, len(calls), size)]
        return [result for results in updates for result in results]

    def _update(self, calls: Sequence[Call]) -> list[Any]:
        optimizer: Any = self._settings.optimizer
        # An optimizer that is not fused calls its hooks itself.
        before, after = private.step_hooks(optimizer) if self._settings.is_fused else ((), ())
        for hook in before:
            hook(optimizer, (optimizer,), {})
        self._read_settings()
        try:
            results = self._attempt(calls)
        except StateMoved:
            self._watch = None
            results = self._attempt(calls)
        private.note_step(optimizer)
        for hook in after:
            hook(optimizer, (optimizer,), {})
        return results

    def _attempt(self, calls: Sequence[Call]) -> list[Any]:
        if self._split is None and not self._settings.counts_in_python:
            return [self._run(*calls[0])]
        # A part of these steps is Python's.
        with uninterrupted():
            if self._split is None:
                return [self._run(*calls[0])]
            return self._split.update(self._run, calls, self._averages)

    def _read_settings(self) -> None:
        if self._settings.read():
            self._watch = None

    def _refresh(self, *also_watched: Any) -> None:
        super()._refresh(*self._settings.state_containers())
        key = self._settings.key({id(tensor): i for i, tensor in enumerate(self._state.tensors)})
        self._state_key, self._settings_key = (self._state_key, key), key
        if self._split:
            self._split.refresh(key)

    def _differentiates(self) -> bool:
        return True

    def _capture(self, *request: Any) -> Capture:
        with traceable(self._state.modules, self._ranks):
            return super()._capture(*request)

    def _build(self, capture: Capture, tensors: list[Tensor], count: int) -> Program:
        trained = {id(member.tensor) for member in self._settings.members}
        if any(x.requires_grad and id(x) in trained for x in tensors[:count]):
            raise Unsupported("a trained parameter cannot be an argument; keep it in the model")
        if self._split is None:
            return StepProgram(capture, tensors, self._settings)
        return GradientProgram(capture, tensors, self._settings, self._split.sums)

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One update, with no hooks, and without the `step` of an optimizer that is not fused."""
        count = self._options.device_iterations * self._options.gradient_accumulation
        with self._lock, self._together():
            calls = split_call((args, kwargs), count)[: self._options.gradient_accumulation]
            self._read_settings()
            with self._settings.rehearsal():
                return self._attempt(calls)[-1]

    def _has_parts(self) -> bool:
        return self._split is not None

    def _prepare_to_save(self, versions: Versions, state_key: Any) -> tuple[str, Versions]:
        if not self._is_plain:
            refuse("it uses micro-batches, several ranks or an optimizer that is not fused")
        self._read_settings()
        self._refresh()
        if self._settings_key != state_key[-1]:
            refuse("its optimizer or regularizers have changed since its last call; call it again")
        return "training", self_contained(versions)


def _with_loss(model: Callable[..., Any], loss_fn: Callable[..., Tensor]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        if not args:
            raise InvalidArgument("a step with loss_fn needs the target as its last argument")
        output = model(*args[:-1], **kwargs)
        return output, loss_fn(output, args[-1])

    return forward


def training_model(
    model: Callable[..., Any],
    optimizer: torch.optim.Optimizer | None = None,
    *,
    loss_fn: Callable[..., Tensor] | None = None,
    regularizers: Mapping[str, Any] | None = None,
    options: Options | None = None,
) -> TrainingModel:
    """Compiles a whole training step. A call returns what `model` does, and updates its weights.

    The default optimizer is SGD at 0.01. With `loss_fn`, the last argument of a call is the
    target, and the call returns `(output, loss)`. `regularizers` maps glob patterns on the names
    of parameters to a regularizer or a list of them. In an initialised process group, every rank
    must call this, and they then train together.
    """
    return TrainingModel(model, optimizer, loss_fn, options, regularizers)
