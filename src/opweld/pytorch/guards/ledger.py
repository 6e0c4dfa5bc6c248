"""The places that a trace has read.

An object is known if the trace found it in a place. Any other object was made by the trace, so that
reading it needs no guard and changing it is no side effect.
"""

import collections
import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from opweld.pytorch.guards import kinds, places
from opweld.pytorch.guards.journal import Journal
from opweld.pytorch.guards.kinds import (
    MISSING,
    container_base,
    is_a,
    is_plain,
    is_tensor,
    is_unique,
)
from opweld.pytorch.guards.places import Place, Test

# The attributes that a callable object of these types is made of.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    types.FunctionType: ("__code__", "__globals__", "__closure__"),
    slice: ("start", "stop", "step"),
}
_INTERNAL_NAMES = ("_modules", "_parameters", "_buffers", "_store", "_mapping", "cell_contents")


class Ledger:
    """`vary` may give a symbol for a number that was just read, which then stands in its place."""

    def __init__(
        self, refuse: Callable[[str], NoReturn], vary: Callable[[Place, Any], Any]
    ) -> None:
        self.places: list[Place] = []
        self.journal = Journal()
        self.refuse, self._vary = refuse, vary
        # Code whose results go to a function in C, which may look into them.
        self.feeds_c: set[types.CodeType] = set()
        self.compares_containers = False
        # The places of plain values, once for each read, and those that a backward has read.
        self.variables_read: list[Place] = []
        self.read_by_backward: list[Place] = []
        # The tensors that the trace has made and given an attribute, with its name.
        self.decorated: list[tuple[Any, str]] = []
        self._values: list[Any] = []
        self._known: dict[int, Place] = {}
        self._asked: dict[Any, Place] = {}
        self._unused_text: dict[int, list[Place]] = {}
        self._used_text: dict[int, str] = {}

    def place_of(self, x: Any) -> Place | None:
        return self._known.get(id(x))

    def value_in(self, place: Place) -> Any:
        return self._values[place.number]

    def start(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """The parts of the call are the first places."""
        for number, x in enumerate((function, args, kwargs)):
            self._known[id(x)] = place = self._add(None, None, (), x, number, number > 0, "")
            if number or not is_unique(x):
                place.test, place.expected = Test.TYPE, type(x)
        self._read_parts(function)
        self.whole(args)
        self.whole(kwargs)

    def adopt(self, x: Any) -> None:
        """Makes known an object that every call will meet, such as a class or a module's globals."""
        if id(x) not in self._known and not is_plain(x):
            self._known[id(x)] = self._add(None, None, (), x, id(x), False, "")
            self._read_parts(x)

    def pin(self, x: Any) -> None:
        """Demands this very object of later calls, if it is known."""
        if (place := self._known.get(id(x))) and place.test is Test.TYPE:
            place.test, place.expected = Test.IDENTITY, x

    def read(
        self, owner: Any, fetch: Callable[..., Any], *key: Any, label: Any = "", exact: bool = False
    ) -> Any:
        """Notes `fetch(owner, *key)` as it was before the trace, and gives it."""
        start = self._known[id(owner)]
        question = start.number, fetch, key
        if (place := self._asked.get(question)) is None:
            value = fetch(self.journal.original(owner) if fetch in _OF_ITEMS else owner, *key)
            path = hash((start.path, fetch, key))
            name = "" if label in _INTERNAL_NAMES else str(label)
            place = self._add(start, fetch, key, value, path, start.in_arguments, name)
            self._asked[question] = place
            self._choose_test(place, value, exact)
        return self._values[place.number]

    def has_read(self, owner: Any, key: Any) -> Place | None:
        number = self._known[id(owner)].number
        fetches = places.entry, kinds.read_slot
        return next(filter(None, (self._asked.get((number, x, (key,))) for x in fetches)), None)

    def entry(self, mapping: dict[Any, Any], key: Any) -> Any:
        """The value of a key, or MISSING."""
        if id(mapping) in self._known:
            if not is_plain(key) and not is_unique(key):
                self.whole(mapping)
            elif not self.journal.has_set(mapping, key):
                self._read_variable(mapping, places.entry, key, key)
        return dict.get(mapping, key, MISSING)

    def slot(self, owner: Any, descriptor: Any, label: str = "") -> Any:
        if id(owner) in self._known and not self.journal.has_set(owner, descriptor):
            self._read_variable(owner, kinds.read_slot, descriptor, label or descriptor.__name__)
        return kinds.read_slot(owner, descriptor)

    def attributes(self, x: Any) -> dict[str, Any]:
        if issubclass(type(x), type):
            self.adopt(found := kinds.class_dict(x))
            return found
        if id(x) not in self._known:
            return kinds.instance_dict(x)
        if self._known[id(x)].test is Test.IDENTITY and is_a(x, types.ModuleType):
            self.adopt(vars(x))
            return vars(x)
        return self.read(x, kinds.instance_dict)

    def item(self, container: Any, key: Any) -> None:
        container = self._unwrapped(container)
        if id(container) not in self._known:
            self._use_text(container)
        elif is_a(container, dict):
            self.entry(container, key)
        elif type(key) is int and container_base(container) and not self.journal.has(container):
            if -(count := self.read(container, places.length)) <= key < count:
                self._read_variable(container, places.element, key % count, key % count)
        else:
            self.whole(container)

    def membership(self, container: Any, key: Any) -> None:
        container = self._unwrapped(container)
        if not is_a(container, dict):
            self.deep(container)
        elif not is_plain(key) and not is_unique(key):
            self.keys(container)
        elif id(container) in self._known and not self.journal.has_set(container, key):
            self.read(container, places.has_entry, key, label=key)

    def size(self, x: Any) -> None:
        x = self._unwrapped(x)
        if id(x) in self._known and container_base(x):
            self.read(x, places.length)
        else:
            self.whole(x)

    def keys(self, mapping: Any) -> tuple[Any, ...]:
        if id(mapping) not in self._known:
            return ()
        found = self.read(mapping, places.members, exact=True)
        self.deep(found)
        return found

    def whole(self, x: Any) -> None:
        """Reads which objects a container holds, but not what is in those."""
        x = self._unwrapped(x)
        if id(x) not in self._known:
            return self._use_text(x)
        base = container_base(x)
        if is_a(x, dict):
            for position, key in enumerate(self.keys(x)):
                if is_plain(key) or is_unique(key):
                    self._read_variable(x, places.entry, key, key)
                else:
                    self.read(self.read(x, _values), places.element, position, label=position)
        elif base in (set, frozenset):
            self.keys(x)
        elif base:
            for position in range(self.read(x, places.length)):
                self._read_variable(x, places.element, position, position)
            if base is collections.deque:
                self.read(x, getattr, "maxlen")
        elif is_a(x, np.ndarray) and not x.dtype.hasobject:
            self.read(x, places.contents, exact=True)
            self.journal.keep_array(x)
        elif not _is_accounted_for(x):
            self.refuse(f"the model uses a {type(x).__name__}, whose state cannot be followed")

    def deep(self, x: Any) -> None:
        """Reads all that a function in C can see of an object without calling its methods."""
        pending, seen = [x], {}
        while pending:
            if id(x := self._unwrapped(pending.pop())) in seen or is_tensor(x):
                continue
            seen[id(x)] = x
            self.whole(x)
            kind = type(x)
            if base := container_base(x):
                pending += base.__iter__(x)
                pending += dict.values(x) if is_a(x, dict) else ()
            elif kind is types.FunctionType:
                self.feeds_c.add(x.__code__)
            elif kind is types.GeneratorType:
                self.feeds_c.add(x.gi_code)
            elif kind in _PARTS:
                pending += (getattr(x, name) for name in _PARTS[kind] if name != "__self__")
            elif issubclass(kind, types.SimpleNamespace):
                pending.append(self.attributes(x))
            elif kinds.native_base(kind) is kind and not is_plain(x) and not is_unique(x):
                pending += gc.get_referents(x)  # an iterator or a view, with what it goes over

    def _read_variable(self, owner: Any, fetch: Callable[..., Any], key: Any, label: Any) -> None:
        count = len(self.places)
        value = self.read(owner, fetch, key, label=label)
        if type(value) in (bool, int, float, str):
            self.variables_read.append(self._asked[self._known[id(owner)].number, fetch, (key,)])
        if type(value) in (int, float) and len(self.places) > count:
            is_settable = fetch is not places.element or container_base(owner) is list
            is_settable &= getattr(key, "__objclass__", None) in (None, types.CellType) or (
                "__slots__" in vars(key.__objclass__)
            )
            if is_settable and self.journal.is_as_it_was(owner, key):
                place = self.places[count]
                if (symbol := self._vary(place, value)) is not None:
                    place.test, place.expected = Test.TYPE, type(value)
                    self.journal.lend(owner, key, symbol)

    def _add(self, owner: Any, fetch: Any, key: Any, value: Any, *about: Any) -> Place:
        place = Place(len(self.places), owner, fetch, key, Test.IDENTITY, value, *about)
        self.places.append(place)
        self._values.append(value)
        return place

    def _choose_test(self, place: Place, value: Any, exact: bool) -> None:
        may_go_unused = place.in_arguments and not exact
        if value is None or type(value) is bool:
            return
        if may_go_unused and type(value) is str and id(value) not in self._used_text:
            place.test, place.expected = Test.TYPE, str
            self._unused_text.setdefault(id(value), []).append(place)
        elif is_plain(value) and not (may_go_unused and type(value) is tuple and value):
            place.test = Test.VALUE
        elif is_unique(value) and not (place.in_arguments and type(value) is types.FunctionType):
            if value is not MISSING:
                self._known.setdefault(id(value), place)
        elif (first := self._known.setdefault(id(value), place)) is not place:
            place.test, place.expected = Test.ALIAS, first
        else:
            place.test, place.expected = Test.TYPE, type(value)
            self._read_parts(value)

    def _read_parts(self, x: Any) -> None:
        kind = functools.partial if issubclass(type(x), functools.partial) else type(x)
        if is_unique(x) and self._known[id(x)].test is Test.IDENTITY:
            return
        for name in _PARTS.get(kind, ()):
            part = self.read(x, getattr, name, exact=name == "__name__")
            if name == "__globals__":
                self.pin(part)
            elif name in ("args", "keywords", "__closure__"):
                self.whole(part)
        if kind in weakref.ProxyTypes:
            self.refuse("the model uses a weak proxy, whose object cannot be followed")

    def _use_text(self, x: Any) -> None:
        """Text in the arguments, such as a file name, matters only once something looks at it."""
        if type(x) is str:
            self._used_text[id(x)] = x
            for place in self._unused_text.pop(id(x), ()):
                place.test, place.expected = Test.VALUE, x

    def _unwrapped(self, x: Any) -> Any:
        if type(x) is not types.MappingProxyType:
            return x
        return self.read(x, kinds.behind_proxy) if id(x) in self._known else kinds.behind_proxy(x)


def _values(mapping: dict[Any, Any]) -> list[Any]:
    return list(container_base(mapping).values(mapping))


_OF_ITEMS = (places.entry, places.has_entry, places.element, places.length, places.members, _values)


def _is_accounted_for(x: Any) -> bool:
    """Whether all the state of an object is reached through attributes, or by a call we know."""
    base = kinds.native_base(type(x))
    simple = (object, types.SimpleNamespace, types.CellType, weakref.ref, str, int, float)
    return base in (*simple, torch.ScriptMethod) or base in _PARTS or is_tensor(x) or is_unique(x)
