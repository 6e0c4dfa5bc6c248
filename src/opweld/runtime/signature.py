"""Checks the arrays of a call against a graph's inputs, and finds its named sizes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld.errors import InvalidArgument
from opweld.ir import dtypes, sizes
from opweld.ir.graph import Graph, SizeCondition, Type, Value, reject
from opweld.ir.sizes import Atom, Symbol

# The CPU's memory in DLPack, plain and pinned.
_DLPACK_HOST = 1, 3


class Signature:
    def __init__(self, inputs: Sequence[Value], conditions: Sequence[SizeCondition] = ()) -> None:
        self.inputs = inputs
        # Each named size is read from the first axis that has exactly that size.
        self._places: dict[Symbol, tuple[int, int]] = {}
        for position, x in enumerate(inputs):
            for axis, size in enumerate(x.shape):
                if isinstance(atom := sizes.as_atom(size), Symbol):
                    self._places.setdefault(atom, (position, axis))
        self.symbols = tuple(self._places)
        known = frozenset(self.symbols)
        for x in inputs:
            if not x.type.leaves <= known:
                reject("a graph", "each named size to be a whole axis of some input", x.type)
        self.conditions = [c for c in conditions if sizes.leaves(c.excess) <= known]
        self.sizes_for = functools.lru_cache(maxsize=256)(self._find_sizes)

    @classmethod
    def of(cls, graph: Graph) -> "Signature":
        # This takes all ops, which an archive's cached code starts without.
        from opweld.transforms.size_conditions import size_conditions

        return cls(graph.inputs, size_conditions(graph))

    def bind(self, arguments: Sequence[Any]) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """The arguments as dense arrays, and the value of each of `symbols`."""
        self.require_count(arguments)
        arrays = list(map(as_array, arguments, self.inputs))
        return arrays, self.sizes_for(tuple(array.shape for array in arrays))

    def require_count(self, arguments: Sequence[Any]) -> None:
        if len(arguments) != len(self.inputs):
            names = ", ".join(x.name or str(x.type) for x in self.inputs)
            reject("the graph", f"{len(self.inputs)} arguments ({names})", len(arguments))

    def _find_sizes(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
        known: dict[Atom, int] = {s: shapes[at][axis] for s, (at, axis) in self._places.items()}
        named = ", ".join(f"{symbol} = {value}" for symbol, value in known.items())
        for x, shape in zip(self.inputs, shapes, strict=True):
            if shape != tuple(sizes.evaluate(size, known) for size in x.shape):
                needed = f"type {x.type} with {named}" if named else f"type {x.type}"
                reject(describe_input(x), needed, Type(shape, x.dtype))
        for symbol in self.symbols:
            if known[symbol] < symbol.least:
                reject("the graph", f"{symbol} to be at least {symbol.least}", known[symbol])
        for condition in self.conditions:
            if sizes.evaluate(condition.excess, known) > 0:
                message = f"{condition.message}, got {named}" if named else condition.message
                raise InvalidArgument(message, condition.source)
        return tuple(known.values())


def describe_input(x: Value) -> str:
    return f"the input {x.name!r}" if x.name else "an input"


def as_array(argument: Any, x: Value) -> np.ndarray:
    if not isinstance(argument, np.ndarray) and hasattr(argument, "__dlpack_device__"):
        if argument.__dlpack_device__()[0] not in _DLPACK_HOST:
            needed = 'an array on the CPU, or a graph built with device="cuda"'
            reject(describe_input(x), needed, "one on another device")
        argument = argument if hasattr(argument, "__array__") else np.from_dlpack(argument)
    array = np.asarray(argument)
    # Python's numbers have no width of their own, so they take the input's, if they fit it.
    if type(argument) in (bool, int, float, list) and array.dtype.kind in "bif":
        with np.errstate(all="ignore"):
            converted = array.astype(x.dtype)
        if x.dtype in dtypes.FLOATS or np.array_equal(converted, array):
            array = converted
    if array.dtype != x.dtype or array.ndim != x.ndim:
        reject(describe_input(x), f"type {x.type}", f"{array.dtype}{list(array.shape)}")
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
