"""The places that Python looks in, or writes to, for an attribute.

A property or a `__getattr__` written in Python needs nothing here, as its own code is watched.
"""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opweld.pytorch.guards import kinds
from opweld.pytorch.guards.kinds import MISSING, is_a, is_tensor, is_unique
from opweld.pytorch.guards.ledger import Ledger

_STORED = (types.MemberDescriptorType, types.GetSetDescriptorType)
_FIELD = type(vars(torch.nn.utils.rnn.PackedSequence.__mro__[1])["data"])  # of a named tuple


def in_classes(ledger: Ledger, classes: Sequence[type], name: str) -> Any:
    """The first of the classes' own attributes of this name, or MISSING."""
    for kind in classes:
        if kinds.can_change(kind):
            ledger.journal.note_class(kind)
            found = ledger.entry(ledger.attributes(kind), name)
        else:
            found = kinds.class_dict(kind).get(name, MISSING)
        if found is not MISSING:
            if is_a(found, classmethod | staticmethod):
                ledger.adopt(found.__func__)
            return found
    return MISSING


def special_method(ledger: Ledger, x: Any, name: str) -> Any:
    """What an operator or a built-in function calls for `x`. Tensors are taken as they are."""
    if is_tensor(x):
        return getattr(type(x), name, MISSING)
    return in_classes(ledger, type(x).__mro__, name)


def is_in_python(method: Any) -> bool:
    return method is not MISSING and not is_a(method, kinds.C_METHODS)


def load(ledger: Ledger, x: Any, name: str) -> None:
    kind = type(x)
    if kind is super:
        return load_inherited(ledger, x.__thisclass__, x.__self__, name)
    if is_tensor(x):
        # PyTorch tells the tracer of a tensor's own attributes.
        if not hasattr(torch.Tensor, name) and special_method(ledger, x, name) is MISSING:
            ledger.entry(ledger.attributes(x), name)
        return None
    if kinds.is_plain(x) or is_a(x, np.ndarray):
        return ledger.whole(x)
    if issubclass(kind, kinds.SYMBOLIC):
        return None
    if kind is types.MethodType:
        return load(ledger, x.__func__, name)
    if issubclass(kind, type | types.ModuleType):
        ledger.adopt(x)
    found = in_classes(ledger, kind.__mro__, name)
    if issubclass(kind, type):
        in_classes(ledger, x.__mro__, name)
    elif name == "__dict__" and kinds.has_instance_dict(x):
        ledger.attributes(x)
    elif name == "__class__" and is_a(found, _STORED):
        pass  # The type of a known object is guarded already.
    elif is_a(found, (*_STORED, _FIELD)):
        ledger.slot(x, found, name)
    # PyTorch's operators fill in their attributes on first use.
    elif (
        kinds.has_instance_dict(x) and not is_a(found, property) and kind.__module__ != "torch._ops"
    ):
        ledger.entry(ledger.attributes(x), name)
    return None


def load_inherited(ledger: Ledger, start: type, x: Any, name: str) -> None:
    classes = x.__mro__ if is_a(x, type) and start in x.__mro__ else type(x).__mro__
    in_classes(ledger, classes[classes.index(start) + 1 :], name)


def store(ledger: Ledger, x: Any, name: str, value: Any) -> None:
    """For `x.name = value`, or with MISSING for `del x.name`."""
    method = special_method(ledger, x, "__delattr__" if value is MISSING else "__setattr__")
    if not is_in_python(method):
        store_directly(ledger, x, name, value)


def store_directly(ledger: Ledger, x: Any, name: str, value: Any) -> None:
    if issubclass(type(x), type):
        if not kinds.can_change(x):
            return None
        ledger.journal.note_class(x)
        return store_entry(ledger, ledger.attributes(x), name, value)
    found = special_method(ledger, x, name)
    if is_a(x, types.ModuleType):
        ledger.adopt(x)
    if is_tensor(x) and is_a(found, _STORED):
        return None
    if ledger.place_of(x) is None:
        return ledger.decorated.append((x, name)) if is_tensor(x) else None
    if is_a(found, types.MemberDescriptorType) and not is_unique(x):
        ledger.journal.assign(x, found, value)
    elif is_a(found, _STORED) or not kinds.has_instance_dict(x):
        ledger.refuse(f"the model sets {name} of a {type(x).__name__}, which cannot be repeated")
    elif not hasattr(type(found), "__set__"):
        store_entry(ledger, ledger.attributes(x), name, value)
    return None


def store_entry(ledger: Ledger, mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if ledger.place_of(mapping):
        if value is MISSING:
            ledger.membership(mapping, key)
        ledger.journal.assign(mapping, key, value)


def read_all(ledger: Ledger, x: Any) -> None:
    """For a copy, which takes every attribute and item."""
    if ledger.place_of(x) and not is_unique(x):
        ledger.whole(x)
        if kinds.has_instance_dict(x):
            ledger.whole(ledger.attributes(x))
        for descriptor in kinds.slots_of(type(x)):
            ledger.slot(x, descriptor)
