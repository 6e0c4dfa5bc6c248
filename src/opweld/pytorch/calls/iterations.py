"""Runs the micro-batches of `device_iterations` with no Python between them, where none is needed.

They differ only in their addresses, so one guard stands for all. Whatever is out of the ordinary,
such as a first call or a check that fails, goes the way of a single call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.backends.contract import Allocate
from opweld.backends.cpu.addresses import view
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.series import Series
from opweld.errors import Error
from opweld.ir.dtypes import INT64, DType
from opweld.pytorch import private
from opweld.pytorch.calls.compiled import CompiledModel
from opweld.pytorch.calls.micro_batches import MicroBatches, join_results
from opweld.pytorch.calls.runnable import RunFailed
from opweld.pytorch.calls.versions import Binding, Found
from opweld.pytorch.capture.recording import torch_settings
from opweld.pytorch.guards.watcher import current_watcher
from opweld.pytorch.layouts import byte_span
from opweld.pytorch.rebuilding import rebuild
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.driver import Driver, runs_replaced_by


class Rounds:
    """Micro-batches in a row, from the one whose tensors a guard has `found`.

    `wholes` has, by the id of each part in it, the tensor that it is from. Each output of all
    rounds is one stack, and a round's result is made only if it is asked for.
    """

    def __init__(
        self, binding: Binding, found: Found, wholes: Mapping[int, Tensor], count: int
    ) -> None:
        self._binding, self._tensors = binding, binding.given(found[0])
        self._stacks = list[Tensor]()
        # An id stands for its part only while that lives.
        self._wholes = {id(x): wholes[id(x)] for x in (*found[0], *found[3]) if id(x) in wholes}
        self._found = found
        self._parts = parts = {at: x for at, x in enumerate(self._tensors) if id(x) in wholes}
        self._steps = {at: len(x) * x.stride(0) * x.element_size() for at, x in parts.items()}
        self._series = Series(count, self._steps)

    def __len__(self) -> int:
        return self._series.finished

    def run(self) -> None:
        """Stops before a round in which a check fails."""
        try:
            with runs_replaced_by(self._launch):
                self._binding.run(self._tensors)
        except RunFailed as failure:
            if not isinstance(failure.error, Error | _Unfit):
                raise failure.error from None

    def result(self, number: int) -> Any:
        return self._finish(number, [x[number].clone() for x in self._stacks])

    def joined(self) -> Any:
        """What `join_results` makes of all results."""
        outputs = [x[len(self) - 1] for x in self._stacks]
        last = self._finish(len(self) - 1, outputs)
        stacks = {id(x): stack[: len(self)] for x, stack in zip(outputs, self._stacks, strict=True)}
        survey = Survey(last, data=True)
        if survey.sparse or any(id(x) not in stacks for x in survey.tensors):
            return join_results(list(map(self.result, range(len(self)))))
        parts = {key: x.flatten(0, 1) if x.ndim > 1 else x for key, x in stacks.items()}
        return rebuild(last, {id(x): x for x in survey.opaque} | parts)

    def _finish(self, number: int, outputs: Sequence[Tensor]) -> Any:
        def moved(x: Any) -> Any:
            if (whole := self._wholes.get(id(x))) is None:
                return x
            return whole.narrow(0, len(whole) - (self._series.count - number) * len(x), len(x))

        tensors, objects = (list(map(moved, some)) for some in (self._tensors, self._found[3]))
        return self._binding.runnable.capture.finish(outputs, tensors, objects)

    def _launch(
        self,
        driver: Driver,
        addresses: Sequence[int],
        sizes: tuple[int, ...],
        allocate: Allocate | None,
    ) -> list[Any]:
        """Takes the place of one run, and gives the outputs of the last that succeeds."""
        series, addresses = self._series, list(addresses)
        assert allocate and isinstance(driver.executable, CpuExecutable)
        self._require_apart(driver, addresses)
        if self._binding.runnable.random:
            seeds = torch.empty(series.count, dtype=torch.int64, device="cpu")
            seeds[0] = int(view(addresses[-1], (), INT64))
            seeds[1:].random_()
            addresses[-1], self._steps[len(addresses) - 1] = seeds.data_ptr(), seeds.element_size()
        stacks: dict[int, Tensor] = {}

        def allocate_stack(at: int, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
            one, _ = allocate(at, shape, dtype)
            form = (series.count, *one.shape), (one.numel(), *one.stride())
            stacks[at], series.result_steps[at] = one.new_empty_strided(*form), one.nbytes
            return stacks[at], stacks[at].data_ptr()

        try:
            driver.executable.run(addresses, sizes, allocate_stack, series=series)
        except Error:
            if not series.finished:
                raise
        self._stacks = [stacks[at] for at in sorted(stacks)]
        return [x[series.finished - 1] for x in self._stacks]

    def _require_apart(self, driver: Driver, addresses: Sequence[int]) -> None:
        """Only the first micro-batch has been checked against the memory that a run writes."""
        written = [addresses[at] for at in driver.job.updates.values()]
        for at, part in self._parts.items():
            whole = self._wholes[id(part)]
            rest = range(addresses[at], whole.data_ptr() + byte_span(whole))
            if at in driver.job.constants or any(map(rest.__contains__, written)):
                raise _Unfit


class _Unfit(Exception):
    """The micro-batches must run one by one. Nothing has run."""


class Results:
    """Those of a call's micro-batches, in order."""

    def __init__(self) -> None:
        self.count, self._parts = 0, list[Any]()

    def add(self, result: Any) -> None:
        self._parts.append(result)
        self.count += len(result) if isinstance(result, Rounds) else 1

    def each(self) -> list[Any]:
        lists = (
            map(x.result, range(len(x))) if isinstance(x, Rounds) else [x] for x in self._parts
        )
        return [result for some in lists for result in some]

    def last(self) -> Any:
        return x.result(len(x) - 1) if isinstance(x := self._parts[-1], Rounds) else x

    def joined(self) -> Any:
        parts = [x.joined() if isinstance(x, Rounds) else x for x in self._parts]
        return parts[0] if len(parts) == 1 < self.count else join_results(parts)


class IteratingModel(CompiledModel):
    # The binding that last ran a micro-batch to its end. What a first run sets up is then in place.
    _proven: Binding | None = None

    def _iterate(self, call: Call, run_one: Callable[[Call], Any]) -> Results:
        batches, results = MicroBatches(call, self._options.device_iterations), Results()
        has_tried = False
        while results.count < batches.count:
            # Rounds that stopped short, as at a branch on values, are likely to do so again.
            rounds = None if has_tried else self._find_rounds(batches, results.count)
            if rounds is None:
                self._proven = None
                results.add(run_one(batches.part(results.count)))
                self._proven = self._latest
                continue
            has_tried = True
            self._run_rounds(rounds)
            self._history.calls += len(rounds)
            if len(rounds):
                results.add(rounds)
        return results

    def _may_repeat(self) -> bool:
        """Whether this kind of model leaves nothing to Python between two micro-batches."""
        return True

    def _run_rounds(self, rounds: Rounds) -> None:
        rounds.run()

    def _find_rounds(self, batches: MicroBatches, first: int) -> Rounds | None:
        if batches.count - first < 2 or batches.has_own_parsers or not self._may_repeat():
            return None
        binding, mode = self._last, (self._differentiates(), *torch_settings())
        if binding is None or binding is not self._proven or binding.version.mode != mode:
            return None
        is_watched = current_watcher.get() or private.onlooker() or private.profiler_is_on()
        if is_watched or not _is_all_native(binding):
            return None
        call, wholes = batches.cut(first)
        found = binding.version.fetch(self._function, *call)
        if not found or not binding.takes(found[0], found[1]):
            return None
        # An argument that comes back as it is, with parts inside, exists once for each micro-batch.
        holders = [x for x in found[3] if not isinstance(x, Tensor)]
        if holders and any(id(x) in wholes for x in Survey(holders, data=True).tensors):
            return None
        self._latest = binding
        return Rounds(binding, found, wholes, batches.count - first)


def _is_all_native(binding: Binding) -> bool:
    runnable = binding.runnable
    code, is_plain = runnable.launcher.driver.executable, not runnable.capture.at_storage_start
    has_python = runnable.has_effects or runnable.copied_in or binding.version.draws
    return is_plain and not has_python and isinstance(code, CpuExecutable) and code.is_one_phase
