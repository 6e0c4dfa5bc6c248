import functools

import numpy as np

from op_table import Row, floats
from opweld import ops
from opweld.ops.nn.sliding import slide
from opweld.ops.nn.winograd import WinogradConvolution
from opweld.ops.primitives.windows import Pad, Window

DOUBLE = ("float64",)
IMAGE = floats(2, 2, 5, 4)


def sliding(x, kernel):
    return np.lib.stride_tricks.sliding_window_view(x.astype(float), kernel, (2, 3))


def padded(x, **options):
    return np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], **options)


def every_padding(x):
    modes = "constant", "reflect", "replicate", "circular"
    return [ops.pad(x, [(2, 1), (0, 2)], mode=mode) for mode in modes]


def every_filter(x):
    resize = functools.partial(ops.interpolate, x, (2, 5))
    return resize(), resize(mode="linear"), resize(mode="cubic", antialias=True)


ROWS = [
    Row(
        "window",
        Window(1, 2, 3, stride=2, dilation=-1, start=2),
        (floats(2, 6),),
        lambda x: x[:, [[2, 1, 0], [4, 3, 2]]],
        order=2,
    ),
    Row(
        "pad_primitive",
        Pad((1, 0, 2), (0, 0, 1), 1.5),
        (floats(2, 2, 3),),
        lambda x: np.pad(x, [(1, 0), (0, 0), (2, 1)], constant_values=1.5),
    ),
    Row(
        "pad",
        every_padding,
        (floats(3, 3),),
        lambda x: [np.pad(x, [(2, 1), (0, 2)], m) for m in ("constant", "reflect", "edge", "wrap")],
        dtypes=DOUBLE,
    ),
    Row(
        "conv",
        lambda x, w, b: ops.conv(x, w, b, stride=2, padding=1),
        (IMAGE, floats(3, 2, 3, 3), floats(3)),
        lambda x, w, b: (
            np.einsum("nchwij,fcij->nfhw", sliding(padded(x), (3, 3))[:, :, ::2, ::2], w)
            + b[:, None, None]
        ),
        order=2,
    ),
    Row(
        "conv_before_a_norm",
        WinogradConvolution(*slide("conv", (5, 4), (3, 3), 1, 1, 1, 1).geometry, 1, "output"),
        (floats(2, 5, 4, 2), floats(3, 3, 2, 3)),
        dtypes=DOUBLE,
    ),
    Row(
        "conv_depthwise_same",
        lambda x, w: ops.conv(x, w, padding="same", dilation=2, groups=2),
        (floats(1, 2, 5), floats(4, 1, 2)),
        order=2,
        dtypes=("float32", "bfloat16"),
    ),
    Row(
        "conv_transpose_grouped",
        lambda x, w: ops.conv_transpose(x, w, stride=3, output_padding=1, dilation=2, groups=2),
        (floats(2, 4, 3), floats(4, 2, 3)),
        order=2,
        dtypes=DOUBLE,
    ),
    Row(
        "max_pool",
        lambda x: ops.max_pool(x, 3, stride=2, padding=1).output,
        (IMAGE,),
        lambda x: sliding(padded(x, constant_values=-np.inf), (3, 3))[:, :, ::2, ::2].max((4, 5)),
        order=2,
    ),
    Row(
        "avg_pool",
        lambda x: ops.avg_pool(x, (2, 3), stride=1),
        (IMAGE,),
        lambda x: sliding(x, (2, 3)).mean((4, 5)),
        order=2,
    ),
    Row(
        "adaptive_pools",
        lambda x: (ops.adaptive_avg_pool(x, 2), ops.adaptive_max_pool(x, 2).output),
        (floats(2, 2, 5),),
        lambda x: [np.stack([f(x[..., :3], 2), f(x[..., 2:], 2)], 2) for f in (np.mean, np.max)],
        dtypes=DOUBLE,
    ),
    Row("interpolate", every_filter, (floats(1, 2, 5, 3),), dtypes=DOUBLE),
]
