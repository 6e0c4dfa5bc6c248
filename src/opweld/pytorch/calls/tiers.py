"""Runs the calls that cannot be compiled whole: in pieces that Dynamo cuts, or else in PyTorch."""

import contextvars
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Error, Unsupported
from opweld.ir.source import Source, current_source
from opweld.options import Options
from opweld.pytorch.capture import patch_checks, patches
from opweld.pytorch.capture.recording import Recording
from opweld.pytorch.guards.guard import Guard
from opweld.pytorch.guards.trust import is_users_own
from opweld.pytorch.guards.watcher import EagerOnly, own_line
from opweld.pytorch.survey import Call
from opweld.runtime.report import Fallback, Report

# The pieces that have run in this thread's call, if that call is ours, and whether each was compiled.
running_pieces: contextvars.ContextVar[dict[Any, bool] | None] = contextvars.ContextVar(
    "running_pieces", default=None
)
Cut = Callable[[Callable[..., Any], Options], Callable[..., Any]]


@dataclass(frozen=True)
class Departure:
    """Why a call is not compiled whole. If it `may_be_wrong`, `error` may be the model's own fault.

    PyTorch then runs the call, to raise what it raises, or to show that nothing is wrong.
    """

    error: Exception
    may_be_wrong: bool = False
    source: Source | None = None

    @property
    def cause(self) -> str:
        return str(getattr(self.error, "message", self.error)).partition("\n")[0]


class Refusal:
    """A trace that failed, with a guard for what it had read by then."""

    def __init__(self, recording: Recording, departure: Departure, mode: Hashable) -> None:
        self.departure, self._mode = departure, mode
        lifted, ledger = recording.lifted, recording.watcher.ledger
        places = [x.place for x in lifted.tensors if not x.is_number]
        places += [lifted.offender] if lifted.offender else []
        self._guard = Guard(ledger, [places])
        self._kinds = [_kind(ledger.value_in(place)) for place in places]

    def covers(self, function: Any, call: Call, mode: Hashable) -> bool:
        found = self._guard.fetch(function, *call) if mode == self._mode else None
        return found is not None and list(map(_kind, found[0])) == self._kinds


def _kind(x: Tensor) -> Any:
    sizes = None if x.is_nested or torch.nn.parameter.is_lazy(x) else [min(n, 2) for n in x.shape]
    return x.dtype, x.device, x.layout, x.requires_grad, sizes


class LowerTiers:
    """`fallbacks` has an entry for each cause that was ever met. `compilations` counts the calls
    in which pieces were compiled."""

    def __init__(self, options: Options, cut: Cut | None) -> None:
        self._options, self._cut = options, cut
        self.fallbacks: dict[Fallback, None] = {}
        self._pieces: dict[Any, bool] = {}
        self.compilations = 0
        self._compiled: tuple[Any, Callable[..., Any]] | None = None

    def reports(self) -> list[Report]:
        """Those of the pieces that the last such call ran."""
        return [piece.report() for piece in self._pieces]

    def run(self, departure: Departure, function: Callable[..., Any], call: Call) -> Any:
        args, kwargs = call
        self._pieces = {}
        if departure.may_be_wrong:
            result = _raising_as_eager(departure.error, function, call)
            self._announce(departure, False)
            return result
        cut = None if isinstance(departure.error, EagerOnly) else self._cut
        fault = patch_checks.fault_in_cutting() if cut else None
        cut = None if fault else cut
        self._announce(departure, cut is not None)
        if fault:
            self._announce(Departure(Unsupported(fault)), False)
        if cut is None:
            return function(*args, **kwargs)
        token = running_pieces.set(self._pieces)
        try:
            with patches.dynamo_settings():
                if self._compiled is None or self._compiled[0] is not function:
                    self._compiled = function, cut(function, self._options)
                return self._compiled[1](*args, **kwargs)
        finally:
            running_pieces.reset(token)
            self.compilations += any(self._pieces.values())

    def _announce(self, departure: Departure, in_pieces: bool) -> None:
        source = departure.source or getattr(departure.error, "source", None)
        if not isinstance(source, Source) or not is_users_own(source.file):
            source = own_line() or source or current_source()
        if (entry := Fallback(departure.cause, source)) not in self.fallbacks:
            self.fallbacks[entry] = None
            if running_pieces.get() is None:  # The model that this is a piece of has warned.
                way = "compiles this call in pieces" if in_pieces else "leaves this call to PyTorch"
                warnings.warn_explicit(
                    f"opweld {way}, which is slower: {entry.name}\n  {source}",
                    RuntimeWarning,
                    *((source.file, source.line) if source else ("opweld", 0)),
                )


def _raising_as_eager(ours: Exception, function: Callable[..., Any], call: Call) -> Any:
    """Our error names the op and the line, so it is the one raised if the same `except` takes it."""
    try:
        return function(*call[0], **call[1])
    except Exception as theirs:
        is_specific = isinstance(ours, Error) and not isinstance(ours, Unsupported)
        if is_specific and isinstance(ours, type(theirs)) and type(theirs) is not Exception:
            raise ours from None
        raise
