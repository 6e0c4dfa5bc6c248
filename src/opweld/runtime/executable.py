"""A graph, compiled and ready to run on raw memory."""

import ctypes
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.ir import sizes
from opweld.ir.dtypes import DType
from opweld.ir.graph import Graph
from opweld.ir.sizes import Symbol
from opweld.ops.opaque import Opaque
from opweld.runtime.interpreter import run_graph
from opweld.runtime.report import Fallback, Report
from opweld.transforms.decomposition import to_prim

# From an output's position, shape and dtype to a new row-major array and its address.
Allocate = Callable[[int, tuple[int, ...], DType], tuple[Any, int]]


def allocate_array(position: int, shape: tuple[int, ...], dtype: DType) -> tuple[np.ndarray, int]:
    array = np.empty(shape, dtype)
    return array, array.ctypes.data


def view(address: int, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    count = int(np.prod(shape)) * dtype.itemsize
    memory = (ctypes.c_char * count).from_address(address) if count else b""
    return np.frombuffer(memory, dtype).reshape(shape)


class Executable:
    """Every input and output is dense and row-major.

    `updates` maps the position of an output to the position of an input that it overwrites.
    Those inputs are written only after the last check that can fail, and overlap no other input.
    `constants` lists inputs whose contents never change: work that depends only on them is done
    in the first run and kept. `symbols` names the run-time sizes, in the order that `run` takes.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        symbols: Sequence[Symbol] = (),
        updates: Mapping[int, int] | None = None,
        constants: Collection[int] = (),
        scratch_limit: int | None = None,
    ) -> None:
        self.graph = to_prim(graph)
        self.symbols, self.updates = tuple(symbols), dict(updates or {})

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...] = (),
        allocate: Allocate = allocate_array,
    ) -> list[Any]:
        """The outputs that are not updates, in order."""
        known: Any = dict(zip(self.symbols, symbol_values, strict=True))
        arrays = [
            view(address, tuple(sizes.evaluate(n, known) for n in x.shape), x.dtype)
            for address, x in zip(addresses, self.graph.inputs, strict=True)
        ]
        results = []
        for position, array in enumerate([x.copy() for x in run_graph(self.graph, arrays, known)]):
            if position in self.updates:
                if array.size:
                    arrays[self.updates[position]][...] = array
            else:
                result, address = allocate(position, array.shape, array.dtype)
                if array.size:
                    view(address, array.shape, array.dtype)[...] = array
                results.append(result)
        return results

    def report(self) -> Report:
        opaque = [node for node in self.graph.nodes if isinstance(node.op, Opaque)]
        return Report(fallbacks=tuple(Fallback(x.op.label, x.source) for x in opaque))  # type: ignore[attr-defined]
