"""Ops that users define outside the package."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opweld.ir.graph import (
    DataSize,
    Node,
    Op,
    Type,
    Value,
    as_tuple,
    leaves_in,
    nodes_behind,
    reject,
)
from opweld.ir.sizes import Poly
from opweld.ops.primitives.pointwise import as_value
from opweld.ops.primitives.sources import zeros_like

Function = TypeVar("Function", bound=Callable[..., Any])

# The latest definition under each name, which is what a graph loaded from JSON refers to.
DEFINITIONS: dict[str, "OpDefinition"] = {}


class OpDefinition:
    """A user's op. Calling it on values adds one node, which stays whole until `to_prim`."""

    def __init__(self, decomposition: Callable[..., Any]) -> None:
        functools.update_wrapper(self, decomposition)
        self.name, self.decomposition = decomposition.__name__, decomposition
        self.gradient: Callable[..., Any] | None = None
        self.reference: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        signature = inspect.signature(self.decomposition)
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            reject(self.name, f"the arguments {signature}", f"others: {error}")
        bound.apply_defaults()
        settings = tuple((name, self._setting(name, x)) for name, x in bound.kwargs.items())
        absent = tuple(position for position, x in enumerate(bound.args) if x is None)
        return Custom(self, settings, absent)(*(as_value(x) for x in bound.args if x is not None))

    def define_gradient(self, rule: Function) -> Function:
        """Decorates `rule(grad, output, *inputs, **settings)`, which gives a gradient or None
        for each input. With several outputs, `grad` and `output` are tuples."""
        self.gradient = rule
        return rule

    def define_reference(self, reference: Function) -> Function:
        """Decorates a NumPy version of the op, which `interpret` and the test kit run."""
        self.reference = reference
        return reference

    def _setting(self, name: str, given: Any) -> Any:
        if isinstance(given, tuple | list):
            return tuple(self._setting(name, item) for item in given)
        given = given.item() if isinstance(given, np.generic) else given
        if not isinstance(given, bool | int | float | str | Poly | np.dtype | None):
            needed = f"numbers, strings or dtypes for the keyword {name}"
            reject(self.name, needed, type(given).__name__)
        return given


def define_op(decomposition: Callable[..., Any]) -> OpDefinition:
    """Decorates a function of other ops, to make it an op under the function's name.

    Positional parameters are tensors, or None. Keyword-only ones are fixed settings.
    """
    definition = OpDefinition(decomposition)
    DEFINITIONS[definition.name] = definition
    return definition


@dataclass(frozen=True)
class Custom(Op):
    """One use of a definition. `absent` lists the positions at which None was passed."""

    definition: OpDefinition
    settings: tuple[tuple[str, Any], ...]
    absent: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.definition.name

    def defines(self, method: str) -> bool:
        if method in ("gradient", "reference"):
            return getattr(self.definition, method) is not None
        return super().defines(method)

    def infer(self, *inputs: Type) -> list[Type]:
        stand_ins = [Value(type) for type in inputs]
        outputs = self.decompose(*stand_ins)
        given = leaves_in(stand_ins).union(self.leaves)
        known = {*stand_ins, *(leaf.value for leaf in given if isinstance(leaf, DataSize))}
        read = [x for node in nodes_behind(outputs, known) for x in node.needs]
        if captured := [x for x in (*read, *outputs) if x.node is None and x not in known]:
            reject(self.name, "every tensor as an argument", f"{captured[0]} from outside")
        for output in outputs:
            if not output.type.leaves <= given:
                reject(self.name, "outputs whose sizes follow from its inputs' sizes", output.type)
        return [output.type for output in outputs]

    def decompose(self, *inputs: Value) -> tuple[Value, ...]:
        return tuple(map(as_value, self._call(self.definition.decomposition, (), inputs)))

    def reference(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        assert self.definition.reference, "an op without a reference is decomposed first"
        return self._call(self.definition.reference, (), arrays)

    def gradient(self, node: Node, *grads: Value | None) -> list[Value | None]:
        assert self.definition.gradient, "an op without a rule is differentiated by its parts"
        pairs = zip(grads, node.outputs, strict=True)
        filled = tuple(zeros_like(output) if grad is None else grad for grad, output in pairs)
        leading = (filled[0], node.outputs[0]) if len(filled) == 1 else (filled, node.outputs)
        results = self._call(self.definition.gradient, leading, node.inputs)
        if len(results) != (count := len(node.inputs) + len(self.absent)):
            reject(f"the gradient of {self.name}", f"{count} results", len(results))
        gradients = [g for position, g in enumerate(results) if position not in self.absent]
        for gradient, x in zip(gradients, node.inputs, strict=True):
            if gradient is not None and getattr(gradient, "type", None) != x.type:
                reject(f"the gradient of {self.name}", f"a value of type {x.type}", repr(gradient))
        return gradients

    def _call(
        self, function: Callable[..., Any], leading: Sequence[Any], inputs: Sequence[Any]
    ) -> tuple[Any, ...]:
        arguments = list(inputs)
        for position in self.absent:
            arguments.insert(position, None)
        return as_tuple(function(*leading, *arguments, **dict(self.settings)))
