"""Assembles a training step: the gradients of a loss, then each parameter's update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opweld.ir import dtypes
from opweld.ir.graph import Value
from opweld.ops.pointwise import cast
from opweld.ops.sources import full_like
from opweld.training.update_rules import UpdateRule
from opweld.transforms.autodiff import backpropagate


@dataclass(frozen=True)
class Update:
    """A parameter's next value, and its next optimizer state."""

    weight: Value
    state: Mapping[str, Value]


def loss_gradients(loss: Value, weights: Sequence[Value]) -> list[Value | None]:
    """The gradients of the sum of `loss`. They never wait for the loss's own value."""
    return backpropagate([(loss, full_like(loss, 1))], weights)


def update_parameter(
    rule: UpdateRule,
    weight: Value,
    grad: Value,
    state: Mapping[str, Value],
    hyperparameters: Mapping[str, Value],
) -> Update:
    """Applies `rule`. Half precision is widened first, and each result is rounded once."""

    def widened(x: Value) -> Value:
        return cast(x, dtypes.accumulator(x.dtype))

    wide_state = {name: widened(x) for name, x in state.items()}
    new, new_state = rule.apply(widened(weight), widened(grad), wide_state, hyperparameters)
    rounded = {name: cast(new_state[name], old.dtype) for name, old in state.items()}
    return Update(cast(new, weight.dtype), rounded)
