"""`backward()`, `.grad` and `optimizer.step()` inside compiled code."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from opweld.ir.graph import as_tuple
from opweld.pytorch import private
from opweld.pytorch.capture import gradient_check, inner_gradients
from opweld.pytorch.capture.operands import Operand, Operands
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.guards.trust import watched


@dataclass
class Update:
    """One `optimizer.step()`, which the trace leaves open: it gives out the `weights` and their
    `grads`, and takes the new weights as placeholders. `members` numbers them in the optimizer."""

    optimizer: Any
    rule: Any
    members: list[int]
    operands: list[Operand]
    weights: list[Any]
    grads: list[Any]
    placeholders: list[fx.Node]


class Gradients:
    """`assigned` has the `.grad` that the code has given to each operand so far, by its id."""

    def __init__(self, ledger: Ledger, operands: Operands) -> None:
        self._ledger, self._operands = ledger, operands
        self.assigned: dict[int, tuple[Operand, Tensor | None]] = {}
        self.updates: list[Update] = []
        self.spent: set[Any] = set()  # the nodes of autograd's graph that a backward has freed

    def get(self, x: Tensor) -> Any:
        if self._operands.find(self._operands.stand_in(x)) is None and not self.spent:
            return None
        operand = self._operand(x)
        if id(operand) in self.assigned:
            return self.assigned[id(operand)][1]
        return self.real_attribute(operand.real, "grad")

    def set(self, x: Tensor, grad: Tensor | None) -> None:
        operand = self._operand(x)
        if grad is not None and _kind(self._operands.stand_in(grad)) != _kind(operand.traced):
            raise RuntimeError("a gradient needs the shape and dtype of its tensor")
        self.assigned[id(operand)] = operand, grad

    def real_attribute(self, tensor: Tensor, name: str) -> Any:
        with private.real_tensors():
            return self._ledger.read(tensor, getattr, name, label=name)

    def backward(
        self,
        tensors: Any,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        **named: Any,
    ) -> None:
        outputs = [self._operands.stand_in(x) for x in _listed(tensors)]
        gradient = named.get("grad_tensors", gradient)
        if create_graph or not all(x.requires_grad for x in outputs):
            refuse("backward() can be compiled for tensors with a history, and no create_graph")
        leaves = gradient_check.reached_operands(outputs, self._operands.tensors)
        if inputs is not None:
            wanted = {id(self._operand(x)) for x in _listed(inputs)}
            leaves = [x for x in leaves if id(x) in wanted]
        for leaf in leaves:
            if not leaf.is_switched_on and not self.real_attribute(leaf.real, "is_leaf"):
                refuse("backward() reaches a tensor with a history; make it in the compiled code")
            if any(self._has_hooks(leaf.real, x) for x in private.GRADIENT_HOOKS):
                refuse("backward() reaches a tensor with a hook; use training_model")
        seeds = inner_gradients.seeds_for(outputs, None if gradient is None else _listed(gradient))
        found = inner_gradients.of_inputs(outputs, seeds, [x.fake for x in leaves])
        with torch.no_grad():
            for leaf, grad in zip(leaves, found, strict=True):
                old = self.get(leaf.real)
                if old is None:
                    self.set(leaf.real, grad)
                else:
                    old.add_(grad)
        self.spent.update(() if retain_graph else gradient_check.history_of(outputs))

    def step(self, optimizer: Any, rule: Any, parameters: list[Tensor]) -> None:
        if any(x.optimizer is optimizer for x in self.updates):
            refuse("an optimizer can step once in compiled code; compile the body of the loop")
        grads = {at: grad for at, x in enumerate(parameters) if (grad := x.grad) is not None}
        weights = [self._operands.stand_in(parameters[at]) for at in grads]
        given = [self._operands.stand_in(x) for x in grads.values()]
        before = [list(map(private.current_value, x)) for x in (weights, given)]
        made = [self._operands.unknown_like(x) for x in weights]
        with torch.no_grad():
            for weight, (new, _) in zip(weights, made, strict=True):
                weight.copy_(new)
        owners = list(map(self._operand, weights))
        nodes = [node for _, node in made]
        self.updates.append(Update(optimizer, rule, list(grads), owners, *before, nodes))  # type: ignore[call-arg, arg-type]

    def is_spent(self, x: Any) -> bool:
        """Whether a backward from a result would meet a part of the graph that is freed."""
        return bool(self.spent) and not self.spent.isdisjoint(gradient_check.history_of([x]))

    def _has_hooks(self, tensor: Tensor, name: str) -> bool:
        self._ledger.size(hooks := self.real_attribute(tensor, name))
        return bool(hooks)

    def _operand(self, x: Tensor) -> Operand:
        if (operand := self._operands.find(self._operands.stand_in(x))) is None:
            refuse("only a tensor that outlives the call can have a .grad; use autograd.grad")
        return operand


running_gradients: ContextVar[Gradients] = ContextVar("running_gradients")


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype


def _listed(x: Any) -> list[Any]:
    return list(as_tuple(x)) if isinstance(x, Tensor | tuple) else list(x)


def _parameters(given: Any) -> Iterable[Tensor]:
    return [given] if isinstance(given, Tensor) else given


@watched
def _zero_optimizer(optimizer: Any, set_to_none: bool = True) -> None:
    _zero([x for group in optimizer.param_groups for x in group["params"]], set_to_none)


@watched
def _zero_module(module: Any, set_to_none: bool = True) -> None:
    _zero(module.parameters(), set_to_none)


@watched
def _zero(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """PyTorch first asks whether there is a gradient, so its first call would be another version."""
    for x in parameters:
        if set_to_none:
            x.grad = None
        elif x.grad is not None:
            x.grad.zero_()


@watched
def _clip_norm(
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> Tensor:
    grads = [x.grad for x in _parameters(parameters) if x.grad is not None]
    if not grads:
        return torch.tensor(0.0)
    norms = [torch.linalg.vector_norm(x, float(norm_type)) for x in grads]
    total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError("the norm of the gradients is not finite")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for x in grads:
        x.mul_(factor)
    return total


@watched
def _clip_values(parameters: Any, clip_value: Any, foreach: Any = None) -> None:
    for x in _parameters(parameters):
        if x.grad is not None:
            x.grad.clamp_(-clip_value, clip_value)


# PyTorch's own clipping sorts tensors by device in C, where a trace cannot follow.
SUBSTITUTES = {
    torch.optim.Optimizer.zero_grad: _zero_optimizer,
    torch.nn.Module.zero_grad: _zero_module,
    torch.nn.utils.clip_grad_norm_: _clip_norm,
    torch.nn.utils.clip_grad_value_: _clip_values,
}
