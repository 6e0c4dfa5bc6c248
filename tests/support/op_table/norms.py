import numpy as np

from op_table import Row, floats
from opweld.ops.nn import norms

ALL_FLOATS = ("float64", "float32", "float16", "bfloat16")
X, WEIGHT, BIAS = floats(2, 2, 3), floats(2, seed=1), floats(2, seed=2)
RUNNING = floats(2, seed=3), floats(2, low=0.5)


def standardise(x, axes):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def by_channel(normalised, weight, bias):
    return normalised * weight.astype(float)[:, None] + bias.astype(float)[:, None]


def layer_norm_grad(grad, x, weight):
    forward = norms.layer_norm(x, weight)
    return norms.layer_norm_grad(grad, x, forward.mean, forward.std, weight)


ROWS = [
    Row("layer_norm", norms.layer_norm, (floats(2, 4), floats(4), floats(4, seed=1)), order=2),
    Row(
        "layer_norm_flat_weight",
        lambda x, w: norms.layer_norm(x, w, axis=1).output,
        (X, floats(6)),
        lambda x, w: standardise(x, (1, 2)) * w.astype(float).reshape(2, 3),
        dtypes=ALL_FLOATS,
    ),
    Row("layer_norm_bias_only", lambda x, b: norms.layer_norm(x, None, b, axis=0), (BIAS, WEIGHT)),
    Row("layer_norm_grad", layer_norm_grad, (floats(2, 4, seed=1), floats(2, 4), floats(4))),
    Row("rms_norm", norms.rms_norm, (floats(2, 4), floats(4)), order=2),
    Row(
        "rms_norm_output",
        lambda x: norms.rms_norm(x, axis=1).output,
        (X,),
        lambda x: x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 1e-5),
    ),
    Row(
        "batch_norm_training",
        lambda *a: norms.batch_norm(*a, training=True),
        (X, *RUNNING, WEIGHT, BIAS),
        order=2,
    ),
    Row(
        "batch_norm_without_running_statistics",
        lambda x, w, b: norms.batch_norm(x, None, None, w, b, training=True).output,
        (X, WEIGHT, BIAS),
        lambda x, w, b: by_channel(standardise(x, (0, 2)), w, b),
        dtypes=ALL_FLOATS,
    ),
    Row(
        "batch_norm_inference_nhwc",
        lambda *a: norms.batch_norm(*a, training=False, layout="NHWC").output,
        (floats(2, 3, 2), *RUNNING, WEIGHT, BIAS),
        lambda x, mean, var, w, b: (x - mean) / np.sqrt(var + 1e-5) * w + b,
    ),
    Row(
        "group_norm",
        lambda x, w, b: norms.group_norm(x, 2, w, b).output,
        (floats(2, 4, 2), floats(4), floats(4, seed=1)),
        lambda x, w, b: by_channel(standardise(x.reshape(2, 2, 4), 2).reshape(x.shape), w, b),
    ),
    Row(
        "group_norm_nhwc",
        lambda x, w: norms.group_norm(x, 2, w, layout="NHWC").output,
        (floats(2, 2, 4), floats(4)),
        lambda x, w: standardise(x.reshape(2, 2, 2, 2), (1, 3)).reshape(x.shape) * w,
    ),
    Row(
        "instance_norm",
        lambda x, w, b: norms.instance_norm(x, w, b).output,
        (X, WEIGHT, BIAS),
        lambda x, w, b: by_channel(standardise(x, 2), w, b),
    ),
]
