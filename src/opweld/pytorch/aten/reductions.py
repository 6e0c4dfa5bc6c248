"""Reductions and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opweld.ir.dtypes import BOOL, DType
from opweld.ir.graph import Value
from opweld.ops.math import statistics
from opweld.ops.math.arithmetic import isnan
from opweld.ops.nn.softmaxes import LogSoftmax, Softmax
from opweld.ops.primitives.pointwise import cast, where, widen
from opweld.ops.primitives.views import expand_dims, reshape
from opweld.pytorch.aten.table import Decline, Site, lowers
from opweld.pytorch.aten.views import wrap_axis

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> Any:
    """No axes means all of them, and so does any axis of a tensor that has none."""
    return None if not x.ndim or (not dims and dims != 0) else dims


def _reduction(function: Callable[..., Value], convert: bool = False) -> Callable[..., Value]:
    """With `convert`, the input first takes the result's dtype, as a `dtype` argument asks."""

    def lowering(
        x: Value, dims: Dims = None, keep: bool = False, *, site: Site, dtype: DType | None = None
    ) -> Value:
        x = cast(x, site.dtype) if convert else x
        return cast(function(x, _axes(x, dims), keepdims=keep), site.dtype)

    return lowering


def _nansum(x: Value, axes: Dims, keepdims: bool) -> Value:
    return statistics.sum(where(isnan(x), False, x), axes, keepdims=keepdims)


def _count_nonzero(x: Value, axes: Dims, keepdims: bool) -> Value:
    return statistics.sum(cast(x, BOOL), axes)


def _prod(x: Value, axes: Dims, keepdims: bool) -> Value:
    return statistics.prod(widen(x), axes, keepdims=keepdims)


lowers("sum")(_reduction(statistics.sum, convert=True))
lowers("nansum")(_reduction(_nansum, convert=True))
lowers("prod")(_reduction(_prod, convert=True))
lowers("mean")(_reduction(statistics.mean, convert=True))
lowers("amax")(_reduction(statistics.amax))
lowers("amin")(_reduction(statistics.amin))
lowers("argmax")(_reduction(statistics.argmax))
lowers("argmin")(_reduction(statistics.argmin))
lowers("logsumexp")(_reduction(statistics.logsumexp))
lowers("count_nonzero")(_reduction(_count_nonzero))


def _logical(function: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(x: Value, dims: Dims = None, keep: bool = False, *, site: Site) -> Value:
        # Only here does an empty list of axes mean none of them.
        return cast(function(x, dims if x.ndim else None, keepdims=keep), site.dtype)

    return lowering


lowers("any")(_logical(statistics.any))
lowers("all")(_logical(statistics.all))


def _with_position(position_of: Callable[..., Value]) -> Callable[..., list[Value]]:
    def lowering(x: Value, dim: int, keep: bool, *, site: Site) -> list[Value]:
        axis, lines = wrap_axis(dim, x), x if x.ndim else reshape(x, (1,))
        position = position_of(lines, axis, keepdims=True)
        return [reshape(y, site.shape) for y in (statistics.Pick(axis)(lines, position), position)]

    return lowering


lowers("max.default")(lambda x: statistics.Overall("max")(x))
lowers("min.default")(lambda x: statistics.Overall("min")(x))
lowers("max.dim")(_with_position(statistics.argmax))
lowers("min.dim")(_with_position(statistics.argmin))


def _spread(function: Callable[..., Value], with_mean: bool) -> Callable[..., Any]:
    def lowering(x: Value, dims: Dims, *, correction: Any = None, keepdim: bool = False) -> Any:
        axes, correction = _axes(x, dims), 1 if correction is None else correction
        spread = function(x, axes, correction=correction, keepdims=keepdim)
        return [spread, statistics.mean(x, axes, keepdims=keepdim)] if with_mean else spread

    return lowering


for _name, _function in {"var": statistics.var, "std": statistics.std}.items():
    lowers(f"{_name}.correction")(_spread(_function, with_mean=False))
    lowers(f"{_name}_mean.correction")(_spread(_function, with_mean=True))


@lowers("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
@lowers("norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")
def _norm(
    x: Value, order: Any, dims: Dims = None, keep: bool = False, *, site: Site, dtype: Any = None
) -> Value:
    if not isinstance(order, int | float | None):
        raise Decline
    order = 2 if order is None else order
    return statistics.norm(cast(x, site.dtype), _axes(x, dims), order=order, keepdims=keep)


@lowers("dist")
def _dist(a: Value, b: Value, order: Any, *, site: Site) -> Value:
    return _norm(a - b, order, site=site)


@lowers("_cdist_forward")
def _cdist(a: Value, b: Value, order: float, mode: int | None) -> Value:
    if order == math.inf:  # There every tie gets the whole gradient, unlike in a norm.
        raise Decline
    return statistics.norm(expand_dims(a, -2) - expand_dims(b, -3), -1, order=order)


def _along_axis(make: Callable[[int], Any]) -> Callable[..., Value]:
    def lowering(x: Value, dim: int, *_: Any, site: Site) -> Value:
        lines = cast(x if x.ndim else reshape(x, (1,)), site.dtype)
        return reshape(make(wrap_axis(dim, x))(lines), x.shape)

    return lowering


lowers("softmax.int", "_softmax")(_along_axis(Softmax))
lowers("log_softmax.int", "_log_softmax")(_along_axis(LogSoftmax))
lowers("_safe_softmax")(_along_axis(lambda axis: Softmax(axis, masked=True)))
