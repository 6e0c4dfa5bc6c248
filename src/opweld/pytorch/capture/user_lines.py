"""Finds the user's own line among the frames of PyTorch and opweld."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

import torch

from opweld.ir.source import Source, is_ours
from opweld.pytorch.guards.watcher import running_watcher

_NOT_USER = os.path.dirname(torch.__file__) + os.sep, contextlib.__file__
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


def is_library(file: str) -> bool:
    return file.startswith(_NOT_USER) or is_ours(file)


@functools.lru_cache(maxsize=4096)
def user_line(stack_trace: str | None) -> Source | None:
    """The innermost frame outside PyTorch and opweld, or else the innermost one."""
    frames = [
        Source(file, int(line), name) for file, line, name in _FRAME.findall(stack_trace or "")
    ]
    users = [frame for frame in frames if not is_library(frame.file) and frame.file[0] != "<"]
    return (users or frames or [None])[-1]  # type: ignore[list-item]


def user_frame(frames: Iterator[tuple[FrameType, int]]) -> Source | None:
    """The first of `frames` that is in neither PyTorch nor opweld."""
    for frame, line in frames:
        code = frame.f_code
        if not is_library(code.co_filename) and code.co_filename != "<string>":
            return Source(code.co_filename, line, code.co_name)
    return None


def _callers() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


def traced_line() -> Source | None:
    """The user's line that is running now."""
    return user_frame(_callers())


def refuse(message: str) -> NoReturn:
    running_watcher().refuse(message)
