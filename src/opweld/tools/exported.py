"""Runs a torch.export file on NumPy arrays, for the command line."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from opweld.errors import InvalidArgument
from opweld.ir.source import Source
from opweld.ir.spec import Spec, map_nested
from opweld.options import Options
from opweld.pytorch.calls.models import inference_model
from opweld.pytorch.capture.user_lines import user_line
from opweld.pytorch.dtypes import from_torch, to_numpy, to_tensor
from opweld.pytorch.guards.watcher import current_watcher
from opweld.pytorch.private import pytree
from opweld.pytorch.survey import Survey
from opweld.runtime.profiling.results import Profile


class _AtOriginalLines(fx.Interpreter):
    """Runs each op in a frame that has the file and line from which it was exported."""

    def run_all(self, state: list[Tensor], *inputs: Any) -> Any:
        self.env, self.args_iter = {}, iter(inputs)
        if watcher := current_watcher.get():  # Nobody else holds the module, so it cannot change.
            for tensor in state:
                watcher.ledger.adopt(tensor)
        for node in self.graph.nodes:
            self.env[node] = result = self.run_node(node)
        return result

    def run_node(self, node: fx.Node) -> Any:
        call = lambda run: run()
        source = user_line(node.meta.get("stack_trace"))
        if source is None or f"{os.sep}torch{os.sep}" in source.file:
            source = Source("<exported graph>", len(self.env) + 1, node.name)
        call.__code__ = call.__code__.replace(
            co_filename=source.file, co_firstlineno=source.line, co_name=source.function
        )
        try:
            return call(functools.partial(fx.Interpreter.run_node, self, node))
        except AssertionError as error:  # of a guard on sizes
            raise InvalidArgument(f"the inputs do not fit what was exported: {error}") from None


class ExportedStep:
    """It is called as a loaded archive is, with arrays by name. PyTorch's loader uses pickle."""

    kind = "inference"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._title = os.path.basename(path)
        try:
            program = torch.export.load(path)
        except Exception as error:  # noqa: BLE001  (the loader has no error type of its own)
            reason = str(error).strip().partition("\n")[0]
            raise InvalidArgument(f"cannot load {path} as a torch.export file: {reason}") from None
        placeholders = {x.name: x.meta["val"] for x in program.graph.find_nodes(op="placeholder")}
        names = [x.arg.name for x in program.graph_signature.input_specs if x.target is None]
        examples = {name: placeholders[name] for name in names}
        self.inputs = {
            name: Spec([n if isinstance(n, int) else str(n) for n in x.shape], from_torch(x.dtype))
            for name, x in examples.items()
            if isinstance(x, Tensor)
        }
        # Python's values are fixed at export. Each tensor keeps its place among them.
        fixed = examples | dict.fromkeys(self.inputs)
        module, structure = program.module(), program.call_spec.out_spec
        state = Survey(module).tensors

        def forward(**tensors: Tensor) -> Any:
            results = _AtOriginalLines(module).run_all(state, *(fixed | tensors).values())
            return pytree.tree_unflatten(results, structure)

        self._step = inference_model(forward, options=Options(freeze=True))

    def __call__(self, /, **arrays: np.ndarray) -> Any:
        result = self._step(**self._tensors(arrays))
        return map_nested(lambda x: to_numpy(torch.as_tensor(x)), result)

    def graph(self, stage: str) -> Any:
        return self._step.graph(stage)

    def profile(self, /, **arrays: np.ndarray) -> Profile:
        return dataclasses.replace(self._step.profile(**self._tensors(arrays)), title=self._title)

    def _tensors(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        for name, spec in self.inputs.items():
            array = arrays[name]
            pairs = zip(spec.shape, array.shape, strict=False)
            sizes_fit = all(isinstance(wanted, str) or wanted == size for wanted, size in pairs)
            if (array.dtype, array.ndim) != (spec.dtype, len(spec.shape)) or not sizes_fit:
                wanted, got = (f"{x.dtype}{list(x.shape)}" for x in (spec, array))
                raise InvalidArgument(f"the input {name!r} needs type {wanted}, got {got}")
        return {name: to_tensor(array) for name, array in arrays.items()}
