"""Walks a model or its arguments: the tensors in them, and all else that a trace could read."""

import dis
import enum
import functools
import logging
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opweld.pytorch.sparse_inputs import is_csr, parts_of

_PLAIN = (
    *(type(None), int, str, bytes, range, frozenset, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_BY_TEXT = (float, complex, np.generic, slice)  # NaN must equal itself, and 0.0 differ from -0.0
_CLOSED = (type, types.ModuleType, logging.Logger, torch.optim.Optimizer)
_OBJECT_DEPTH = 2  # how many objects other than modules are entered, one inside another
# The positional arguments and the keywords.
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Survey:
    """What can be reached from `root`. Equal keys mean the same trace, the tensors apart.

    In `data`, which is arguments or results, functions are not entered. An integer in an object
    there, such as a batch's number of graphs, is listed in `numbers` and left out of the key, so
    that it can vary like the size of a tensor. A CSR matrix counts as its three dense parts.
    """

    def __init__(self, root: Any, *, data: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self.sparse: list[tuple[Tensor, int, dict[str, Any]]] = []  # with its first part's position
        self.scalars: list[Any] = []
        self.modules: list[nn.Module] = []
        self.containers: list[Any] = []
        self.bindings: list[_Bindings] = []
        self.numbers: list[tuple[dict[Any, Any], Hashable]] = []
        self.opaque: list[Any] = []  # known only by identity, so they must be kept alive
        self._data = data
        self._seen: dict[int, int] = {}
        self._tokens: list[Any] = []
        self._visit(root, "", 0)
        self.key = tuple(self._tokens)

    def _visit(self, x: Any, name: str, depth: int) -> None:
        note = self._tokens.append
        if isinstance(x, _BY_TEXT):
            note((type(x), repr(x)))
        elif isinstance(x, _PLAIN):
            note((type(x), x))
        elif isinstance(x, tuple):
            note((type(x), len(x)))
            self._visit_items(x, name, depth)
        elif id(x) in self._seen:
            note(self._seen[id(x)])
        else:
            self._seen[id(x)] = len(self._seen)
            note(Tensor if isinstance(x, Tensor) else type(x))
            self._enter(x, name, depth)

    def _enter(self, x: Any, name: str, depth: int) -> None:
        if is_csr(x):
            self.sparse.append((x, len(self.tensors), extent := {"columns": x.shape[-1]}))
            self._tokens.append((x.layout, x.ndim, x.requires_grad))
            self._visit((*parts_of(x), extent), name, 1)
        elif isinstance(x, Tensor):
            self.tensors.append(x)
            self.names.append(name)
        elif isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.scalars.append(x)
        elif isinstance(x, dict):
            self.containers.append(x)
            self._tokens.append(tuple(x))
            for key, item in x.items():
                if self._data and depth and type(item) is int and item > 1:
                    self.numbers.append((x, key))
                    self._tokens.append(int)
                elif isinstance(key, str) and key.startswith("_") and not isinstance(item, Tensor):
                    self._visit(item, name, depth)
                else:
                    self._visit(item, f"{name}.{key}".lstrip("."), depth)
        elif isinstance(x, list | set):
            self.containers.append(x)
            self._tokens.append(len(x))
            self._visit_items(x, name, depth)
        elif isinstance(x, nn.Module):
            self.modules.append(x)
            self._visit(vars(x), name, 0)
        elif isinstance(x, types.MethodType):
            self._visit((x.__func__, x.__self__), name, depth)
        elif isinstance(x, functools.partial):
            self._visit((x.func, x.args, x.keywords), name, depth)
        elif isinstance(x, types.FunctionType):
            self._keep(x)
            is_library = (x.__module__ or "").startswith("torch")
            if depth < _OBJECT_DEPTH and not is_library and not self._data:
                self.bindings.append(bindings := _Bindings(x))
                self._visit_items(bindings, name, depth + 1)
        elif isinstance(x, _CLOSED) or not (attributes := _attributes(x)):
            if not isinstance(x, weakref.ref):
                self._keep(x)
        elif "__wrapped__" in attributes:
            self._keep(x)
            self._visit(x.__wrapped__, name, depth)
        elif depth < _OBJECT_DEPTH:
            self._visit(attributes, name, depth + 1)
        else:
            self._keep(x)

    def _visit_items(self, items: Iterable[Any], name: str, depth: int) -> None:
        for position, item in enumerate(items):
            self._visit(item, f"{name}.{position}" if name else "", depth)

    def _keep(self, x: Any) -> None:
        self.opaque.append(x)
        self._tokens.append(id(x))


def _attributes(x: Any) -> dict[str, Any] | None:
    found = vars(x) if type(x).__dictoffset__ else None
    return found if isinstance(found, dict) else None


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return list(dict.fromkeys(step.argval for step in loads))


class _Bindings:
    """The present values of a function's closure, and of the plain globals that it names."""

    def __init__(self, function: types.FunctionType) -> None:
        self._cells, self._scope = function.__closure__ or (), function.__globals__
        kinds = (Tensor, nn.Module, int, float, str, types.FunctionType)
        names = _global_names(function.__code__)
        self._names = [name for name in names if isinstance(self._scope.get(name), kinds)]

    def __len__(self) -> int:
        return len(self._cells) + len(self._names)

    def __iter__(self) -> Iterator[Any]:
        for cell in self._cells:
            try:
                yield cell.cell_contents
            except ValueError:
                yield None
        yield from map(self._scope.get, self._names)
