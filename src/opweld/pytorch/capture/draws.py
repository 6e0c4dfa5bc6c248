"""Random floats from the generators of Python and NumPy, such as mixup's share.

Each call draws them before its compiled code runs, in the order in which the trace did.
"""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.pytorch.guards.places import Place

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Each method with the number of its parameters. In NumPy, one more argument is a size.
_METHODS = {
    **dict.fromkeys(("random", "random_sample", "rand", "randn", "standard_normal"), 0),
    **dict.fromkeys(("exponential", "expovariate"), 1),
    **dict.fromkeys(("uniform", "normal", "gauss", "normalvariate", "beta", "betavariate"), 2),
}
_UNBOUND = {id(getattr(kind, x)) for kind in _GENERATORS for x in _METHODS if hasattr(kind, x)}


@dataclass(frozen=True)
class Draw:
    """`place` holds the generator."""

    place: Place
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self, generator: Any) -> float:
        return float(getattr(generator, self.method)(*self.args, **self.kwargs))


def is_method(function: Any) -> bool:
    return id(function) in _UNBOUND


def gives_floats(owner: Any, method: Any) -> bool:
    return type(owner) in _GENERATORS and method.__name__ in _METHODS


def gives_one(generator: Any, method: Any, settings: tuple[Any, ...], kwargs: Any) -> bool:
    are_numbers = all(type(x) in (int, float, np.float64) for x in settings)
    is_single = len(settings) <= _METHODS[method.__name__] and "size" not in kwargs
    return type(generator) in _GENERATORS and are_numbers and is_single


class SavedStates:
    """Generators as they were before some draws."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, Any]] = {}

    def keep(self, generator: Any) -> None:
        if id(generator) not in self._states:
            if isinstance(generator, random.Random):
                state: Any = generator.getstate()
            elif isinstance(generator, np.random.Generator):
                state = generator.bit_generator.state
            else:
                state = generator.get_state(legacy=False)
            self._states[id(generator)] = generator, state

    def restore(self) -> None:
        for generator, state in self._states.values():
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                generator.set_state(state)
