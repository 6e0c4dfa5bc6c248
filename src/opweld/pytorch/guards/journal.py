"""What a trace has done to objects that outlive it: to undo now, and to repeat after each call."""

import collections
import copy
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opweld.pytorch.guards.kinds import MISSING, class_dict, container_base, is_a, read_slot

_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Effect(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    is_write: bool = True


def put(owner: Any, key: Any, value: Any) -> None:
    """Sets an item, a slot or a class's attribute. MISSING deletes it."""
    if is_a(owner, type):
        if value is not MISSING:
            type.__setattr__(owner, key, value)
        elif key in class_dict(owner):
            type.__delattr__(owner, key)
    elif _is_slot(owner, key):
        if value is not MISSING:
            key.__set__(owner, value)
        elif read_slot(owner, key) is not MISSING:
            key.__delete__(owner)
    elif value is not MISSING:
        container_base(owner).__setitem__(owner, key, value)
    elif dict.__contains__(owner, key):
        container_base(owner).__delitem__(owner, key)


def _is_slot(owner: Any, key: Any) -> bool:
    return is_a(key, _DESCRIPTORS) and is_a(owner, key.__objclass__)


def _get(owner: Any, key: Any) -> Any:
    if _is_slot(owner, key):
        return read_slot(owner, key)
    return dict.get(owner, key, MISSING) if is_a(owner, dict) else list.__getitem__(owner, key)


class _Changes:
    """`before` has the old value of each key that was set. `is_reshaped` tells of other changes."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.before, self.is_reshaped = owner, dict[Any, Any](), False
        self.assigned: set[Any] = set()
        self.original = owner
        if (base := container_base(owner)) in (list, set):
            self.original = base(base.__iter__(owner))
        elif base is collections.deque:
            self.original = base(base.__iter__(owner), owner.maxlen)
        elif is_a(owner, dict):
            self.original = dict(base.items(owner))


class Journal:
    def __init__(self) -> None:
        self._log: list[Effect] = []
        self._changes: dict[int, _Changes] = {}
        self._classes: dict[int, type] = {}
        self._arrays: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def note_class(self, kind: type) -> None:
        """A class's attributes are read from its dict, but must be written through the class."""
        self._classes[id(class_dict(kind))] = kind

    def __len__(self) -> int:
        return len(self._log)

    def has(self, owner: Any) -> bool:
        return id(owner) in self._changes

    def has_set(self, owner: Any, key: Any) -> bool:
        return id(owner) in self._changes and key in self._changes[id(owner)].assigned

    def is_as_it_was(self, owner: Any, key: Any) -> bool:
        changes = self._changes.get(id(owner))
        return not changes or not (changes.is_reshaped or key in changes.before)

    def original(self, owner: Any) -> Any:
        """A container as it was before the trace."""
        changes = self._changes.get(id(owner))
        return owner if changes is None else changes.original

    def owners(self) -> list[Any]:
        return [changes.owner for changes in self._changes.values()]

    def assignments(self) -> list[tuple[Any, Any, Any]]:
        """The owner, key and present value of all that was assigned."""
        found = self._changes.values()
        return [(x.owner, key, _get(x.owner, key)) for x in found for key in x.assigned]

    def assign(self, owner: Any, key: Any, value: Any) -> None:
        """The code is about to set a key of a dict, or a slot."""
        changes = self._remember(owner, key)
        changes.assigned.add(key)
        # To put a deleted key back would change the order of the keys.
        changes.is_reshaped |= value is MISSING and is_a(owner, dict)
        self._log.append(Effect(put, (self._target(owner), key, value)))

    def lend(self, owner: Any, key: Any, value: Any) -> None:
        """Puts a value in a place for as long as the trace runs."""
        self._remember(owner, key)
        put(self._target(owner), key, value)

    def change(self, method: Callable[..., Any], owner: Any, *args: Any) -> None:
        """The code is about to call a method that changes a container."""
        self._changes_of(owner).is_reshaped = True
        self._log.append(Effect(method, (owner, *args)))

    def defer(self, function: Callable[..., Any], *args: Any, is_write: bool = False) -> None:
        """Each call is to do something, such as print, that the trace leaves undone."""
        self._log.append(Effect(function, args, is_write))

    def retract(self, method: Callable[..., Any], owner: Any) -> None:
        """Forgets a change that has just raised."""
        if self._log and self._log[-1].function is method and self._log[-1].args[0] is owner:
            self._log.pop()

    def keep_array(self, array: np.ndarray) -> None:
        if array.flags.writeable and id(array) not in self._arrays:
            self._arrays[id(array)] = array, copy.copy(array)

    def has_changed_arrays(self) -> bool:
        return any(now.tobytes() != old.tobytes() for now, old in self._arrays.values())

    def effects(self, was_read: Callable[[Any, Any], Any]) -> list[Effect]:
        """The log, less the assignments that are overwritten or that change nothing."""
        kept: dict[Any, Effect] = {}
        for number, effect in enumerate(self._log):
            if effect.function is put:
                target, key, _ = effect.args
                owner = class_dict(target) if is_a(target, type) else target
                if not (changes := self._changes[id(owner)]).is_reshaped:
                    # What is put back unread may differ at a later call, but is no state.
                    is_back = _get(owner, key) is changes.before[key]
                    if not (is_back and was_read(owner, key)):
                        kept[id(owner), key] = effect._replace(is_write=not is_back)
                    continue
            kept[number] = effect
        return list(kept.values())

    def undo(self) -> None:
        for changes in self._changes.values():
            owner, target = changes.owner, self._target(changes.owner)
            if changes.is_reshaped and target is owner:
                _refill(owner, changes.original)
            for key, value in changes.before.items():
                if not changes.is_reshaped or target is not owner or _is_slot(owner, key):
                    put(target, key, value)
        for now, old in self._arrays.values():
            if now.tobytes() != old.tobytes():
                now[...] = old

    def _target(self, owner: Any) -> Any:
        return self._classes.get(id(owner), owner)

    def _changes_of(self, owner: Any) -> _Changes:
        if id(owner) not in self._changes:
            self._changes[id(owner)] = _Changes(owner)
        return self._changes[id(owner)]

    def _remember(self, owner: Any, key: Any) -> _Changes:
        changes = self._changes_of(owner)
        changes.before.setdefault(key, _get(owner, key))
        return changes


def _refill(container: Any, original: Any) -> None:
    base = container_base(container)
    base.clear(container)
    if is_a(container, dict):
        for key, value in original.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, original)
