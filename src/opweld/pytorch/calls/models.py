"""`compile` and `inference_model`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.source import current_source
from opweld.options import Options
from opweld.pytorch.calls.compiled import CompiledModel
from opweld.pytorch.calls.differentiable import DifferentiableProgram
from opweld.pytorch.calls.micro_batches import join_results, split_call
from opweld.pytorch.calls.program import Program
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.layouts import byte_span
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.ranks.modules import unwrapped


class CompiledLayer(CompiledModel):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    def _differentiates(self) -> bool:
        return torch.is_grad_enabled()

    def _has_backward(self) -> bool:
        return torch.is_grad_enabled()

    def _capture(self, *request: Any) -> Capture:
        if any(isinstance(x, DistributedDataParallel) for x in self._state.modules):
            message = "compile cannot average the gradients of a DistributedDataParallel"
            raise Unsupported(f"{message}; use training_model", current_source())
        return super()._capture(*request)

    def _build(self, capture: Capture, tensors: list[Tensor], count: int) -> Program:
        needs_backward = any(
            x.differentiable for x in (*capture.outputs, *capture.changes.values())
        )
        kind = DifferentiableProgram if needs_backward else Program
        return kind(capture, self._options, tensors, ())


class InferenceModel(CompiledModel):
    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        super().__init__(model, options)
        # From the id of a frozen tensor to itself and its snapshot, which all versions share.
        self._snapshots: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if marked_losses.get() is not None:
            with torch.no_grad():
                return self._run(args, kwargs)
        if (count := self._options.device_iterations) == 1:
            return self._run(args, kwargs)
        return join_results([self._run(*call) for call in split_call((args, kwargs), count)])

    def _differentiates(self) -> bool:
        return False

    def _capture(self, *request: Any) -> Capture:
        with unwrapped():
            return super()._capture(*request)

    def _state_tensors(self, capture: Capture) -> list[Tensor] | None:
        tensors = super()._state_tensors(capture)
        if tensors is None or not self._options.freeze:
            return tensors
        first = len(capture.inputs) - len(tensors)
        for position, tensor in enumerate(tensors):
            if first + position in capture.changes:
                self._snapshots.pop(id(tensor), None)
            elif capture.inputs[first + position].layout.packed:
                tensors[position] = self._snapshot(tensor)
        return tensors

    def _snapshot(self, tensor: Tensor) -> Tensor:
        _, copy = self._snapshots.get(id(tensor), (None, None))
        if copy is None or (copy.dtype, copy.shape, copy.stride()) != (
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
        ):
            with torch.inference_mode(False):
                memory = tensor.detach().as_strided(
                    [byte_span(tensor) // tensor.element_size()], [1]
                )
                copy = memory.clone().as_strided(tensor.shape, tensor.stride())
            self._snapshots[id(tensor)] = tensor, copy
        return copy

    def _build(self, capture: Capture, tensors: list[Tensor], count: int) -> Program:
        snapshots = {id(copy) for _, copy in self._snapshots.values()}
        frozen = [i for i, tensor in enumerate(tensors) if id(tensor) in snapshots]
        return Program(capture, self._options, tensors, frozen)


def compile(model: Callable[..., Any], *, options: Options | None = None) -> CompiledLayer:
    """Compiles a module or function for your own loop: `.backward()` works through it."""
    layer = CompiledLayer(model, options)
    if options and options.freeze:
        raise InvalidArgument(
            "Options.freeze needs inference_model, as frozen weights cannot train"
        )
    return layer


def inference_model(model: Callable[..., Any], *, options: Options | None = None) -> InferenceModel:
    """Compiles a module or function to run with no gradients."""
    return InferenceModel(model, options)
