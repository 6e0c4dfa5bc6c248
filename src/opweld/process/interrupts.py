"""Keeps Ctrl-C out of work that must be done whole or not at all."""

import _signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Iterator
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
