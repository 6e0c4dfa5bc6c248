"""The way of a call whose model is as it was: one seal stands for all checks but the arguments'."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from opweld.backends.cpu.executable import CpuExecutable
from opweld.process.interrupts import is_interruption, uninterrupted
from opweld.pytorch.calls.binding import MAX_BINDINGS
from opweld.pytorch.calls.overlaps import OverlapCheck
from opweld.pytorch.calls.profiling import is_rehearsal
from opweld.pytorch.calls.repeating import Repeat
from opweld.pytorch.calls.runnable import end_run
from opweld.pytorch.calls.versions import Binding, Found
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.guards.tensor_seals import seal_tensor
from opweld.pytorch.guards.version_counters import version_raiser
from opweld.pytorch.guards.watcher import current_watcher
from opweld.pytorch.layouts import byte_span
from opweld.pytorch.private import profiler_is_on, tensor_guard, thread_settings
from opweld.pytorch.survey import Call
from opweld.runtime.driver import current_stand_in

# What a shortcut gives for a call that it does not take. Nothing has run then.
MISSED: Any = object()
# A shortcut is made after so many calls in a row. One that then takes fewer than `_WORTH` calls has
# cost more than it saved, so the next has to wait twice as long.
PATIENCE, _WORTH = 4, 32
_MEASURING = profiler_is_on, current_stand_in.get, is_rehearsal.get


class _Sizes(NamedTuple):
    """A test for arguments of some exact sizes, the symbols' values then, and the bytes of each."""

    fit: Callable[..., bool]
    values: tuple[int, ...]
    spans: Iterable[int]
    repeat: Repeat | None


class Shortcut:
    """`fetch` is a guard that leaves out what `seal` covers. The runnable gets the tensors of a call's
    arguments, and then the `lasting` ones."""

    def __init__(
        self,
        binding: Binding,
        seal: Seal,
        fetch: Callable[..., Any],
        arguments: list[Tensor],
        lasting: list[Tensor],
    ) -> None:
        version, runnable, tensors = binding.version, binding.runnable, [*arguments, *lasting]
        self.binding, self.mode, self.calls = binding, version.mode, 0
        self.holds, self.thread_is_alike = seal.checker(), _thread_checker()
        self._fetch, self._runnable, self._lasting = fetch, runnable, lasting
        self._sized = version.sized if runnable.capture.sizes.varying else []
        self._varying = [at for at in self._sized if arguments[at].is_contiguous()]
        self._fits = tensor_guard(arguments, self._varying)
        self._values_for = functools.lru_cache(MAX_BINDINGS)(version.values_for)
        self._sizes: list[int] = []
        # Whether no other version is better for the latest sizes, as far as is known.
        self.is_best = True
        self._address_of, self._listed = runnable.launcher.address_of, runnable.launcher.listed
        addresses = list(map(self._address_of, tensors))
        self._addresses = self._listed(addresses[len(arguments) :])
        self._raise_versions = version_raiser([tensors[at] for at in runnable.writes])
        launcher = runnable.launcher
        self._run_code = functools.partial(
            launcher.driver.executable.run, allocate=launcher.allocate
        )
        self._usual: _Sizes | None = None
        self._concludes, self._pick = runnable.concludes(), runnable.capture.pick
        self._overlaps = OverlapCheck(tensors, len(arguments), list(runnable.writes))
        self._overlaps(addresses)

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call in the same `mode`, while the shortcut `holds`."""
        found, runnable, usual = self._fetch(function, args, kwargs), self._runnable, self._usual
        if not found:
            return MISSED
        tensors, integers, objects = found
        try:
            results = usual and usual.repeat and usual.repeat.run(tensors)
        except BaseException as error:
            if is_interruption(error):  # It may have come before the versions were raised.
                self._raise_versions()
            raise
        if type(results) is not list:
            if isinstance(results, BaseException):
                end_run(results, self._raise_versions)
            if (results := self._run_in_python(tensors, integers)) is None:
                return MISSED
        self.calls += 1
        if self._concludes:
            runnable.conclude(results)
        if self._pick:
            return self._pick(results)
        inputs = tensors + self._lasting if runnable.capture.has_views else ()
        return runnable.capture.finish(results, inputs, objects)

    def _run_in_python(self, tensors: list[Tensor], integers: list[int]) -> list[Tensor] | None:
        runnable, usual, run = self._runnable, self._usual, self._run_code
        if usual and not integers and usual.fit(*tensors):
            _, values, spans, repeat = usual
            run = repeat.lending if repeat else run
        elif self._fits(*tensors) and (new := self._symbol_values(tensors, integers)) is not None:
            values, spans = new, map(byte_span, tensors)
        else:
            return None
        given = list(map(self._address_of, tensors))
        if runnable.writes and self._overlaps.meets(given, spans) or not runnable.begin():
            return None
        addresses = self._listed(given) + self._addresses
        return runnable.run_at(run, addresses, values, self._raise_versions)

    def _symbol_values(self, tensors: list[Tensor], integers: list[int]) -> tuple[int, ...] | None:
        for at in self._varying:
            if not tensors[at].is_contiguous():
                return None
        sizes = [size for at in self._sized for size in tensors[at].shape] + integers
        if is_new := sizes != self._sizes:
            self._sizes, self.is_best, self._usual = sizes, False, None
        elif not self.is_best:
            return None  # The sizes stay, and a version may have been made for just these.
        values = self._values_for(tuple(sizes)) if sizes else ()
        if integers:
            self.binding.version.latest_numbers = integers, []
        elif not is_new and values is not None:
            self._usual = self._exact_sizes(tensors, values)
        return values

    def _exact_sizes(self, tensors: list[Tensor], values: tuple[int, ...]) -> _Sizes:
        fit, spans, repeat = tensor_guard(tensors), list(map(byte_span, tensors)), None
        if isinstance(code := self._runnable.launcher.driver.executable, CpuExecutable):
            repeat = Repeat(self._runnable, code, fit, spans, self._overlaps, self._raise_versions)
        return _Sizes(fit, values, spans, repeat)


class _ShortcutWithEffects(Shortcut):
    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with uninterrupted():
            return super().run(function, args, kwargs)


class Shortcuts:
    """Keeps one shortcut, `current`, for the runnable that a model's calls keep coming to."""

    def __init__(self) -> None:
        self.current: Shortcut | None = None
        self._candidate: Any = None
        self._streak, self._patience = 0, PATIENCE

    def drop(self) -> None:
        if shortcut := self.current:
            self._patience = PATIENCE if shortcut.calls >= _WORTH else 2 * self._patience
        self.current, self._candidate = None, None

    def note(self, binding: Binding, found: Found, function: Any, call: Call) -> None:
        """Takes note of a call that has gone the long way."""
        if self.current and self.current.binding.runnable is binding.runnable:
            self.current.is_best = True
            return
        # Calls that took the shortcut in between end a streak too.
        candidate = id(binding.runnable), self.current and self.current.calls
        self._streak = self._streak + 1 if candidate == self._candidate else 1
        self._candidate = candidate
        if self._streak >= self._patience:
            self.drop()
            self.current = _make(binding, found, function, call)
            self._patience *= 1 if self.current else 2


def is_measured() -> bool:
    """A profiler must see each kernel, or take the place of the run, so it goes the long way."""
    return any(test() for test in _MEASURING)


def _thread_checker() -> Callable[[], int]:
    """A quick test that all this thread's settings are as they are now. It may fail though they are."""
    if (calls := thread_settings()) is None:
        return bool
    seal = Seal()
    for call in (*calls, *zip((current_watcher.get, *_MEASURING))):
        seal.result(*call)
    return seal.checker()


def _make(binding: Binding, found: Found, function: Any, call: Call) -> Shortcut | None:
    version, runnable, tensors = binding.version, binding.runnable, found[0]
    count, seal = runnable.capture.count, Seal()
    is_unsteady = found[2] or version.draws or version.has_guessed or binding.has_open_constants
    if is_unsteady or any(at >= count for at in version.sized):
        return None
    if (added := runnable.seal(seal, tensors)) is None:
        return None
    if not all(seal_tensor(seal, x) for x in (*tensors[count:], *added)):
        return None
    for x in tensors[count:]:
        seal.attribute(x, "requires_grad")
    seal.attribute(runnable, "generation")
    numbers, _, objects = version.guard.wanted[1:]
    wanted = version.places[:count], numbers, objects
    fetch = version.guard.sealed(seal, (function, *call), wanted, version.places[count:])
    # The seal has the model as it is now, which the call or another thread may have changed.
    again = version.fetch(function, *call)
    if not (fetch and again and binding.takes(again[0], again[1]) and seal.checker()()):
        return None
    if any(a is not b for a, b in zip(again[0], tensors, strict=True)):
        return None
    lasting = [*binding.given(tensors)[count:], *added]
    kind = _ShortcutWithEffects if runnable.has_effects else Shortcut
    return kind(binding, seal, fetch, tensors[:count], lasting)
