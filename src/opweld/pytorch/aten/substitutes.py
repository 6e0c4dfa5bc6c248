"""Stand-ins for PyTorch functions whose own code looks at data, and so cannot be traced."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opweld.pytorch.aten import cells, grouped, packed, recurrent
from opweld.pytorch.private import PROFILER_RANGES, assert_all, is_all_true, tree_leaves


def _equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()


def _allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def _validated(valid: Tensor) -> Tensor:
    """`torch.distributions` raises unless this holds. The check comes first here, for its message."""
    holds = valid.all()
    assert_all(holds, "a distribution needs parameters and values that meet its constraints")
    return holds


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    # PyTorch's shape rule bounds the count by the size of `input` before broadcasting.
    if mask.dtype != torch.bool:
        raise TypeError(f"masked_select needs a bool mask, got {mask.dtype}")
    input, mask = torch.broadcast_tensors(input, mask)
    return input.reshape(-1)[mask.reshape(-1)]


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    first: Any = start.item() if isinstance(start, Tensor) else start
    return torch.narrow(input, dim, first, length)


def _squeeze(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # PyTorch's shape rule may take a symbolic size not to be 1, so it is asked first.
    named = [*args, *kwargs.values()]
    axes = tree_leaves(named) if named and input.ndim else range(input.ndim)
    for axis in sorted(
        {x % input.ndim for x in axes if -input.ndim <= x < input.ndim}, reverse=True
    ):
        if isinstance(input.size(axis), torch.SymInt) and input.size(axis) == 1:
            input = input.select(axis, 0).unsqueeze(axis)
    return input.squeeze(*args, **kwargs)


def _normal(*args: Any, **kwargs: Any) -> Tensor:
    # PyTorch's shape rule promotes the two dtypes, and its kernel keeps that of the mean.
    mean, drawn = args[0] if args else kwargs.get("mean"), torch.normal(*args, **kwargs)
    return drawn.to(mean.dtype) if isinstance(mean, Tensor) else drawn


def _new(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # With no arguments, PyTorch makes a tensor that a trace does not see.
    return x.new(*args, **kwargs) if args else x.new_empty(0, **kwargs)


def _unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    # PyTorch's shape rule leaves an axis in each part of a tensor whose length depends on data.
    if input.ndim and free_unbacked_symbols(input.size(dim)):
        input = input.narrow(dim, 0, int(input.size(dim)))
    return input.unbind(dim)


def _cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    rows = input.reshape(1, -1) if input.ndim < 2 else input
    weights = torch.ones(rows.shape[1], dtype=torch.result_type(rows, 1.0))
    for given in (fweights, aweights):
        if given is not None:
            assert_all((given >= 0).all(), "cov needs weights of at least 0")
            weights = weights * given.to(weights.dtype)
    total = weights.sum()
    if rows.shape[1]:
        assert_all(total > 0, "cov needs weights whose sum is above 0")
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).T.conj() / (total - lost).clamp(min=0)).squeeze()


def _corrcoef(input: Tensor) -> Tensor:
    covariance = _cov(input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread[:, None] / spread).clamp(-1, 1)


def _gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    assert_all(~(var < 0).any(), "gaussian_nll_loss needs variances of at least 0")
    var = var[..., None] if var.shape == input.shape[:-1] and input.ndim else var
    # The floor is left out of the gradient.
    var = var.detach().clamp(min=eps) + (var - var.detach())
    losses = 0.5 * (var.log() + (input - target) ** 2 / var + full * math.log(math.tau))
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]


def _with_dim_from_start(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's shape rule for `unique` is wrong for a negative `dim`."""

    def substitute(input: Tensor, *args: Any, dim: int | None = None, **kwargs: Any) -> Any:
        dim = dim + input.ndim if dim is not None and -input.ndim <= dim < 0 else dim
        return function(input, *args, dim=dim, **kwargs)

    return substitute


def _max_pool1d(*args: Any, **kwargs: Any) -> Tensor:
    # PyTorch's shortcut for when no indices are wanted fixes the length in the trace.
    return torch.nn.functional.max_pool1d_with_indices(*args, **kwargs)[0]


def _getitem(x: Tensor, key: Any) -> Any:
    # A recurrent layer takes a packed sequence's first batch size as the size of its state.
    if type(key) is int and key == 0 and (packing := packed.packing_of(x)):
        return packing.present.shape[1]
    return x[tuple(map(_with_numbers, key)) if type(key) is tuple else _with_numbers(key)]


def _with_numbers(item: Any) -> Any:
    """PyTorch 2.11 would compile again for each value of a tensor that is a slice's bound."""
    if type(item) is not slice:
        return item
    start, stop = (x.item() if isinstance(x, Tensor) else x for x in (item.start, item.stop))
    return slice(start, stop, item.step)


def _with_flat_masks(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch reads a mask that has no axes. It means the same as a mask over a new axis."""

    def substitute(x: Tensor, key: Any, *value: Any) -> Any:
        items = list(key) if isinstance(key, tuple) else [key]
        for position, item in enumerate(items):
            if _is_mask(item) and not item.ndim:
                before, after = items[:position], items[position:]
                from_end = any(other is Ellipsis for other in before)
                x = x.unsqueeze(x.ndim - _axes_taken(after) if from_end else _axes_taken(before))
                items[position] = item.reshape(1)
                key = tuple(items)
        return function(x, key, *value)

    return substitute


def _setitem(x: Tensor, key: Any, value: Any) -> None:
    """PyTorch fixes the bounds of a slice that it writes to. Here data may decide them."""
    first, *rest = key if isinstance(key, tuple) and key else [key]
    if _has_unknown_bounds(first) and all(type(y) is slice or y is Ellipsis for y in rest):
        key = _rows_in(_with_numbers(first), x), *rest
        value = value.to(x.dtype) if isinstance(value, Tensor) else value
    x[key] = value


def _has_unknown_bounds(item: Any) -> bool:
    bounds = (item.start, item.stop) if type(item) is slice and item.step is None else ()
    return any(
        isinstance(x, Tensor) or isinstance(x, torch.SymInt) and free_unbacked_symbols(x)
        for x in bounds
    )


def _rows_in(bounds: slice, x: Tensor) -> Tensor:
    start, stop = bounds.start, bounds.stop
    # `queue[start : start + n]` has `n` rows wherever it starts, unless it is cut short.
    is_window = all(y is not None for y in (start, stop)) and not free_unbacked_symbols(
        stop - start
    )
    if is_window and stop - start >= 0 and start >= 0 and stop <= x.size(0):
        return torch.arange(stop - start, device=x.device) + start
    return torch.arange(x.size(0), device=x.device)[start:stop]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _axes_taken(items: list[Any]) -> int:
    real = (x for x in items if x is not None and not isinstance(x, bool))
    return sum(x.ndim if _is_mask(x) else 1 for x in real)


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(owner, name): substitute
    for substitute in (
        _equal,
        _allclose,
        _masked_select,
        _narrow,
        _squeeze,
        _unbind,
        _cov,
        _corrcoef,
    )
    for name in [substitute.__name__.removeprefix("_")]
    for owner in (torch, Tensor)
}
SUBSTITUTES[torch.nn.functional.gaussian_nll_loss] = _gaussian_nll_loss
SUBSTITUTES[Tensor.tolist] = lambda x: x.tolist()  # A traced tensor has a method of its own.
# A fused kernel has no part that `record_function` could time.
SUBSTITUTES |= dict.fromkeys(PROFILER_RANGES, lambda *_: "no range")
SUBSTITUTES[Tensor.new] = _new
SUBSTITUTES[torch.normal] = _normal
SUBSTITUTES[is_all_true] = _validated
SUBSTITUTES |= cells.SUBSTITUTES | grouped.SUBSTITUTES | recurrent.SUBSTITUTES | packed.SUBSTITUTES
SUBSTITUTES[Tensor.__getitem__] = _with_flat_masks(_getitem)
SUBSTITUTES[Tensor.__setitem__] = _with_flat_masks(_setitem)
SUBSTITUTES.update(dict.fromkeys((torch.max_pool1d, torch.nn.functional.max_pool1d), _max_pool1d))
SUBSTITUTES |= {
    getattr(owner, name): _with_dim_from_start(getattr(owner, name))
    for name in ("unique", "unique_consecutive")
    for owner in (torch, Tensor)
}


def refusal(name: str, first: Any) -> str | None:
    """Why a call cannot be compiled faithfully, given its first argument as the code passed it."""
    if name == "as_strided_scatter" and first.requires_grad and torch.is_grad_enabled():
        return (
            "PyTorch's gradient for the first argument of as_strided_scatter is not its "
            "derivative; write through x.clone().as_strided(...) instead"
        )
    return None
