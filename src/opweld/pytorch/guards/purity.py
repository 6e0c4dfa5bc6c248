"""The callables that are not watched, and are known to depend only on their arguments."""

import types
import weakref
from types import CodeType
from typing import Any

import numpy as np
import torch

from opweld.ir.source import is_ours
from opweld.pytorch.guards import kinds
from opweld.pytorch.guards.kinds import is_a
from opweld.pytorch.guards.trust import folder_of, within

# Trusted code that changes the process, or reads what is outside it.
_IMPURE_FILES = within(folder_of(np), "random/ lib/npyio lib/_npyio _core/memmap core/memmap")
_IMPURE_PREFIXES = ("set_", "use_", "_set_", "seterr")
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


def is_pure(function: Any) -> bool:
    kind = type(function)
    if kind is types.FunctionType:
        return not _is_impure(function.__code__)
    if issubclass(kind, type):
        if kind is type(torch.FloatTensor) or issubclass(function, torch.Tensor | BaseException):
            return True
        return _is_pure_class(kinds.native_base(function))
    owner: Any = getattr(function, "__objclass__", getattr(function, "__self__", None))
    if kind in (*kinds.BOUND_IN_C, *kinds.C_METHODS) and is_a(owner, type):
        is_torch = owner is torch.Tensor.__base__ or owner.__name__ == "_VariableFunctionsClass"
        return is_torch or _is_pure_class(kinds.native_base(owner), function.__name__)
    if kind is types.BuiltinFunctionType:
        if owner is not None and not is_a(owner, types.ModuleType):
            is_extension = type(owner).__module__.startswith("pybind11") or not function.__module__
            if not is_extension and type(owner).__name__ != "PyCapsule":
                return False
        module = function.__module__ or getattr(owner, "__name__", "")
        return _is_pure_function(module, function.__name__)
    method = getattr(kind, "__call__", None)  # noqa: B004
    if type(method) is types.FunctionType:
        return not _is_impure(method.__code__)
    if kind is np.ufunc or kind is type(np.sum):
        name, module = function.__name__, getattr(function, "__module__", None) or "numpy"
        return _is_pure_function(module, name) and not name.startswith("save")
    return kind in (types.GenericAlias, weakref.ref) or not callable(function)


def _is_impure(code: CodeType) -> bool:
    """For trusted code."""
    is_setter = code.co_qualname.startswith(_IMPURE_PREFIXES) and not is_ours(code.co_filename)
    return is_setter or code.co_filename.startswith(_IMPURE_FILES)


def _is_pure_function(module: str, name: str) -> bool:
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


def _is_pure_class(kind: type, method: str = "") -> bool:
    """For a class in C: whether to make one, or to call a method, involves only the arguments."""
    module = kind.__module__
    if issubclass(kind, _TORCH_VALUES) or module == "torch.return_types":
        return True
    if module in ("_thread", "re", "decimal"):
        return not method.startswith("acquire")  # A trace that is given up would keep the lock.
    return module in _PURE_CLASSES or _is_numpy(module) and method not in _NUMPY_IMPURE


def _is_numpy(module: str) -> bool:
    return module.partition(".")[0] == "numpy" and not module.startswith("numpy.random")
