"""PopTorch's optimizers: PyTorch's, with some more arguments.

The arguments for scaling and for the types of accumulators are kept as attributes and have no
effect, since gradients are computed and summed in float32.
"""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from opweld.compat.poptorch.options import refuse
from opweld.pytorch import optim

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "RMSprop"]

_EXTRAS = {
    "loss_scaling": 1.0,
    "velocity_scaling": 1.0,
    "use_combined_accum": False,
    "accum_type": torch.float32,
    "velocity_accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
    "max_grad_norm": math.inf,
}
# After this many steps, Adam's bias correction is exactly 1.
_MANY_STEPS = 2.0**40


class _VariableAttributes:
    """Every hyperparameter may change at every step, so marking one has no effect."""

    def markAsConstant(self, attr: str) -> None:
        pass

    markAsVariable = markAsConstant

    def isConstant(self, attr: str) -> bool:
        return False


class Optimizer(torch.optim.Optimizer):
    """An argument that is None takes its default."""

    variable_attrs = _VariableAttributes()

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        given = {name: value for name, value in kwargs.items() if value is not None}
        vars(self).update({name: given.pop(name, value) for name, value in _EXTRAS.items()})
        super().__init__(params, *args, **given)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: x for name, x in vars(self).items() if name in (*_EXTRAS, "bias_correction")}
        return super().__getstate__() | kept


class SGD(Optimizer, torch.optim.SGD):
    pass


class Adam(Optimizer, torch.optim.Adam):
    pass


class AdamW(Optimizer, torch.optim.AdamW):
    def __init__(self, *args: Any, bias_correction: bool | None = True, **kwargs: Any) -> None:
        self.bias_correction = bias_correction is not False
        super().__init__(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if not self.bias_correction:
            names = "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * param_group["amsgrad"]
            for parameter in param_group["params"]:
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in names}
                self.state[parameter]["step"] = torch.tensor(_MANY_STEPS)


class RMSprop(Optimizer, torch.optim.RMSprop):
    def __init__(self, *args: Any, use_tf_variant: bool | None = False, **kwargs: Any) -> None:
        if use_tf_variant:
            refuse("RMSprop(use_tf_variant=True)", "use PyTorch's variant")
        super().__init__(*args, **kwargs)


class LAMB(Optimizer, optim.LAMB):
    """With PopTorch's defaults."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        bias_correction: bool = True,
        loss_scaling: float = 1.0,
        max_weight_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        limit = 65500.0 if max_weight_norm is None else max_weight_norm
        settings = lr, betas, eps, weight_decay, bias_correction, limit
        super().__init__(params, *settings, loss_scaling=loss_scaling, **kwargs)
