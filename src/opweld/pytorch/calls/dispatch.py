"""Runs each call by the version that fits, or in a lower tier."""

from collections.abc import Callable, Hashable
from typing import Any

from opweld.ir.source import current_source
from opweld.options import Options
from opweld.process.forks import new_lock
from opweld.process.interrupts import uninterrupted
from opweld.pytorch import private
from opweld.pytorch.calls.binding import Binder
from opweld.pytorch.calls.profiling import is_rehearsal
from opweld.pytorch.calls.runnable import RunFailed
from opweld.pytorch.calls.shortcut import MISSED, Shortcuts, is_measured
from opweld.pytorch.calls.tiers import Cut, Departure, LowerTiers
from opweld.pytorch.calls.versions import Binding, Version
from opweld.pytorch.capture.recording import torch_settings
from opweld.pytorch.guards.watcher import EagerOnly, current_watcher
from opweld.pytorch.survey import Call
from opweld.runtime.report import Report, join_reports


class Dispatcher(Binder):
    """`cut` makes a function run in pieces. Without it, what is not whole is left to PyTorch."""

    def __init__(self, model: Callable[..., Any], options: Options, cut: Cut | None) -> None:
        super().__init__(model, options)
        self._lower = LowerTiers(options, cut)
        self._last: Binding | None = None
        self._has_searched = False
        # What the last call ran, unless that was in a lower tier.
        self._latest: Binding | None = None
        self._shortcuts = Shortcuts()
        self._lock = new_lock()

    def report(self) -> Report:
        """The kernels, rewrites, fallbacks and memory of what ran last, and why any call has not
        been compiled whole."""
        left = Report(fallbacks=tuple(self._lower.fallbacks))
        whole = self._latest and [x.report() for x in self._latest.runnable.drivers()]
        count = self._compilations + self._lower.compilations
        return join_reports([left, *(whole or self._lower.reports())], count, self._history.causes)

    def _differentiates(self) -> bool:
        raise NotImplementedError

    def _may_rerun(self) -> bool:
        """Whether a call whose run has failed can be made again in another way."""
        return True

    def _run_lower(self, departure: Departure, call: Call) -> Any:
        return self._lower.run(departure, self._function, call)

    def _prepare(self, call: Call) -> None:
        """Compiles for a call, and runs nothing."""
        with self._lock:
            found, _ = self._select(call, (self._differentiates(), *torch_settings()), {})
        if isinstance(found, Departure) and found.may_be_wrong:
            raise found.error
        self._latest = None if isinstance(found, Departure) else found

    def _call_inside_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watcher: Any = current_watcher.get()
        watcher.ledger.pin(self)
        watcher.ledger.adopt(self._function)
        return watcher.call(self._function, *args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shortcut = self._shortcuts.current
        if shortcut and shortcut.thread_is_alike():
            mode, may_be_taken = shortcut.mode, True
        elif current_watcher.get() is not None:
            return self._call_inside_trace(args, kwargs)
        elif onlooker := private.onlooker():
            message = f"{onlooker} must see each op; call the model outside it"
            return self._leave(Departure(EagerOnly(message, current_source())), (args, kwargs))
        else:
            mode = self._differentiates(), *torch_settings()
            may_be_taken = shortcut is not None and shortcut.mode == mode and not is_measured()
        self._history.calls += 1
        if shortcut and not shortcut.holds():
            self._shortcuts.drop()
        elif shortcut and may_be_taken:
            try:
                result = shortcut.run(self._function, args, kwargs)
            except RunFailed as failure:
                failed = {shortcut.binding.version: failure.error}
            else:
                if result is not MISSED:
                    if self._latest is not shortcut.binding:
                        self._latest = shortcut.binding
                    return result
                failed = {}
            return self._search((args, kwargs), mode, failed)
        return self._run_checked(args, kwargs, mode)

    def _run_checked(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Hashable) -> Any:
        binding = self._last
        if binding is not None and binding.version.mode == mode:
            found = binding.version.fetch(self._function, args, kwargs)
            is_new = False
            if found and not binding.takes(found[0], found[1]):
                # While sizes keep changing, a look at the other versions would cost a guard each.
                version, self._has_searched = binding.version, False
                if not (binding := version.known_binding(found)):
                    with self._lock:
                        binding, is_new = self._binding(version, found), True
                self._last = binding
            elif not self._has_searched:
                binding = None  # The sizes stay, and a version may have been made for just these.
            if found and binding:
                try:
                    return self._complete(binding, found, is_new, (args, kwargs))
                except RunFailed as failure:
                    failed = {binding.version: failure.error}
                return self._search((args, kwargs), mode, failed)
        return self._search((args, kwargs), mode, {})

    def _search(self, call: Call, mode: Hashable, failed: dict[Version, Exception]) -> Any:
        """Tries versions until one runs through. `failed` has those that have raised."""
        while True:
            for version, error in list(failed.items())[-1:]:
                # On a GPU, PyTorch would meet a bad index by losing the device.
                is_fatal = version.capture.device != "cpu" and isinstance(error, IndexError)
                if not self._may_rerun() or is_fatal and not version.decisions:
                    raise error
                if version.has_guessed:
                    self._catalogue.stop_guessing()
                    self._last = None
                if not version.decisions:
                    return self._leave(Departure(error, may_be_wrong=True), call)
            with self._lock:
                chosen, found = self._select(call, mode, failed)
            if isinstance(chosen, Departure):
                return self._leave(chosen, call, found, mode)
            self._last, self._has_searched = chosen, True
            try:
                return self._complete(chosen, found, True, call)
            except RunFailed as failure:
                failed[chosen.version] = failure.error

    def _complete(self, binding: Binding, found: Any, is_new: bool, call: Call) -> Any:
        result = self._execute(binding, found, is_new)
        # Micro-batches have a quicker way of their own. A step may have been bound anew.
        if self._options.device_iterations == 1 and self._latest is binding and not is_measured():
            self._shortcuts.note(binding, found, self._function, call)
        return result

    def _execute(self, binding: Binding, found: Any, is_new: bool) -> Any:
        tensors, runnable = found[0], binding.runnable
        if self._latest is not binding:  # Setting a compiled model's attribute takes a microsecond.
            self._latest = binding
        # A step's first run hands new state to the optimizer.
        if not (runnable.has_effects or binding.version.draws or is_new and runnable.writes):
            return runnable.capture.finish(binding.run(binding.given(tensors)), tensors, found[3])
        with uninterrupted():
            states = binding.version.draw(found)
            try:
                outputs = binding.run(binding.given(tensors))
            except RunFailed:
                states.restore()
                raise
            return runnable.capture.finish(outputs, tensors, found[3], not is_rehearsal.get())

    def _leave(
        self, departure: Departure, call: Call, recording: Any = None, mode: Hashable = None
    ) -> Any:
        if self._options.strict or is_rehearsal.get():
            raise departure.error
        if recording and not departure.may_be_wrong:
            self._catalogue.refuse(recording, departure, mode)
        result = self._run_lower(departure, call)
        if recording and departure.may_be_wrong:
            self._catalogue.refuse(recording, departure, mode)
        self._latest = None
        return result

    def _unbind(self) -> None:
        self._last = None
        self._shortcuts.drop()
        for version in self._catalogue.versions:
            version.bindings.clear()


private.hide_from_dynamo(Dispatcher._run)
