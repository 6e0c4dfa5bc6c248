"""Scans, masks and groupings, as kernels whose nests run in order."""

import dataclasses
from collections.abc import Callable

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import INT32, INT64
from opweld.ir.loops import Call, Kernel, Nest
from opweld.ir.scalar import Const, Index, Load, Loop, apply, as_size, cast
from opweld.ir.sizes import Size, Variable
from opweld.ops.primitives.routines import Argsort, Nonzero, Scan
from opweld.ops.primitives.segments import GroupBy
from opweld.schedule.machine import Machine
from opweld.schedule.memory import private_memory
from opweld.schedule.routines.parts import (
    RowByRow,
    counter,
    fill,
    flat,
    in_order,
    kernel,
    loop,
    plus,
    put,
    temporary,
)
from opweld.schedule.routines.sorting import sort_kernels

# Their counts fill the first cache.
_KEYS_IN_TASK = 4096


def routine_kernels(call: Call, machine: Machine) -> list[Kernel]:
    """The operands may be any buffers with the right elements in row-major order."""
    return _ROUTINES[type(call.node.op)](call, machine)


def _scan(call: Call, machine: Machine) -> list[Kernel]:
    assert isinstance(call.node.op, Scan)
    (source,), (result,), kind = call.reads, call.writes, call.node.op.kind
    count, length, width = result.shape
    rows = RowByRow(count, 1, 3 * length * width, machine)
    (along, k), (across, i) = loop("k", length), loop("i", width)
    # PyTorch's CPU scans accumulate in float64.
    wide = dtypes.FLOAT64 if result.dtype in dtypes.FLOATS else result.dtype
    inner, running = [across], flat(temporary((width,), wide), i)
    if width == 1:
        inner, running, i = [], counter(wide), 0
    position = sizes.flatten((rows.row, k, i), result.shape)
    total = apply(scalar.COMBINERS[kind], running, cast(flat(source, position), wide))
    start = fill(inner, running, Const(scalar.neutral(kind, wide), wide))
    stores = put(running, total), put(flat(result, position), total)
    return [rows.kernel(call, [start, in_order([along, *inner], *stores, lanes=bool(inner))])]


def _parts(length: Size, most: int) -> tuple[Loop, Loop]:
    """A loop over like parts of so many elements, and one over the elements of a part."""
    parts, part = loop("p", max(1, most))
    share = sizes.ceil_divide(length, parts.count)
    count = sizes.maximum(sizes.minimum(share, length - part * share), 0)
    return parts, Loop(Variable("e", length), part * share, count)


def _nonzero(call: Call, machine: Machine) -> list[Kernel]:
    """Each part of the mask is counted, and then listed from where those before it end."""
    (mask,), (result,) = call.reads, call.writes
    count, length = result.shape[0], call.node.inputs[0].shape[0]
    parts, own = _parts(length, min(machine.cores, sizes.estimate(length) // machine.grain))
    p, e, (earlier, q) = parts.variable.size, own.variable.size, loop("q", parts.count)
    counts, holds = temporary((parts.count,), INT64), cast(flat(mask, e), INT64)
    counting = fill([], flat(counts, p), scalar.fold("sum", [own], holds, True))

    # Each position is written to the next free place, which moves on only if the mask holds.
    places, first, cursor = temporary((count + parts.count,), INT64), counter(INT64), counter(INT64)
    before = scalar.fold("sum", [dataclasses.replace(earlier, count=p)], flat(counts, q))
    stores = put(flat(places, as_size(cursor) + p), Index(e)), put(cursor, plus(cursor, holds))
    found = Loop(Variable("f", count), as_size(first), as_size(flat(counts, p)))
    f = found.variable.size
    listing = kernel(
        call,
        [parts],
        4 * length + 2 * count,
        Nest((), (put(first, before), put(cursor, before)), False),
        in_order([own], *stores),
        fill([found], flat(result, f), flat(places, f + p)),
    )
    private, scratch = private_memory([[first.buffer, cursor.buffer]], parts.count)
    listing = dataclasses.replace(listing, private=private, scratch=scratch)
    return [kernel(call, [parts], length, counting), listing]


def _group_by(call: Call, machine: Machine) -> list[Kernel]:
    """Each part of the keys is counted and placed by one thread. The result is the same for any."""
    (keys,), (order, offsets) = call.reads, call.writes
    edges, count = order.shape[0], offsets.shape[0] - 1
    per_key = sizes.estimate(edges) // max(1, 2 * sizes.estimate(count))
    each_part, own = _parts(edges, min(machine.cores, per_key))
    parts, p, (each_key, k) = each_part.count, each_part.variable.size, loop("k", count)
    cursors, total, zero = temporary((parts, count + 16), INT32), counter(INT32), Const(0, INT32)
    cursor, of_key = (
        Load(cursors, (p, as_size(flat(keys, own.variable.size)))),
        Load(cursors, (p, k)),
    )
    advance = put(cursor, plus(cursor, 1))
    counting = fill([each_key], of_key, zero), in_order([own], advance)

    # Each part's count of a key becomes that of the parts before it.
    blocks, block = loop("block", sizes.ceil_divide(count, _KEYS_IN_TASK))
    length = sizes.minimum(_KEYS_IN_TASK, count - block * _KEYS_IN_TASK)
    some_keys = Loop(each_key.variable, block * _KEYS_IN_TASK, length)
    of_all = flat(temporary((count,), INT32), k)
    passing = put(of_key, of_all), put(of_all, plus(of_all, of_key))
    totals = fill([some_keys], of_all, zero), in_order([each_part, some_keys], *passing, lanes=True)
    summing = (
        fill([], total, zero),
        in_order([each_key], put(flat(offsets, k), total), put(total, plus(total, of_all))),
        fill([], flat(offsets, count), total),
    )
    starting = fill([each_key], of_key, plus(of_key, flat(offsets, k)))
    place = put(flat(order, as_size(cursor)), Index(own.variable.size))
    # Places are scattered, so each is asked for some keys before it is written.
    later = flat(keys, sizes.minimum(own.variable.size + 16, edges - 1))
    ahead = flat(order, as_size(Load(cursors, (p, as_size(later)))))
    placing = dataclasses.replace(in_order([own], place, advance), prefetches=(ahead,))
    return [
        kernel(call, [each_part], 3 * edges, *counting),
        kernel(call, [blocks], parts * count, *totals),
        kernel(call, [], 2 * count, *summing),
        kernel(call, [each_part], 14 * edges, starting, placing),
    ]


_ROUTINES: dict[type, Callable[[Call, Machine], list[Kernel]]] = {
    Scan: _scan,
    Nonzero: _nonzero,
    GroupBy: _group_by,
    Argsort: sort_kernels,
}
