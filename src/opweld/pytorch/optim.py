"""Optimizers that torch.optim lacks. `training_model` fuses them, and `step` works without it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.graph import Graph, Type, Value
from opweld.pytorch.dtypes import from_torch, to_torch
from opweld.training import update_rules as rules
from opweld.training.optimizer import validate_settings
from opweld.training.update_rules import UpdateRule
from opweld.transforms.decomposition import to_prim

__all__ = ["LAMB", "RowWiseAdagrad"]


class LAMB(torch.optim.Optimizer):
    """AdamW's step, scaled so that its length is `lr` times the parameter's.

    The parameter's length counts as at most `max_weight_norm`. Where it or the step's length is
    0, the step is not scaled.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        max_weight_norm: float = math.inf,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "max_weight_norm": max_weight_norm}
        validate_settings("LAMB", defaults)
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return _step_each(self, self._update, closure)

    def _update(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        if grad.is_sparse:
            raise Unsupported("LAMB cannot take a sparse gradient; use sparse=False")
        _apply(rules.Lamb, weight, grad, self.state[weight], group)


class RowWiseAdagrad(torch.optim.Optimizer):
    """Adagrad with one accumulator for each row: h += mean(g²), w -= lr · g / (sqrt(h) + eps)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        validate_settings("RowWiseAdagrad", defaults)
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return _step_each(self, self._update, closure)

    def _update(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        if grad.is_sparse and group["weight_decay"]:
            raise InvalidArgument("a sparse gradient needs weight_decay=0")
        _apply(rules.RowWiseAdagrad, weight, grad, self.state[weight], group)


@torch.compiler.disable
def _apply(kind: type[UpdateRule], weight: Tensor, grad: Tensor, state: Any, group: Any) -> None:
    """PyTorch runs the very rule that a compiled step has, on the rows of a sparse gradient."""
    rule, numbers = kind.read(group)
    for name in () if state else rule.state:
        shape, first = rule.state_shape(name, weight.shape), rule.first_state(name, group)
        state[name] = torch.zeros(()) if name == "step" else weight.new_full(shape, first)  # type: ignore[arg-type]
    rows: Any = ...
    if grad.is_sparse:
        grad = grad.coalesce()
        rows, grad = grad.indices()[0], grad.values()
    olds = [weight, *(state[name] for name in rule.state)]
    places = [rows if x.ndim else ... for x in olds]
    given = [grad, *(_widened(x[at]).to(grad.device) for x, at in zip(olds, places, strict=True))]
    given += torch.tensor(numbers, dtype=torch.float64, device=grad.device)
    graph = _rule_graph(rule, tuple(Type(tuple(x.shape), from_torch(x.dtype)) for x in given))
    for old, at, new in zip(olds, places, _run(graph, given), strict=True):
        old[at] = new.to(old)


@functools.lru_cache(256)
def _rule_graph(rule: UpdateRule, types: tuple[Type, ...]) -> Graph:
    grad, weight, *rest = inputs = tuple(map(Value, types))
    named = dict(zip((*rule.state, *rule.hyperparameters), rest, strict=True))
    new, state = rule.apply(weight, grad, named, named)
    return to_prim(Graph(inputs, (new, *(state[name] for name in rule.state))))


def _run(graph: Graph, given: Sequence[Tensor]) -> list[Tensor]:
    found = dict(zip(graph.inputs, given, strict=True))
    for node in graph.nodes:
        (y,), op, operands = node.outputs, node.op.attributes, [found[x] for x in node.inputs]
        shape: Any = y.shape
        match node.op.name:
            case "full":
                found[y] = given[0].new_full((), op["value"], dtype=to_torch(y.dtype)).expand(shape)
            case "cast":
                found[y] = operands[0].to(to_torch(y.dtype))
            case "reduce":
                found[y] = operands[0].sum(op["axes"], keepdim=True)
            case "reshape" | "broadcast" as view:
                found[y] = (Tensor.reshape if view == "reshape" else Tensor.expand)(
                    operands[0], shape
                )
            case name:
                found[y] = getattr(torch, {"power": "pow", "equal": "eq"}.get(name, name))(
                    *operands
                )
    return [found[y] for y in graph.outputs]


def _step_each(
    optimizer: torch.optim.Optimizer,
    update: Callable[[Tensor, Tensor, dict[str, Any]], None],
    closure: Callable[[], Any] | None,
) -> Any:
    with torch.enable_grad():
        loss = closure() if closure else None
    with torch.no_grad():
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    update(weight, _widened(weight.grad), group)
    return loss


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
