"""Profiles a compiled model."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from opweld.errors import Unsupported
from opweld.ir.source import current_source
from opweld.pytorch.survey import Survey
from opweld.runtime.profiling.measuring import profile_call
from opweld.runtime.profiling.results import Profile

# While a call is profiled, it has no side effects, so it cannot be left to PyTorch either.
is_rehearsal = ContextVar("is_rehearsal", default=False)


def profile_model(
    model: Callable[..., Any],
    call: Callable[[], Any],
    arguments: Any,
    causes: Sequence[str],
    backward: bool,
    has_parts: bool,
) -> Profile:
    """With `backward`, the gradients of all results are computed too, and then dropped."""
    tensors = [*Survey(arguments, data=True).tensors, *Survey(model).tensors]
    if devices := [x.device for x in tensors if not x.is_cpu]:
        message = f"profile needs tensors on the CPU, got one on {devices[0]}; use torch.profiler"
        raise Unsupported(message, current_source())

    def forward_and_backward() -> None:
        results = [x for x in Survey(call(), data=True).tensors if x.grad_fn]
        sources = [x for x in tensors if x.requires_grad]
        if results and sources:
            seeds = list(map(torch.ones_like, results))
            torch.autograd.grad(results, sources, seeds, allow_unused=True)

    title = getattr(model, "__name__", type(model).__name__)
    token = is_rehearsal.set(True)
    try:
        with torch.random.fork_rng(devices=[]):
            run = forward_and_backward if backward else call
            return profile_call(run, title, causes, whole=backward or has_parts)
    finally:
        is_rehearsal.reset(token)
