"""Conditions on sizes that an indexing op needs. They are checked at run time if not before."""

from opweld.errors import InvalidArgument
from opweld.ir import sizes
from opweld.ir.dtypes import INT64
from opweld.ir.graph import Value, reject
from opweld.ir.sizes import Size
from opweld.ops.primitives.checks import check
from opweld.ops.primitives.indexing import take_slices
from opweld.ops.primitives.pointwise import equal, where
from opweld.ops.primitives.sources import full, iota
from opweld.ops.primitives.views import broadcast_to, narrow, replace_axis


def require_at_most(op: str, what: str, index: Value, size: Size, limit: Size) -> Value:
    """`index`, by way of a check that `size`, the length of `what`, is at most `limit`."""
    if sizes.known_at_most(size, limit):
        return index
    if sizes.known_at_most(limit + 1, size):
        reject(op, f"{what} of at most {limit}", size)
    given = full((), size, INT64)
    message = f"{op} needs {what} of at most {{bound}}, got {{value}}"
    checked = check(given, given <= limit, InvalidArgument, message, limit)
    return where(equal(checked, given), index, 0)


def prefix(op: str, x: Value, axis: int, length: Size) -> Value:
    """The first `length` slices of `x` along `axis`, which an index of that length covers."""
    if sizes.known_at_most(length, x.shape[axis]):
        return narrow(x, axis, 0, length)
    what = f"an index with a length along axis {axis}"
    return take_slices(x, require_at_most(op, what, iota(length), length, x.shape[axis]), axis)


def with_length(op: str, x: Value, axis: int, length: Size, *, repeat: bool = False) -> Value:
    """`x`, which must have `length` along `axis`, or else 1 if it may `repeat`."""
    have = x.shape[axis]
    if have == length or (repeat and have == 1):
        return broadcast_to(x, replace_axis(x.shape, axis, length))
    if isinstance(have, int) and isinstance(length, int):
        reject(op, f"a length of {length} along axis {axis}", have)
    given = full((), have, INT64)
    fits = equal(given, length) | equal(given, 1) if repeat else equal(given, length)
    message = f"{op} needs a length of {{bound}} along axis {axis}, got {{value}}"
    checked = check(given, fits, InvalidArgument, message, length)
    return take_slices(x, where(equal(checked, length), iota(length), 0), axis)
