"""The kinds of Python object, by what it takes to know that one has not changed."""

import collections
import contextvars
import datetime
import decimal
import enum
import functools
import gc
import logging
import operator
import re
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "absent"})()
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)
CACHED_FUNCTION: Any = type(functools.cache(len))
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
BOUND_IN_C = (types.BuiltinFunctionType, types.MethodWrapperType)

# Compared by value.
_PLAIN = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(decimal.Decimal, datetime.timedelta, datetime.date, datetime.datetime, re.Pattern),
}
# Compared by identity. Their attributes are places like any other.
_UNIQUE = (
    *(type, types.ModuleType, types.FunctionType, types.CodeType, enum.Enum, logging.Logger),
    *(property, classmethod, staticmethod, CACHED_FUNCTION, contextvars.ContextVar, *C_METHODS),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
    *(type(threading.Lock()), type(threading.RLock()), type(MISSING), np.ufunc, np.dtype),
    *(types.GenericAlias, types.UnionType, type(vars(collections.namedtuple("_", "a"))["a"])),
    *(torch.jit.ScriptFunction, type(np.sum)),
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_plain(x: Any) -> bool:
    kind = type(x)
    if kind is tuple or kind is torch.Size or kind is frozenset:
        return all(map(is_plain, x))
    if kind is slice:
        return is_plain((x.start, x.stop, x.step))
    return kind in _PLAIN or issubclass(kind, np.number | np.bool_)


def is_same(a: Any, b: Any) -> bool:
    """For plain values. NaN equals itself, while 0.0 differs from -0.0, and 1 from True."""
    if type(a) is not type(b):
        return False
    if is_a(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))
    return a == b if type(a) in (int, str, bytes) else repr(a) == repr(b)


def is_unique(x: Any) -> bool:
    kind = type(x)
    if kind is types.BuiltinFunctionType:
        return x.__self__ is None or is_a(x.__self__, types.ModuleType)
    is_operator = kind.__module__ == "torch._ops"
    return kind is object or is_operator or issubclass(kind, _UNIQUE)


def is_a(x: Any, classes: Any) -> bool:
    """Unlike `isinstance`, it runs none of the object's own code."""
    return issubclass(type(x), classes)


def is_tensor(x: Any) -> bool:
    return is_a(x, torch.Tensor)


def can_change(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


_bases: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def native_base(kind: type) -> type:
    """The class written in C that holds an instance's data: `object` if it has only attributes."""
    if (base := _bases.get(kind)) is None:
        base = kind
        while base.__flags__ & _HEAP_TYPE and can_change(base) and not _is_extension(base):
            base = base.__base__ or object
        if base is not kind:
            _bases[kind] = base
    return base


def _is_extension(kind: type) -> bool:
    own = (vars(kind).get(name) for name in ("__new__", "__init__"))
    return any(is_a(x, BOUND_IN_C + C_METHODS) and _defines(kind, x) for x in own)


def _defines(kind: type, function: Any) -> bool:
    return getattr(function, "__objclass__", getattr(function, "__self__", None)) is kind


def container_base(x: Any) -> Any:
    """The built-in container that `x` is, or None."""
    if (kind := type(x)) in CONTAINERS:
        return kind
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def behind_proxy(proxy: Any) -> dict[Any, Any]:
    return gc.get_referents(proxy)[0]


def class_dict(kind: type) -> dict[str, Any]:
    return behind_proxy(type.__dict__["__dict__"].__get__(kind))


def instance_dict(x: Any) -> dict[str, Any]:
    if is_a(x, threading.local):
        return threading.local.__getattribute__(x, "__dict__")
    return object.__getattribute__(x, "__dict__")


def has_instance_dict(x: Any) -> bool:
    kind = type(x)
    return bool(kind.__dictoffset__) or issubclass(kind, threading.local)


def read_slot(x: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(x, type(x))
    except (AttributeError, ValueError):  # a slot or a cell that is empty
        return MISSING


def slots_of(kind: type) -> list[Any]:
    classes = (x for x in kind.__mro__ if "__slots__" in vars(x))
    return [x for c in classes for x in vars(c).values() if type(x) is types.MemberDescriptorType]


CELL_CONTENTS = vars(types.CellType)["cell_contents"]
