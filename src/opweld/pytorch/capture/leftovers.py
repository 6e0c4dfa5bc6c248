"""What a trace leaves behind, its result and its side effects, as recipes for each call to follow."""

from typing import Any

import torch
from torch import Tensor

from opweld.pytorch.capture.operands import Operands
from opweld.pytorch.guards import kinds
from opweld.pytorch.guards.places import Place
from opweld.pytorch.guards.templates import Templates
from opweld.pytorch.guards.watcher import Watcher

OUTPUT, OBJECT = "output", "object"


class Leftovers:
    """The builders take `(OUTPUT, i)` for each of the `results`, which are the new tensors and
    symbolic numbers, and `(OBJECT, i)` for what is in each of the `places`.

    A step's `loss` is among the results, unless it is an operand.
    """

    def __init__(
        self, watcher: Watcher, operands: Operands, result: Any, loss: Any, has_histories: bool
    ) -> None:
        self._watcher, self._operands, ledger = watcher, operands, watcher.ledger
        self._has_histories = has_histories
        self.results: list[Any] = []
        self.places: list[Place] = []
        self._keys: dict[int, tuple[str, int]] = {}
        templates = Templates(ledger, self._key_of)
        self.build_result, self.constants = templates.builder(result), templates.constants
        effects = ledger.journal.effects(ledger.has_read)
        self.assigns = any(x.is_write for x in effects)
        self.effects = [(x.function, templates.arguments(x.args)) for x in effects]
        for tensor, name in ledger.decorated:
            if id(tensor) in self._keys and name in vars(tensor):
                args = tensor, name, vars(tensor)[name]
                self.effects.append((setattr, templates.arguments(args)))
        for operand in operands.tensors:
            if operand.rebound is not None:
                args = operand.real, "data", operand.rebound.detach()
                self.effects.insert(0, (setattr, templates.arguments(args)))
                self.assigns = True
        # What a hook or a custom backward reads must hold until the backward runs.
        late = dict.fromkeys(ledger.read_by_backward if has_histories else ())
        self.read_late = [(x, self._key_of(ledger.value_in(x.owner))) for x in late if x.owner]
        if loss is not None and operands.find(loss) is None:
            self._key_of(loss)

    def _key_of(self, x: Any) -> tuple[str, int] | None:
        if (operand := self._operands.find(x)) is not None:
            x = operand.real
        if id(x) not in self._keys:
            if (place := self._watcher.ledger.place_of(x)) is not None:
                self._keys[id(x)] = OBJECT, len(self.places)
                self.places.append(place)
            elif kinds.is_tensor(x) or isinstance(x, kinds.SYMBOLIC):
                self._check(x)
                self._keys[id(x)] = OUTPUT, len(self.results)
                self.results.append(x)
        return self._keys.get(id(x))

    def _check(self, x: Any) -> None:
        if not isinstance(x, Tensor):
            return
        self._operands.stand_in(x)
        if isinstance(x, torch.nn.Parameter):
            self._watcher.refuse("the model makes a parameter; make it before the first call")
        if x.requires_grad and x.is_leaf and self._has_histories:
            self._watcher.refuse("the model gives out a new leaf of autograd; pass it in instead")
