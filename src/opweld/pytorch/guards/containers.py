"""What the methods of lists, dicts and the other built-in containers read and change."""

import collections
from typing import Any

import torch

from opweld.pytorch.guards import attributes
from opweld.pytorch.guards.kinds import MISSING, container_base, is_a
from opweld.pytorch.guards.ledger import Ledger

_BY_KEY = ("get", "__getitem__")
_BY_MEMBER = ("items", "values", "copy", "__iter__", "__reversed__")
# These change a container in the same way whatever it holds.
_BLIND = ("append", "appendleft", "insert", "add", "discard", "clear", "reverse", "rotate")
_FROM_ITERABLE = ("extend", "extendleft", "update", "__iadd__", "__ior__")
_OTHER_CHANGES = (
    *("pop", "popleft", "popitem", "remove", "sort", "move_to_end", "__setitem__", "__delitem__"),
    *("difference_update", "intersection_update", "symmetric_difference_update", "__init__"),
    *("__imul__", "__iand__", "__isub__", "__ixor__"),
)


def call(
    ledger: Ledger, method: Any, container: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if method.__name__ == "get" and args and type(args[0]) is torch.SymInt:
        args = int(args[0]), *args[1:]
    args, kwargs = note_call(ledger, method, container, args, kwargs)
    try:
        return watched_call(method, container, *args, **kwargs)
    except Exception:
        if method.__name__ in _OTHER_CHANGES:
            ledger.journal.retract(method, container)
        raise


def note_call(
    ledger: Ledger, method: Any, container: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For a method in C that is about to run. Gives the arguments to run it with."""
    name, is_mapping = method.__name__, is_a(container, dict)
    is_known = ledger.place_of(container) is not None
    if name in _BY_KEY and args:
        note_load(ledger, container, args[0], fills=name != "get")
    elif name == "__contains__" and args:
        ledger.deep(args[0])
        ledger.membership(container, args[0])
    elif name == "__len__":
        ledger.size(container)
    elif name == "keys":
        ledger.keys(container)
    elif name in _BY_MEMBER:
        ledger.whole(container)
    elif is_mapping and name in ("__setitem__", "__delitem__", "pop", "setdefault") and args:
        _note_entry(ledger, name, container, *args, *kwargs.values())
    elif name in ("add", "discard") and args and (args[0] in container) == (name == "add"):
        ledger.deep((container, args))
    elif name in (*_BLIND, *_FROM_ITERABLE, *_OTHER_CHANGES):
        if name in _FROM_ITERABLE or name == "__init__":
            args = tuple(_drained(ledger, x, is_mapping) for x in args)
        if is_a(container, set) or name in ("remove", "sort", "move_to_end"):
            ledger.deep((args, kwargs))
        if name in _OTHER_CHANGES:
            (ledger.deep if name in ("remove", "sort") else ledger.whole)(container)
        if is_known and kwargs and name != "update":
            ledger.refuse(f"the model calls {name} with keywords on a container that outlives it")
        if is_known:
            ledger.journal.change(method, container, *args)
        if is_known and kwargs:
            ledger.journal.change(method, container, dict(kwargs))
    else:
        ledger.deep((container, args, kwargs))
    return args, kwargs


def note_load(ledger: Ledger, container: Any, key: Any, fills: bool = True) -> None:
    ledger.deep(key)
    ledger.item(container, key)
    if (
        fills
        and is_a(container, collections.defaultdict)
        and ledger.place_of(container)
        and not dict.__contains__(container, key)
        and container.default_factory
    ):
        factory = ledger.read(container, getattr, "default_factory")
        if factory not in (list, dict, set, int, float, collections.deque):
            ledger.refuse("the model makes a defaultdict call a function of its own")
        attributes.store_entry(ledger, container, key, value := factory())
        dict.__setitem__(container, key, value)


def _note_entry(ledger: Ledger, name: str, mapping: Any, key: Any, value: Any = None) -> None:
    ledger.deep(key)
    if name == "__setitem__":
        attributes.store_entry(ledger, mapping, key, value)
    elif name == "setdefault":
        if ledger.entry(mapping, key) is MISSING:
            attributes.store_entry(ledger, mapping, key, value)
    elif ledger.entry(mapping, key) is not MISSING:
        attributes.store_entry(ledger, mapping, key, MISSING)


def _drained(ledger: Ledger, source: Any, as_mapping: bool) -> Any:
    """A copy, since an iterator can be used only once, and a container may change later."""
    if as_mapping and not hasattr(source, "keys"):
        ledger.deep(source)
    ledger.whole(source)
    if source is None or is_a(source, int) or not container_base(source) and callable(source):
        return source  # the length of a deque, or the factory of a defaultdict
    return watched_call(dict if as_mapping else list, source)


def watched_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call for the traced code. The watcher knows this frame, and follows what it calls."""
    return function(*args, **kwargs)
