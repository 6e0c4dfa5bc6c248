"""Finds the edges that have the length of an earlier one.

A hash table does that where a sort would hold all cores up. It also keeps the lengths in the order
of the edges, so that neighbouring edges look up neighbouring rows.
"""

import math
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.dtypes import INT32, INT64, UINT32
from opweld.ir.graph import Value
from opweld.ops.indexing.subscripts import flat_nonzero
from opweld.ops.math.scans import cumsum
from opweld.ops.primitives.indexing import ScatterReduce, take_slices
from opweld.ops.primitives.pointwise import cast, equal, log, where
from opweld.ops.primitives.sources import full, iota

# With so many for each edge, about one length in sixteen finds its slot taken by another.
_SLOTS = 4
_GOLDEN_MULTIPLIER = int(2**32 * (math.sqrt(5) - 1) / 2)


class Shared(NamedTuple):
    """`lengths[rows]` gives each edge's own."""

    lengths: Value
    rows: Value


def share_lengths(lengths: Value) -> Shared:
    """An edge shares with the first one in its slot if their lengths are equal, else with none."""
    (edges,) = lengths.shape
    count, positions = sizes.minimum(_SLOTS * edges, 2**30), cast(iota(edges), INT32)
    slots = _hash(lengths, count)
    firsts = ScatterReduce("min", 0)(full((count,), 2**31 - 1, INT32), slots, positions)
    first = cast(take_slices(firsts, slots, 0), INT64)
    owners = where(equal(take_slices(lengths, first, 0), lengths), first, iota(edges))
    is_owner = equal(owners, iota(edges))
    kept = flat_nonzero(is_owner, sizes.estimate(edges) // 2)
    return Shared(take_slices(lengths, kept, 0), take_slices(cumsum(is_owner), owners, 0) - 1)


def _hash(x: Value, count: sizes.Size) -> Value:
    """A number below `count`. The logarithm spreads lengths alike in any unit."""
    size = log(x)
    digits = cast(cast(where(abs(size) < 200, size, 0) * 2.0**23, INT32), UINT32)
    return cast(digits * _GOLDEN_MULTIPLIER, INT64) * count >> 32
