"""Convolution, pooling, padding and interpolation."""

from collections.abc import Sequence
from typing import Any

from opweld.ir.graph import Value
from opweld.ir.sizes import Size
from opweld.ops.convolutions import conv, conv_transpose
from opweld.pytorch.aten.table import Decline, lowers


def _known(*settings: Sequence[Size]) -> None:
    if not all(isinstance(n, int) for setting in settings for n in setting):
        raise Decline


@lowers("convolution.default", "_convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    *_: bool,
) -> Value:
    _known(stride, padding, dilation)
    options: Any = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        return conv_transpose(x, weight, bias, output_padding=output_padding, **options)
    return conv(x, weight, bias, **options)
