"""The parts of a training step, in order: gradients, penalties, clipping, optimizer, constraints."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Value
from opweld.ir.source import current_source
from opweld.ops.indexing.row_sparse import Rows, put_rows, rows_of
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import take_slices
from opweld.ops.primitives.pointwise import cast, equal, minimum, sqrt, where, widen
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import full_like
from opweld.training.regularizers.base import Regularizer
from opweld.training.update_rules import Named, UpdateRule
from opweld.transforms.autodiff.backpropagation import backpropagate

# A dense gradient or coalesced rows, in float32 or wider.
Gradient = Value | Rows
Key = TypeVar("Key")


@dataclass(frozen=True)
class Parameter:
    """A weight, and how it is trained. `numbers` is what its rule is given.

    The strengths of its regularizers are values. `step` counts from 1, if it has any of them.
    """

    name: str
    weight: Value
    rule: UpdateRule
    numbers: Named
    regularizers: Sequence[Regularizer] = ()
    step: Value | int = 1

    def require_accepted(self, grad: Gradient | None) -> None:
        """Refuses the kinds of gradient that torch.optim does."""
        kind = "sparse" if isinstance(grad, Rows) else "dense"
        if grad is not None and kind not in self.rule.gradients:
            ways_out = {
                "sparse": "use SGD, Adagrad, RowWiseAdagrad or SparseAdam for it, or sparse=False",
                "dense": "use Adam for it",
            }
            message = f"{type(self.rule).__name__} cannot take the {kind} gradient of {self.name}"
            raise Unsupported(f"{message}; {ways_out[kind]}", current_source())

    def penalized(self, grad: Gradient | None) -> tuple[Gradient | None, list[Value]]:
        """`grad` plus the gradients of the penalties, and the penalties.

        A penalty covers the whole weight, so it makes a sparse gradient dense. A proximal one has
        no gradient, and covers the rows that it will change.
        """
        whole, penalties = widen(self.weight), []
        for regularizer in sorted(self.regularizers, key=lambda x: bool(x.proximal)):
            rows = grad.ids if isinstance(grad, Rows) and regularizer.proximal else None
            part = whole if rows is None else take_slices(self.weight, rows, 0)
            penalty = regularizer.penalty(part, step=self.step, lr=self.numbers["lr"])
            if penalty is not None:
                penalties.append(penalty)
                if (slope := loss_gradients(penalty, [whole])[0]) is not None:
                    grad = slope if grad is None else self._dense(grad) + slope
        return grad, penalties

    def updated(
        self, grad: Gradient | None, state: Named, applies: Value | None = None
    ) -> tuple[Value, Named]:
        """The weight and state after the rule and the constraints, or as before unless `applies`.

        Half precision is widened first, and each result is rounded once.
        """
        ids = self._checked_ids(grad) if isinstance(grad, Rows) else None
        by_rows = ids is not None and self.rule.skips_other_rows

        def part_of(old: Value) -> Value:
            return take_slices(old, ids, 0) if ids is not None and by_rows and old.ndim else old

        def stored(old: Value, new: Value) -> Value:
            new = cast(new, old.dtype)
            new = new if applies is None else where(applies, new, part_of(old))
            return put_rows(old, ids, new) if ids is not None and by_rows and old.ndim else new

        weight, new_state = widen(part_of(self.weight)), state
        if grad is not None:
            values = values_of(grad) if by_rows else self._dense(grad)
            wide_state = {name: widen(part_of(old)) for name, old in state.items()}
            weight, new_state = self.rule.apply(weight, values, wide_state, self.numbers)
        for regularizer in self.regularizers:
            rows, lr = None if by_rows else ids, self.numbers["lr"]
            if (new := regularizer.constrain(weight, rows, step=self.step, lr=lr)) is not None:
                weight = new
        new_state = {name: stored(old, new_state[name]) for name, old in state.items()}
        return stored(self.weight, weight), new_state

    def _dense(self, grad: Gradient) -> Value:
        return grad.table(self.weight.shape[0]) if isinstance(grad, Rows) else grad

    def _checked_ids(self, grad: Rows) -> Value:
        if "weight_decay" not in self.numbers:
            return grad.ids
        message = (
            "a sparse gradient needs weight_decay=0; SparseL2Norm decays the rows that it touches"
        )
        no_decay = equal(self.numbers["weight_decay"], 0)
        return grad.ids + check(cast(~no_decay, INT64), no_decay, InvalidArgument, message)


def loss_gradients(loss: Value, weights: Sequence[Value]) -> list[Value | None]:
    """The gradients of the sum of `loss`. They never wait for the loss's own value."""
    return backpropagate([(loss, full_like(loss, 1))], weights, with_slopes=True)


def as_gradient(grad: Value) -> Gradient:
    """What autodiff gave, in the form that the rest of a step takes."""
    rows = rows_of(grad)
    return widen(grad) if rows is None else rows.coalesced(grad.shape[0])


def values_of(grad: Gradient) -> Value:
    return grad.values if isinstance(grad, Rows) else grad


def map_values(change: Callable[[Value], Value], grad: Gradient) -> Gradient:
    return Rows(grad.ids, change(grad.values)) if isinstance(grad, Rows) else change(grad)


def scaled(grad: Gradient, factor: Value) -> Gradient:
    return map_values(lambda values: values * cast(factor, values.dtype), grad)


def total(terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def regularize(
    parameters: Mapping[Key, Parameter], grads: Mapping[Key, Gradient], max_norm: float | None
) -> tuple[dict[Key, Gradient], Value | None]:
    """The gradients with those of the penalties, clipped as by `clip_grad_norm_`, and the penalty."""
    found, penalties = {}, []
    for key, parameter in parameters.items():
        grad, own = parameter.penalized(grads.get(key))
        # Every rule takes a sparse gradient that a penalty has spread over all rows.
        if isinstance(grad, Rows) or not isinstance(grads.get(key), Rows):
            parameter.require_accepted(grads.get(key))
        penalties += own
        if grad is not None:
            found[key] = grad
    if max_norm is not None and found:
        norm = sqrt(total([reduce(x * x, "sum") for x in map(values_of, found.values())]))
        factor = minimum(max_norm / (norm + 1e-6), 1)
        found = {key: scaled(grad, factor) for key, grad in found.items()}
    return found, total(penalties) if penalties else None
