"""Graphs as functions on a GPU's arrays, which come and go through DLPack."""

from typing import Any

import numpy as np

from opweld.ir.graph import Graph, Value, reject
from opweld.ir.spec import map_nested
from opweld.options import Options
from opweld.runtime.backends import open_device
from opweld.runtime.functions import CompiledGraph, find_targets
from opweld.runtime.signature import as_array, describe_input


class GpuGraph(CompiledGraph):
    """Takes the arrays of any library with DLPack, and gives PyTorch's, which have it too."""

    def __init__(self, graph: Graph, options: Options, device: str) -> None:
        self._opened = open_device(device)
        super().__init__(graph, options, device)

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        self._signature.require_count(arguments)
        tensors = list(map(self._receive, arguments, self._signature.inputs))
        symbol_values = self._signature.sizes_for(tuple(tuple(x.shape) for x in tensors))
        targets = {} if out is None else find_targets(self._structure, out)
        targets = {at: self._opened.share(target, "`out`") for at, target in targets.items()}
        addresses = [tensor.data_ptr() for tensor in tensors]
        results = self._version(symbol_values).run(addresses, symbol_values)
        if out is None:
            return map_nested(results.__getitem__, self._structure)
        for at, target in targets.items():
            if _describe(target) != _describe(results[at]):
                reject("`out`", f"type {_describe(results[at])}", _describe(target))
        for at, target in targets.items():
            target.copy_(results[at])
        return out

    def on_numpy(self, *arrays: np.ndarray) -> Any:
        """The call, with NumPy arrays copied to the device and back."""
        device, given = self._opened, map(np.asarray, arrays)
        results = self(*(device.upload(x).view(x.shape) for x in given))
        return map_nested(device.download, results)

    def _receive(self, argument: Any, x: Value) -> Any:
        if isinstance(argument, bool | int | float | list | np.generic):
            array = as_array(argument, x)
            return self._opened.upload(array).view(array.shape)
        tensor = self._opened.share(argument, describe_input(x))
        if _dtype_name(tensor) != x.dtype.name or tensor.ndim != x.ndim:
            reject(describe_input(x), f"type {x.type}", _describe(tensor))
        return tensor.contiguous()


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _describe(tensor: Any) -> str:
    return f"{_dtype_name(tensor)}{list(tensor.shape)}"
