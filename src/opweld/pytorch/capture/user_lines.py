"""Finds the user's own line among the frames of PyTorch and opweld."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import CellType, FrameType
from typing import NoReturn

import torch

from opweld.ir.source import Source, is_ours
from opweld.pytorch.guards.stack import Slots
from opweld.pytorch.guards.watcher import running_watcher
from opweld.pytorch.private import CALL_OF_MODULE

_NOT_USER = os.path.dirname(torch.__file__) + os.sep, contextlib.__file__
_GENERATED = "<string>", "<eval_with_key"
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


def line_of(node: torch.fx.Node) -> Source | None:
    return node.meta.get("source") or user_line(node.meta.get("stack_trace"))


def user_frame(frames: Iterator[tuple[FrameType, int]]) -> Source | None:
    """The first of `frames` that is in neither PyTorch nor opweld."""
    for frame, line in frames:
        code = frame.f_code
        if not is_library(code.co_filename) and not code.co_filename.startswith(_GENERATED):
            return Source(code.co_filename, line, code.co_name)
    return None


def _callers() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


def traced_line() -> Source | None:
    """The user's line that is running now, with the innermost module that the model holds."""
    if (source := user_frame(_callers())) is None:
        return None
    calls = (frame for frame, _ in _callers() if frame.f_code is CALL_OF_MODULE)
    for frame in calls:
        module = Slots(frame)[0]
        module = module.cell_contents if type(module) is CellType else module
        if place := running_watcher().ledger.place_of(module):
            return replace(source, module=".".join(place.names()) or type(module).__name__)
    return source


def refuse(message: str) -> NoReturn:
    running_watcher().refuse(message)
