"""Makes equal immutable objects the same object, so sharing and comparing them is free."""

import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

_instances: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_serials = itertools.count()


def exact(value: Any) -> Hashable:
    """A key that tells apart what `==` does not: 0.0 from -0.0, and 1 from 1.0 and True."""
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, tuple):
        return tuple(map(exact, value))
    if isinstance(value, np.ndarray):
        return np.ndarray, id(value)
    return value


class Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = cls, cls.identity(*fields)  # type: ignore[attr-defined]
        with _lock:
            instance = _instances.get(key)
            if instance is None:
                instance = _instances[key] = super().__call__(*fields)
                object.__setattr__(instance, "serial", next(_serials))
        return instance


class Interned(metaclass=Interning):
    """Constructing one twice from the same positional fields gives the same object."""

    serial: int

    @staticmethod
    def identity(*fields: Any) -> Hashable:
        return fields
