"""Which Python code is watched, and which is trusted."""

import enum
import functools
import os
import sysconfig
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import numpy
import sympy
import torch

from opweld.ir.source import is_ours

F = TypeVar("F", bound=Callable[..., Any])


class Trust(enum.Enum):
    USER = enum.auto()  # watched
    LIBRARY = enum.auto()  # watched, unless trusted code has called it
    TRUSTED = enum.auto()  # never watched: it reads its arguments, and keeps no state that matters


def folder_of(module: Any) -> str:
    return os.path.dirname(module.__file__) + os.sep


def within(folder: str, names: str) -> tuple[str, ...]:
    return tuple(folder + name.replace("/", os.sep) for name in names.split())


_TORCH, _PYTHON = folder_of(torch), sysconfig.get_path("stdlib") + os.sep
_OUR_LAYERS = os.sep + os.path.join("opweld", "compat", "")
_PROGRESS_BARS = os.sep + os.path.join("tqdm", "")
_TORCH_LAYERS = within(_TORCH, "nn/modules/ fx/graph_module.py")
_TRUSTED = (
    *within(_TORCH, "__init__.py _tensor.py functional.py nn/functional.py nn/_reduction.py"),
    *within(_TORCH, "_VF.py overrides.py _ops.py _jit_internal.py _subclasses/ _library/ fx/"),
    *within(_TORCH, "_higher_order_ops/ _export/ _prims _refs/ _decomp/ _dynamo/ compiler/"),
    *within(_TORCH, "autograd/__init__.py autograd/grad_mode.py autograd/function.py amp/"),
    *within(_TORCH, "nn/parameter.py autograd/profiler.py nn/attention/__init__.py utils/_sympy/"),
    *within(_PYTHON, "re/ typing.py abc.py _py_abc.py"),
    *(folder_of(numpy), folder_of(sympy), "<frozen abc>"),
)
_ASIDE = (*within(_PYTHON, "logging/ importlib/"), "<frozen importlib", folder_of(sympy))
_watched: set[CodeType] = set()


def watched(function: F) -> F:
    """Marks a function of ours that reads the model's state, so that it counts as the user's."""
    pending = [function.__code__]
    while pending:
        _watched.add(code := pending.pop())
        pending += (x for x in code.co_consts if isinstance(x, CodeType))
    return function


def passes_on(function: F) -> F:
    """Marks a function of ours that, in a trace, only hands its arguments to watched code."""
    vars(function)["passes_on"] = True
    return function


def trust_in(code: CodeType) -> Trust:
    found = _trust_in_file(code.co_filename)
    return Trust.USER if found is Trust.TRUSTED and code in _watched else found


@functools.cache
def _trust_in_file(file: str) -> Trust:
    if file.startswith(_TORCH_LAYERS) or _OUR_LAYERS in file:
        return Trust.USER
    if file.startswith(_TRUSTED) or is_ours(file):
        return Trust.TRUSTED
    if _PROGRESS_BARS in file:  # PyTorch's own interpreter makes one
        return Trust.LIBRARY
    is_generated = file.startswith("<frozen") or file == "<string>"
    is_python = file.startswith(_PYTHON) and not is_installed(file)
    return Trust.LIBRARY if is_generated or is_python or file.startswith(_TORCH) else Trust.USER


def starts_aside(code: CodeType) -> bool:
    """What PyTorch logs, imports or calculates for itself may run anyone's code, but not the model's."""
    return code.co_filename.startswith(_ASIDE)


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def is_users_own(file: str) -> bool:
    """Whether a file belongs to no library."""
    return _trust_in_file(file) is Trust.USER and not is_installed(file) and not is_ours(file)
