"""Runs a graph on tensors."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir.dtypes import DType
from opweld.ir.graph import Graph
from opweld.ir.sizes import Symbol
from opweld.ir.source import current_source
from opweld.ops.views import inverse_order
from opweld.options import Options
from opweld.pytorch import devices
from opweld.pytorch.dtypes import to_torch
from opweld.pytorch.layouts import Layout, byte_span
from opweld.pytorch.private import empty_on_cpu, profiler_is_on
from opweld.runtime.devices import CPU, executable_for

_CPU = torch.device("cpu")


class Launcher:
    """An executable whose outputs are new tensors. `layouts` gives some their order in memory."""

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
        self.address_of = Tensor.data_ptr if device == CPU else devices.gpu_address
        self._empty = empty_on_cpu
        if (memory := devices.memory_of(device)) != _CPU:
            self._empty = lambda *form: torch.empty_strided(*form[:2], dtype=form[2], device=memory)
        self.executable = executable_for(
            device,
            graph,
            symbols=symbols,
            updates=updates,
            constants=constants,
            scratch_limit=options.scratch_limit,
        )
        self._dtypes = [to_torch(value.dtype) for value in graph.outputs]
        orders = enumerate(layout.order for layout in layouts)
        self._orders = {i: order for i, order in orders if list(order) != sorted(order)}

    def run(self, addresses: Sequence[int], symbol_values: tuple[int, ...]) -> list[Tensor]:
        observe = torch.profiler.record_function if profiler_is_on() else None
        return self.executable.run(addresses, symbol_values, self._allocate, observe)

    def _allocate(self, position: int, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        shape, strides = _shape_and_strides(shape, self._orders.get(position))
        tensor = self._empty(shape, strides, self._dtypes[position])
        return tensor, tensor.data_ptr()


@functools.lru_cache(4096)
def _shape_and_strides(
    stored: tuple[int, ...], order: tuple[int, ...] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    order = order or tuple(range(len(stored)))
    shape = tuple(stored[axis] for axis in inverse_order(order))
    return shape, tuple(Layout(order).strides(shape))


class OverlapCheck:
    """Refuses a call that would write to memory which another of its tensors covers.

    The first `count` tensors are arguments. The others seldom move, so they are sorted only then.
    """

    def __init__(self, tensors: Sequence[Tensor], count: int, written: Sequence[int]) -> None:
        self._spans, self._count = list(map(byte_span, tensors)), count
        self._written = set(written)
        self._writes_arguments = any(position < count for position in written)
        self._others: list[int] | None = None
        self._starts: list[int] = []
        self._ends: list[int] = []

    def __call__(self, addresses: list[int]) -> None:
        count, spans = self._count, self._spans
        if self._writes_arguments or addresses[count:] != self._others:
            self._check_all(addresses)
        for position in range(count):
            start, span = addresses[position], spans[position]
            after = bisect.bisect_right(self._ends, start)
            if span and after < len(self._starts) and self._starts[after] < start + span:
                _refuse_overlap()

    def _check_all(self, addresses: list[int]) -> None:
        pairs = enumerate(zip(addresses, self._spans, strict=True))
        ranges = sorted((start, start + span, i) for i, (start, span) in pairs if span)
        end_of_any = end_of_written = 0
        for start, end, position in ranges:
            if start < (end_of_any if position in self._written else end_of_written):
                _refuse_overlap()
            end_of_any = max(end_of_any, end)
            end_of_written = end if position in self._written else end_of_written
        lasting = [x for x in ranges if x[2] >= self._count and x[2] in self._written]
        self._starts, self._ends = [x[0] for x in lasting], [x[1] for x in lasting]
        self._others = addresses[self._count :]


def _refuse_overlap() -> None:
    raise Unsupported(
        "the call changes a tensor in place that shares memory with another of its arguments, "
        "parameters or buffers; pass a clone",
        current_source(),
    )


def draw_seed() -> Tensor:
    return torch.empty((), dtype=torch.int64, device=_CPU).random_()
