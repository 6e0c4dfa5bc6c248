"""The compiled models that are no training step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opweld.options import Options
from opweld.pytorch.calls.compiled import CompiledModel
from opweld.pytorch.calls.iterations import IteratingModel, Results
from opweld.pytorch.calls.layer import Layer
from opweld.pytorch.calls.runnable import Runnable
from opweld.pytorch.calls.saving import Part
from opweld.pytorch.calls.stand_ins import standing_in
from opweld.pytorch.calls.tiers import Departure
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.capture.recording import Request
from opweld.pytorch.guards.trust import passes_on
from opweld.pytorch.guards.watcher import current_watcher
from opweld.pytorch.layouts import byte_span
from opweld.pytorch.ranks.modules import UNWRAPPED
from opweld.pytorch.survey import Call, Survey


class CompiledLayer(CompiledModel, Layer):
    def _has_backward(self) -> bool:
        return torch.is_grad_enabled()


class InferenceModel(IteratingModel):
    def __init__(self, model: Callable[..., Any], options: Options | None) -> None:
        super().__init__(model, options)
        # From the id of a frozen tensor to itself and its snapshot, which all versions share.
        self._snapshots: dict[int, tuple[Tensor, Tensor]] = {}

    @passes_on
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            with torch.no_grad():
                return self._function(*args, **kwargs)
        if self._options.device_iterations == 1 or current_watcher.get():
            return self._run(args, kwargs)
        return self._run_all(args, kwargs).joined()

    def _run_all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Results:
        return self._iterate((args, kwargs), lambda call: self._run(*call))

    def _differentiates(self) -> bool:
        return False

    def _request(self, state: Survey) -> Request:
        return Request(substitutes=UNWRAPPED, is_inference=True)

    def _call_inside_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad():
            return super()._call_inside_trace(args, kwargs)

    def _run_lower(self, departure: Departure, call: Call) -> Any:
        with torch.no_grad():
            return super()._run_lower(departure, call)

    def _pinned(self, runnable: Runnable, tensors: list[Tensor]) -> Sequence[int]:
        return runnable.capture.state if self._options.freeze else ()

    def _prepare_to_save(self, parts: list[Part]) -> tuple[str, list[Part]]:
        def frozen(tensors: list[Tensor]) -> list[Tensor]:
            return [self._snapshots.get(id(x), (x, x))[1] for x in tensors]

        return "inference", [replace(x, tensors=frozen(x.tensors)) for x in parts]

    def _as_given(self, capture: Capture, tensors: list[Tensor]) -> list[Tensor]:
        tensors = list(tensors)
        for position in capture.state if self._options.freeze else ():
            if position in capture.changes:
                self._snapshots.pop(id(tensors[position]), None)
            elif capture.inputs[position].layout.packed:
                tensors[position] = self._snapshot(tensors[position])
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

    def _build(self, capture: Capture, tensors: list[Tensor]) -> Runnable:
        snapshots = {id(copy) for _, copy in self._snapshots.values()}
        frozen = [i for i, tensor in enumerate(tensors) if id(tensor) in snapshots]
        return Runnable(capture, self._options, tensors, frozen)


def inference_model(model: Callable[..., Any], *, options: Options | None = None) -> Any:
    """Compiles a module or function to run with no gradients."""
    return standing_in(InferenceModel(model, options))
