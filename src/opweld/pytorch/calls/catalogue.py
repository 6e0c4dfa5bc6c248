"""The versions of one model: finds the one for a call, or traces it."""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from opweld.errors import Error, Unsupported
from opweld.options import Options
from opweld.process.interrupts import pass_on_signal
from opweld.pytorch.calls import history, versions
from opweld.pytorch.calls.form import CallForm
from opweld.pytorch.calls.tiers import Departure, Refusal
from opweld.pytorch.calls.versions import Version
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.capture.geometric import declare_caches
from opweld.pytorch.capture.lazy import materialize
from opweld.pytorch.capture.operands import Variation
from opweld.pytorch.capture.patch_checks import fault_in_tracing
from opweld.pytorch.capture.recording import Recording, Request, record
from opweld.pytorch.guards.watcher import EagerOnly
from opweld.pytorch.survey import Call, Survey

logger = logging.getLogger("opweld")
MAX_VERSIONS = 64
# A call tries one version for each way through the branches on values that was met so far.
MAX_PATHS = 8


class Catalogue:
    """`versions` and `refusals` are in the order in which they were made."""

    def __init__(self, model: Any, options: Options) -> None:
        self.versions: list[Version] = []
        self.refusals: list[Refusal] = []
        self.history = history.History()
        self.cause = ""
        self._model, self._options = model, options
        self._exhausted: Departure | None = None
        self._may_guess = True

    def refusal_of(self, function: Any, call: Call, mode: Hashable) -> Departure | None:
        found = (x.departure for x in self.refusals if x.covers(function, call, mode))
        return next(found, self._exhausted)

    def refuse(self, recording: Recording, departure: Departure, mode: Hashable) -> None:
        """Calls that read the same as this recording are not traced again."""
        self.refusals.append(Refusal(recording, replace(departure, may_be_wrong=False), mode))
        del self.refusals[:-MAX_VERSIONS]

    def trace(
        self,
        function: Any,
        call: Call,
        mode: Any,
        request: Callable[[Survey], Request],
        failed: Mapping[Version, Exception],
        takes_target: bool,
    ) -> tuple[Version | Departure, Recording | None]:
        """A new version, or else why there is none. `failed` has the versions that raised."""
        if fault := fault_in_tracing():
            self._exhausted = Departure(EagerOnly(fault))
            return self._exhausted, None
        self.cause, for_sizes = history.explain(self.versions, function, call, mode)
        if not failed and not self.history.allows_trace(for_sizes):
            message = f"the model keeps being compiled anew, last because {self.cause}"
            self._exhausted = Departure(Unsupported(f"{message}; keep what changes in a tensor"))
            return self._exhausted, None
        state = Survey(function)
        if materialize(function, call, state):
            state = Survey(function)
        declare_caches(state)
        settings = replace(request(state), gradients=mode[0], may_guess=self._may_guess)
        variation: Variation | None = self._variation(function, call, mode, settings.variation)
        while variation is not None:
            recording = record(function, call, replace(settings, variation=variation, copies=set()))
            if recording.error is None and (ended := self._end_of_search(recording, failed)):
                return ended, recording
            outcome = self._import(recording, state, call, mode, takes_target)
            if isinstance(outcome, Version):
                return outcome, recording
            logger.info("a trace has failed: %s", outcome.error)
            variation = versions.with_less_varying(variation)
        return outcome, recording

    def stop_guessing(self) -> None:
        """To draw again until a guess is right would favour it, so no guess may fail twice."""
        self._may_guess = False
        self.versions = [x for x in self.versions if not x.has_guessed]

    def add(self, version: Version) -> None:
        self.versions.append(version)
        del self.versions[:-MAX_VERSIONS]

    def _variation(self, function: Any, call: Call, mode: Hashable, least: Variation) -> Variation:
        alike = (x.variation_for(function, *call) for x in self.versions if x.mode == mode)
        dynamic = Variation(likely=self._options.dynamic, everything=self._options.dynamic)
        return versions.join([least, dynamic, *filter(None, alike)])

    def _end_of_search(
        self, recording: Recording, failed: Mapping[Version, Exception]
    ) -> Departure | None:
        decisions = recording.shapes.decisions
        for version, error in failed.items():
            if version.decisions == decisions:  # Its way was right, so its error is a true one.
                return Departure(error, may_be_wrong=True)
        if len(failed) < MAX_PATHS:
            return None
        self.versions = [x for x in self.versions if x not in failed]
        message = f"the model's Python code takes over {MAX_PATHS} ways by the values of tensors"
        source = recording.shapes.first_question
        return Departure(Unsupported(f"{message}; use torch.where or torch.cond", source))

    def _import(
        self, recording: Recording, state: Survey, call: Call, mode: Hashable, takes_target: bool
    ) -> Version | Departure:
        if recording.error is not None:
            pass_on_signal(recording.error)
            is_refusal = isinstance(recording.error, Unsupported) and not recording.error.__cause__
            return Departure(recording.error, not is_refusal, recording.failed_at)
        names = dict(zip(map(id, state.tensors), state.names, strict=True))
        try:
            capture = Capture(recording, names, self._options)
        except Exception as error:
            pass_on_signal(error)
            if (
                self._options.strict
                and not isinstance(error, Error)
                and not versions.with_less_varying(recording.request.variation)
            ):
                raise
            return Departure(error, not isinstance(error, Unsupported))
        read = [x.real for x in recording.operands[: recording.count]]
        return Version(recording, capture, CallForm.of(self._model, call, read, takes_target), mode)
