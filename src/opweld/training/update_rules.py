"""What each optimizer does to one parameter, as graph ops. The formulas are torch.optim's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from opweld.ir.graph import Value
from opweld.ops.pointwise import cast, equal, maximum, pointwise, sqrt, where

Named = Mapping[str, Value]


class UpdateRule:
    """The fields of a rule are flags that shape the graph.

    `hyperparameters` names the numbers that may change at every step. `state` names the tensors
    kept for each parameter, which start at zero. `step` is a scalar; the others have the
    parameter's shape.
    """

    hyperparameters: ClassVar[tuple[str, ...]]

    @property
    def state(self) -> tuple[str, ...]:
        raise NotImplementedError

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        """The new weight and state.

        `given` holds each hyperparameter as a float64 scalar, and `first`, which is 1 if this
        parameter has no state yet. Scalars are combined in float64 and rounded once.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Sgd(UpdateRule):
    has_momentum: bool = False
    nesterov: bool = False
    maximize: bool = False
    hyperparameters = ("lr", "momentum", "dampening", "weight_decay")

    @property
    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_momentum else ()

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        grad = _decayed(-grad if self.maximize else grad, weight, given["weight_decay"])
        new = {}
        if self.has_momentum:
            momentum = cast(given["momentum"], weight.dtype)
            share = cast(where(given["first"] > 0, 1, 1 - given["dampening"]), weight.dtype)
            new["momentum_buffer"] = velocity = momentum * state["momentum_buffer"] + share * grad
            grad = grad + momentum * velocity if self.nesterov else velocity
        return weight - cast(given["lr"], weight.dtype) * grad, new


@dataclass(frozen=True)
class Adam(UpdateRule):
    """With `decoupled_weight_decay` it is AdamW."""

    amsgrad: bool = False
    decoupled_weight_decay: bool = False
    maximize: bool = False
    hyperparameters = ("lr", "beta1", "beta2", "eps", "weight_decay")

    @property
    def state(self) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * self.amsgrad

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        def rounded(scalar: Value) -> Value:
            return cast(scalar, weight.dtype)

        lr, beta1, beta2, eps, decay = (given[name] for name in self.hyperparameters)
        grad = -grad if self.maximize else grad
        if self.decoupled_weight_decay:
            weight = weight * rounded(1 - lr * decay)
        else:
            grad = _decayed(grad, weight, decay)
        step = state["step"] + 1
        mean = state["exp_avg"] + rounded(1 - beta1) * (grad - state["exp_avg"])
        square = rounded(beta2) * state["exp_avg_sq"] + rounded(1 - beta2) * grad * grad
        new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            new["max_exp_avg_sq"] = square = maximum(state["max_exp_avg_sq"], square)
        step_size = rounded(lr / (1 - pointwise("power", beta1, step)))
        correction = rounded(1 / sqrt(1 - pointwise("power", beta2, step)))
        return weight - step_size * mean / (sqrt(square) * correction + rounded(eps)), new


def _decayed(grad: Value, weight: Value, decay: Value) -> Value:
    # With no decay, an infinite weight such as a mask must not turn its gradient into NaN.
    return where(equal(decay, 0), grad, grad + cast(decay, weight.dtype) * weight)
