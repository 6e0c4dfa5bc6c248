"""Layer, RMS, batch, group and instance norm."""

from typing import NamedTuple

import numpy as np

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Shape
from opweld.ops.nn.normalization import (
    Normalize,
    NormalizeByStatistics,
    NormalizeGradient,
    count_along,
)
from opweld.ops.primitives.pointwise import as_value, cast, sqrt, where
from opweld.ops.primitives.views import normalize_axis, reshape

Tensor = Value | np.ndarray


class LayerNormResult(NamedTuple):
    """The statistics have shape `x.shape[:axis] + (1,)`. `variance` is biased, without eps."""

    output: Value
    mean: Value
    variance: Value
    std: Value

    @property
    def inverse_std(self) -> Value:
        return 1 / self.std


class LayerNormGradients(NamedTuple):
    x: Value
    weight: Value
    bias: Value


class BatchNormResult(NamedTuple):
    """`mean` and `inverse_std` are the statistics that were used, one for each channel."""

    output: Value
    running_mean: Value | None
    running_var: Value | None
    mean: Value
    inverse_std: Value


class NormResult(NamedTuple):
    """For `rms_norm`, `mean` is zero and `variance` is the mean square."""

    output: Value
    mean: Value
    variance: Value
    inverse_std: Value


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> LayerNormResult:
    """Normalises over the axes from `axis` on. `weight` and `bias` span them, or are flat."""
    output, mean, variance, _ = _trailing_norm("layer_norm", x, weight, bias, axis, eps)
    return LayerNormResult(output, mean, variance, sqrt(variance + float(eps)))


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, axis: int = -1, eps: float = 1e-5
) -> NormResult:
    """Divides by the root mean square over the axes from `axis` on."""
    return _trailing_norm("rms_norm", x, weight, None, axis, eps)


def layer_norm_grad(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    std: Tensor,
    weight: Tensor | None = None,
    *,
    axis: int = -1,
) -> LayerNormGradients:
    """The gradients of `layer_norm`, from that of its output and its saved statistics."""
    op = "layer_norm_grad"
    x = _floating(op, "x", x)
    axis, wide = normalize_axis(op, axis, x.ndim), dtypes.accumulator(x.dtype)
    rows, row = x.shape[:axis], x.shape[axis:]
    kept = rows + (1,) * len(row)
    grad = _fitted(op, "gradient", grad, x.shape, [x.shape])
    accepted = [(*rows, 1), kept, rows, (sizes.product(rows),)]
    mean = cast(_fitted(op, "mean", mean, kept, accepted), wide)
    std = cast(_fitted(op, "std", std, kept, accepted), wide)
    affine = _affine(op, weight, None, row, [row, (sizes.product(row),)])
    backward = NormalizeGradient("layer_norm", tuple(range(axis, x.ndim)), row)
    to_x, *to_affine = backward(cast(grad, wide), x, mean, 1 / std, *affine)
    shape, dtype = (row, x.dtype) if weight is None else (weight.shape, weight.dtype)
    to_weight, to_bias = (cast(reshape(g, shape), dtype) for g in to_affine)
    return LayerNormGradients(cast(to_x, x.dtype), to_weight, to_bias)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool,
    momentum: float | Value = 0.1,
    eps: float = 1e-5,
    layout: str = "NCHW",
    use_global_stats: bool | None = None,
    unbiased_running_var: bool = True,
) -> BatchNormResult:
    """Normalises each channel, and gives the new running statistics.

    `use_global_stats` chooses the running statistics over the batch's; by default that is so
    unless `training`. Only a batch that is used, and is not empty, changes the running ones.
    """
    op = "batch_norm"
    x = _floating(op, "x", x)
    channel = _channel_axis(op, x, layout)
    flat, lined_up = (x.shape[channel],), _channel_shape(x, channel)
    affine = _affine(op, weight, bias, lined_up, [flat])
    by_running = not training if use_global_stats is None else use_global_stats
    running = []
    if by_running or running_mean is not None or running_var is not None:
        running.append(_fitted(op, "running_mean", running_mean, flat, [flat]))
        running.append(_fitted(op, "running_var", running_var, flat, [flat]))
    has = weight is not None, bias is not None

    if by_running:
        mean, variance = (cast(old, dtypes.accumulator(x.dtype)) for old in running)
        inverse_std = 1 / sqrt(variance + _epsilon(op, eps))
        statistics = reshape(mean, lined_up), reshape(inverse_std, lined_up)
        output = NormalizeByStatistics(op, *has)(x, *statistics, *affine)
        return BatchNormResult(output, running[0], running[1], mean, inverse_std)

    axes = tuple(axis for axis in range(x.ndim) if axis != channel)
    output, *kept = Normalize(op, axes, _epsilon(op, eps), *has)(x, *affine)
    mean, variance, inverse_std = (reshape(statistic, flat) for statistic in kept)
    if not running:
        return BatchNormResult(output, None, None, mean, inverse_std)
    count = count_along(x, axes)
    if unbiased_running_var:
        variance = variance * (cast(count, mean.dtype) / sizes.maximum(count - 1, 1))

    def fold_in(old: Value, batch: Value) -> Value:
        new = cast(momentum * batch + (1 - momentum) * cast(old, batch.dtype), old.dtype)
        return new if sizes.known_at_most(1, count) else where(as_value(count) > 0, new, old)

    updated = fold_in(running[0], mean), fold_in(running[1], variance)
    return BatchNormResult(output, *updated, mean, inverse_std)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    layout: str = "NCHW",
) -> NormResult:
    """Normalises each of `groups` runs of channels in each sample. Statistics are [N, groups]."""
    op = "group_norm"
    x = _floating(op, "x", x)
    channel = _channel_axis(op, x, layout)
    channels = x.shape[channel]
    if not isinstance(groups, int) or groups < 1 or channels % groups != 0:
        reject(op, f"a number of groups that divides the {channels} channels", groups)
    split = (groups, channels // groups)
    grouped = reshape(x, (*x.shape[:channel], *split, *x.shape[channel + 1 :]))
    affine = _affine(op, weight, bias, split + _channel_shape(x, channel)[1:], [(channels,)])
    axes = tuple(axis for axis in range(1, grouped.ndim) if axis != channel)
    normalize = Normalize(op, axes, _epsilon(op, eps), weight is not None, bias is not None)
    output, *kept = normalize(grouped, *affine)
    return NormResult(reshape(output, x.shape), *(reshape(s, (x.shape[0], groups)) for s in kept))


def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    layout: str = "NCHW",
) -> NormResult:
    """Normalises each channel of each sample. Statistics are [N, C]."""
    op = "instance_norm"
    x = _floating(op, "x", x)
    channel = _channel_axis(op, x, layout, least_rank=3)
    affine = _affine(op, weight, bias, _channel_shape(x, channel), [(x.shape[channel],)])
    axes = tuple(axis for axis in range(1, x.ndim) if axis != channel)
    normalize = Normalize(op, axes, _epsilon(op, eps), weight is not None, bias is not None)
    output, *kept = normalize(x, *affine)
    return NormResult(output, *(reshape(s, (x.shape[0], x.shape[channel])) for s in kept))


def _trailing_norm(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int, eps: float
) -> NormResult:
    x = _floating(op, "x", x)
    axis = normalize_axis(op, axis, x.ndim)
    row, axes = x.shape[axis:], tuple(range(axis, x.ndim))
    affine = _affine(op, weight, bias, row, [row, (sizes.product(row),)])
    normalize = Normalize(op, axes, _epsilon(op, eps), weight is not None, bias is not None)
    output, *kept = normalize(x, *affine)
    return NormResult(output, *(reshape(s, (*x.shape[:axis], 1)) for s in kept))


def _floating(op: str, role: str, x: Tensor | None) -> Value:
    if x is None or (value := as_value(x)).dtype not in dtypes.FLOATS:
        reject(op, f"a floating-point {role}", None if x is None else value.type)
    return value


def _fitted(op: str, role: str, x: Tensor | None, shape: Shape, accepted: list[Shape]) -> Value:
    """`x`, which must have one of the accepted shapes, reshaped to `shape`."""
    value = _floating(op, role, x)
    if value.shape not in accepted:
        reject(
            op, f"a {role} of shape {' or '.join(map(str, dict.fromkeys(accepted)))}", value.shape
        )
    return reshape(value, shape)


def _affine(
    op: str, weight: Tensor | None, bias: Tensor | None, shape: Shape, accepted: list[Shape]
) -> list[Value]:
    given = {"weight": weight, "bias": bias}
    return [_fitted(op, role, x, shape, accepted) for role, x in given.items() if x is not None]


def _epsilon(op: str, eps: float) -> float:
    if not isinstance(eps, int | float | np.floating) or not np.isfinite(eps):
        reject(op, "a finite eps", eps)
    return float(eps)


def _channel_axis(op: str, x: Value, layout: str, least_rank: int = 2) -> int:
    if layout not in ("NCHW", "NHWC"):
        reject(op, "the layout NCHW or NHWC", repr(layout))
    if x.ndim < least_rank:
        reject(op, f"at least {least_rank} axes", x.shape)
    return 1 if layout == "NCHW" else x.ndim - 1


def _channel_shape(x: Value, channel: int) -> Shape:
    """The shape in which one number for each channel broadcasts to `x`."""
    return (x.shape[channel],) + (1,) * (x.ndim - channel - 1)
