"""Gathers, scatters, masks, embeddings, scans, sorts and searches."""

from collections.abc import Sequence
from typing import Any

from opweld.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from opweld.ir.graph import Value
from opweld.ir.sizes import Size
from opweld.ops.indexing import embeddings, runs, scatters, search, sorting, subscripts, unique
from opweld.ops.math import scans
from opweld.ops.math.statistics import norm
from opweld.ops.primitives import indexing
from opweld.ops.primitives.pointwise import Operand, cast, where
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import narrow, reshape
from opweld.pytorch.aten.table import Decline, Site, lowers

_KINDS = {"amax": "max", "amin": "min", "add": "sum", "multiply": "prod"}


def _kind(reduce: str) -> str:
    return _KINDS.get(reduce, reduce)


@lowers("gather")
def _gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    return scatters.gather(x, index, dim)


@lowers("index_select")
def _index_select(x: Value, dim: int, index: Value) -> Value:
    return scatters.index_select(x, index, dim)


@lowers("take")
def _take(x: Value, index: Value) -> Value:
    return indexing.take(subscripts.flatten(x), index, wrap=True)


@lowers("put")
def _put(x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    flat, index, source = map(subscripts.flatten, (x, index, source))
    return reshape(subscripts.index_put(flat, [index], source, accumulate=accumulate), x.shape)


@lowers("scatter")
def _scatter(x: Value, dim: int, index: Value, source: Operand, *, reduce: str = "set") -> Value:
    return scatters.scatter(x, index, source, dim, kind=_kind(reduce))


@lowers("scatter_add")
def _scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatters.scatter(x, index, source, dim, kind="sum", op="scatter_add")


@lowers("scatter_reduce")
def _scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    return scatters.scatter(
        x, index, source, dim, kind=_kind(reduce), include_self=include_self, op="scatter_reduce"
    )


@lowers("index_add")
def _index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1) -> Value:
    source = source if alpha == 1 else cast(source * alpha, source.dtype)
    return scatters.scatter_slices(x, index, source, dim, op="index_add")


@lowers("index_reduce")
def _index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    return scatters.scatter_slices(
        x, index, source, dim, kind=_kind(reduce), include_self=include_self, op="index_reduce"
    )


@lowers("index_copy")
def _index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatters.scatter_slices(x, index, source, dim, kind="set", op="index_copy")


@lowers("index_fill")
def _index_fill(x: Value, dim: int, index: Value, value: Operand) -> Value:
    return scatters.index_fill(x, index, value, dim)


def _with_masks(indices: Sequence[Value | None]) -> subscripts.Indices:
    """PyTorch reads a uint8 index as a mask."""
    return [cast(x, "bool") if x is not None and x.dtype == "uint8" else x for x in indices]


@lowers("index", "_unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    return subscripts.index(x, _with_masks(indices))


@lowers("index_put", "_unsafe_index_put")
def _index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    return subscripts.index_put(x, _with_masks(indices), values, accumulate=accumulate)


lowers("nonzero")(subscripts.nonzero)
lowers("masked_select")(subscripts.masked_select)
lowers("masked_scatter")(subscripts.masked_scatter)


@lowers("bincount")
def _bincount(x: Value, weights: Value | None, minlength: Size) -> Value:
    # The trace's dtype cannot be trusted: PyTorch 2.11 overlooks the weights.
    dtype = INT64 if weights is None else FLOAT32 if weights.dtype == FLOAT32 else FLOAT64
    return cast(scatters.bincount(x, weights, minlength=minlength), dtype)


@lowers("repeat_interleave.Tensor")
def _repeated_positions(repeats: Value, *, output_size: Size | None = None) -> Value:
    return cast(runs.repeated_positions(repeats, output_size), repeats.dtype)


@lowers("repeat_interleave.self_int")
def _repeat_evenly(x: Value, repeats: Size, dim: int | None, **_: Any) -> Value:
    return runs.repeat_interleave(x, repeats, dim)


@lowers("segment_reduce")
def _segment_reduce(
    x: Value,
    reduce: str,
    *,
    lengths: Value | None = None,
    offsets: Value | None = None,
    initial: float | None = None,
    **_: Any,
) -> Value:
    lengths = lengths if offsets is None else None
    return runs.segment_reduce(x, _kind(reduce), lengths=lengths, offsets=offsets, initial=initial)


@lowers("embedding")
def _embedding(weight: Value, ids: Value, padding_idx: Size, by_freq: bool, sparse: bool) -> Value:
    if not isinstance(padding_idx, int):
        raise Decline
    padding = padding_idx if padding_idx >= 0 else None
    return embeddings.embedding(
        weight, ids, padding_idx=padding, scale_grad_by_freq=by_freq, sparse=sparse
    )


@lowers("embedding_renorm")
def _embedding_renorm(weight: Value, ids: Value, max_norm: float, order: float) -> Value:
    ids = subscripts.flatten(ids)
    rows = indexing.take(weight, ids, op="embedding", wrap=True)
    length = norm(rows, 1, order=order, keepdims=True)
    scaled = where(length > max_norm, rows * (max_norm / (length + 1e-7)), rows)
    return subscripts.index_put(weight, [ids], scaled)


@lowers("embedding_bag")
def _embedding_bag(
    weight: Value,
    ids: Value,
    offsets: Value,
    by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Value | None]:
    bags = embeddings.embedding_bag(
        weight,
        ids,
        offsets,
        mode=("sum", "mean", "max")[mode],
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        scale_grad_by_freq=by_freq,
        sparse=sparse,
    )
    # The other results are notes for PyTorch's own backward.
    return [bags, None, None, None]


@lowers("cumsum")
def _cumsum(x: Value, dim: int, *, dtype: DType | None = None) -> Value:
    return scans.cumsum(x, dim, dtype=dtype)


@lowers("cumprod")
def _cumprod(x: Value, dim: int, *, dtype: DType | None = None) -> Value:
    return scans.cumprod(x, dim, dtype=dtype)


@lowers("cummax")
def _cummax(x: Value, dim: int) -> tuple[Value, Value]:
    return scans.running_extreme("max", x, dim)


@lowers("cummin")
def _cummin(x: Value, dim: int) -> tuple[Value, Value]:
    return scans.running_extreme("min", x, dim)


@lowers("sort")
def _sort(x: Value, *positional: Any, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    dim, descending = positional or (dim, descending)
    return sorting.sort(x, dim, descending=descending)


@lowers("_unique2")
def _unique(x: Value, in_order: bool, inverse: bool, counts: bool, *, site: Site) -> list[Value]:
    return _asked_for(unique.unique(x), inverse, counts, site)


@lowers("unique_consecutive")
def _unique_consecutive(
    x: Value, inverse: bool, counts: bool, dim: int | None, *, site: Site
) -> list[Value]:
    if dim is not None:
        raise Decline
    return _asked_for(unique.unique_consecutive(x), inverse, counts, site)


def _asked_for(found: unique.Unique, inverse: bool, counts: bool, site: Site) -> list[Value]:
    """A result that nobody asked for is empty, in a dtype that differs between releases."""
    parts = zip((found.inverse, found.counts), (inverse, counts), site.dtypes[1:], strict=True)
    return [found.values, *(x if wanted else full((0,), 0, dtype) for x, wanted, dtype in parts)]


@lowers("topk")
def _topk(x: Value, k: Size, dim: int, largest: bool, in_order: bool) -> sorting.Sorted:
    return sorting.topk(x, k, dim, largest=largest)


@lowers("kthvalue")
def _kthvalue(x: Value, k: Size, dim: int, keepdim: bool, *, site: Site) -> list[Value]:
    smallest = sorting.topk(reshape(x, x.shape or (1,)), k, dim, largest=False)
    return [reshape(narrow(part, dim, k - 1, 1), site.shape) for part in smallest]


@lowers("bucketize")
def _bucketize(x: Operand, boundaries: Value, **options: bool) -> Value:
    return search.bucketize(x, boundaries, **options)


@lowers("_convert_indices_from_coo_to_csr")
def _row_starts(rows: Value, count: Size, *, out_int32: bool = False) -> Value:
    return search.searchsorted(rows, cast(iota(count + 1), rows.dtype), out_int32=out_int32)


@lowers("searchsorted")
def _searchsorted(
    boundaries: Value, x: Operand, *, right: bool = False, side: str | None = None, **options: Any
) -> Value:
    return search.searchsorted(boundaries, x, right=right or side == "right", **options)
