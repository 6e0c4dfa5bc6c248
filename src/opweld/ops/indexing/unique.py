"""The distinct elements of a tensor."""

from typing import NamedTuple

from opweld.ir.graph import Value
from opweld.ops.indexing.sorting import sort
from opweld.ops.indexing.subscripts import flat_nonzero, flatten
from opweld.ops.math.scans import cumsum
from opweld.ops.primitives.indexing import ScatterReduce, count_writers, take_slices
from opweld.ops.primitives.pointwise import equal, maximum, not_equal
from opweld.ops.primitives.sources import iota, zeros_like
from opweld.ops.primitives.views import reshape


class Unique(NamedTuple):
    """`inverse` gives each element's position among the `values`."""

    values: Value
    inverse: Value
    counts: Value


def run_starts(x: Value) -> Value:
    """Where a flat tensor differs from the element before."""
    position = iota(x.shape[0])
    return equal(position, 0) | not_equal(x, take_slices(x, maximum(position - 1, 0), 0))


def unique_consecutive(x: Value) -> Unique:
    """The first of each run of equal elements, in row-major order."""
    starts = run_starts(flat := flatten(x))
    values, runs = take_slices(flat, flat_nonzero(starts), 0), cumsum(starts) - 1
    counts = count_writers(runs, 0, values.shape[0])
    return Unique(values, reshape(runs, x.shape), counts)


def unique(x: Value) -> Unique:
    """Each distinct element once, in rising order. No NaN equals another."""
    ordered, order = sort(flatten(x))
    values, runs, counts = unique_consecutive(ordered)
    inverse = ScatterReduce("set", 0)(zeros_like(runs), order, runs)
    return Unique(values, reshape(inverse, x.shape), counts)
