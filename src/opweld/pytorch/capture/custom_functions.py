"""Puts the backward of a `torch.autograd.Function` into the trace, beside its forward."""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir.graph import Value, as_tuple
from opweld.pytorch.aten.table import lowers
from opweld.pytorch.capture.user_lines import refuse
from opweld.pytorch.guards.kinds import is_same
from opweld.pytorch.guards.watcher import running_watcher
from opweld.transforms.autodiff.custom_gradient import CustomGradient, Incoming, NoGradient

_library = torch.library.Library("opweld", "FRAGMENT")
_library.define("incoming(Tensor like, int number) -> Tensor")
_library.define("custom_gradient(Tensor[] operands, int count) -> Tensor[]")
_library.impl("incoming", lambda like, number: torch.empty_like(like), "Meta")
_library.impl("custom_gradient", lambda xs, n: [torch.empty_like(x) for x in xs[:n]], "Meta")
_library.define("no_gradient(Tensor x, Tensor[] sources, str label) -> Tensor")
_library.impl("no_gradient", lambda x, *_: torch.empty_like(x), "Meta")
_numbers = itertools.count()
# How many backwards are being traced, one inside another, and how many of them may have gradients.
_depth: ContextVar[int] = ContextVar("depth", default=0)
_DEEPEST = 2


@lowers("opweld::incoming")
def _lower_incoming(like: Value, number: int) -> Value:
    return Incoming(f"gradient {number}", like.type)()


@lowers("opweld::custom_gradient")
def _lower_custom_gradient(operands: Sequence[Value], count: int) -> list[Value]:
    return list(as_tuple(CustomGradient(count)(*operands)))


@lowers("opweld::no_gradient")
def _lower_no_gradient(x: Value, sources: Sequence[Value], label: str) -> Value:
    return NoGradient(label)(x, *sources)


def keep_gradient(new: Tensor, old: Tensor) -> Tensor:
    """The elements of `new`, whose gradient goes to `old` unchanged."""
    slot = incoming(new)
    return torch.ops.opweld.custom_gradient([new, slot, old, slot], 1)[0]


def attach_backward(function: type, args: Sequence[Any], results: Any) -> Any:
    """The `results` of `function.apply(*args)`, with its backward traced as their gradient."""
    outputs = list(as_tuple(results))
    live = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad]
    if not live or not torch.is_grad_enabled():
        return results
    if any(outputs[i] is x for i in live for x in args):
        refuse(f"{function.__name__} changes an input in place; let it return a new tensor")
    context = outputs[live[0]].grad_fn
    context.is_accounted_for = True
    if getattr(context, "has_native_gradient", False):
        return results
    slots = [incoming(outputs[i].detach()).requires_grad_() for i in live]

    def backward() -> Sequence[Any]:
        grads = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
        for i, slot in zip(live, slots, strict=True):
            grads[i] = slot.clone()
        return as_tuple(_in_backward(type(context).apply, _Context(context, outputs), *grads))

    found = _with_history(backward, f"the backward of {function.__name__}", [*slots, *args])
    # A backward may return more Nones than the forward has arguments.
    pairs = [
        (x, g)
        for x, g in zip(args, found, strict=False)
        if g is not None and getattr(x, "requires_grad", False)
    ]
    fitted = [g.sum_to_size(x.shape).to(x.dtype) for x, g in pairs]
    operands = [*(outputs[i] for i in live), *slots, *(x for x, _ in pairs), *fitted]
    for i, y in zip(live, torch.ops.opweld.custom_gradient(operands, len(live)), strict=True):
        outputs[i] = y
    return tuple(outputs) if isinstance(results, tuple) else outputs[0]


def _with_history(backward: Callable[[], Sequence[Any]], label: str, read: Sequence[Any]) -> Any:
    """Traces a backward as under `create_graph=True`, so that it has a gradient of its own.

    If it allows none, or if it applies a function for ever, differentiating it is an error.
    """
    if (depth := _depth.get()) < _DEEPEST:
        token = _depth.set(depth + 1)
        try:
            with running_watcher().forgiving():
                found = backward()
                # This is the history that `once_differentiable` gives.
                if all(type(getattr(g, "grad_fn", None)).__name__ != "Error" for g in found):
                    return found
        finally:
            _depth.reset(token)
    with torch.no_grad():
        found = backward()
    sources = [x for x in read if isinstance(x, Tensor)]
    return [None if g is None else torch.ops.opweld.no_gradient(g, sources, label) for g in found]


def attach_hook(x: Tensor, hook: Callable[[Tensor], Any], graph: torch.fx.Graph) -> Any:
    """Traces a tensor's hook as the gradient of a new value. `apply_hooks` puts that in its place."""
    slot = incoming(x)
    marker = next(iter(reversed(graph.nodes)))
    value = marker.args[0]
    is_new = value.op == "call_function" and value.target is not torch.ops.aten.clone.default
    users = (y for y in value.users if y is not marker and isinstance(y.meta.get("val"), Tensor))
    if not is_new or any(y.target is not torch.ops.aten.detach.default for y in users):
        refuse("a tensor hook needs a tensor that was just computed; register it before any use")
    if (changed := _in_backward(hook, slot.clone())) is None:
        refuse("a tensor hook that returns nothing cannot be compiled; end the compiled code there")
    torch.ops.opweld.custom_gradient([x, slot, x, changed], 1)
    next(iter(reversed(graph.nodes))).meta["hooks"] = value
    return SimpleNamespace(
        remove=lambda: refuse("a tensor hook cannot be removed in compiled code")
    )


def apply_hooks(graph: torch.fx.Graph) -> None:
    for node in graph.nodes:
        if value := node.meta.get("hooks"):
            for user in [x for x in value.users if x > node]:
                user.replace_input_with(value, node)


class _Context:
    """Gives a backward the very results that it saved. Autograd would give detached copies."""

    def __init__(self, context: Any, outputs: Sequence[Any]) -> None:
        self._context = context
        self.saved_tensors = self.saved_variables = tuple(
            outputs[x.output_nr] if x is not None and x.grad_fn is context else x
            for x in context.saved_tensors
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _in_backward(function: Callable[..., Any], *args: Any) -> Any:
    """Runs code now that belongs to the backward, so its side effects would come too early."""
    ledger = running_watcher().ledger
    writes, reads = len(ledger.journal), len(ledger.variables_read)
    result = running_watcher().call(function, *args)
    ledger.read_by_backward += ledger.variables_read[reads:]
    if len(ledger.journal) > writes:
        refuse("a hook or a backward has a side effect; end the compiled code at that tensor")
    return result


def require_unchanged_until_backward(outputs: Sequence[Tensor], reads: Sequence[Any]) -> None:
    """A backward is compiled for the values that its Python code read during the forward's trace.

    `reads` has each such place with the object that it is in.
    """

    def read() -> list[Any]:
        return [place.fetch(owner, *place.key) for place, owner in reads]

    def check(_: Any) -> None:
        for (place, _), old, new in zip(reads, before, read(), strict=True):
            if not is_same(old, new):
                raise Unsupported(
                    f"a compiled backward reads {'.'.join(place.names())}, which has changed since "
                    "the forward; change it before the call, or pass it as a tensor"
                )

    before = read()
    for node in {x.grad_fn for x in outputs} - {None}:
        node.register_prehook(check)  # type: ignore[union-attr]


def incoming(like: Tensor) -> Tensor:
    return torch.ops.opweld.incoming(like, next(_numbers))
