"""Runs a graph on tensors."""

import functools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.ir.dtypes import DType
from opweld.ir.graph import Graph
from opweld.ir.sizes import Symbol
from opweld.ops.primitives.views import inverse_order
from opweld.options import Options
from opweld.pytorch import placement
from opweld.pytorch.dtypes import to_torch
from opweld.pytorch.layouts import Layout
from opweld.pytorch.private import empty_on_cpu, profiler_is_on
from opweld.runtime.backends import CPU
from opweld.runtime.driver import Driver

_CPU = torch.device("cpu")


class Launcher:
    """A driver whose outputs are new tensors. `layouts` gives some their order in memory."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        symbols: Sequence[Symbol],
        layouts: Sequence[Layout],
        updates: Mapping[int, int] | None = None,
        constants: Sequence[int] = (),
        *,
        device: str,
    ) -> None:
        self.address_of = Tensor.data_ptr if device == CPU else placement.gpu_address
        # Native code takes packed addresses. A GPU's executable must see which are the host's.
        self.listed: Callable[[list[int]], Any] = (
            functools.partial(array, "q") if device == CPU else list
        )
        self._empty = empty_on_cpu
        if (memory := placement.memory_of(device)) != _CPU:
            self._empty = lambda *form: torch.empty_strided(*form[:2], dtype=form[2], device=memory)
        self.driver = Driver(
            graph,
            device=device,
            symbols=symbols,
            updates=updates,
            constants=constants,
            scratch_limit=options.scratch_limit,
        )
        self._dtypes = [to_torch(value.dtype) for value in graph.outputs]
        # Each output's latest shape in memory, and what it took to allocate that.
        self._forms: list[tuple[Any, Any]] = [(None, None)] * len(graph.outputs)
        orders = enumerate(layout.order for layout in layouts)
        self._orders = {i: order for i, order in orders if list(order) != sorted(order)}

    def run(self, addresses: Sequence[int], symbol_values: tuple[int, ...]) -> list[Tensor]:
        observe = torch.profiler.record_function if profiler_is_on() else None
        return self.driver.run(addresses, symbol_values, self.allocate, observe)

    def allocate(self, position: int, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        stored, form = self._forms[position]
        if stored != shape:
            form = *_shape_and_strides(shape, self._orders.get(position)), self._dtypes[position]
            self._forms[position] = shape, form
        tensor = self._empty(*form)
        return tensor, tensor.data_ptr()


@functools.lru_cache(4096)
def _shape_and_strides(
    stored: tuple[int, ...], order: tuple[int, ...] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    order = order or tuple(range(len(stored)))
    shape = tuple(stored[axis] for axis in inverse_order(order))
    return shape, tuple(Layout(order).strides(shape))


def draw_seed() -> Tensor:
    return empty_on_cpu((), (), torch.int64).random_()
