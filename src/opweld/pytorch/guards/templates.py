"""Makes anew, for each call, the objects that a trace made and left behind: its result, and what
it stored."""

import collections
import functools
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opweld.pytorch.guards import kinds
from opweld.pytorch.guards.kinds import CELL_CONTENTS, MISSING, container_base, is_a
from opweld.pytorch.guards.ledger import Ledger

# Takes the `constants` and the call's own values by key. It adds each object that it makes, which
# may occur again.
Builder = Callable[[dict[Any, Any]], Any]
_HOLDERS = (object, types.SimpleNamespace, collections.defaultdict, *kinds.CONTAINERS)


class Templates:
    """`key_of` gives the key of an object that each call supplies, such as a tensor, or None."""

    def __init__(self, ledger: Ledger, key_of: Callable[[Any], Any]) -> None:
        self._ledger, self._key_of = ledger, key_of
        self.constants: dict[Any, Any] = {}
        self._builders: dict[int, tuple[Any, Builder]] = {}

    def arguments(self, given: Sequence[Any]) -> Builder:
        """Gives them all. Usually that takes no Python, which counts where each weight has a call."""
        keys = list(map(self._key, given))
        if len(keys) > 1 and None not in keys:
            return operator.itemgetter(*keys)
        builders = list(map(self.builder, given))
        return lambda values: [build(values) for build in builders]

    def builder(self, x: Any) -> Builder:
        if (key := self._key(x)) is not None:
            return operator.itemgetter(key)
        if id(x) not in self._builders:
            number, plan = len(self._builders), list[Any]()

            def build(values: dict[Any, Any]) -> Any:
                if number not in values:
                    values[number] = plan[0](values)
                    for fill in plan[1:]:
                        fill(values[number], values)
                return values[number]

            self._builders[id(x)] = x, build
            plan += self._plan(x)
        return self._builders[id(x)][1]

    def _key(self, x: Any) -> Any:
        if (key := self._key_of(x)) is not None:
            return key
        is_own_function = type(x) is types.FunctionType and not self._ledger.place_of(x)
        if kinds.is_plain(x) or kinds.is_unique(x) and not is_own_function:
            self._ledger.deep(x)
            self.constants[key := ("constant", id(x))] = x
        return key

    def _plan(self, x: Any) -> list[Any]:
        """A function that makes the object, then those that fill it, as it may hold itself."""
        kind: Any = type(x)
        if kind is np.ndarray and not x.dtype.hasobject and x.base is None:
            return [lambda _: x.copy()]
        if kind is types.CellType:
            return [lambda _: kind(), *self._slots(x, [CELL_CONTENTS])]
        if parts := _parts_of(x):
            make, items = parts[0], list(map(self.builder, parts[1]))
            maker = [lambda values: make([item(values) for item in items])]
        elif kinds.native_base(kind) in _HOLDERS:
            maker = self._holder(x)
        else:
            self._ledger.refuse(f"the model returns or stores a {kind.__name__} that it has made")
        if kinds.has_instance_dict(x) and (own := kinds.instance_dict(x)):
            fields = [(name, self.builder(item)) for name, item in own.items()]
            maker.append(functools.partial(_set_fields, fields))  # type: ignore[arg-type]
        return [*maker, *self._slots(x, kinds.slots_of(kind))]

    def _holder(self, x: Any) -> list[Any]:
        kind, base = type(x), container_base(x)
        native: Any = kinds.native_base(kind)
        settings = [x.default_factory] if native is collections.defaultdict else []
        settings += [(), x.maxlen] if native is collections.deque else []

        def make(_: Any) -> Any:
            made = native.__new__(kind)
            if settings:
                native.__init__(made, *settings)
            return made

        if base is None:
            return [make]
        if is_a(x, dict):
            pairs = [(self.builder(key), self.builder(item)) for key, item in base.items(x)]

            def fill(made: Any, values: Any) -> None:
                for key, item in pairs:
                    base.__setitem__(made, key(values), item(values))

            return [make, fill]
        items = list(map(self.builder, base.__iter__(x)))
        add = set.update if base is set else base.extend
        return [make, lambda made, values: add(made, [item(values) for item in items])]

    def _slots(self, x: Any, descriptors: list[Any]) -> list[Any]:
        def setter(descriptor: Any, item: Builder) -> Any:
            return lambda made, values: descriptor.__set__(made, item(values))

        found = ((descriptor, kinds.read_slot(x, descriptor)) for descriptor in descriptors)
        return [setter(at, self.builder(item)) for at, item in found if item is not MISSING]


def _set_fields(fields: list[tuple[str, Builder]], made: Any, values: dict[Any, Any]) -> None:
    kinds.instance_dict(made).update({name: item(values) for name, item in fields})


def _parts_of(x: Any) -> tuple[Callable[[list[Any]], Any], Any] | None:
    """For an object that cannot be filled afterwards: how to make one from parts, and those."""
    kind: Any = type(x)
    if kind in (tuple, frozenset, torch.Size) or kind.__module__ == "torch.return_types":
        return kind, x
    if issubclass(kind, tuple):
        return functools.partial(tuple.__new__, kind), tuple.__iter__(x)
    if issubclass(kind, BaseException):
        return lambda parts: kind.__new__(kind, *parts), x.args
    if kind is slice:
        return lambda parts: slice(*parts), (x.start, x.stop, x.step)
    if kind is types.MethodType:
        return lambda parts: kind(*parts), (x.__func__, x.__self__)
    if kind is weakref.ref and x() is not None:
        return lambda parts: kind(*parts), (x(),)
    if kind is functools.partial:
        return lambda parts: kind(parts[0], *parts[1], **parts[2]), (x.func, x.args, x.keywords)
    if kind is types.FunctionType and not x.__kwdefaults__:
        fixed = x.__code__, x.__globals__, x.__name__
        return lambda parts: kind(*fixed, *parts), (x.__defaults__, x.__closure__)
    return None
