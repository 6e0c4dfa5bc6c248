"""Watches Triton's interpreter for what only a GPU would get wrong.

The interpreter runs programs one by one and a block's elements all at once. On a GPU, programs run
in any order, and a program's threads keep in step only at barriers.
"""

import contextlib
from unittest import mock

import numpy as np
from triton.runtime.interpreter import interpreter_builder as builder


@contextlib.contextmanager
def watched(status, *spans):
    """Fails if the launch inside leaves the ranges of addresses, or if a result could depend on timing."""
    accesses, barriers = [np.zeros((0, 5), np.int64)], []
    load, store = builder.create_masked_load, builder.create_masked_store

    def note(pointers, mask, values=None):
        addresses = pointers.data[mask.data].astype(np.int64)
        bits = 0 if values is None else values.data[mask.data].view(f"i{values.data.itemsize}")
        row = addresses, builder.grid_idx[0], len(barriers), values is not None, bits
        accesses.append(np.stack(np.broadcast_arrays(*row), 1))

    with mock.patch.multiple(
        builder,
        create_masked_load=lambda at, mask, *rest: note(at, mask) or load(at, mask, *rest),
        create_masked_store=lambda at, x, mask, *rest: (
            note(at, mask, x) or store(at, x, mask, *rest)
        ),
        create_barrier=lambda: barriers.append(None),
    ):
        yield
    table = np.concatenate(accesses)
    table = table[~_inside(table[:, 0], [status])]
    assert _inside(table[:, 0], spans).all(), "an access is out of bounds"
    _check_conflicts(table[np.isin(table[:, 0], table[table[:, 3] == 1, 0])])


def _inside(addresses, spans):
    found = np.zeros(len(addresses), bool)
    for span in spans:
        found |= (addresses >= span.start) & (addresses < span.stop)
    return found


def _check_conflicts(table):
    """Accesses that nothing puts in order may all read, or all write the same bits."""
    if not len(table):
        return
    table = table[np.lexsort(table[:, 2::-1].T)]

    def varies(keys):
        starts = np.flatnonzero(np.r_[True, (table[1:, :keys] != table[:-1, :keys]).any(1)])
        return np.minimum.reduceat(table, starts) != np.maximum.reduceat(table, starts)

    by_address = varies(1)
    assert not (by_address[:, 1] & by_address[:, 3:].any(1)).any(), "two programs race"
    assert not varies(3)[:, 3:].any(), "threads of one program race: a barrier is missing"
