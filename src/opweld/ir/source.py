"""The user's line behind a node, for errors and reports."""

import linecache
import os
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Source:
    file: str
    line: int
    function: str
    module: str = ""  # the path of the module whose forward was running

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        place = f"{self.place} in {self.function}"
        code = linecache.getline(self.file, self.line).strip()
        return f"{place}: {code}" if code else place


_pinned: ContextVar[tuple[Source | None] | None] = ContextVar("source", default=None)


class at_source:
    """Credits the nodes made and the errors raised inside to `source`."""

    def __init__(self, source: Source | None) -> None:
        self._source = source

    def __enter__(self) -> None:
        self._token = _pinned.set((self._source,))

    def __exit__(self, *_: object) -> None:
        _pinned.reset(self._token)


def is_ours(file: str) -> bool:
    """Whether a file is opweld's own. Its demo is a user like any other."""
    return file.startswith(_PACKAGE) and not file.endswith(os.sep + "demo.py")


def current_source() -> Source | None:
    """The line set by `at_source`, or else the innermost caller outside opweld."""
    if pinned := _pinned.get():
        return pinned[0]
    frame: FrameType | None = sys._getframe()
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None
