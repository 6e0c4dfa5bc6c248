"""How a user describes an input, and how nested results map to a graph's flat outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld.ir import dtypes, sizes
from opweld.ir.dtypes import DType
from opweld.ir.graph import Graph, Type, reject


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of an array. A size that is a name is given at run time."""

    shape: tuple[int | str, ...]
    dtype: DType

    def __init__(self, shape: Sequence[int | str], dtype: Any = "float32") -> None:
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            reject("Spec", "a sequence of sizes", repr(shape))
        object.__setattr__(self, "shape", tuple(map(_checked_size, shape)))
        object.__setattr__(self, "dtype", dtypes.as_dtype(dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"


def _checked_size(size: Any) -> int | str:
    if isinstance(size, str) and size:
        return size
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
        reject("Spec", "sizes that are names or integers of at least 0", repr(size))
    return int(size)


def type_of(example: Any) -> Type:
    """The type of a `Spec`, an array or a number."""
    if isinstance(example, Spec):
        shape = tuple(sizes.symbol(n) if isinstance(n, str) else n for n in example.shape)
        return Type(shape, example.dtype)
    array = np.asarray(example)
    return Type(array.shape, dtypes.as_dtype(array.dtype))


def spec_of(type: Type) -> Spec:
    """A `Spec` in which each symbolic size is written out as text."""
    return Spec([n if isinstance(n, int) else str(n) for n in type.shape], type.dtype)


def map_nested(change: Callable[[Any], Any], nested: Any) -> Any:
    """The same tuples and dicts around changed leaves. Lists become tuples, and None stays."""
    if isinstance(nested, Mapping):
        return {key: map_nested(change, item) for key, item in nested.items()}
    if isinstance(nested, tuple | list):
        return getattr(nested, "_make", tuple)([map_nested(change, item) for item in nested])
    return None if nested is None else change(nested)


def leaves_of(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, nested)
    return found


def structure_of(graph: Graph) -> Any:
    """The graph's structure. By default that is one output alone, or a tuple of them."""
    if graph.structure is not None:
        return graph.structure
    return 0 if len(graph.outputs) == 1 else tuple(range(len(graph.outputs)))
