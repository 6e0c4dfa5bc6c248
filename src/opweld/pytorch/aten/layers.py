"""Matrix products, norms and attention."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes

from opweld.ir import dtypes
from opweld.ir.dtypes import BOOL
from opweld.ir.graph import Value
from opweld.ir.sizes import Size
from opweld.ops.nn import norms
from opweld.ops.nn.attention import attention
from opweld.ops.nn.normalization import Normalize
from opweld.ops.primitives.pointwise import cast, stop_gradient, where, widen
from opweld.ops.primitives.products import matmul
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import full
from opweld.ops.primitives.views import Reshape, expand_dims, reshape, transpose
from opweld.pytorch.aten.pointwise import scaled
from opweld.pytorch.aten.table import Decline, Site, lowers


@lowers("matmul", "mm.default", "bmm.default", "mv", "dot", "vdot")
def _matmul(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        raise Decline
    return matmul(a, b)


@lowers("linear")
def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul(x, transpose(weight))
    return product if bias is None else product + cast(bias, product.dtype)


@lowers("bilinear")
def _bilinear(a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    outputs, rows, columns = weight.shape
    by_output = matmul(b, transpose(reshape(weight, (outputs * rows, columns))))
    terms = reshape(by_output, (*b.shape[:-1], outputs, rows)) * expand_dims(a, -2)
    return reduce(terms, "sum", -1) if bias is None else reduce(terms, "sum", -1) + bias


def _added_to(multiply: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lowering(
        x: Value, a: Value, b: Value, *, site: Site, beta: Any = 1, alpha: Any = 1
    ) -> Value:
        product = scaled(multiply(cast(a, site.dtype), cast(b, site.dtype)), alpha)
        # With a beta of 0, even a NaN in x is ignored.
        addend = where(False, x, False) if beta == 0 else scaled(cast(x, site.dtype), beta)
        return cast(product + addend, site.dtype)

    return lowering


lowers("addmm.default", "baddbmm.default", "addmv")(_added_to(matmul))
lowers("addbmm")(_added_to(lambda a, b: reduce(matmul(a, b), "sum", 0)))
lowers("addr")(_added_to(lambda a, b: expand_dims(a, 1) * b))


def _known(eps: Any) -> float:
    if not isinstance(eps, int | float):
        raise Decline
    return eps


def _statistics(site: Site, *found: Value) -> list[Value]:
    """Statistics in the types that PyTorch gives them."""
    return [
        cast(reshape(x, wanted.shape), wanted.dtype)
        if 0 not in wanted.shape
        else full(wanted.shape, 0, wanted.dtype)
        for x, wanted in zip(found, site.types[1:], strict=False)
    ]


def _saved(site: Site, result: Any) -> list[Value]:
    """Statistics through which PyTorch sends no gradient. Group norm's are the exception."""
    return _statistics(site, stop_gradient(result.mean), stop_gradient(result.inverse_std))


@lowers("layer_norm")
def _layer_norm(
    x: Value, shape: Sequence[Size], weight: Any, bias: Any, eps: Any, _: bool
) -> Value:
    return norms.layer_norm(x, weight, bias, axis=-len(shape), eps=_known(eps)).output


@lowers("native_layer_norm")
def _native_layer_norm(
    x: Value, shape: Sequence[Size], weight: Any, bias: Any, eps: Any, *, site: Site
) -> list[Value]:
    result = norms.layer_norm(x, weight, bias, axis=-len(shape), eps=_known(eps))
    return [result.output, *_saved(site, result)]


@lowers("rms_norm")
def _rms_norm(x: Value, shape: Sequence[Size], weight: Any, eps: Any, *, site: Site) -> Value:
    eps = float(ml_dtypes.finfo(dtypes.accumulator(x.dtype)).eps) if eps is None else _known(eps)
    return cast(norms.rms_norm(x, weight, axis=-len(shape), eps=eps).output, site.dtype)


@lowers("group_norm")
def _group_norm(x: Value, groups: int, weight: Any, bias: Any, eps: Any, _: bool) -> Value:
    return norms.group_norm(x, groups, weight, bias, eps=_known(eps)).output


@lowers("native_group_norm")
def _native_group_norm(x: Value, weight: Any, bias: Any, *rest: Any, site: Site) -> list[Value]:
    groups, eps = rest[-2:]
    result = norms.group_norm(x, groups, weight, bias, eps=_known(eps))
    return [result.output, *_statistics(site, result.mean, result.inverse_std)]


@lowers("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: Any,
    eps: Any,
    *,
    site: Site,
) -> list[Any]:
    if x.ndim > 5:
        raise Decline
    if isinstance(momentum, Value):
        momentum = cast(momentum, widen(x).dtype)
    options: Any = {"training": training, "momentum": momentum, "eps": _known(eps)}
    result = norms.batch_norm(x, mean, variance, weight, bias, **options)
    running = [stop_gradient(y) for y in (result.running_mean, result.running_var) if y is not None]
    return [result.output, *_saved(site, result), *map(cast, running, site.dtypes[3:])]


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_by_running(*args: Any, site: Site) -> list[Any]:
    x, weight, bias, mean, variance, momentum, eps = args
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps, site=site)[:3]


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_running(*args: Any, site: Site) -> list[Any]:
    x, weight, bias, training, momentum, eps = args
    if training and (samples := _samples_of(x)) is not None:
        each = samples.shape[:2] + (1,) * (x.ndim - 2)
        affine = (reshape(y, each) for y in (weight, bias) if y is not None)
        axes, has = tuple(range(2, x.ndim)), (weight is not None, bias is not None)
        normalize = Normalize("instance_norm", axes, float(_known(eps)), *has)
        result = norms.NormResult(*normalize(samples, *affine))
        return [reshape(result.output, x.shape), *_saved(site, result)]
    return _batch_norm(x, weight, bias, None, None, training, momentum, eps, site=site)


def _samples_of(x: Value) -> Value | None:
    """PyTorch's instance norm is a batch norm of one sample, which has the channels of all.

    In that shape, the channels could not stay innermost in memory.
    """
    source = x.operands[0] if isinstance(x.op, Reshape) else x
    if source is x or source.ndim < 3:
        return None
    count, channels, *image = source.shape
    return source if x.shape == (1, count * channels, *image) else None


@lowers("scaled_dot_product_attention")
def _attention(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    dropout: Any,
    causal: bool,
    *,
    site: Site,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if not isinstance(scale, int | float | None):
        queries, scale = scaled(queries, scale), 1.0
    key = site.random_key() if _known(dropout) else None
    options: Any = {"causal": causal, "scale": scale, "grouped": enable_gqa, "dropout": dropout}
    return attention(queries, keys, values, mask, random_key=key, **options)
