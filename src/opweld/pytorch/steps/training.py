"""`training_model`: forward, backward, regularizers and optimizer in one call."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from opweld.errors import InvalidArgument
from opweld.ir.source import current_source
from opweld.options import Options
from opweld.process.interrupts import uninterrupted
from opweld.pytorch import private
from opweld.pytorch.calls.iterations import IteratingModel, Results, Rounds
from opweld.pytorch.calls.micro_batches import split_call
from opweld.pytorch.calls.runnable import Runnable
from opweld.pytorch.calls.saving import Part, refuse
from opweld.pytorch.calls.tiers import Departure
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.capture.recording import Request
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.guards.trust import watched
from opweld.pytorch.guards.watcher import EagerOnly, current_watcher
from opweld.pytorch.ranks.group import find_ranks
from opweld.pytorch.ranks.modules import substitutes
from opweld.pytorch.steps.autograd import add_eager_gradients
from opweld.pytorch.steps.losses import NoLoss, pick_loss
from opweld.pytorch.steps.settings import Settings
from opweld.pytorch.steps.split_halves import GradientRunnable
from opweld.pytorch.steps.split_step import SplitStep
from opweld.pytorch.steps.updater import StateMoved
from opweld.pytorch.steps.whole_step import NeedsParts, StepRunnable, self_contained, trained_inputs
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.report import Report, join_reports

_IN_PARTS = "_always_in_parts", "_in_parts", "_was_in_parts"


class TrainingModel(IteratingModel):
    """One call is one step of `optimizer`, or `device_iterations` of them.

    A step is one compiled runnable. It is a `SplitStep` with accumulation, several ranks, hooks, an
    optimizer that is not fused, or gradients that pass through autograd.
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
            self._settings = settings = Settings(model, optimizer, regularizers, options)
            self._split = SplitStep(settings, ranks)
            self._split.check_optimizer()
            if ranks:
                ranks.start_equal([*parameters, *(member.tensor for member in settings.members)])
        self._has_exchanges = bool(ranks) and any(
            isinstance(x, nn.SyncBatchNorm) for x in survey.modules
        )
        self._always_in_parts = options.gradient_accumulation > 1 or bool(ranks)
        # Whether the update that is running is in parts, and whether the last one was.
        self._in_parts = self._was_in_parts = self._always_in_parts or not settings.is_fused
        self._epoch = 0
        self._is_plain: Callable[[], int] = bool

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._settings.optimizer

    @property
    def loss_scale(self) -> float:
        """What the next step multiplies the loss by. It is 1 unless the precision is float16."""
        self._read_settings()
        return self._settings.loss_scale()

    @property
    def penalty(self) -> Tensor:
        """The total penalty of the last update, on the weights before it."""
        penalty = self._settings.penalty
        return torch.zeros(()) if penalty is None else penalty

    def report(self) -> Report:
        own = super().report()
        parts = own, *(self._split.reports() if self._was_in_parts else ())
        return join_reports(parts, own.compilations + self._split.compilations, own.causes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (watcher := current_watcher.get()) is not None:
            message = "a training step cannot be called inside compiled code"
            watcher.fail(EagerOnly(message, current_source()))
        with self._lock:
            if self._is_plain() and self._settings.groups_hold():
                try:
                    return self._run(args, kwargs)
                except (NeedsParts, StateMoved):
                    pass  # Nothing has run, and `_update` knows what to do.
            if self._options.device_iterations > 1 or self._always_in_parts:
                return self._run_all(args, kwargs).last()
            (result,) = self._update(((args, kwargs),))
            if not self._is_plain():
                self._is_plain = self._seal_plain() if self._shortcuts.current else bool
            return result

    def _seal_plain(self) -> Callable[[], int]:
        """A test that `_update` would do nothing but `_run`, unless the groups have changed."""
        settings, seal = self._settings, Seal()
        if any(vars(self)[name] for name in _IN_PARTS) or settings.counts_in_python:
            return bool
        if settings.epoch != self._epoch or not settings.seal_all_but_groups(seal):
            return bool
        for name in _IN_PARTS:
            seal.entry(vars(self), name)
        seal.result(torch.is_grad_enabled)
        return seal.checker()

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return self._ranks.together() if self._ranks else contextlib.nullcontext()

    def _run_all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results:
        """Makes all the updates of a call, and gives the result of every micro-batch."""
        size, results = self._options.gradient_accumulation, Results()
        with self._lock, self._together():
            if size == 1:
                return self._iterate((args, kwargs), lambda call: self._update([call])[0])
            calls = split_call((args, kwargs), self._options.device_iterations * size)
            for at in range(0, len(calls), size):
                for result in self._update(calls[at : at + size]):
                    results.add(result)
        return results

    def _may_repeat(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        self._read_settings()
        # After a skipped first step, Python has yet to hand the optimizer its state.
        has_python = self._settings.scales_loss or self._settings.counts_in_python
        return not (has_python or self._in_parts or self._has_parts())

    def _run_rounds(self, rounds: Rounds) -> None:
        # Nothing has run then, and a single update knows what to do.
        with contextlib.suppress(NeedsParts, StateMoved):
            rounds.run()
        if len(rounds):
            private.note_step(self._settings.optimizer)

    def _update(self, calls: Sequence[Call]) -> list[Any]:
        if not torch.is_grad_enabled():
            message = "a training step needs gradients, and they are off; use inference_model"
            raise InvalidArgument(message, current_source())
        self._read_settings()
        try:
            results = self._attempt(calls)
        except StateMoved:
            self._refresh()
            results = self._attempt(calls)
        private.note_step(self._settings.optimizer)
        return results

    def _attempt(self, calls: Sequence[Call]) -> list[Any]:
        settings = self._settings
        in_parts = self._always_in_parts or settings.has_hooks or not settings.is_fused
        if in_parts != self._in_parts:
            self._in_parts = in_parts
            self._unbind()
        if in_parts != self._was_in_parts:  # Setting an attribute here takes a microsecond.
            self._was_in_parts = in_parts
        if not in_parts:
            try:
                if not settings.counts_in_python:
                    return [self._run(*calls[0])]
                with uninterrupted():  # A part of this step is Python's.
                    return [self._run(*calls[0])]
            except NeedsParts:
                self._always_in_parts = True
                return self._attempt(calls)
        with uninterrupted():
            return self._split.update(self._run, calls, self._averages)

    def _read_settings(self) -> None:
        if self._settings.follow() or self._settings.epoch != self._epoch:
            self._epoch = self._settings.epoch
            self._split.refresh(self._settings.key)
            self._unbind()

    def _unbind(self) -> None:
        super()._unbind()
        self._is_plain = bool  # It keeps the optimizer's state alive.

    def _refresh(self) -> None:
        """Takes note that the optimizer may hold other tensors than before."""
        self._settings.refresh()
        self._read_settings()

    def _prepare(self, call: Call) -> None:
        self._read_settings()
        super()._prepare(call)

    def _differentiates(self) -> bool:
        return True

    def _request(self, state: Survey) -> Request:
        self._refresh()
        return Request(substitutes=substitutes(state.modules, self._ranks), pick_loss=pick_loss)

    def _runnable_key(self, capture: Capture, tensors: list[Tensor]) -> Hashable:
        trained = trained_inputs(tensors, self._settings)
        return self._in_parts, self._settings.key, tuple(trained.items())

    def _pinned(self, runnable: Runnable, tensors: list[Tensor]) -> Sequence[int]:
        return list(trained_inputs(tensors, self._settings).values())

    def _may_rerun(self) -> bool:
        return not self._has_exchanges  # The other ranks have gone on.

    def _build(self, capture: Capture, tensors: list[Tensor]) -> Runnable:
        if self._in_parts:
            return GradientRunnable(capture, tensors, self._settings, self._split.sums)
        return StepRunnable(capture, tensors, self._settings)

    def _run_lower(self, departure: Departure, call: Call) -> Any:
        if isinstance(departure.error, NoLoss):
            raise departure.error

        def run(*call: Any) -> Any:
            forward = functools.partial(self._forward_lower, departure, call)
            return add_eager_gradients(self._settings, self._split.sums, self._function, forward)

        if self._in_parts:
            return run(*call)
        self._was_in_parts = True
        return self._split.update(run, [call], self._averages)[0]

    def _forward_lower(self, departure: Departure, call: Any) -> Any:
        return super()._run_lower(departure, call)

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One update, with no hooks, and without the `step` of an optimizer that is not fused."""
        count = self._options.device_iterations * self._options.gradient_accumulation
        with self._lock, self._together():
            calls = split_call((args, kwargs), count)[: self._options.gradient_accumulation]
            self._read_settings()
            with self._settings.rehearsal():
                return self._attempt(calls)[-1]

    def _has_parts(self) -> bool:
        has_hooks = any(private.step_hooks(self.optimizer))
        return self._always_in_parts or has_hooks or not self._settings.is_fused

    def _prepare_to_save(self, parts: list[Part]) -> tuple[str, list[Part]]:
        self._read_settings()
        if self._always_in_parts or not self._settings.is_fused:
            refuse(
                "it uses micro-batches, several ranks, autograd or an optimizer that is not fused"
            )
        self._refresh()
        keys: Any = {x: key for part in parts for key, x in part.version.runnables.items()}
        current = [part for part in parts if keys[part.runnable][1] == self._settings.key]
        if all(part.runnable is not self._latest.runnable for part in current):  # type: ignore[union-attr]
            refuse("its optimizer or regularizers have changed since its last call; call it again")
        return "training", self_contained(list(map(self._without_hooks, current)))

    def _without_hooks(self, part: Part) -> Part:
        if isinstance(part.runnable, StepRunnable):
            return part
        capture = part.runnable.capture
        tensors = [*[torch.empty(0)] * capture.count, *part.tensors]
        return replace(part, runnable=StepRunnable(capture, tensors, self._settings))


@watched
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
