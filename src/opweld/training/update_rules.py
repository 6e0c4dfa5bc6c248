"""What each optimizer does to one parameter, as graph ops. The formulas are torch.optim's."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from opweld.ir.graph import Value
from opweld.ir.sizes import Shape, product
from opweld.ops.primitives.pointwise import cast, equal, maximum, minimum, pointwise, sqrt, where
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.views import reshape

Named = Mapping[str, Value]
# An optimizer's settings, named as in one of torch.optim's parameter groups.
Group = Mapping[str, Any]


@dataclass(frozen=True)
class UpdateRule:
    """The fields of a rule are flags that shape the graph.

    `hyperparameters` names the numbers that may change at every step. `state` names the tensors
    kept for each parameter. `gradients` lists the kinds that the rule accepts.
    """

    hyperparameters: ClassVar[tuple[str, ...]]
    gradients: ClassVar[tuple[str, ...]] = ("dense",)

    @classmethod
    def read(cls, group: Group) -> tuple[Self, list[Any]]:
        """The rule for a group's flags, and the value of each hyperparameter."""
        given = dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False), **group)
        flags = (bool(given[field.name]) for field in dataclasses.fields(cls))
        return cls(*flags), [given[name] for name in cls.hyperparameters]

    @property
    def state(self) -> tuple[str, ...]:
        return ()

    @property
    def skips_other_rows(self) -> bool:
        """Whether a sparse gradient leaves the rows that it does not touch as they are."""
        return "sparse" in self.gradients

    def state_shape(self, name: str, shape: Shape) -> Shape:
        return () if name == "step" else shape

    def first_state(self, name: str, group: Group) -> float:
        """The number that fills a state tensor before the first step."""
        return 0.0

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        """The new weight and state.

        `given` holds each hyperparameter as a float64 scalar, and `history`, which is 0 if this
        parameter has no state yet. Scalars are combined in float64 and rounded once.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Unchanged(UpdateRule):
    """Stands for an optimizer that does its work outside the graph."""

    hyperparameters = ("lr",)
    gradients = ("dense", "sparse")

    @classmethod
    def read(cls, group: Group) -> tuple[Self, list[Any]]:
        return cls(), [group.get("lr") or 0.0]

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        return weight, {}


@dataclass(frozen=True)
class Sgd(UpdateRule):
    momentum: bool
    nesterov: bool
    maximize: bool
    hyperparameters = ("lr", "momentum", "dampening", "weight_decay")
    gradients = ("dense", "sparse")

    @property
    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.momentum

    @property
    def skips_other_rows(self) -> bool:
        return not self.momentum

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        grad, new = _downhill(self.maximize, grad, weight, given), {}
        if self.momentum:
            share = where(given["history"] > 0, 1 - given["dampening"], 1)
            velocity = _times(given["momentum"], state["momentum_buffer"]) + _times(share, grad)
            new["momentum_buffer"] = velocity
            grad = grad + _times(given["momentum"], velocity) if self.nesterov else velocity
        return weight - _times(given["lr"], grad), new


@dataclass(frozen=True)
class Adam(UpdateRule):
    """With `decoupled_weight_decay` it is AdamW."""

    amsgrad: bool
    decoupled_weight_decay: bool
    maximize: bool
    hyperparameters = ("lr", "beta1", "beta2", "eps", "weight_decay")

    @property
    def state(self) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * self.amsgrad

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        if self.decoupled_weight_decay:
            grad = -grad if self.maximize else grad
            weight = _times(1 - given["lr"] * given["weight_decay"], weight)
        else:
            grad = _downhill(self.maximize, grad, weight, given)
        step, (mean, square) = state["step"] + 1, _moments(grad, state, given)
        new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            new["max_exp_avg_sq"] = square = maximum(state["max_exp_avg_sq"], square)
        of_mean, of_square = _biases(step, given)
        spread = _plus(given["eps"], _times(1 / sqrt(of_square), sqrt(square)))
        return weight - _times(given["lr"] / of_mean, mean) / spread, new


@dataclass(frozen=True)
class SparseAdam(UpdateRule):
    """Its step count is no tensor, so `history` gives the number of earlier steps."""

    maximize: bool
    hyperparameters = ("lr", "beta1", "beta2", "eps")
    gradients = ("sparse",)

    @property
    def state(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        mean, square = _moments(-grad if self.maximize else grad, state, given)
        of_mean, of_square = _biases(given["history"] + 1, given)
        direction = mean / _plus(given["eps"], sqrt(square))
        change = _times(given["lr"] * sqrt(of_square) / of_mean, direction)
        return weight - change, {"exp_avg": mean, "exp_avg_sq": square}


@dataclass(frozen=True)
class Lamb(UpdateRule):
    """AdamW's step, scaled to the length of the whole parameter."""

    bias_correction: bool
    hyperparameters = ("lr", "beta1", "beta2", "eps", "weight_decay", "max_weight_norm")

    @property
    def state(self) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        step, (mean, square) = state["step"] + 1, _moments(grad, state, given)
        new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.bias_correction:
            of_mean, of_square = _biases(step, given)
            mean, square = _times(1 / of_mean, mean), _times(1 / of_square, square)
        direction = _downhill(False, mean / _plus(given["eps"], sqrt(square)), weight, given)
        length, reach = (sqrt(reduce(x * x, "sum")) for x in (weight, direction))
        capped = minimum(length, given["max_weight_norm"])
        trust = where((capped > 0) & (reach > 0), capped / reach, 1)
        return weight - _times(given["lr"] * trust, direction), new


@dataclass(frozen=True)
class Adagrad(UpdateRule):
    maximize: bool
    hyperparameters = ("lr", "lr_decay", "eps", "weight_decay")
    gradients = ("dense", "sparse")

    @property
    def state(self) -> tuple[str, ...]:
        return "step", "sum"

    def first_state(self, name: str, group: Group) -> float:
        return group["initial_accumulator_value"] if name == "sum" else 0.0

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        grad = _downhill(self.maximize, grad, weight, given)
        total = state["sum"] + self._squares(grad)
        lined_up = reshape(total, total.shape + (1,) * (grad.ndim - total.ndim))
        lr = given["lr"] / (1 + state["step"] * given["lr_decay"])
        change = _times(lr, grad) / _plus(given["eps"], sqrt(lined_up))
        return weight - change, {"step": state["step"] + 1, "sum": total}

    def _squares(self, grad: Value) -> Value:
        return grad * grad


@dataclass(frozen=True)
class RowWiseAdagrad(Adagrad):
    """One accumulator for each row, which adds up the row's mean square."""

    def state_shape(self, name: str, shape: Shape) -> Shape:
        return super().state_shape(name, shape)[:1]

    def _squares(self, grad: Value) -> Value:
        return reduce(grad * grad, "sum", range(1, grad.ndim)) / product(grad.shape[1:])


@dataclass(frozen=True)
class RmsProp(UpdateRule):
    momentum: bool
    centered: bool
    maximize: bool
    hyperparameters = ("lr", "alpha", "eps", "momentum", "weight_decay")

    @property
    def state(self) -> tuple[str, ...]:
        optional = ("momentum_buffer",) * self.momentum + ("grad_avg",) * self.centered
        return "step", "square_avg", *optional

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        grad = _downhill(self.maximize, grad, weight, given)
        square = _running_square(given["alpha"], state["square_avg"], grad)
        new = {"step": state["step"] + 1, "square_avg": square}
        if self.centered:
            new["grad_avg"] = mean = _running_mean(given["alpha"], state["grad_avg"], grad)
            square = square - mean * mean
        direction = grad / _plus(given["eps"], sqrt(square))
        if self.momentum:
            direction = _times(given["momentum"], state["momentum_buffer"]) + direction
            new["momentum_buffer"] = direction
        return weight - _times(given["lr"], direction), new


@dataclass(frozen=True)
class Adadelta(UpdateRule):
    maximize: bool
    hyperparameters = ("lr", "rho", "eps", "weight_decay")

    @property
    def state(self) -> tuple[str, ...]:
        return "step", "square_avg", "acc_delta"

    def apply(self, weight: Value, grad: Value, state: Named, given: Named) -> tuple[Value, Named]:
        grad, rho, eps = _downhill(self.maximize, grad, weight, given), given["rho"], given["eps"]
        square = _running_square(rho, state["square_avg"], grad)
        delta = sqrt(_plus(eps, state["acc_delta"])) / sqrt(_plus(eps, square)) * grad
        moved = _running_square(rho, state["acc_delta"], delta)
        new = {"step": state["step"] + 1, "square_avg": square, "acc_delta": moved}
        return weight - _times(given["lr"], delta), new


def _times(scalar: Value, x: Value) -> Value:
    return cast(scalar, x.dtype) * x


def _plus(scalar: Value, x: Value) -> Value:
    return x + cast(scalar, x.dtype)


def _downhill(maximize: bool, grad: Value, weight: Value, given: Named) -> Value:
    grad, decay = -grad if maximize else grad, given["weight_decay"]
    # With no decay, an infinite weight such as a mask must not turn its gradient into NaN.
    return where(equal(decay, 0), grad, grad + _times(decay, weight))


def _running_mean(keep: Value, old: Value, x: Value) -> Value:
    return old + _times(1 - keep, x - old)


def _running_square(keep: Value, old: Value, x: Value) -> Value:
    return _times(keep, old) + _times(1 - keep, x) * x


def _moments(grad: Value, state: Named, given: Named) -> tuple[Value, Value]:
    mean = _running_mean(given["beta1"], state["exp_avg"], grad)
    return mean, _running_square(given["beta2"], state["exp_avg_sq"], grad)


def _biases(step: Value, given: Named) -> tuple[Value, Value]:
    """The shares of their true size that the two moments have reached, starting from zero."""
    return 1 - pointwise("power", given["beta1"], step), 1 - pointwise(
        "power", given["beta2"], step
    )
