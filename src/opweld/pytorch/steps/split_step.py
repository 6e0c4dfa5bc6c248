"""An update in parts: for accumulation, for several ranks, or for an optimizer that is not fused."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir.source import current_source
from opweld.process.interrupts import uninterrupted
from opweld.pytorch import private
from opweld.pytorch.ranks.gradient_sums import Gradients, GradientSums
from opweld.pytorch.ranks.group import Ranks
from opweld.pytorch.steps.autograd import as_tensor, gradients_set_aside, member_gradients
from opweld.pytorch.steps.optimizers import needs_closure
from opweld.pytorch.steps.settings import Settings
from opweld.pytorch.steps.split_halves import UpdateRunnable, Work, gradient_kinds
from opweld.pytorch.survey import Call
from opweld.runtime.report import Fallback, Report

MAX_PROGRAMS = 64


class SplitStep:
    """Gradient runnables add to `sums`. `update` runs them, and then does the rest."""

    def __init__(self, settings: Settings, ranks: Ranks | None) -> None:
        self._settings, self._ranks = settings, ranks
        self._source = current_source()
        self.sums = GradientSums()
        self.compilations = 0
        self._key: Hashable = None
        self._runnables: dict[Hashable, UpdateRunnable] = {}
        self._latest: dict[Work, UpdateRunnable] = {}

    def check_optimizer(self) -> None:
        settings, name = self._settings, type(self._settings.optimizer).__name__
        self._needs_closure = not settings.is_fused and needs_closure(settings.optimizer)
        if not settings.is_fused and settings.options.strict:
            message = f"{name} has no fused form; with Options(strict=False), PyTorch runs its step"
            raise Unsupported(message, self._source)
        if self._needs_closure and settings.scales_loss:
            message = f"{name} cannot skip the steps that overflow in float16; use bfloat16"
            raise Unsupported(message, self._source)

    def refresh(self, key: Hashable) -> None:
        """Takes note that tensors may have been replaced. `key` is the settings' own."""
        self.check_optimizer()
        self._key = key
        for runnable in self._runnables.values():
            runnable.unbind()

    def reports(self) -> list[Report]:
        found = [runnable.launcher.driver.report() for runnable in self._latest.values()]
        fallback = Fallback(f"{type(self._settings.optimizer).__name__}.step", self._source)
        return found if self._settings.is_fused else [*found, Report(fallbacks=(fallback,))]

    def update(self, run: Callable[..., Any], calls: Sequence[Call], averages: bool) -> list[Any]:
        """One update, from the gradients of `run(args, kwargs)` for each call. Gives their results.

        If it raises, the buffers that those runs changed are as they were.
        """
        ranks, sums, settings = self._ranks, self.sums, self._settings
        settings.share = 1 / len(calls) if averages else 1.0

        def evaluate() -> tuple[list[Any], Gradients]:
            sums.restart()
            results = [run(*call) for call in calls]
            grads = sums.totals()
            if ranks:
                weights = [member.tensor for member in settings.members]
                terms = len(calls) if averages else None
                alike = settings.rules, settings.values, settings.options.max_grad_norm, terms
                grads = ranks.combine(grads, weights, alike, sums.overwritten, sums.remember)
            return results, grads

        try:
            if ranks:
                ranks.start_update(sums.remember)
            results, grads = evaluate()
            divisor = len(calls) * (ranks.sharers if ranks else 1) if averages else 1
            has_hooks = any(private.step_hooks(settings.optimizer)) and not settings.is_rehearsal
            if settings.is_fused and has_hooks:
                self._step_between_hooks(grads, divisor)
            elif settings.is_fused:
                self._run(Work.FINISH | Work.APPLY, grads, divisor)
            else:
                self._step_in_pytorch(grads, lambda: evaluate()[1], divisor)
            return results
        except BaseException:
            sums.undo()
            raise
        finally:
            sums.clear()

    def _step_between_hooks(self, grads: Gradients, divisor: int) -> None:
        """The hooks see the finished gradients in `.grad`, and may change them."""
        settings, grads = self._settings, self._run(Work.FINISH, grads, divisor)
        if settings.step_was_skipped():
            return
        optimizer = settings.optimizer
        before, after = private.step_hooks(optimizer)
        with gradients_set_aside(settings):
            self._set_gradients(grads)
            for hook in before:
                hook(optimizer, (optimizer,), {})
            if settings.follow():
                self.refresh(settings.key)
            self._run(Work.APPLY, member_gradients(settings), 1)
            private.note_step(optimizer)
            for hook in after:
                hook(optimizer, (optimizer,), {})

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

        with gradients_set_aside(settings):
            self._set_gradients(grads)
            settings.optimizer.step(*[closure] * self._needs_closure)  # type: ignore[arg-type]
        settings.penalty = penalty
        self.sums.clear()
        if settings.regularizers:
            self._run(Work.APPLY, grads, 1)

    def _set_gradients(self, grads: Gradients) -> None:
        for member, (_, weight, *_) in enumerate(self._settings.members):
            grad = grads.get(member)
            weight.grad = None if grad is None else as_tensor(grad, weight, is_coalesced=True)

    def _run(self, work: Work, grads: Gradients, divisor: int) -> Gradients:
        key = self._key, work, gradient_kinds(grads), divisor
        if (runnable := self._runnables.get(key)) is None:
            runnable = self._runnables[key] = UpdateRunnable(self._settings, grads, work, divisor)
            self.compilations += 1
            for stale in list(self._runnables)[:-MAX_PROGRAMS]:
                del self._runnables[stale]
        self._latest[work] = runnable
        with uninterrupted():
            finished = runnable.run(grads)
            if Work.APPLY in work:
                self.sums.clear()
        return finished
