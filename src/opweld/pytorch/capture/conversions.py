"""Lets `int(tensor)` and `float(tensor)` give numbers that are known only at run time.

Python insists that these return real numbers. So while a trace runs, the names `int` and `float`
are shadowed in each module that has been seen to apply them to a tensor.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opweld.pytorch.private import check

_BATCH_NORM_SETTINGS = "weight", "bias", "training", "momentum", "eps"
_shadowed: dict[tuple[str, int], dict[str, Any]] = {}


class Retrace(BaseException):
    """The trace has learnt something that it needed from the start."""


class _Shadow(type):
    """A class of this type acts as the number type that it derives from."""

    def __instancecheck__(cls, x: Any) -> bool:
        is_int = issubclass(cls, int)
        return isinstance(x, int | torch.SymInt if is_int else float | torch.SymFloat)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_int = issubclass(cls, int)
        if len(args) == 1 and isinstance(args[0], Tensor):
            return args[0].to(torch.int64 if is_int else torch.float64).item()
        if len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat):
            return (torch.sym_int if is_int else torch.sym_float)(args[0])
        return cls.__bases__[0](*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


_SHADOWS = {kind.__name__: _Shadow(kind.__name__, (kind,), {}) for kind in (int, float)}


def make_symbolic(name: str, scope: dict[str, Any]) -> None:
    """Starts the trace again with `name` shadowed in a module's globals, unless it already is."""
    if (name, id(scope)) not in _shadowed:
        _shadowed[name, id(scope)] = scope
        raise Retrace


@contextlib.contextmanager
def symbolic_conversions() -> Iterator[None]:
    places = [(name, scope) for (name, _), scope in _shadowed.items() if name not in scope]
    for name, scope in places:
        scope[name] = _SHADOWS[name]
    try:
        yield
    finally:
        for name, scope in places:
            del scope[name]


def batch_norm(x: Tensor, mean: Any, variance: Any, **settings: Any) -> Tensor:
    """`F.batch_norm` for a momentum that may be such a number, as with `momentum=None`."""
    momentum = settings["momentum"]
    if not isinstance(momentum, torch.SymFloat) or mean is None:
        return _on_any_rows(x, mean, variance, **settings)
    latest = mean.clone(), variance.clone()
    result = _on_any_rows(x, *latest, **{**settings, "momentum": 1.0})
    for running, batch in zip((mean, variance), latest, strict=True):
        running.add_((batch.detach() - running) * momentum)
    return result


def _on_any_rows(x: Tensor, mean: Any, variance: Any, **settings: Any) -> Tensor:
    """PyTorch asks whether the batch is empty, which a trace cannot tell if data decides it."""
    if not free_unbacked_symbols(x):
        return torch.nn.functional.batch_norm(x, mean, variance, **settings)
    weight, bias, training, momentum, eps = map(settings.get, _BATCH_NORM_SETTINGS)
    if training:
        check(x.numel() != x.shape[1])
    return torch.ops.aten.native_batch_norm(
        x, weight, bias, mean, variance, training, momentum, eps
    )[0]
