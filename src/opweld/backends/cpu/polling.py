"""Lets a signal, such as Ctrl-C, stop a loop that runs in native code."""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any

from opweld.backends.cpu import frame

# What `FAILED` holds when no check has failed, but a signal's handler has raised.
STOPPED = -1


class Poll:
    """Native code calls `address` to run Python's signal handlers. `raised` gets their exception."""

    def __init__(self, words: Any) -> None:
        self.raised: list[BaseException] = []
        handling = _handle_signals(words, self.raised)
        next(handling)
        self._callback = ctypes.CFUNCTYPE(None)(handling.__next__)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0


def _handle_signals(words: Any, raised: list[BaseException]) -> Iterator[None]:
    """A generator resumes inside its `try`. A function could be interrupted before it got there."""
    try:
        for _ in itertools.repeat(None):
            yield
            ctypes.pythonapi.PyErr_CheckSignals()
    except GeneratorExit:
        return
    except BaseException as error:  # noqa: BLE001  (it is raised again once native code returns)
        words[frame.FAILED] = STOPPED
        raised.append(error)
    yield
