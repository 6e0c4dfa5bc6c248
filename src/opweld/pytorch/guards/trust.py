"""Which Python code is watched, and which functions are known to depend only on their arguments."""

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


def _folder(module: Any) -> str:
    return os.path.dirname(module.__file__) + os.sep


def _within(folder: str, names: str) -> tuple[str, ...]:
    return tuple(folder + name.replace("/", os.sep) for name in names.split())


_TORCH, _PYTHON = _folder(torch), sysconfig.get_path("stdlib") + os.sep
_OUR_LAYERS = os.sep + os.path.join("opweld", "compat", "")
_PROGRESS_BARS = os.sep + os.path.join("tqdm", "")
_TORCH_LAYERS = _within(_TORCH, "nn/modules/ fx/graph_module.py")
_TRUSTED = (
    *_within(_TORCH, "__init__.py _tensor.py functional.py nn/functional.py nn/_reduction.py"),
    *_within(_TORCH, "_VF.py overrides.py _ops.py _jit_internal.py _subclasses/ _library/ fx/"),
    *_within(_TORCH, "_higher_order_ops/ _export/ _prims _refs/ _decomp/ _dynamo/ compiler/"),
    *_within(_TORCH, "autograd/__init__.py autograd/grad_mode.py autograd/function.py amp/"),
    *_within(_TORCH, "nn/parameter.py autograd/profiler.py nn/attention/__init__.py utils/_sympy/"),
    *_within(_PYTHON, "re/ typing.py abc.py _py_abc.py"),
    *(_folder(numpy), _folder(sympy), "<frozen abc>"),
)
# Trusted code that changes the process, or reads what is outside it.
_IMPURE_FILES = _within(_folder(numpy), "random/ lib/npyio lib/_npyio _core/memmap core/memmap")
_ASIDE = (*_within(_PYTHON, "logging/ importlib/"), "<frozen importlib", _folder(sympy))
_IMPURE_PREFIXES = ("set_", "use_", "_set_", "seterr")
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


def is_impure(code: CodeType) -> bool:
    """For trusted code."""
    is_setter = code.co_qualname.startswith(_IMPURE_PREFIXES) and not is_ours(code.co_filename)
    return is_setter or code.co_filename.startswith(_IMPURE_FILES)


_PURE_BUILTINS = frozenset(
    [
        "abs",
        "all",
        "any",
        "ascii",
        "bin",
        "chr",
        "divmod",
        "format",
        "hex",
        "oct",
        "ord",
        "pow",
        "repr",
        "round",
        "sorted",
        "sum",
        "min",
        "max",
        "hash",
        "issubclass",
        "__build_class__",
        "compile",
    ]
)
_PURE_MODULES = frozenset(
    [
        "math",
        "cmath",
        "_operator",
        "_functools",
        "itertools",
        "_collections",
        "_bisect",
        "_abc",
        "_sre",
        "_weakref",
        "_struct",
        "_typing",
        "_string",
        "unicodedata",
        "_statistics",
        "_json",
    ]
)
_OPERATORS_IN_PLACE = frozenset(
    ["setitem", "delitem", "iadd", "iconcat", "imul", "ior", "iand", "isub", "ixor", "call"]
)
_TORCH_OPERATORS = (
    "torch",
    *(f"torch._C._{x}" for x in ("nn", "linalg", "fft", "special", "sparse")),
)
_TORCH_QUESTIONS = ("is_", "get_", "has_", "are_", "log_api_usage", "parse_to", "infer_size")
_NUMPY_IMPURE = ("fromfile", "tofile", "dump", "seterrobj")
_PURE_CLASSES = (
    "builtins",
    "itertools",
    "collections",
    "functools",
    "operator",
    "types",
    "weakref",
)
_TORCH_VALUES = (torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo)


def is_pure_function(module: str, name: str) -> bool:
    """For a function in C that belongs to no class."""
    if module == "builtins":
        return name in _PURE_BUILTINS
    if module in _PURE_MODULES:
        return name not in _OPERATORS_IN_PLACE and not name.startswith("insort")
    if (module, name) == ("torch._C", "_set_grad_enabled"):  # A trace must end in its first mode.
        return True
    if module == "torch._C" or module.startswith("torch._C.") and module not in _TORCH_OPERATORS:
        return module != "torch._C._autograd" and name.lstrip("_").removeprefix("cuda_").startswith(
            _TORCH_QUESTIONS
        )
    if module in _TORCH_OPERATORS:
        return not name.startswith(_IMPURE_PREFIXES)
    if module == "sys":
        return name in ("intern", "exc_info", "exception", "getrecursionlimit")
    if module == "_thread":
        return name in ("get_ident", "allocate_lock")
    return _is_numpy(module) and name not in _NUMPY_IMPURE


def is_pure_class(kind: type, method: str = "") -> bool:
    """For a class in C: whether to make one, or to call a method, involves only the arguments."""
    module = kind.__module__
    if issubclass(kind, _TORCH_VALUES) or module == "torch.return_types":
        return True
    if module in ("_thread", "re", "decimal"):
        return not method.startswith("acquire")  # A trace that is given up would keep the lock.
    return module in _PURE_CLASSES or _is_numpy(module) and method not in _NUMPY_IMPURE


def _is_numpy(module: str) -> bool:
    return module.partition(".")[0] == "numpy" and not module.startswith("numpy.random")
