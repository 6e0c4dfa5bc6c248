"""An update in parts: for accumulation, for several ranks, or for an optimizer that is not fused."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir.source import current_source
from opweld.pytorch.ranks.gradient_sums import Gradients, GradientSums, RowTensors
from opweld.pytorch.ranks.group import Ranks
from opweld.pytorch.steps.optimizers import needs_closure
from opweld.pytorch.steps.settings import Settings
from opweld.pytorch.steps.split_programs import UpdateProgram, Work, gradient_kinds
from opweld.pytorch.survey import Call
from opweld.runtime.interrupts import uninterrupted
from opweld.runtime.report import Fallback, Report

MAX_PROGRAMS = 64


class SplitStep:
    """Gradient programs add to `sums`. `update` runs them, and then does the rest."""

    def __init__(self, settings: Settings, ranks: Ranks | None) -> None:
        self._settings, self._ranks = settings, ranks
        self._source = current_source()
        self._needs_closure = needs_closure(settings.optimizer)
        name = type(settings.optimizer).__name__
        if not settings.is_fused and settings.options.strict:
            message = f"{name} has no fused form; with Options(strict=False), PyTorch runs its step"
            raise Unsupported(message, self._source)
        if self._needs_closure and settings.scales_loss:
            message = f"{name} cannot skip the steps that overflow in float16; use bfloat16"
            raise Unsupported(message, self._source)
        self.sums = GradientSums()
        self.compilations = 0
        self._key: Hashable = None
        self._programs: dict[Hashable, UpdateProgram] = {}
        self._latest: dict[Work, UpdateProgram] = {}

    def refresh(self, key: Hashable) -> None:
        """Takes note that tensors may have been replaced. `key` is the settings' own."""
        self._key = key
        for program in self._programs.values():
            program.unbind()

    def reports(self) -> list[Report]:
        found = [program.launcher.executable.report() for program in self._latest.values()]
        fallback = Fallback(f"{type(self._settings.optimizer).__name__}.step", self._source)
        return found if self._settings.is_fused else [*found, Report(fallbacks=(fallback,))]

    def update(self, run: Callable[..., Any], calls: Sequence[Call], averages: bool) -> list[Any]:
        """One update, from the gradients of `run(args, kwargs)` for each call. Gives their results.

        If it raises, the buffers that those runs changed are as they were.
        """
        ranks, sums, settings = self._ranks, self.sums, self._settings
        divisor = len(calls) * (ranks.size if ranks else 1) if averages else 1

        def evaluate() -> tuple[list[Any], Gradients]:
            sums.restart()
            results = [run(*call) for call in calls]
            grads = sums.totals()
            if ranks:
                weights = [member.tensor for member in settings.members]
                alike = settings.rules, settings.values, settings.options.max_grad_norm, divisor
                grads = ranks.combine(grads, weights, alike, sums.overwritten, sums.remember)
            return results, grads

        try:
            results, grads = evaluate()
            if settings.is_fused:
                self._run(Work.FINISH | Work.APPLY, grads, divisor)
            else:
                self._step_in_pytorch(grads, lambda: evaluate()[1], divisor)
            return results
        except BaseException:
            sums.undo()
            raise
        finally:
            sums.clear()

    def _step_in_pytorch(
        self, first: Gradients, again: Callable[[], Gradients], divisor: int
    ) -> None:
        settings, grads = self._settings, self._run(Work.FINISH, first, divisor)
        if settings.step_was_skipped():
            return
        penalty, is_fresh = settings.penalty, True

        def closure() -> Tensor:
            nonlocal is_fresh
            if not is_fresh:
                self._set_gradients(self._run(Work.FINISH, again(), divisor))
            is_fresh, loss = False, torch.as_tensor(self.sums.loss)
            loss = (self._ranks.add_up(loss) if self._ranks else loss) / divisor
            return loss if settings.penalty is None else loss + settings.penalty

        with _gradients_restored([member.tensor for member in settings.members]):
            self._set_gradients(grads)
            settings.optimizer.step(*[closure] * self._needs_closure)  # type: ignore[arg-type]
        settings.penalty = penalty
        self.sums.clear()
        if settings.regularizers:
            self._run(Work.APPLY, grads, 1)

    def _set_gradients(self, grads: Gradients) -> None:
        for member, (_, weight, *_) in enumerate(self._settings.members):
            grad = grads.get(member)
            if isinstance(grad, RowTensors):
                ids, values = grad.ids[None].clone(), grad.values.to(weight.dtype)
                weight.grad = torch.sparse_coo_tensor(
                    ids, values, weight.shape, check_invariants=False, is_coalesced=True
                )
            else:
                weight.grad = None if grad is None else grad.to(weight.dtype)

    def _run(self, work: Work, grads: Gradients, divisor: int) -> Gradients:
        key = self._key, work, gradient_kinds(grads), divisor
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = UpdateProgram(self._settings, grads, work, divisor)
            self.compilations += 1
            for stale in list(self._programs)[:-MAX_PROGRAMS]:
                del self._programs[stale]
        self._latest[work] = program
        with uninterrupted():
            finished = program.run(grads)
            if Work.APPLY in work:
                self.sums.clear()
        return finished


@contextlib.contextmanager
def _gradients_restored(weights: Sequence[Tensor]) -> Iterator[None]:
    before = [weight.grad for weight in weights]
    try:
        yield
    finally:
        for weight, grad in zip(weights, before, strict=True):
            weight.grad = grad
