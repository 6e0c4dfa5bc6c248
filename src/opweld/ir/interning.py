"""Makes equal immutable objects the same object, so sharing and comparing them is free."""

import itertools
import threading
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

T = TypeVar("T")
_instances: dict[Hashable, weakref.ref[Any]] = {}
_lock = threading.RLock()
_serials = itertools.count()
_set = object.__setattr__


def exact(value: Any) -> Hashable:
    """A key that tells apart what `==` does not: 0.0 from -0.0, and 1 from 1.0 and True."""
    if type(value) in (int, str):
        return value
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, tuple):
        return tuple(map(exact, value))
    if isinstance(value, np.ndarray):
        return np.ndarray, id(value)
    return value


class cached(Generic[T]):
    """`functools.cached_property` without its lock, which passes would spend a tenth of their time on,
    and which a forked child could find shut."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self._name, self.__doc__ = function, function.__name__, function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        # Asking for `__dict__` would give each instance one, for the collector to walk.
        _set(instance, self._name, value := self._function(instance))
        return value


class _Reference(weakref.ref[Any]):
    __slots__ = ("key",)
    key: Hashable


def _forget(
    reference: Any, remove: Any = _remove_dead_weakref, instances: Any = _instances
) -> None:
    """Deletes in one step, and only if no other thread has listed a new instance meanwhile."""
    remove(instances, reference.key)


class Interning(type):
    def __call__(cls: Any, *fields: Any) -> Any:
        key = cls, cls.identity(*fields) if cls.identity else fields
        if (known := _instances.get(key)) and (instance := known()) is not None:
            return instance
        with _lock:
            if (known := _instances.get(key)) is None or (instance := known()) is None:
                instance = type.__call__(cls, *fields)
                _set(instance, "serial", next(_serials))
                _instances[key] = reference = _Reference(instance, _forget)
                reference.key = key
        return instance


class Interned(metaclass=Interning):
    """Constructing one twice from the same positional fields gives the same object."""

    serial: int
    # From the fields to what tells instances apart, where that is not the fields themselves.
    identity: ClassVar[Any] = None
