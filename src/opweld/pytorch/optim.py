"""Optimizers that torch.optim lacks. `training_model` fuses them, and `step` works without it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opweld.errors import InvalidArgument, Unsupported
from opweld.training.optimizer import validate_settings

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
        state, (beta1, beta2) = self.state[weight], group["betas"]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in range(2))
        step, wide = float(state["step"].add_(1)), _widened(weight)
        mean = _widened(state["exp_avg"]).lerp(grad, 1 - beta1)
        square = _widened(state["exp_avg_sq"]).lerp(grad * grad, 1 - beta2)
        state["exp_avg"].copy_(mean)
        state["exp_avg_sq"].copy_(square)
        if group["bias_correction"]:
            mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
        direction = mean / (square.sqrt() + group["eps"])
        if group["weight_decay"]:
            direction += group["weight_decay"] * wide
        length, reach = wide.norm().clamp(max=group["max_weight_norm"]), direction.norm()
        trust = torch.where((length > 0) & (reach > 0), length / reach, 1)
        weight.copy_(wide - group["lr"] * trust * direction)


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
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros(())
            state["sum"] = weight.new_full(weight.shape[:1], group["initial_accumulator_value"])
        rows: Any = ...
        if grad.is_sparse:
            grad = grad.coalesce()
            rows, grad = grad.indices()[0], grad.values()
        grad = -grad if group["maximize"] else grad
        if group["weight_decay"]:
            grad = grad + group["weight_decay"] * weight
        squares = grad.square().flatten(1).mean(1) if grad.ndim > 1 else grad.square()
        total = state["sum"][rows] + squares
        spread = total.sqrt().reshape(total.shape + (1,) * (grad.ndim - total.ndim)) + group["eps"]
        lr = group["lr"] / (1 + float(state["step"]) * group["lr_decay"])
        weight[rows] = (weight[rows] - lr * grad / spread).to(weight.dtype)
        state["sum"][rows] = total.to(state["sum"].dtype)
        state["step"] += 1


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
