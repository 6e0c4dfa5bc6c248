"""Named arrays that outlive the graphs that read and write them."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opweld.ir import dtypes
from opweld.ir.graph import Graph, Value, reject
from opweld.ir.spec import Spec, map_nested, type_of
from opweld.options import Options
from opweld.runtime.array_files import load_arrays, save_arrays
from opweld.runtime.functions import CompiledGraph
from opweld.runtime.signature import Signature
from opweld.training.records import describe_choices, flatten_record
from opweld.transforms.tracing import require_graph


class Workspace:
    """Holds arrays by name. A call that raises changes none of them."""

    def __init__(self, *, options: Options | None = None) -> None:
        if not isinstance(options, Options | None):
            reject("Workspace", "an opweld.Options", type(options).__name__)
        self._arrays: dict[str, np.ndarray] = {}

        # Keyed on values, not on the graph, so that asking a model for it again is not a compile.
        @functools.lru_cache(maxsize=64)
        def compiled(
            inputs: tuple[Value, ...], outputs: tuple[Value, ...], names: tuple[str, ...]
        ) -> CompiledGraph:
            # A result takes its own input's memory, so a sparse update costs only its rows.
            counts = Counter(x.name for x in inputs)
            places = {(x.name, x.type): at for at, x in enumerate(inputs) if counts[x.name] == 1}
            keys = enumerate((name, y.type) for name, y in zip(names, outputs, strict=True))
            updates = {at: places[key] for at, key in keys if key in places}
            graph = Graph(inputs, outputs, tuple(range(len(outputs))))
            return CompiledGraph(graph, options or Options(), updates=updates)

        self._compiled = compiled

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def names(self) -> list[str]:
        return sorted(self._arrays)

    def feed(self, arrays: Mapping[str, Any], *, schema: Mapping[str, Any] | None = None) -> None:
        """Stores a copy of each array. In nested dicts, a name is the dotted path.

        With `schema`, the arrays must be just those that it describes.
        """
        self._arrays |= _copies(arrays, schema)

    def fetch(self, names: Any) -> Any:
        """A copy of the array with a name. For a list of names or a schema, the same of arrays."""
        if isinstance(names, Mapping):
            paths = iter(flatten_record(names))
            names = map_nested(lambda _: next(paths), names)
        return map_nested(lambda name: _look_up("fetch", self._arrays, name).copy(), names)

    def run(self, graph: Graph, feed: Mapping[str, Any] | None = None) -> None:
        """Runs a graph on the arrays named as its inputs, and stores its results by name.

        The graph comes from a `Model`, or from tracing a function that returns a dict.
        """
        require_graph("Workspace.run", graph)
        if not isinstance(graph.structure, dict):
            reject("Workspace.run", "a graph that returns a dict", "one with unnamed results")
        positions = flatten_record(graph.structure)
        for name, position in positions.items():
            if not isinstance(position, int):
                reject("Workspace.run", f"one value for the result {name!r}", position)
        arrays = self._arrays | _copies(feed or {}, None)
        for x in graph.inputs:
            if x.name not in arrays:
                needed = f"{x.name!r} of type {x.type}, fed or made by the initialisation graph"
                reject("Workspace.run", needed, f"only {describe_choices(x.name, arrays)}")
        outputs = tuple(graph.outputs[position] for position in positions.values())
        run = self._compiled(graph.inputs, outputs, tuple(positions))
        results = run(*(arrays[x.name] for x in graph.inputs))
        self._arrays = arrays | dict(zip(positions, results, strict=True))

    def save(self, path: str | os.PathLike[str], names: Iterable[str] | None = None) -> None:
        """Writes all arrays, or the named ones, as safetensors. It never leaves half a file."""
        chosen = self._arrays if names is None else [names] if isinstance(names, str) else names
        save_arrays(path, {name: _look_up("save", self._arrays, name) for name in chosen})

    def load(self, path: str | os.PathLike[str]) -> None:
        """Adds the arrays in a safetensors file, in place of any with the same names."""
        self.feed(load_arrays(path))


def _look_up(caller: str, arrays: Mapping[str, np.ndarray], name: Any) -> np.ndarray:
    if not isinstance(name, str) or name not in arrays:
        reject(caller, f"one of {describe_choices(name, arrays)}", repr(name))
    return arrays[name]


def _copies(record: Mapping[str, Any], schema: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    if not isinstance(record, Mapping):
        reject("feed", "a dict from names to arrays", type(record).__name__)
    given = flatten_record(record)
    if schema is not None:
        specs = flatten_record(schema)
        if not all(isinstance(spec, Spec) for spec in specs.values()):
            reject("feed", "a schema made of dicts and Specs", schema)
        if given.keys() != specs.keys():
            reject("feed", f"the names {sorted(specs)}", sorted(given))
        inputs = tuple(Value(type_of(specs[name]), name=name) for name in given)
        arrays, _ = Signature(inputs).bind(list(given.values()))
        given = dict(zip(given, arrays, strict=True))
    copies = {name: np.array(array, order="C") for name, array in given.items()}
    for name, array in copies.items():
        if array.dtype not in dtypes.BY_NAME.values():
            reject(f"the array {name!r}", f"one of {', '.join(dtypes.BY_NAME)}", array.dtype)
    return copies
