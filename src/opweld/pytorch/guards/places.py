"""A place is where a trace found a value, told as the way to it from the call."""

import collections
import enum
import threading
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.pytorch.guards.kinds import (
    CELL_CONTENTS,
    MISSING,
    can_change,
    container_base,
    instance_dict,
    is_same,
    read_slot,
)
from opweld.pytorch.guards.seal import Seal

_USUAL_PARTS = "__code__", "__defaults__", "__kwdefaults__", "__name__", "__self__", "__func__"
# Attributes of these types' objects that are stored, and not made anew for each reader.
_STORED_PARTS = {
    types.FunctionType: (*_USUAL_PARTS, "__globals__", "__closure__"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
}


class Test(enum.Enum):
    """What a later call must find in a place."""

    IDENTITY = enum.auto()
    VALUE = enum.auto()
    TYPE = enum.auto()  # What else matters of the object has places of its own.
    ALIAS = enum.auto()  # the same object as in another place


@dataclass(eq=False)
class Place:
    """It holds `fetch(owner's value, *key)`. With no owner, it holds a part of the call, or else
    `expected` itself.

    `path` is equal for the same place in another trace.
    """

    number: int
    owner: "Place | None"
    fetch: Callable[..., Any] | None
    key: tuple[Any, ...]
    test: Test
    expected: Any
    path: int
    in_arguments: bool
    label: str

    def accepts(self, found: Any, values: dict[int, Any]) -> bool:
        if self.test is Test.ALIAS:
            return found is values.get(self.expected.number, found)
        if self.test is Test.TYPE:
            return type(found) is self.expected
        return found is self.expected or self.test is Test.VALUE and is_same(found, self.expected)

    def needs(self) -> list["Place"]:
        """The places whose values it takes to check this one."""
        return [*filter(None, [self.owner]), *([self.expected] if self.test is Test.ALIAS else [])]

    def is_in_object(self) -> bool:
        """Whether the way to it goes through an attribute, and not only through containers."""
        is_attribute = self.fetch is not element and self.fetch is not entry
        return self.owner is not None and (is_attribute or self.owner.is_in_object())

    def names(self) -> list[str]:
        """The labels from the outermost object to this one."""
        inherited = self.owner.names() if self.owner else []
        return [*inherited, self.label] if self.label else inherited


def argument_path(position: int) -> int:
    """The `path` of a positional argument's place."""
    return hash((1, element, (position,)))


def entry(mapping: dict[Any, Any], key: Any) -> Any:
    return dict.get(mapping, key, MISSING)


def has_entry(mapping: dict[Any, Any], key: Any) -> bool:
    return dict.__contains__(mapping, key)


def element(sequence: Any, position: int) -> Any:
    return container_base(sequence).__getitem__(sequence, position)


def length(container: Any) -> int:
    return container_base(container).__len__(container)


def members(container: Any) -> tuple[Any, ...]:
    """A mapping's keys, or another container's items, in order."""
    return tuple(container_base(container).__iter__(container))


def contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype.str, array.shape, array.strides, array.tobytes()


def result_of(function: Any, args: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return function(*args, **dict(keywords))


def expression(place: Place, owner: str, owner_type: Any, keys: list[str]) -> str | None:
    """Faster Python text for the common fetches. The keys are names of constants."""
    is_builtin = owner_type is not None and owner_type.__module__ in ("builtins", "collections")
    if place.fetch is entry and owner_type is dict and place.expected is not MISSING:
        return f"{owner}[{keys[0]}]"
    if place.fetch is entry and is_builtin:
        return f"{owner}.get({keys[0]}, MISSING)"
    if place.fetch is has_entry and is_builtin:
        return f"({keys[0]} in {owner})"
    if place.fetch is element and is_builtin:
        return f"{owner}[{keys[0]}]"
    if place.fetch is length and is_builtin:
        return f"len({owner})"
    if place.fetch is members and owner_type in (dict, list, tuple):
        return f"tuple({owner})"
    if place.fetch is instance_dict and owner_type is not None:
        is_usual = owner_type.__getattribute__ is object.__getattribute__
        return f"{owner}.__dict__" if is_usual and owner_type is not threading.local else None
    if place.fetch is getattr and place.key[0] in _USUAL_PARTS:
        return f"{owner}.{place.key[0]}"
    if place.fetch is read_slot and place.expected is not MISSING:
        return f"{keys[0]}.__get__({owner})"
    return None


def seal(seal: Seal, place: Place, values: Mapping[int, Any]) -> bool:
    """Notes that a place keeps the very object that it has in `values`. False if it cannot."""
    value, fetch, key = values[place.number], place.fetch, place.key
    owner: Any = values[place.owner.number] if place.owner else None
    kind, base = type(owner), container_base(owner)
    if fetch is None or base is tuple and fetch in (element, length):
        pass
    elif fetch in (entry, has_entry) and type(key[0]) in (str, int):
        seal.entry(owner, *key)
    elif (fetch is length or fetch is members and not value) and base is not collections.deque:
        seal.size(owner)
    elif fetch is members and base is dict or fetch is element and base is list:
        seal.contents(owner)
    elif fetch is instance_dict and not issubclass(kind, threading.local):
        seal.attribute(owner, "__dict__")
    elif fetch is getattr and key[0] in _STORED_PARTS.get(kind, ()):
        seal.attribute(owner, *key)
    elif fetch is read_slot and key[0] is CELL_CONTENTS and value is not MISSING:
        seal.attribute(owner, "cell_contents")
    elif not (fetch is getattr and kind is types.BuiltinFunctionType):  # whose name never changes
        return False
    if place.test is Test.TYPE and can_change(type(value)):
        seal.kind(value)
    return True
