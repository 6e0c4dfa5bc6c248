"""Keeps Ctrl-C out of work that must be done whole or not at all, and tells signals from failures."""

import _signal  # type: ignore[import-not-found]
import contextlib
import inspect
import itertools
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def uninterrupted(yields_to_second: bool = False) -> Iterator[list[Any]]:
    """Holds back a Ctrl-C until the block ends. Gives a list that is empty until one comes."""
    held: list[Any] = []
    # The functions of `signal` try each handler as an enum, which takes longer than a small step.
    handler = _signal.getsignal(_signal.SIGINT)
    # Python runs signal handlers in the main thread only.
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield held
        return

    def hold(*details: Any) -> None:
        if held and yields_to_second:
            handler(*details)
        held.append(details)

    _signal.signal(_signal.SIGINT, hold)
    try:
        yield held
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if held:
            handler(*held[0])


def pass_on_signal(error: BaseException) -> None:
    """Raises the error, or its cause, if a signal's handler has raised it, as a timeout's does.

    That can happen at any line, so it says nothing about the model, nor that a run wrote nothing.
    """
    if (found := _find_signal(error)) is not None:
        raise found


def is_interruption(error: BaseException) -> bool:
    return not isinstance(error, Exception) or _find_signal(error) is not None


def _find_signal(error: BaseException | None) -> BaseException | None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # The first frame has caught the error. A look at its variables would keep them in a cycle.
        if frames := [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]:
            handlers = map(_signal.getsignal, _signal.valid_signals())
            codes = {getattr(handler, "__code__", None) for handler in handlers}
            if any(frame.f_code in codes or _is_called_as_handler(frame) for frame in frames):
                return error
        error = error.__cause__
    return None


def _is_called_as_handler(frame: FrameType) -> bool:
    """A handler may be wrapped, or have been taken out. It is given a number, and its caller's frame."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest) if rest else ()
    given = *map(values.get, names), *(more if type(more) is tuple else ())
    pairs = itertools.pairwise(given)
    return frame.f_back is not None and any(type(a) is int and b is frame.f_back for a, b in pairs)
