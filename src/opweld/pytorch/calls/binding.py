"""Finds or compiles the code for a call, and binds it to the call's tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from opweld.errors import InternalError, Unsupported
from opweld.options import Options
from opweld.pytorch import private
from opweld.pytorch.calls import history
from opweld.pytorch.calls.catalogue import MAX_VERSIONS, Catalogue
from opweld.pytorch.calls.runnable import Runnable
from opweld.pytorch.calls.tiers import Departure
from opweld.pytorch.calls.versions import Binding, Found, Version
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.capture.recording import Recording, Request
from opweld.pytorch.survey import Call, Survey
from opweld.runtime.compiler_settings import compiler_settings

MAX_BINDINGS = 256


class Binder:
    """Each kind of compiled model says here what is traced, and what is built from a trace."""

    # Whether the last argument of a call goes to a loss function.
    _takes_target = False

    def __init__(self, model: Callable[..., Any], options: Options) -> None:
        self._function, self._options = model, options
        self._catalogue = Catalogue(model, options)
        self._history = self._catalogue.history
        self._compilations = 0

    def _build(self, capture: Capture, tensors: list[Tensor]) -> Runnable:
        raise NotImplementedError

    def _request(self, state: Survey) -> Request:
        return Request()

    def _runnable_key(self, capture: Capture, tensors: list[Tensor]) -> Hashable:
        """What shapes a runnable, besides its trace."""
        return None

    def _pinned(self, runnable: Runnable, tensors: list[Tensor]) -> Sequence[int]:
        """The positions at which a binding cannot take another tensor of the same kind."""
        return ()

    def _as_given(self, capture: Capture, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors that the compiled code gets for these."""
        return tensors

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
        capture, runnable_key = version.capture, self._runnable_key(version.capture, tensors)
        given = self._as_given(capture, tensors)
        runnable = version.runnables.get(runnable_key)
        if runnable is None or not runnable.constants_hold(given):
            with compiler_settings():
                runnable = self._compile(capture, given)
            self._history.note(history.UNNAMED if version.runnables else self._catalogue.cause)
            version.runnables[runnable_key] = runnable
            for stale in list(version.runnables)[:-MAX_VERSIONS]:
                del version.runnables[stale]
            version.bindings.clear()
        run, pinned = (
            runnable.bind(given, capture.count, symbol_values),
            self._pinned(runnable, tensors),
        )
        others = {at: given[at] for at in pinned if given[at] is not tensors[at]}
        fits, originals = private.tensor_guard(tensors), [tensors[at] for at in pinned]
        if len(version.bindings) >= MAX_BINDINGS:
            version.bindings.clear()
        is_open = not runnable.constants.keys() <= others.keys()
        binding = Binding(
            version, runnable, run, fits, integers, pinned, originals, others, is_open
        )
        version.bindings[version.key_of(found)] = binding
        return binding

    def _compile(self, capture: Capture, tensors: list[Tensor]) -> Runnable:
        runnable = self._build(capture, tensors)
        self._compilations += 1
        return runnable
