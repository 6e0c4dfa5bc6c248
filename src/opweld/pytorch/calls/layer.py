"""A forward that autograd can go back through."""

from typing import Any

import torch
from torch import Tensor

from opweld.pytorch.calls.differentiable import DifferentiableRunnable
from opweld.pytorch.calls.dispatch import Dispatcher
from opweld.pytorch.calls.runnable import Runnable
from opweld.pytorch.capture.forward import Capture
from opweld.pytorch.capture.recording import Request
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.trust import passes_on
from opweld.pytorch.ranks.modules import UNWRAPPED
from opweld.pytorch.survey import Survey


class Layer(Dispatcher):
    @passes_on
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._function(*args, **kwargs)
        return self._run(args, kwargs)

    def _differentiates(self) -> bool:
        return torch.is_grad_enabled()

    def _request(self, state: Survey) -> Request:
        return Request(substitutes=dict.fromkeys(UNWRAPPED, _refuse_wrapper))

    def _build(self, capture: Capture, tensors: list[Tensor]) -> Runnable:
        needs_backward = any(
            x.differentiable for x in (*capture.outputs, *capture.changes.values())
        )
        kind = DifferentiableRunnable if needs_backward else Runnable
        return kind(capture, self._options, tensors, ())


def _refuse_wrapper(*_: Any, **__: Any) -> None:
    refuse("compile cannot average the gradients of a DistributedDataParallel; use training_model")
