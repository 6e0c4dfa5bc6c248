"""The operands of the instruction that a Python frame is about to run.

A trace function is told which instruction comes next, but not what it acts on. CPython keeps that
in one array for each frame: the variables, then the operand stack. This is the only file that knows
of it. The array's position is measured, and a Python that is not listed here is left alone.
"""

import ctypes
import functools
import sys
import sysconfig
from types import CodeType, FrameType
from typing import Any

NULL = object()
_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))
_WORD = ctypes.sizeof(ctypes.c_size_t)
# From 3.14, the lowest bit marks a reference that is not owned, and both mark a raw integer.
_TAGS = 3
_increment, _decrement = (
    ctypes.PYFUNCTYPE(None, ctypes.c_size_t)((name, ctypes.pythonapi))
    for name in ("Py_IncRef", "Py_DecRef")
)


def is_readable() -> bool:
    known = sys.implementation.name == "cpython" and sys.version_info[:2] in _VERSIONS
    return known and not sysconfig.get_config_var("Py_GIL_DISABLED")


def _words(frame: FrameType) -> Any:
    """The interpreter's record of a frame. A frame object points to it after `f_back`."""
    pointer = id(frame) + object.__basicsize__ + _WORD
    return ctypes.POINTER(ctypes.c_size_t).from_address(pointer)


@functools.cache
def _positions() -> tuple[int, int]:
    """Where a frame's record has its function, and its first variable."""

    def probe(marker: object) -> tuple[int, int]:
        words, found = _words(sys._getframe()), list[int]()
        while id(marker) not in found:
            found.append(words[len(found)] & ~_TAGS)
        return found.index(id(probe)), len(found) - 1

    return probe(object())


def variable_count(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


class Slots:
    """A running frame's variables and operands, by position. Only live ones may be asked for."""

    def __init__(self, frame: FrameType) -> None:
        self._words = _words(frame)
        self._function, self._first = _positions()

    def function(self) -> Any:
        return self[self._function - self._first]

    def __getitem__(self, position: int) -> Any:
        word = self._words[self._first + position]
        if word <= _TAGS or word & _TAGS == _TAGS:
            return NULL
        return ctypes.cast(word & ~_TAGS, ctypes.py_object).value

    def __setitem__(self, position: int, value: Any) -> None:
        old = self._words[self._first + position]
        _increment(id(value))
        self._words[self._first + position] = id(value)
        if not old & _TAGS:
            _decrement(old)
