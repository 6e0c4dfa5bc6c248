"""Runs of consecutive elements: reducing them, and making them by repetition."""

from dataclasses import dataclass

import numpy as np

from opweld.errors import IndexOutOfRange, InvalidArgument
from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Size
from opweld.ops.indexing.lengths import with_length
from opweld.ops.math.scans import cumsum
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.index_structure import progression
from opweld.ops.primitives.indexing import Take, combine_at, count_writers, take_slices
from opweld.ops.primitives.pointwise import cast, equal, maximum, minimum, where, widen
from opweld.ops.primitives.reductions import reduce
from opweld.ops.primitives.sources import as_size, full, iota
from opweld.ops.primitives.views import (
    broadcast_to,
    expand_dims,
    narrow,
    normalize_axis,
    pad_axis,
    replace_axis,
    reshape,
)


@dataclass(frozen=True)
class EvenRuns:
    """`count` runs of one `length` along axis 0. They need no index."""

    count: Size
    length: Size

    def reduce(self, x: Value, kind: str) -> Value:
        return reduce(reshape(x, (self.count, self.length, *x.shape[1:])), kind, 1)

    def spread(self, x: Value) -> Value:
        """For each element, what `x` holds for its run."""
        return repeat_interleave(x, self.length, 0)

    def lengths(self, ndim: int) -> Value:
        return full((self.count,) + (1,) * (ndim - 1), self.length, INT64)


@dataclass(frozen=True)
class RaggedRuns:
    """`count` runs along the last axis of `owners`, which gives the run of each element.

    Owners count from 1. An element before the first run has 0, and after the last `count + 1`.
    """

    count: Size
    owners: Value

    @property
    def axis(self) -> int:
        return self.owners.ndim - 1

    def _index(self, ndim: int) -> Value:
        return reshape(self.owners, self.owners.shape + (1,) * (ndim - self.owners.ndim))

    def reduce(self, x: Value, kind: str) -> Value:
        shape = replace_axis(x.shape, self.axis, self.count + 2)
        start = full(shape, scalar.neutral(kind, x.dtype), x.dtype)
        totals = combine_at(kind, self.axis, start, self._index(x.ndim), x)
        return narrow(totals, self.axis, 1, self.count)

    def spread(self, x: Value) -> Value:
        return Take(self.axis)(pad_axis(x, self.axis, 1, 1), self._index(x.ndim))

    def lengths(self, ndim: int) -> Value:
        counts = count_writers(self._index(ndim), self.axis, self.count + 2)
        return narrow(counts, self.axis, 1, self.count)


Runs = EvenRuns | RaggedRuns


def _marks_passed(marks: Value, total: Size) -> Value:
    """For each of `total` positions, how many `marks` on the last axis are at or before it."""
    axis = marks.ndim - 1
    counts = count_writers(marks, axis, total + 1)
    counts = broadcast_to(counts, replace_axis(marks.shape, axis, total + 1))
    return cumsum(narrow(counts, axis, 0, total), axis)


def _integers(op: str, what: str, x: Value) -> Value:
    if x.dtype not in dtypes.INTEGERS or x.ndim == 0:
        reject(op, f"{what} as integers with at least one axis", x.type)
    return cast(x, INT64)


def check_offsets(op: str, offsets: Value, total: Size, *, from_zero: bool) -> Value:
    offsets = _integers(op, "offsets", offsets)
    count = offsets.shape[-1]
    before = narrow(pad_axis(offsets, -1, 1, 0), -1, 0, count)
    valid = (offsets >= maximum(before, 0)) & (offsets <= total)
    if from_zero:
        valid = valid & ((iota(count) > 0) | equal(offsets, 0))
    rule = "start at 0, never fall and stay" if from_zero else "never fall and stay"
    message = (
        f"{op} needs offsets that {rule} in [0, {{bound}}], got {{value}} at position {{position}}"
    )
    return check(offsets, valid, IndexOutOfRange, message, total)


def _check_lengths(op: str, what: str, lengths: Value) -> Value:
    lengths = _integers(op, what, lengths)
    # The limit keeps their sum from wrapping round.
    valid = (lengths >= 0) & (lengths < 2**32)
    message = f"{op} needs {what} in [0, 2**32), got {{value}} at position {{position}}"
    return check(lengths, valid, InvalidArgument, message)


def _ends(op: str, what: str, lengths: Value, total: Size) -> Value:
    """Where each run ends, given that they must fill `total` positions."""
    added = reduce(lengths, "sum", -1, keepdims=True)
    message = f"{op} needs {what} that add up to {{bound}}, got {{value}}"
    checked = check(added, equal(added, total), InvalidArgument, message, total)
    return minimum(cumsum(lengths, -1), checked)


def runs_from_starts(op: str, offsets: Value, total: Size, *, has_end: bool) -> Runs:
    """Runs that start at flat `offsets`, the first at 0. With `has_end`, the last is an end."""
    if offsets.ndim != 1 or (has_end and offsets.shape == (0,)):
        reject(op, "flat offsets" + ", at least one" * has_end, offsets.type)
    count = offsets.shape[0] - int(has_end)
    start, step = progression(offsets) or (None, 0)
    if start == 0 and step * count == total and sizes.known_at_most(0, step):
        return EvenRuns(count, step)
    checked = check_offsets(op, offsets, total, from_zero=True)
    return RaggedRuns(count, _marks_passed(checked, total))


def segment_reduce(
    x: Value,
    kind: str,
    *,
    lengths: Value | None = None,
    offsets: Value | None = None,
    initial: float | None = None,
) -> Value:
    """The sum, prod, mean, max or min of runs given by their `lengths` or their n + 1 `offsets`.

    The runs lie along the last axis of those; their other axes match the leading axes of `x`.
    """
    op = "segment_reduce"
    if kind not in ("sum", "prod", "mean", "max", "min"):
        reject(op, "sum, prod, mean, max or min", repr(kind))
    given = [bounds for bounds in (lengths, offsets) if bounds is not None]
    if len(given) != 1:
        reject(op, "either lengths or offsets", "both" if given else "neither")
    (bounds,) = given
    axis = bounds.ndim - 1
    if not 0 <= axis < x.ndim or bounds.shape[:axis] != x.shape[:axis]:
        reject(op, f"lengths or offsets that match the leading axes of {x.type}", bounds.type)
    if lengths is None:
        bounds = check_offsets(op, bounds, x.shape[axis], from_zero=False)
    else:
        ends = _ends(op, "lengths", _check_lengths(op, "lengths", lengths), x.shape[axis])
        bounds = pad_axis(ends, axis, 1, 0)
    runs = RaggedRuns(bounds.shape[axis] - 1, _marks_passed(bounds, x.shape[axis]))
    result = runs.reduce(widen(x), "sum" if kind == "mean" else kind)
    if initial is not None and kind in ("max", "min"):
        result = where(result < initial if kind == "max" else result > initial, initial, result)
    elif initial is not None:
        result = result * initial if kind == "prod" else result + initial
    if kind == "mean":
        members = runs.lengths(x.ndim)
        empty = np.nan if initial is None else initial
        result = where(members > 0, result / maximum(members, 1), empty)
    return cast(result, x.dtype)


def repeated_positions(repeats: Value, total: Size | None = None) -> Value:
    """Each position `i` of flat `repeats`, `repeats[i]` times. `total` is their sum, if known."""
    op = "repeat_interleave"
    if repeats.ndim != 1:
        reject(op, "flat repeats", repeats.type)
    repeats = _check_lengths(op, "repeats", repeats)
    if total is None:
        total = as_size(reduce(repeats, "sum"), 4 * repeats.shape[0])
    positions = _marks_passed(_ends(op, "repeats", repeats, total), total)
    # Only a call that has failed its check gets past the last position.
    return minimum(positions, sizes.maximum(repeats.shape[0] - 1, 0))


def repeat_interleave(
    x: Value, repeats: Value | Size, axis: int | None = None, *, total: Size | None = None
) -> Value:
    """Repeats each slice along `axis`, or each element of flattened `x`: NumPy's `repeat`."""
    op = "repeat_interleave"
    if axis is None:
        x, axis = reshape(x, (sizes.product(x.shape),)), 0
    axis = normalize_axis(op, axis, x.ndim)
    if isinstance(repeats, Value):
        repeats = reshape(repeats, repeats.shape or (1,))
        repeats = with_length(op, repeats, 0, x.shape[axis], repeat=True)
        return take_slices(x, repeated_positions(repeats, total), axis)
    if sizes.known_at_most(repeats, -1):
        reject(op, "repeats of at least 0", repeats)
    spaced = expand_dims(x, axis + 1)
    repeated = broadcast_to(spaced, replace_axis(spaced.shape, axis + 1, repeats))
    return reshape(repeated, replace_axis(x.shape, axis, x.shape[axis] * repeats))
