"""What the watcher does before each kind of instruction."""

import builtins
import operator
import types
from typing import Any

import numpy as np
import torch

from opweld.pytorch.guards import attributes, containers, kinds
from opweld.pytorch.guards.calls import Calls
from opweld.pytorch.guards.kinds import CELL_CONTENTS, MISSING, container_base, is_a
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.guards.stack import NULL, Slots

_IN_PLACE = {
    "+=": "__iadd__",
    "*=": "__imul__",
    "|=": "__ior__",
    "&=": "__iand__",
    "-=": "__isub__",
    "^=": "__ixor__",
}


class Actions:
    """For one frame. Each method takes the position of the top operand, and the step's argument.

    `own_cells` are those that the trace has made, by id.
    """

    def __init__(
        self, ledger: Ledger, calls: Calls, frame: types.FrameType, own_cells: dict[int, Any]
    ) -> None:
        self._ledger, self._calls, self._frame, self._own_cells = ledger, calls, frame, own_cells
        self.slots = Slots(frame)

    def consume(self, top: int, count: int) -> None:
        for position in range(top - count + 1, top + 1):
            if (x := self.slots[position]) is not NULL:
                self._ledger.deep(x)

    def load_attribute(self, top: int, name: str) -> None:
        attributes.load(self._ledger, self.slots[top], name)

    def load_super_attribute(self, top: int, name: str) -> None:
        attributes.load_inherited(self._ledger, self.slots[top - 1], self.slots[top], name)

    def store_attribute(self, top: int, name: str) -> None:
        attributes.store(self._ledger, self.slots[top], name, self.slots[top - 1])

    def delete_attribute(self, top: int, name: str) -> None:
        attributes.store(self._ledger, self.slots[top], name, MISSING)

    def load_global(self, top: int, name: str) -> None:
        ledger = self._ledger
        if ledger.entry(self._frame.f_globals, name) is MISSING:
            ledger.adopt(scope := self._frame.f_builtins)
            # Python's own are taken to stay. A program may add more, such as a notebook's `display`.
            is_usual = getattr(scope.get(name), "__module__", None) == builtins.__name__
            is_usual or ledger.entry(scope, name)

    def store_global(self, top: int, name: str) -> None:
        attributes.store_entry(self._ledger, self._frame.f_globals, name, self.slots[top])

    def delete_global(self, top: int, name: str) -> None:
        attributes.store_entry(self._ledger, self._frame.f_globals, name, MISSING)

    def load_name(self, top: int, name: str) -> None:
        scope = self._frame.f_locals
        if not is_a(scope, dict) or self._ledger.entry(scope, name) is MISSING:
            self.load_global(top, name)

    def store_name(self, top: int, name: str) -> None:
        attributes.store_entry(self._ledger, self._frame.f_locals, name, self.slots[top])

    def delete_name(self, top: int, name: str) -> None:
        attributes.store_entry(self._ledger, self._frame.f_locals, name, MISSING)

    def load_cell(self, top: int, variable: tuple[int, str]) -> None:
        if id(cell := self.slots[variable[0]]) not in self._own_cells:
            self._ledger.adopt(cell)
            self._ledger.slot(cell, CELL_CONTENTS, variable[1])

    def store_cell(self, top: int, variable: tuple[int, str]) -> None:
        self._set_cell(self.slots[variable[0]], self.slots[top])

    def delete_cell(self, top: int, variable: tuple[int, str]) -> None:
        self._set_cell(self.slots[variable[0]], MISSING)

    def load_item(self, top: int, _: Any) -> None:
        self._load_item(self.slots[top - 1], self._key(top - 1, top))

    def load_slice(self, top: int, _: Any) -> None:
        self._load_item(self.slots[top - 2], slice(self.slots[top - 1], self.slots[top]))

    def store_item(self, top: int, _: Any) -> None:
        self._change(
            "__setitem__", self.slots[top - 1], self._key(top - 1, top), self.slots[top - 2]
        )

    def store_slice(self, top: int, _: Any) -> None:
        key = slice(self.slots[top - 1], self.slots[top])
        self._change("__setitem__", self.slots[top - 2], key, self.slots[top - 3])

    def delete_item(self, top: int, _: Any) -> None:
        self._change("__delitem__", self.slots[top - 1], self.slots[top])

    def contains(self, top: int, _: Any) -> None:
        container, key = self.slots[top], self._key(top, top - 1)
        self._ledger.deep(key)
        if not self._is_overridden(container, "__contains__"):
            self._ledger.membership(container, key)

    def compare_identity(self, top: int, _: Any) -> None:
        pair = self.slots[top - 1], self.slots[top]
        self._ledger.compares_containers |= all(map(container_base, pair))
        for position, x in enumerate(pair, top - 1):
            if type(x) is str:
                self._ledger.whole(x)
            elif type(x) is torch.SymBool:
                self.slots[position] = bool(x)

    def operate(self, top: int, symbol: str) -> None:
        left, right, ledger = self.slots[top - 1], self.slots[top], self._ledger
        name = _IN_PLACE.get(symbol, "")
        is_ratio = symbol in ("/", "/=") and not kinds.is_tensor(right)
        if is_ratio and type(left) is torch.SymInt and left.node.hint is None:
            # PyTorch cannot write a check on a ratio of integers.
            self.slots[top - 1] = torch.sym_float(left)
        if container_base(left) and hasattr(left, name) and not self._is_overridden(left, name):
            if ledger.place_of(left) and not container_base(right) and name != "__imul__":
                ledger.refuse(f"the model applies {symbol} to a container and an iterator")
            method = attributes.special_method(ledger, left, name)
            containers.note_call(ledger, method, left, (right,), {})
        elif symbol.rstrip("=") in ("/", "//", "%") and type(right) in kinds.SYMBOLIC:
            ledger.deep(left)
            if type(left) in (int, float, *kinds.SYMBOLIC):
                self._calls.call(operator.truediv, 1, right)  # which checks the divisor
        elif symbol == "+" and type(left) is type(right) and type(left) in (list, tuple):
            ledger.whole(left)
            ledger.whole(right)
        else:
            ledger.deep(left)
            ledger.deep(right)

    def test(self, top: int, _: Any) -> None:
        x = self.slots[top]
        if type(x) is not bool and (container_base(x) or is_a(x, str | np.ndarray)):
            self._ledger.size(x)

    def iterate(self, top: int, _: Any) -> None:
        if not self._is_overridden(x := self.slots[top], "__iter__") or is_a(x, dict):
            self._ledger.whole(x)

    def advance(self, top: int, _: Any) -> None:
        """An `__iter__` may have given an iterator that outlives the call."""
        if self._ledger.place_of(iterator := self.slots[top]):
            self._ledger.whole(iterator)

    def enter(self, top: int, _: Any) -> None:
        self._ledger.whole(self.slots[top])

    def build_map(self, top: int, count: int) -> None:
        for position in range(top - 2 * count + 1, top, 2):
            self._ledger.deep(self.slots[position])

    def add_to_map(self, top: int, _: Any) -> None:
        self._ledger.deep(self.slots[top - 1])

    def match_class(self, top: int, _: Any) -> None:
        attributes.read_all(self._ledger, self.slots[top - 2])

    def import_module(self, top: int, name: str) -> None:
        level, names = self.slots[top - 1], self.slots[top]
        try:
            self._calls.import_module(__import__, name, self._frame.f_globals, None, names, level)
        except ImportError:
            pass  # The instruction itself raises it again.

    def call(self, top: int, distance: int) -> None:
        """The callable is in one of two slots, and the other may be empty."""
        position = top - distance + (self.slots[top - distance] is NULL)
        function = self.slots[position]
        if function is locals or function is eval or function is exec:
            code = self._frame.f_code
            first = len({*code.co_varnames, *code.co_cellvars})
            for variable in enumerate(code.co_freevars, first):
                self.load_cell(top, variable)
            self.consume(top, top - position)
        elif (other := self._calls.replacement(function)) is not None:
            self.slots[position] = other

    def call_unpacked(self, top: int, distance: int) -> None:
        for position in range(top - distance + 2, top + 1):
            if (x := self.slots[position]) is not NULL:
                self._ledger.whole(x)
        self.call(top, distance)

    def _key(self, container: int, key: int) -> Any:
        """A symbol has no hash, so its value takes its place."""
        if type(self.slots[key]) is torch.SymInt and is_a(
            self.slots[container], dict | set | frozenset
        ):
            self.slots[key] = int(self.slots[key])
        return self.slots[key]

    def _is_overridden(self, x: Any, name: str) -> bool:
        if type(x) in kinds.CONTAINERS or kinds.is_tensor(x):
            return False
        return attributes.is_in_python(attributes.special_method(self._ledger, x, name))

    def _load_item(self, container: Any, key: Any) -> None:
        if is_a(container, type):
            self._ledger.deep(key)
        elif not self._is_overridden(container, "__getitem__"):
            containers.note_load(self._ledger, container, key)

    def _change(self, name: str, container: Any, *args: Any) -> None:
        ledger = self._ledger
        if self._is_overridden(container, name):
            return
        method = attributes.special_method(ledger, container, name)
        if container_base(container) and method is not MISSING:
            ledger.deep(args[0])
            if type(args[0]) is slice and len(args) > 1:
                ledger.whole(args[1])
                args = args[0], list(args[1]) if container_base(args[1]) else args[1]
            containers.note_call(ledger, method, container, args, {})
        else:
            ledger.deep((container, args))

    def _set_cell(self, cell: Any, value: Any) -> None:
        if id(cell) not in self._own_cells:
            self._ledger.adopt(cell)
            self._ledger.journal.assign(cell, CELL_CONTENTS, value)
