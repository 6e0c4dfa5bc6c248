"""Lists the tensors and modules in a model or in nested data, with their names.

It finds parameters to train and tensors to cut. What a trace depends on is for `guards` to say.
"""

import functools
import logging
import types
from typing import Any

import torch
from torch import Tensor, nn

from opweld.pytorch.guards import kinds
from opweld.pytorch.sparse_inputs import is_csr, parts_of

_CLOSED = (type, types.ModuleType, logging.Logger, torch.optim.Optimizer)
_OBJECT_DEPTH = 2  # how many objects other than modules are entered, one inside another
# The positional arguments and the keywords.
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Survey:
    """What can be reached from `root`. In `data`, which is arguments or results, functions are not
    entered. A CSR matrix is in `sparse`, and counts as its three dense parts.
    """

    def __init__(self, root: Any, *, data: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self.sparse: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.opaque: list[Any] = []  # the objects that were not entered
        self._data = data
        self._seen: dict[int, Any] = {}
        self._visit(root, "", 0)

    def _visit(self, x: Any, name: str, depth: int) -> None:
        if id(x) in self._seen or kinds.is_plain(x):
            return
        self._seen[id(x)] = x
        if is_csr(x):
            self.sparse.append(x)
            self._visit(parts_of(x), name, depth)
        elif isinstance(x, Tensor):
            self.tensors.append(x)
            self.names.append(name)
        elif isinstance(x, dict):
            for key, item in x.items():
                is_inner = isinstance(key, str) and key[:1] == "_" and not isinstance(item, Tensor)
                self._visit(item, name if is_inner else f"{name}.{key}".lstrip("."), depth)
        elif kinds.container_base(x):
            for position, item in enumerate(x):
                self._visit(item, f"{name}.{position}" if name else "", depth)
        elif isinstance(x, nn.Module):
            self.modules.append(x)
            self._visit(vars(x), name, 0)
            if isinstance(x, torch.jit.ScriptModule):
                self._visit(x.state_dict(keep_vars=True), name, 0)
        elif isinstance(x, types.MethodType):
            self._visit((x.__func__, x.__self__), name, depth)
        elif isinstance(x, functools.partial):
            self._visit((x.func, x.args, x.keywords), name, depth)
        else:
            self._enter_object(x, name, depth)

    def _enter_object(self, x: Any, name: str, depth: int) -> None:
        is_open = not isinstance(x, _CLOSED) and kinds.has_instance_dict(x)
        if isinstance(x, types.FunctionType):
            self.opaque.append(x)
            is_library = (x.__module__ or "").partition(".")[0] == "torch"
            if depth < _OBJECT_DEPTH and not is_library and not self._data:
                self._visit(_variables_of(x), name, depth + 1)
        elif is_open and "__wrapped__" in vars(x):
            self.opaque.append(x)
            self._visit(x.__wrapped__, name, depth)
        elif is_open and vars(x) and depth < _OBJECT_DEPTH:
            self._visit(vars(x), name, depth + 1)
        else:
            self.opaque.append(x)


def _variables_of(function: types.FunctionType) -> list[Any]:
    """What is in a function's closure, and the tensors, modules and functions that it names."""
    cells = [kinds.read_slot(x, kinds.CELL_CONTENTS) for x in function.__closure__ or ()]
    named = map(function.__globals__.get, function.__code__.co_names)
    return [*cells, *(x for x in named if isinstance(x, Tensor | nn.Module | types.FunctionType))]
