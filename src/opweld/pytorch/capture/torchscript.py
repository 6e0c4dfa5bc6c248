"""Runs TorchScript in a trace, one node at a time.

TorchScript's own executor would fix every size, and would not tell the tracer of a module's tensors.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch import private
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.watcher import Watcher

# TorchScript holds a dtype as its position here.
_DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16),
    *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
)
_LOOKUPS = ("hasattr", "getattr", "contains", "_has_method", "_get_method")


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _raise(message: str, *_: Any) -> None:
    raise torch.jit.Error(message)


# For any operands.
_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    **dict.fromkeys(("ListUnpack", "TupleUnpack", "unchecked_cast"), lambda x: x),
    **dict.fromkeys(("TupleIndex", "__getitem__"), operator.getitem),
    **{
        x: operator.attrgetter(x)
        for x in ("device", "is_cuda", "is_nested", "requires_grad", "data")
    },
    "Uninitialized": lambda: None,
    "RaiseException": _raise,
    "NumToTensor": lambda x: torch.scalar_tensor(
        x, dtype=torch.float64 if type(x) is float else torch.int64
    ),
    "dtype": lambda x: _DTYPES.index(x.dtype),
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "dim": Tensor.dim,
    "numel": Tensor.numel,
    "format": lambda text, *_: text,  # Only an error's message is made so.
    "warn": lambda *_: None,
    "append": _append,
    "extend": list.extend,
    "_set_item": operator.setitem,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__contains__": operator.contains,
    "__range_length": lambda *bounds: len(range(*bounds)),
    "__derive_index": lambda index, start, step: start + index * step,
    **{name.title(): kind for name, kind in {"int": int, "float": float, "bool": bool}.items()},
    "IntImplicit": int,
    "FloatImplicit": float,
    "ScalarImplicit": Tensor.item,
    "len": len,
    "list": list,
}
# For operands that are numbers, lists or text.
_ON_PYTHON: dict[str, Callable[..., Any]] = {
    **{
        x: getattr(operator, x)
        for x in ["add", "sub", "mul", "neg", "floordiv", "pow", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    **{x: getattr(math, x) for x in ("sqrt", "exp", "log", "floor", "ceil", "sin", "cos")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "add_": operator.iadd,
    "__not__": operator.not_,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "max": max,
    "min": min,
    "abs": abs,
    "sum": sum,
    "slice": lambda items, *bounds: items[slice(*bounds)],
}


def is_script(function: Any) -> bool:
    return type(function) is torch.jit.ScriptFunction or type(function) is torch.ScriptMethod


def is_lookup(method: Any) -> bool:
    is_scripted = type(method.__self__) in (torch.ScriptModule, private.ScriptedChildren)
    return is_scripted and method.__name__ in _LOOKUPS


def look_up(watcher: Watcher, method: Any, name: str) -> Any:
    """Python asks a scripted module for an attribute. Which ones it has cannot change."""
    ledger, module = watcher.ledger, method.__self__
    ledger.pin(module)
    with private.real_tensors():
        if method.__name__ == "getattr" and ledger.place_of(module):
            return ledger.read(module, type(module).getattr, name, label=name)
        ledger.adopt(found := method(name))
    return found


def run(watcher: Watcher, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    watcher.ledger.pin(function)
    watcher.ledger.deep((args, kwargs))
    is_method = type(function) is torch.ScriptMethod
    given = [_Module(()), *args] if is_method else list(args)
    for parameter in function.schema.arguments[len(given) :]:
        if parameter.name not in kwargs and not parameter.has_default_value():
            raise TypeError(f"{function.name} needs the argument {parameter.name}")
        given.append(kwargs.get(parameter.name, parameter.default_value))
    with watcher.switched(False):
        (result,) = _Interpreter(watcher, function).run(function.inlined_graph, given)
    return result


class _Module:
    """A scripted module, by the names that lead to it from the method's owner."""

    def __init__(self, path: tuple[str, ...]) -> None:
        self.path = path


def _attribute(method: Any, path: tuple[str, ...]) -> Any:
    return functools.reduce(lambda module, name: module.getattr(name), path, method.owner)


class _Interpreter:
    def __init__(self, watcher: Watcher, function: Any) -> None:
        self._watcher, self._function = watcher, function
        self._values: dict[int, Any] = {}

    def run(self, block: Any, inputs: list[Any]) -> list[Any]:
        self._bind(block.inputs(), inputs)
        for node in block.nodes():
            result = self._call(node, [self._values[x.unique()] for x in node.inputs()])
            is_one = node.outputsSize() == 1 and not node.kind().endswith(("Unpack", "If", "Loop"))
            self._bind(node.outputs(), [result] if is_one else result or ())
        return [self._values[x.unique()] for x in block.outputs()]

    def _bind(self, names: Any, values: Any) -> None:
        self._values.update(zip((x.unique() for x in names), values, strict=True))

    def _call(self, node: Any, args: list[Any]) -> Any:
        space, _, name = node.kind().partition("::")
        if name == "Constant":
            return self._constant(node.output().toIValue())
        if name == "GetAttr":
            return self._get(node, (*args[0].path, node.s("name")))
        if name == "If":
            return self.run(list(node.blocks())[0 if args[0] else 1], [])
        if name == "Loop":
            return self._loop(next(node.blocks()), *args)
        if name in _STRUCTURAL:
            return self._in_python(_STRUCTURAL[name], args)
        has_tensors = any(isinstance(x, Tensor) for x in private.tree_leaves(args))
        if name in _ON_PYTHON and (not has_tensors or isinstance(args[0], list)):
            return self._in_python(_ON_PYTHON[name], args)
        if space == "prim":
            refuse(f"TorchScript's {node.kind()} cannot be compiled; use the unscripted module")
        schema = private.parse_schema(node.schema())
        op = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
        named = {x.name: y for x, y in zip(schema.arguments, args, strict=True) if x.kwarg_only}
        return op(*args[: len(args) - len(named)], **named)

    def _in_python(self, function: Any, args: list[Any]) -> Any:
        if function in (int, float, len, min, max) or function in vars(math).values():
            return self._watcher.calls.call(function, *args)  # which keeps a size symbolic
        changes = function in (_append, list.extend, operator.setitem, operator.iadd)
        if changes and self._watcher.ledger.place_of(args[0]):
            refuse("TorchScript changes a container that outlives the call; return a new one")
        return function(*args)

    def _loop(self, body: Any, count: Any, goes_on: Any, *carried: Any) -> Any:
        step = 0
        while step < count and goes_on:
            goes_on, *carried = self.run(body, [step, *carried])  # type: ignore[assignment]
            step += 1
        return carried

    def _constant(self, value: Any) -> Any:
        for x in private.tree_leaves(value):
            if isinstance(x, Tensor):
                self._watcher.ledger.adopt(x)
        return value

    def _get(self, node: Any, path: tuple[str, ...]) -> Any:
        if node.output().type().kind() == "ClassType":
            return _Module(path)
        ledger = self._watcher.ledger
        with private.real_tensors():
            found = ledger.read(self._function, _attribute, path, label=".".join(path))
        ledger.deep(found)
        return found
