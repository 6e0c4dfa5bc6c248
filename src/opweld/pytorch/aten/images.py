"""Convolution, pooling, padding and interpolation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opweld.ir import sizes
from opweld.ir.dtypes import FLOATS
from opweld.ir.graph import Type, Value
from opweld.ir.sizes import Size
from opweld.ops.nn import pooling
from opweld.ops.nn.convolutions import conv, conv_transpose
from opweld.ops.nn.padding import pad
from opweld.ops.nn.resampling import interpolate
from opweld.ops.nn.sliding import MAX_STRIDE, Sliding, channels_last, slide
from opweld.ops.primitives.views import expand_dims, reshape, squeeze, transpose
from opweld.pytorch.aten.table import Decline, Site, lowers
from opweld.transforms.autodiff.backpropagation import backpropagate
from opweld.transforms.rewriting import replay

Sizes = Sequence[Size]


def _known(*settings: Sizes) -> None:
    """Settings that shape the loops cannot be given at run time."""
    if not all(isinstance(n, int) and n <= MAX_STRIDE for setting in settings for n in setting):
        raise Decline


def _batched(rank: int, lowering: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a lowering for tensors of `rank` axes take one that lacks the batch axis."""

    def either(x: Value, *args: Any, site: Site) -> Any:
        if x.ndim == rank:
            return lowering(x, *args, site=site)
        result = lowering(expand_dims(x, 0), *args, site=site)
        if isinstance(result, Value):
            return squeeze(result, [0])
        return [squeeze(y, [0]) for y in result]

    return either


@lowers("convolution.default", "_convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Size,
    *_: bool,
) -> Value:
    _known(stride, padding, dilation)
    if 0 in x.shape[1:] or x.ndim != weight.ndim:
        raise Decline
    options: Any = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        return conv_transpose(x, weight, bias, output_padding=output_padding, **options)
    return conv(x, weight, bias, **options)


@lowers("convolution_backward.default")
def _convolution_backward(grad: Value, x: Value, weight: Value, _: Any, *rest: Any) -> list[Any]:
    *settings, wanted = rest
    # Stand-ins keep the two apart, even where one is computed from the other.
    inputs = [Value(x.type), Value(weight.type), Value(Type(grad.shape[1:2], x.dtype))]
    y = _convolution(inputs[0], inputs[1], inputs[2], *settings)
    gradients: Any = backpropagate([(y, grad)], inputs)
    found = replay(gradients, {inputs[0]: x, inputs[1]: weight, grad: grad})
    return [gradient if keep else None for gradient, keep in zip(found, wanted, strict=True)]


@lowers("conv_tbc")
def _time_first_convolution(x: Value, weight: Value, bias: Value, padding: Size) -> Value:
    _known([padding])
    y = conv(transpose(x, [1, 2, 0]), transpose(weight), bias, padding=padding)
    return transpose(y, [2, 0, 1])


def _max_pool(
    x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, gaps: Sizes, ceil: bool, *, site: Site
) -> pooling.PoolResult:
    _known(stride or kernel, padding, gaps)
    options: Any = {"padding": padding, "dilation": gaps, "ceil_mode": ceil}
    return pooling.max_pool(x, kernel, stride=stride or kernel, **options)


def _avg_pool(
    x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any, site: Site
) -> Value:
    _known(stride or kernel, padding)
    if x.dtype not in FLOATS:
        raise Decline
    options = dict(zip(("ceil_mode", "count_include_pad", "divisor_override"), rest, strict=True))
    return pooling.avg_pool(x, kernel, stride=stride or kernel, padding=padding, **options)


def _adaptive(pool: Callable[[Value, Sizes], Any]) -> Callable[..., Any]:
    return lambda x, size, *, site: pool(x, size)


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "avg_pool{}d": _avg_pool,
    "_adaptive_avg_pool{}d": _adaptive(pooling.adaptive_avg_pool),
    "adaptive_max_pool{}d": _adaptive(pooling.adaptive_max_pool),
}
for _rank in (2, 3):
    for _name, _lowering in _POOLS.items():
        lowers(_name.format(_rank) + ".default")(_batched(_rank + 2, _lowering))


def widths(amounts: Sizes) -> list[tuple[Size, Size]]:
    """From PyTorch's flat list, which starts with the last axis."""
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


def _padding(mode: str) -> Callable[[Value, Sizes], Value]:
    return lambda x, amounts: pad(x, widths(amounts), mode=mode)


lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(_padding("reflect"))
lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")(_padding("replicate"))


@lowers("_pad_circular")
def _wrap_around(x: Value, amounts: Sizes) -> Value:
    pairs = widths(amounts)
    for size, pair in zip(x.shape[-len(pairs) :], pairs, strict=True):
        # PyTorch accepts a margin wider than what cropping leaves, and reads unwritten memory.
        if sizes.known_at_most(size + sizes.minimum(*pair) + 1, sizes.maximum(*pair)):
            raise Decline
    return pad(x, pairs, mode="circular")


def _interpolate(
    mode: str, antialias: bool, x: Value, _: Sizes | None, *rest: Any, site: Site
) -> Value:
    """Serves both overloads: one has a list of scales or None, the other a scale for each axis."""
    filters, image = not mode.startswith("nearest"), x.shape[2:]
    align_corners, scales = filters and rest[0], rest[filters:]
    scales = tuple(scales[0]) if isinstance(scales[0], list) else scales
    scales = (None,) * len(image) if align_corners or len(scales) != len(image) else scales
    if filters and x.dtype not in FLOATS or any(map(_is_unclear, image, scales)):
        raise Decline
    options: Any = {"align_corners": align_corners, "antialias": antialias, "scales": scales}
    return interpolate(x, site.shape[2:], mode=mode, **options)


def _is_unclear(size: Size, scale: Any) -> bool:
    """Where a scale rounds to exactly the old size or twice it, PyTorch's kernels disagree about
    whether it counts."""
    if not isinstance(scale, int | float):
        return scale is not None
    return 1 < scale < 3 and 0 < scale % 1 * (size if isinstance(size, int) else 2) < 1


for _mode, _names in {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest-exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa",
    "cubic": "upsample_bicubic2d _upsample_bicubic2d_aa",
}.items():
    for _name in _names.split():
        lowers(_name)(functools.partial(_interpolate, _mode, _name.endswith("_aa")))


def _patches(image: Sizes, kernel: Sizes, gaps: Sizes, padding: Sizes, stride: Sizes) -> Sliding:
    _known(gaps, padding, stride)
    return slide("unfold", tuple(image), tuple(kernel), stride, gaps, padding, padding)


def _unfold(x: Value, *settings: Sizes, site: Site) -> Value:
    windows = _patches(x.shape[2:], *settings).windows(channels_last(x))
    return reshape(transpose(windows, [0, 5, 3, 4, 1, 2]), (x.shape[0], *site.shape[-2:]))


def _fold(columns: Value, image: Sizes, *settings: Sizes, site: Site) -> Value:
    if columns.dtype not in FLOATS:
        raise Decline
    # It is the gradient of unfolding, which is linear, so does not depend on the image.
    x = Value(Type((columns.shape[0], *site.shape[-3:]), columns.dtype))
    sliding = _patches(image, *settings)
    windows = transpose(sliding.windows(channels_last(x)), [0, 5, 3, 4, 1, 2])
    return backpropagate([(windows, reshape(columns, windows.shape))], [x])[0]  # type: ignore[return-value]


lowers("im2col.default")(_batched(4, _unfold))
lowers("col2im.default")(_batched(3, _fold))
