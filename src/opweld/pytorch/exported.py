"""Runs a torch.export file on NumPy arrays, for the command line."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opweld.errors import InvalidArgument
from opweld.ir.spec import Spec, map_nested
from opweld.options import Options
from opweld.pytorch.dtypes import from_torch, to_numpy, to_tensor
from opweld.pytorch.models import inference_model
from opweld.pytorch.private import pytree
from opweld.runtime.profiling.results import Profile


class ExportedStep:
    """It is called as a loaded archive is, with arrays by name. PyTorch's loader uses pickle."""

    kind = "inference"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._title = os.path.basename(path)
        try:
            program = torch.export.load(path)
        except Exception as error:  # the loader has no error type of its own
            reason = str(error).strip().partition("\n")[0]
            raise InvalidArgument(f"cannot load {path} as a torch.export file: {reason}") from None
        self._structure = program.call_spec.in_spec
        placeholders = {x.name: x.meta["val"] for x in program.graph.find_nodes(op="placeholder")}
        names = [x.arg.name for x in program.graph_signature.input_specs if x.target is None]
        self._examples = {name: placeholders[name] for name in names}
        self.inputs = {
            name: Spec([n if isinstance(n, int) else str(n) for n in x.shape], from_torch(x.dtype))
            for name, x in self._examples.items()
            if isinstance(x, Tensor)
        }
        self._step = inference_model(program.module(), options=Options(freeze=True))

    def __call__(self, /, **arrays: np.ndarray) -> Any:
        args, kwargs = self._arguments(arrays)
        result = self._step(*args, **kwargs)
        return map_nested(lambda x: to_numpy(torch.as_tensor(x)), result)

    def profile(self, /, **arrays: np.ndarray) -> Profile:
        args, kwargs = self._arguments(arrays)
        return dataclasses.replace(self._step.profile(*args, **kwargs), title=self._title)

    def _arguments(self, arrays: Mapping[str, np.ndarray]) -> Any:
        for name, spec in self.inputs.items():
            array = arrays[name]
            pairs = zip(spec.shape, array.shape, strict=False)
            sizes_fit = all(isinstance(wanted, str) or wanted == size for wanted, size in pairs)
            if (array.dtype, array.ndim) != (spec.dtype, len(spec.shape)) or not sizes_fit:
                wanted, got = (f"{x.dtype}{list(x.shape)}" for x in (spec, array))
                raise InvalidArgument(f"the input {name!r} needs type {wanted}, got {got}")
        given = self._examples | {name: to_tensor(array) for name, array in arrays.items()}
        return pytree.tree_unflatten(list(given.values()), self._structure)
