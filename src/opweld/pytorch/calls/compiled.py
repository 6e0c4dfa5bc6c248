"""What every compiled model shares: it runs each call by the version that fits, or in a lower tier."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from opweld.errors import InternalError, InvalidArgument, Unsupported
from opweld.ir.graph import Graph
from opweld.ir.source import current_source
from opweld.options import Options
from opweld.pytorch import private
from opweld.pytorch.calls import history, saving
from opweld.pytorch.calls.catalogue import MAX_VERSIONS, Catalogue
from opweld.pytorch.calls.profiling import is_rehearsal, profile_model
from opweld.pytorch.calls.program import Program, RunFailed
from opweld.pytorch.calls.tiers import Departure, LowerTiers
from opweld.pytorch.calls.versions import Binding, Found, Version
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.capture.recording import Recording, Request, torch_settings
from opweld.pytorch.guards.watcher import EagerOnly, current_watcher
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.archives.contents import write_archive
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.forks import new_lock
from opweld.runtime.interrupts import uninterrupted
from opweld.runtime.profiling.results import Profile
from opweld.runtime.report import Report, join_reports

MAX_BINDINGS = 256


class CompiledModel:
    """Call it as you would the model. Other attributes are the model's own."""

    # Whether the last argument of a call goes to a loss function.
    _takes_target = False
    # Whether Dynamo may cut the model into pieces.
    _cuts = True

    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        if not callable(model):
            raise InvalidArgument(f"the model must be a module or a function, got {model!r}")
        if not isinstance(options, Options | None):
            raise InvalidArgument(f"options must be an opweld.Options, got {options!r}")
        self.__wrapped__ = self._function = model
        self._options = options or Options()
        self._catalogue = Catalogue(model, self._options)
        self._history = self._catalogue.history
        self._lower = LowerTiers(self._options, self._cuts)
        self._last: Binding | None = None
        # What the last call ran, unless that was in a lower tier.
        self._latest: Binding | None = None
        self._compilations = 0
        self._lock = new_lock()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> Any:
        raise TypeError("a compiled model cannot be copied or pickled; do that to the model itself")

    def report(self) -> Report:
        """The kernels, rewrites, fallbacks and memory of what ran last, and why any call has not
        been compiled whole."""
        left = Report(fallbacks=tuple(self._lower.fallbacks))
        whole = self._latest and [x.report() for x in self._latest.program.executables()]
        count = self._compilations + self._lower.compilations
        return join_reports([left, *(whole or self._lower.reports())], count, self._history.causes)

    def graph(self, stage: str = "optimized") -> Graph:
        """The graph of the version that ran last, as "captured" or "optimized"."""
        if stage not in ("captured", "optimized"):
            raise InvalidArgument(f'graph needs "captured" or "optimized", got {stage!r}')
        if self._latest is None:
            raise InvalidArgument(
                "graph needs a model that has been called once, and compiled whole"
            )
        program = self._latest.program
        return program.capture.graph() if stage == "captured" else program.launcher.executable.graph

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel of a call with these arguments. No weight or other state changes."""
        call = functools.partial(self._rehearse, args, kwargs)
        causes, extent = self._history.causes, (self._has_backward(), self._has_parts())
        return profile_model(self.__wrapped__, call, (args, kwargs), causes, *extent)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an archive for `opweld.load`, with the model's tensors as they are now.

        It takes arguments like those of the last call, in all the sizes compiled so far.
        """
        with self._lock:
            if self._options.device_iterations > 1:
                saving.refuse("it makes several steps in a call; save one with device_iterations=1")
            if self._latest is None:
                left = next(reversed(self._lower.fallbacks), None)
                saving.refuse(
                    f"it is not whole: {left.name}" if left else "it has not been called yet"
                )
            parts = saving.parts_for(self._function, self._latest, self._catalogue.versions)
            kind, complete = self._prepare_to_save(parts)
            write_archive(path, saving.contents_of(kind, self.__wrapped__, self._latest, complete))

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As much of a call as leads to compiled code."""
        return self._run(args, kwargs)

    def _has_backward(self) -> bool:
        """Whether autograd can go back through a call."""
        return False

    def _has_parts(self) -> bool:
        """Whether `_rehearse` runs several executables, and itself sees that nothing changes."""
        return False

    def _prepare_to_save(self, parts: list[saving.Part]) -> tuple[str, list[saving.Part]]:
        """The kind of step, and its versions with any further tensors that they read."""
        return "inference", parts

    def _differentiates(self) -> bool:
        raise NotImplementedError

    def _build(self, capture: Capture, tensors: list[Tensor]) -> Program:
        raise NotImplementedError

    def _request(self, state: Survey) -> Request:
        return Request()

    def _program_key(self, capture: Capture, tensors: list[Tensor]) -> Hashable:
        """What shapes a program, besides its trace."""
        return None

    def _pinned(self, program: Program, tensors: list[Tensor]) -> Sequence[int]:
        """The positions at which a binding cannot take another tensor of the same kind."""
        return ()

    def _as_given(self, capture: Capture, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors that the compiled code gets for these."""
        return tensors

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
        if current_watcher.get() is not None:
            return self._call_inside_trace(args, kwargs)
        if onlooker := private.onlooker():
            message = f"{onlooker} must see each op; call the model outside it"
            return self._leave(Departure(EagerOnly(message, current_source())), (args, kwargs))
        self._history.calls += 1
        mode = self._differentiates(), *torch_settings()
        binding = self._last
        if binding is not None and binding.version.mode == mode:
            found = binding.version.fetch(self._function, args, kwargs)
            if found and not binding.takes(found[0], found[1]):
                binding = binding.version.known_binding(found)
            if found and binding:
                try:
                    return self._execute(binding, found, False)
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
            self._last = chosen
            try:
                return self._execute(chosen, found, True)
            except RunFailed as failure:
                failed[chosen.version] = failure.error

    def _execute(self, binding: Binding, found: Any, is_new: bool) -> Any:
        tensors, program, self._latest = found[0], binding.program, binding
        # A step's first run hands new state to the optimizer.
        if not (program.has_effects or binding.version.draws or is_new and program.writes):
            return program.capture.finish(binding.run(binding.given(tensors)), tensors, found[3])
        with uninterrupted():
            states = binding.version.draw(found)
            try:
                outputs = binding.run(binding.given(tensors))
            except RunFailed:
                states.restore()
                raise
            return program.capture.finish(outputs, tensors, found[3], not is_rehearsal.get())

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

    def _select(
        self, call: Call, mode: Hashable, failed: dict[Version, Exception]
    ) -> tuple[Binding, Found] | tuple[Departure, Recording | None]:
        catalogue, function = self._catalogue, self._function
        for version in catalogue.versions:
            if version.mode == mode and version not in failed:
                found = version.fetch(function, *call)
                if found and (binding := self._binding(version, found)):
                    return binding, found
        if departure := catalogue.refusal_of(function, call, mode):
            return departure, None
        with compiler_settings():
            traced, recording = catalogue.trace(
                function, call, mode, self._request, failed, self._takes_target
            )
            if isinstance(traced, Departure):
                return traced, recording
            try:
                found = traced.fetch(function, *call)
                binding = self._binding(traced, found) if found else None
            except (Unsupported, InternalError) as error:
                return Departure(error), recording
        if not found or not binding:
            message = "the model was changed while it was compiled; wait for the call"
            return Departure(Unsupported(message)), None
        catalogue.add(traced)
        return binding, found

    def _binding(self, version: Version, found: Found) -> Binding | None:
        tensors, integers = found[0], found[1]
        if binding := version.known_binding(found):
            return binding
        if (symbol_values := version.symbol_values(tensors, integers)) is None:
            return None
        capture, program_key = version.capture, self._program_key(version.capture, tensors)
        given = self._as_given(capture, tensors)
        program = version.programs.get(program_key)
        if program is None or not program.constants_hold(given):
            with compiler_settings():
                program = self._compile(capture, given)
            self._history.note(history.UNNAMED if version.programs else self._catalogue.cause)
            version.programs[program_key] = program
            for stale in list(version.programs)[:-MAX_VERSIONS]:
                del version.programs[stale]
            version.bindings.clear()
        run, pinned = (
            program.bind(given, capture.count, symbol_values),
            self._pinned(program, tensors),
        )
        others = {at: given[at] for at in pinned if given[at] is not tensors[at]}
        fits, originals = private.tensor_guard(tensors), [tensors[at] for at in pinned]
        if len(version.bindings) >= MAX_BINDINGS:
            version.bindings.clear()
        binding = Binding(version, program, run, fits, integers, pinned, originals, others)
        version.bindings[version.key_of(found)] = binding
        return binding

    def _unbind(self) -> None:
        self._last = None
        for version in self._catalogue.versions:
            version.bindings.clear()

    def _compile(self, capture: Capture, tensors: list[Tensor]) -> Program:
        program = self._build(capture, tensors)
        self._compilations += 1
        return program


private.hide_from_dynamo(CompiledModel._run)
