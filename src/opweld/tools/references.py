"""Runs a model in plain PyTorch, as it is or in float64, and leaves no trace of having done so."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opweld.pytorch.guards.journal import Journal
from opweld.pytorch.private import pytree

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


class _InFloat64(TorchFunctionMode):
    """Makes float64 of every narrower float that the code asks for or finds."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("float", "half", "bfloat16"):
            func = Tensor.double
        # A view as another dtype reads bits, so it has no wider form.
        if name != "view":
            args, kwargs = pytree.tree_map(_widen, (args, kwargs))
        return func(*args, **kwargs or {})


def _widen(x: Any) -> Any:
    if isinstance(x, Tensor) and x.dtype in _NARROW:
        return x.double()
    return torch.float64 if isinstance(x, torch.dtype) and x in _NARROW else x


@contextlib.contextmanager
def on_copies(tensors: Sequence[Tensor], journal: Journal, *, wide: bool = False) -> Iterator[None]:
    """Inside, `tensors` hold copies of their contents. Afterwards they are as they were, and so is
    what a trace's `journal` shows that the model writes."""
    originals, usual = [x.data for x in tensors], torch.get_default_dtype()
    try:
        for x in tensors:
            x.data = x.data.to(_widen(x.dtype) if wide else x.dtype, copy=True)
        torch.set_default_dtype(torch.float64 if wide else usual)
        with torch.random.fork_rng(devices=[]), _InFloat64() if wide else contextlib.nullcontext():
            yield
    finally:
        torch.set_default_dtype(usual)
        for x, original in zip(tensors, originals, strict=True):
            x.data = original
        journal.undo()
