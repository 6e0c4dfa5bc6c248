"""Functions that build graph nodes. They broadcast and promote; the ops under them do not."""

from opweld.ops.control.memory_share import set_available_memory
from opweld.ops.indexing.embeddings import embedding, embedding_bag
from opweld.ops.indexing.grouped_matmul import grouped_matmul
from opweld.ops.indexing.runs import segment_reduce
from opweld.ops.indexing.scatters import gather, scatter, scatter_slices
from opweld.ops.indexing.search import bucketize, searchsorted
from opweld.ops.indexing.sorting import argsort, sort, topk
from opweld.ops.indexing.subscripts import index_put, nonzero
from opweld.ops.math.activations import elu, gelu, leaky_relu, relu, sigmoid, silu, softplus
from opweld.ops.math.arithmetic import clamp, isinf, isnan, rsqrt, square
from opweld.ops.math.contractions import einsum, meshgrid, tensordot
from opweld.ops.math.conveniences import abs, arange, ceil, floor, ones, round, stack, zeros
from opweld.ops.math.scans import cumprod, cumsum
from opweld.ops.math.statistics import (
    all,
    amax,
    amin,
    any,
    argmax,
    argmin,
    logsumexp,
    mean,
    norm,
    prod,
    std,
    sum,
    var,
)
from opweld.ops.nn.attention import attention
from opweld.ops.nn.convolutions import conv, conv_transpose
from opweld.ops.nn.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from opweld.ops.nn.norms import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    layer_norm_grad,
    rms_norm,
)
from opweld.ops.nn.padding import pad
from opweld.ops.nn.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from opweld.ops.nn.resampling import interpolate
from opweld.ops.nn.softmaxes import log_softmax, softmax
from opweld.ops.primitives.indexing import take
from opweld.ops.primitives.pointwise import (
    cast,
    cos,
    equal,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    sign,
    sin,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from opweld.ops.primitives.products import matmul
from opweld.ops.primitives.sources import constant, full, full_like, zeros_like
from opweld.ops.primitives.views import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    reshape,
    squeeze,
    swap_axes,
    transpose,
)

__all__ = [
    "abs",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "all",
    "amax",
    "amin",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "avg_pool",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "broadcast_to",
    "bucketize",
    "cast",
    "ceil",
    "clamp",
    "concat",
    "constant",
    "conv",
    "conv_transpose",
    "cos",
    "cross_entropy",
    "cumprod",
    "cumsum",
    "einsum",
    "elu",
    "embedding",
    "embedding_bag",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "flip",
    "floor",
    "full",
    "full_like",
    "gather",
    "gelu",
    "group_norm",
    "grouped_matmul",
    "index_put",
    "instance_norm",
    "interpolate",
    "isinf",
    "isnan",
    "layer_norm",
    "layer_norm_grad",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max_pool",
    "maximum",
    "mean",
    "meshgrid",
    "minimum",
    "mse_loss",
    "nonzero",
    "norm",
    "not_equal",
    "ones",
    "pad",
    "prod",
    "relu",
    "reshape",
    "rms_norm",
    "round",
    "rsqrt",
    "scatter",
    "scatter_slices",
    "searchsorted",
    "segment_reduce",
    "set_available_memory",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sort",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "sum",
    "swap_axes",
    "take",
    "tanh",
    "tensordot",
    "topk",
    "transpose",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
