"""Graphs as functions on NumPy arrays: compiled by `build`, or run op by op by `interpret`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweld.backends.cpu.addresses import allocate_array
from opweld.ir import sizes
from opweld.ir.dtypes import DType
from opweld.ir.graph import Graph, Node, Type, Value, reject
from opweld.ir.sizes import Atom, Symbol
from opweld.ir.spec import leaves_of, map_nested, structure_of
from opweld.options import Options
from opweld.runtime.backends import CPU
from opweld.runtime.driver import Driver
from opweld.runtime.interpreter import run_graph
from opweld.runtime.profiling.measuring import profile_call
from opweld.runtime.profiling.results import Profile
from opweld.runtime.report import Report, join_reports
from opweld.runtime.signature import Signature
from opweld.transforms.decomposition import decompose
from opweld.transforms.precision.mixing import mix_precision
from opweld.transforms.rewriting import rewrite, specialise


class GraphFunction:
    """Takes an array for each input, and returns new arrays, nested as the traced function's were.

    `out` gives arrays to fill and return instead, nested in the same way.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._signature = graph, Signature.of(graph)
        self._structure = structure_of(graph)

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        arrays, symbol_values = self._signature.bind(arguments)
        if out is None:
            return map_nested(self._run(arrays, symbol_values, {}).__getitem__, self._structure)
        targets = _targets(self._structure, out)
        results = self._run(arrays, symbol_values, self._direct(targets, arrays, symbol_values))
        for position, target in targets.items():
            _require_fit(target, results[position].shape, results[position].dtype)
        for position, target in targets.items():
            if results[position] is not target:
                target[...] = results[position]
        return out

    def _direct(
        self,
        targets: Mapping[int, np.ndarray],
        arrays: Sequence[np.ndarray],
        symbol_values: tuple[int, ...],
    ) -> dict[int, np.ndarray]:
        """The targets that kernels may write: none, unless all are known beforehand to fit."""
        known: dict[Atom, int] = dict(zip(self._signature.symbols, symbol_values, strict=True))
        for position, target in targets.items():
            output = self._graph.outputs[position]
            if not output.type.leaves <= known.keys():
                return {}
            _require_fit(
                target, tuple(sizes.evaluate(n, known) for n in output.shape), output.dtype
            )
        return {
            position: target
            for position, target in targets.items()
            if target.flags.carray and not any(np.may_share_memory(target, x) for x in arrays)
        }

    def _run(
        self,
        arrays: Sequence[np.ndarray],
        symbol_values: tuple[int, ...],
        targets: Mapping[int, np.ndarray],
    ) -> list[np.ndarray]:
        """The outputs. It may write one straight into its target, and give that."""
        raise NotImplementedError


class CompiledGraph(GraphFunction):
    """`updates` maps the position of an output to that of an argument, which it overwrites."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        device: str = CPU,
        updates: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(mix_precision(graph, options.precision, options.amp_level))
        self._options, self._device, self._updates = options, device, updates or {}
        self._versions = {frozenset[Symbol](): self._compile(frozenset())}

    def report(self) -> Report:
        """The kernels, rewrites and memory of the version for sizes other than 0."""
        return join_reports([self._versions[frozenset()].report()], len(self._versions))

    def graph(self, stage: str = "optimized") -> Any:
        """The graph as "captured" or "optimized", or its "loops" as text."""
        return self._versions[frozenset()].show(stage, lambda: self._graph)

    def profile(self, *arguments: Any) -> Profile:
        """Times each kernel of a call with these arguments."""
        emptied = (" and ".join(sorted(map(str, empty))) for empty in self._versions if empty)
        causes = ["the graph was built", *(f"a call in which {x} is 0" for x in emptied)]
        return profile_call(lambda: self(*arguments), "graph", causes)

    def _compile(self, empty: frozenset[Symbol]) -> Driver:
        graph = specialise(self._graph, dict.fromkeys(empty, 0)) if empty else self._graph
        symbols, limit = self._signature.symbols, self._options.scratch_limit
        return Driver(
            graph, device=self._device, symbols=symbols, updates=self._updates, scratch_limit=limit
        )

    def _version(self, symbol_values: tuple[int, ...]) -> Driver:
        # Kernels for a symbolic size assume that there is an element to read.
        pairs = zip(self._signature.symbols, symbol_values, strict=True)
        empty = frozenset(symbol for symbol, value in pairs if value == 0)
        if empty not in self._versions:
            self._versions[empty] = self._compile(empty)
        return self._versions[empty]

    def _run(
        self,
        arrays: Sequence[np.ndarray],
        symbol_values: tuple[int, ...],
        targets: Mapping[int, np.ndarray],
    ) -> list[np.ndarray]:
        def allocate(position: int, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
            if position not in targets:
                return allocate_array(position, shape, dtype)
            return targets[position], targets[position].ctypes.data

        addresses = [array.ctypes.data for array in arrays]
        results = self._version(symbol_values).run(addresses, symbol_values, allocate)
        for position, target in sorted(self._updates.items()):
            results.insert(position, arrays[target])
        return results


class InterpretedGraph(GraphFunction):
    def __init__(self, graph: Graph) -> None:
        super().__init__(rewrite(graph, _open_without_reference))

    def _run(
        self,
        arrays: Sequence[np.ndarray],
        symbol_values: tuple[int, ...],
        targets: Mapping[int, np.ndarray],
    ) -> list[np.ndarray]:
        known: dict[Atom, int] = dict(zip(self._signature.symbols, symbol_values, strict=True))
        return [result.copy() for result in run_graph(self._graph, arrays, known)]


def _open_without_reference(node: Node) -> Value | Sequence[Value] | None:
    return None if node.op.defines("reference") else decompose(node)


def find_targets(structure: Any, out: Any) -> dict[int, Any]:
    """The array in `out` for the position of each output."""
    if map_nested(lambda _: "array", out) != (wanted := map_nested(lambda _: "array", structure)):
        reject("`out`", f"the form {wanted}", map_nested(lambda x: type(x).__name__, out))
    return dict(zip(leaves_of(structure), leaves_of(_ordered_like(structure, out)), strict=True))


def _targets(structure: Any, out: Any) -> dict[int, np.ndarray]:
    targets = find_targets(structure, out)
    for target in targets.values():
        if not isinstance(target, np.ndarray) or not target.flags.writeable:
            got = "a read-only one" if isinstance(target, np.ndarray) else type(target).__name__
            reject("`out`", "writable NumPy arrays", got)
    if any(itertools.starmap(np.shares_memory, itertools.combinations(targets.values(), 2))):
        reject("`out`", "arrays that do not overlap each other", "two that do")
    return targets


def _ordered_like(structure: Any, out: Any) -> Any:
    if isinstance(structure, dict):
        return [_ordered_like(item, out[key]) for key, item in structure.items()]
    return list(map(_ordered_like, structure, out)) if isinstance(structure, tuple) else out


def _require_fit(target: np.ndarray, shape: tuple[int, ...], dtype: DType) -> None:
    if (target.shape, target.dtype) != (shape, dtype):
        reject("`out`", f"type {Type(shape, dtype)}", Type(target.shape, target.dtype))
