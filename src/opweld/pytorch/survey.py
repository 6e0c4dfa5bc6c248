"""Walks a model or its arguments: the tensors in them, and all else that a trace could read."""

import copy
import dis
import enum
import functools
import logging
import operator
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opweld.errors import Unsupported
from opweld.pytorch.sparse_inputs import is_csr, parts_of

_PLAIN = (
    *(type(None), int, str, bytes, range, frozenset, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_BY_TEXT = (float, complex, np.generic, slice)  # NaN must equal itself, and 0.0 differ from -0.0
_CLOSED = (type, types.ModuleType, logging.Logger, torch.optim.Optimizer)
_OBJECT_DEPTH = 2  # how many objects other than modules are entered, one inside another
DELETED = object()
# The positional arguments and the keywords.
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Assignment:
    """`forward` set `name` in a dict or object: the survey's container at `position`."""

    position: int
    name: Hashable
    value: Any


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


class Watch:
    """Tells quickly whether some containers still hold the very same objects."""

    def __init__(self, containers: Iterable[Any]) -> None:
        containers = list(containers)
        self._empty = [x for x in containers if not x]
        self._filled = [x.values() if isinstance(x, dict) else x for x in containers if x]
        self._lengths = list(map(len, self._filled))
        self._items = list(chain(*self._filled))

    def unchanged(self) -> bool:
        filled = self._filled
        return (
            not any(self._empty)
            and list(map(len, filled)) == self._lengths
            and all(map(operator.is_, chain(*filled), self._items))
        )


class Snapshot:
    """The contents of a survey's containers, for undoing what a trace does to them."""

    def __init__(self, survey: Survey) -> None:
        self._containers = survey.containers
        self._before = [dict(x) if isinstance(x, dict) else list(x) for x in survey.containers]
        self._bindings = Watch(survey.bindings)

    def undo(self) -> tuple[list[Assignment], list[str]]:
        """Restores all it can. Gives the changes that a call can repeat, and names the others."""
        assignments = []
        lost = [] if self._bindings.unchanged() else ["a global or nonlocal variable"]
        for position, (now, before) in enumerate(zip(self._containers, self._before, strict=True)):
            if isinstance(before, dict):
                for name in {**before, **now}:
                    old, new = before.get(name, DELETED), now.get(name, DELETED)
                    if new is not old:
                        assign(now, name, old)
                        # A number that keeps changing would compile anew at every call.
                        if type(old) in (int, float) and type(new) in (int, float) and old != new:
                            lost.append(f"the Python number `{name}`")
                        assignments.append(Assignment(position, name, new))
            elif len(now) != len(before) or not all(map(operator.is_, now, before)):
                lost.append(f"a Python {type(now).__name__}")
                now.clear()
                (now.extend if isinstance(now, list) else now.update)(before)
        return assignments, lost


def assign(container: dict[Any, Any], name: Hashable, value: Any) -> None:
    if value is DELETED:
        container.pop(name, None)
    else:
        container[name] = value


def rebuild(template: Any, parts: Mapping[int, Any]) -> Any:
    """A copy of `template` with `parts`, by id, in place of some objects in it."""
    kind = type(template)
    if id(template) in parts:
        return parts[id(template)]
    if kind is tuple or kind is list:
        return kind([rebuild(item, parts) for item in template])
    if kind is dict:
        return {name: rebuild(item, parts) for name, item in template.items()}
    return copy_with(template, parts)


def copy_with(original: Any, parts: Mapping[int, Any]) -> Any:
    """As `rebuild`, and an object that occurs twice is still one object."""
    try:
        return copy.deepcopy(original, dict(parts))
    except (TypeError, RuntimeError, copy.Error) as error:
        message = f"arguments and results must allow copy.deepcopy, which failed: {error}"
        raise Unsupported(message) from error
