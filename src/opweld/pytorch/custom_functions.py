"""Puts the backward of a `torch.autograd.Function` into the trace, beside its forward."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from opweld.ir.graph import Value, as_tuple
from opweld.pytorch.aten.table import lowers
from opweld.transforms.custom_gradient import CustomGradient, Incoming

_library = torch.library.Library("opweld", "FRAGMENT")
_library.define("incoming(Tensor like, int number) -> Tensor")
_library.define("custom_gradient(Tensor[] operands, int count) -> Tensor[]")
_library.impl("incoming", lambda like, number: torch.empty_like(like), "Meta")
_library.impl("custom_gradient", lambda xs, n: [torch.empty_like(x) for x in xs[:n]], "Meta")
_numbers = itertools.count()


@lowers("opweld::incoming")
def _lower_incoming(like: Value, number: int) -> Value:
    return Incoming(f"gradient {number}", like.type)()


@lowers("opweld::custom_gradient")
def _lower_custom_gradient(operands: Sequence[Value], count: int) -> list[Value]:
    return list(as_tuple(CustomGradient(count)(*operands)))


def keep_gradient(new: Tensor, old: Tensor) -> Tensor:
    """The elements of `new`, whose gradient goes to `old` unchanged."""
    slot = incoming(new)
    return torch.ops.opweld.custom_gradient([new, slot, old, slot], 1)[0]


def attach_backward(
    function: type, args: Sequence[Any], results: Any, refuse: Callable[[str], NoReturn]
) -> Any:
    """The `results` of `function.apply(*args)`, with its backward traced as their gradient."""
    outputs = list(as_tuple(results))
    live = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad]
    if not live or not torch.is_grad_enabled():
        return results
    if any(outputs[i] is x for i in live for x in args):
        refuse(f"{function.__name__} changes an input in place; let it return a new tensor")
    context = outputs[live[0]].grad_fn
    if getattr(context, "has_native_gradient", False):
        return results
    # Gradients stay on, as under `create_graph=True`, so that this backward has one of its own.
    with _saved_results(context, outputs):
        grads = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
        slots = [incoming(outputs[i].detach()).requires_grad_() for i in live]
        for i, slot in zip(live, slots, strict=True):
            grads[i] = slot.clone()
        # A backward may return more Nones than the forward has arguments.
        found = zip(args, as_tuple(context.apply(*grads)), strict=False)
        pairs = [(x, g) for x, g in found if g is not None and getattr(x, "requires_grad", False)]
        fitted = [g.sum_to_size(x.shape).to(x.dtype) for x, g in pairs]
    operands = [*(outputs[i] for i in live), *slots, *(x for x, _ in pairs), *fitted]
    for i, y in zip(live, torch.ops.opweld.custom_gradient(operands, len(live)), strict=True):
        outputs[i] = y
    return tuple(outputs) if isinstance(results, tuple) else outputs[0]


@contextlib.contextmanager
def _saved_results(context: Any, outputs: Sequence[Any]) -> Iterator[None]:
    """Gives a backward the very results that it saved. Autograd would give detached copies."""
    saved = context.saved_tensors
    type(context).saved_tensors = tuple(
        outputs[x.output_nr] if x is not None and x.grad_fn is context else x for x in saved
    )
    try:
        yield
    finally:
        del type(context).saved_tensors


def incoming(like: Tensor) -> Tensor:
    return torch.ops.opweld.incoming(like, next(_numbers))
