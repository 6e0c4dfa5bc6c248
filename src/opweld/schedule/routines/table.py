"""Scans, masks and groupings, as kernels whose nests run in order."""

import dataclasses
from collections.abc import Callable

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import INT32, INT64
from opweld.ir.loops import Call, Kernel
from opweld.ir.scalar import Const, Expr, Index, Load, Loop, apply, as_size, cast
from opweld.ir.sizes import Variable
from opweld.ops.primitives.routines import Argsort, Nonzero, Scan
from opweld.ops.primitives.segments import GroupBy
from opweld.schedule.machine import Machine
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


def _nonzero(call: Call, machine: Machine) -> list[Kernel]:
    (mask,), (result,) = call.reads, call.writes
    count, length = result.shape[0], call.node.inputs[0].shape[0]
    (every, e), (found, f) = loop("e", length), loop("f", count)
    # Each position is written to the next free place, which moves on only if the mask holds.
    places, cursor = temporary((count + 1,), INT64), counter(INT64)
    stores = put(flat(places, as_size(cursor)), Index(e)), put(cursor, plus(cursor, flat(mask, e)))
    start, copy = fill([], cursor, Const(0, INT64)), fill([found], flat(result, f), flat(places, f))
    return [kernel(call, [], 4 * length + 2 * count, start, in_order([every], *stores), copy)]


def _group_by(call: Call, machine: Machine) -> list[Kernel]:
    """Each part of the keys is counted and placed by one thread. The result is the same for any."""
    (keys,), (order, offsets) = call.reads, call.writes
    edges, count = order.shape[0], offsets.shape[0] - 1
    per_key = sizes.estimate(edges) // max(1, 2 * sizes.estimate(count))
    parts = max(1, min(machine.cores, 8, per_key))
    (each_part, p), (each_key, k) = loop("p", parts), loop("k", count)
    share = sizes.ceil_divide(edges, parts)
    own = Loop(Variable("e", edges), p * share, sizes.minimum(share, edges - p * share))
    cursors, total, zero = temporary((parts, count + 16), INT32), counter(INT32), Const(0, INT32)
    cursor = Load(cursors, (p, as_size(flat(keys, own.variable.size))))
    advance = put(cursor, plus(cursor, 1))
    counting = fill([each_key], Load(cursors, (p, k)), zero), in_order([own], advance)

    starts = [put(flat(offsets, k), total)]
    running: Expr = total
    for part in range(parts):
        starts.append(put(Load(cursors, (part, k)), running))
        running = plus(running, Load(cursors, (part, k)))
    summing = (
        fill([], total, zero),
        in_order([each_key], *starts, put(total, running)),
        fill([], flat(offsets, count), total),
    )
    place = put(flat(order, as_size(cursor)), Index(own.variable.size))
    # Places are scattered, so each is asked for some keys before it is written.
    later = flat(keys, sizes.minimum(own.variable.size + 16, edges - 1))
    ahead = flat(order, as_size(Load(cursors, (p, as_size(later)))))
    placing = dataclasses.replace(in_order([own], place, advance), prefetches=(ahead,))
    return [
        kernel(call, [each_part], 3 * edges, *counting),
        kernel(call, [], 6 * parts * count, *summing),
        kernel(call, [each_part], 14 * edges, placing),
    ]


_ROUTINES: dict[type, Callable[[Call, Machine], list[Kernel]]] = {
    Scan: _scan,
    Nonzero: _nonzero,
    GroupBy: _group_by,
    Argsort: sort_kernels,
}
