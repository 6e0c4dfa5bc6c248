"""Adds regularizers and optimizers to a `Model`'s graphs. All their state is named arrays."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opweld.ir import dtypes
from opweld.ir.dtypes import FLOAT64, INT64, DType
from opweld.ir.graph import Graph, Type, Value, reject
from opweld.ir.sizes import Shape
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.sources import full
from opweld.training.optimizer import Optimizer
from opweld.training.regularizers.base import Regularizer, strengths_of, with_strengths
from opweld.training.step import Parameter, as_gradient, loss_gradients, regularize

STEP, PENALTY = "training.step", "training.penalty"


class TrainingGraphs(NamedTuple):
    """Run `init` once in a workspace, and `train` for each step."""

    init: Graph
    train: Graph


class Choice(NamedTuple):
    """How one parameter is trained. With no optimizer of its own, it gets the model's."""

    regularizers: Sequence[Regularizer]
    optimizer: Optimizer | None


class Training:
    """One step that lowers `loss`. `require_free` refuses a name that the model has taken.

    `inputs` are the arrays that it adds, and `initial` their first values. `results` gives the new
    value of all that it changes, and the penalty.
    """

    def __init__(
        self,
        loss: Value,
        trained: Mapping[Value, Choice],
        default: Optimizer,
        max_grad_norm: float | None,
        require_free: Callable[[str], None],
    ) -> None:
        self.inputs: list[Value] = []
        self.initial: dict[str, Value] = {}
        self._require_free = require_free
        self._numbers: dict[int, dict[str, Value]] = {}
        self._stems: set[str] = set()
        require_free(PENALTY)
        taken = self._add(STEP, (), INT64, 0)
        self.results = {STEP: taken + 1}

        optimizers = {weight: choice.optimizer or default for weight, choice in trained.items()}
        parameters = {
            weight: self._parameter(weight, choice.regularizers, optimizers[weight], taken)
            for weight, choice in trained.items()
        }
        found = zip(trained, loss_gradients(loss, list(trained)), strict=True)
        grads = {weight: as_gradient(grad) for weight, grad in found if grad is not None}
        if not grads:
            reject("training_graphs", "a loss that depends on a trainable parameter", loss)
        grads, penalty = regularize(parameters, grads, max_grad_norm)
        self.results[PENALTY] = cast(0.0, loss.dtype) if penalty is None else penalty
        for weight, parameter in parameters.items():
            state = self._state(parameter, optimizers[weight]) if weight in grads else {}
            new, new_state = parameter.updated(grads.get(weight), state)
            self.results |= {} if new is weight else {weight.name: new}
            self.results |= {state[name].name: value for name, value in new_state.items()}

    def _parameter(
        self, weight: Value, regularizers: Sequence[Regularizer], optimizer: Optimizer, taken: Value
    ) -> Parameter:
        rule, hyperparameters = optimizer.read()
        numbers = self._scalars(optimizer, optimizer.kind, hyperparameters)
        for regularizer in regularizers:
            regularizer.validate()
        bound = [
            with_strengths(x, self._scalars(x, type(x).__name__, strengths_of(x)))
            for x in regularizers
        ]
        given = {**numbers, "history": cast(taken, FLOAT64)}
        return Parameter(weight.name, weight, rule, given, bound, taken + 1)

    def _scalars(self, owner: object, kind: str, numbers: Mapping[str, Any]) -> dict[str, Value]:
        """An array for each number, such as `Adam.lr`, or `Adam_2.lr` for a second Adam.

        A number that is a value of the model already stays that value.
        """
        if id(owner) not in self._numbers:
            stems = itertools.chain([kind], (f"{kind}_{n}" for n in itertools.count(2)))
            self._stems.add(stem := next(x for x in stems if x not in self._stems))
            self._numbers[id(owner)] = {
                name: x if isinstance(x, Value) else self._add(f"{stem}.{name}", (), FLOAT64, x)
                for name, x in numbers.items()
            }
        return self._numbers[id(owner)]

    def _state(self, parameter: Parameter, optimizer: Optimizer) -> dict[str, Value]:
        rule, weight = parameter.rule, parameter.weight
        return {
            name: self._add(
                f"{weight.name}.{name}",
                rule.state_shape(name, weight.shape),
                FLOAT64 if name == "step" else dtypes.accumulator(weight.dtype),
                rule.first_state(name, optimizer.settings),
            )
            for name in rule.state
        }

    def _add(self, name: str, shape: Shape, dtype: DType, first: float) -> Value:
        self._require_free(name)
        self.inputs.append(Value(Type(shape, dtype), name=name))
        self.initial[name] = full(shape, first, dtype)
        return self.inputs[-1]
