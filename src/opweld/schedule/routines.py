"""Scans and sorts, as kernels whose nests run in order."""

from collections.abc import Callable, Sequence

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import INT32, INT64, DType
from opweld.ir.loops import Call, Kernel, Nest, Store
from opweld.ir.scalar import Apply, Buffer, Const, Expr, Index, Load, Loop, apply, as_size, cast
from opweld.ir.sizes import Shape, Size, Variable
from opweld.ops.routines import Argsort, Nonzero, Scan
from opweld.ops.segments import GroupBy
from opweld.schedule.machine import Machine


def routine_kernels(call: Call, machine: Machine) -> list[Kernel]:
    """The operands may be any buffers with the right elements in row-major order."""
    return _ROUTINES[type(call.node.op)](call, machine)


def _flat(buffer: Buffer, position: Size) -> Load:
    return Load(buffer, (position,))


def _loop(name: str, count: Size) -> tuple[Loop, Size]:
    variable = Variable(name, count)
    return Loop.over(variable), variable.size


def _put(target: Load, value: Expr) -> Store:
    return Store(target.buffer, target.index, cast(value, target.dtype))


def _in_order(loops: Sequence[Loop], *stores: Store, lanes: bool = False) -> Nest:
    return Nest(tuple(loops), stores, lanes, ordered=True)


def _fill(loops: Sequence[Loop], target: Load, value: Expr) -> Nest:
    return Nest(tuple(loops), (_put(target, value),), bool(loops))


def _kernel(call: Call, grid: Sequence[Loop], cycles: Size, *nests: Nest) -> Kernel:
    return Kernel(tuple(grid), (), nests, cycles, (call.node,))


def _temporary(shape: Shape, dtype: DType) -> Buffer:
    return Buffer("temporary", shape, dtype)


def _plus(a: Expr, b: Expr | int) -> Expr:
    return apply("add", a, Const(b, a.dtype) if isinstance(b, int) else cast(b, a.dtype))


def _scan(call: Call, machine: Machine) -> list[Kernel]:
    assert isinstance(call.node.op, Scan)
    (source,), (result,), kind = call.reads, call.writes, call.node.op.kind
    (outer, o), (along, k), (inner, i) = map(_loop, "oki", result.shape)
    # PyTorch's CPU scans accumulate in float64.
    wide = dtypes.FLOAT64 if result.dtype in dtypes.FLOATS else result.dtype
    running = Load(_temporary((outer.count, inner.count), wide), (o, i))
    term = cast(_flat(source, sizes.flatten((o, k, i), result.shape)), wide)
    total = apply(scalar.COMBINERS[kind], running, term)
    start = _fill([inner], running, Const(scalar.neutral(kind, wide), wide))
    stores = _put(running, total), _put(Load(result, (o, k, i)), total)
    scan = _in_order([along, inner], *stores, lanes=True)
    return [_kernel(call, [outer], sizes.product(result.shape), start, scan)]


def _nonzero(call: Call, machine: Machine) -> list[Kernel]:
    (mask,), (result,) = call.reads, call.writes
    count, length = result.shape[0], call.node.inputs[0].shape[0]
    (every, e), (found, f) = _loop("e", length), _loop("f", count)
    # Each position is written to the next free place, which moves on only if the mask holds.
    places, cursor = _temporary((count + 1,), INT64), Load(_temporary((), INT64), ())
    stores = (
        _put(Load(places, (as_size(cursor),)), Index(e)),
        _put(cursor, _plus(cursor, _flat(mask, e))),
    )
    copy = _fill([found], Load(result, (f,)), Load(places, (f,)))
    return [
        _kernel(
            call, [], length, _fill([], cursor, Const(0, INT64)), _in_order([every], *stores), copy
        )
    ]


def _group_by(call: Call, machine: Machine) -> list[Kernel]:
    """Each part of the keys is counted and placed by one thread. The result is the same for any."""
    (keys,), (order, offsets) = call.reads, call.writes
    edges, count = order.shape[0], offsets.shape[0] - 1
    parts = max(
        1, min(machine.cores, 8, sizes.estimate(edges) // max(1, 2 * sizes.estimate(count)))
    )
    (each_part, p), (each_key, k) = _loop("p", parts), _loop("k", count)
    share = sizes.ceil_divide(edges, parts)
    own = Loop(Variable("e", edges), p * share, sizes.minimum(share, edges - p * share))
    cursors, total = _temporary((parts, count + 16), INT32), Load(offsets, (count,))
    cursor = Load(cursors, (p, as_size(_flat(keys, own.variable.size))))
    advance = _put(cursor, _plus(cursor, 1))

    starts, running = [_put(Load(offsets, (k,)), total)], total
    for part in range(parts):
        starts.append(_put(Load(cursors, (part, k)), running))
        running = _plus(running, Load(cursors, (part, k)))  # type: ignore[assignment]
    clear, zero = Load(cursors, (p, k)), Const(0, INT32)
    place = _put(Load(order, (as_size(cursor),)), Index(own.variable.size))
    return [
        _kernel(
            call, [each_part], 2 * edges, _fill([each_key], clear, zero), _in_order([own], advance)
        ),
        _kernel(
            call,
            [],
            count,
            _fill([], total, zero),
            _in_order([each_key], *starts, _put(total, running)),
        ),
        _kernel(call, [each_part], 4 * edges, _in_order([own], place, advance)),
    ]


def _argsort(call: Call, machine: Machine) -> list[Kernel]:
    """A radix sort between two copies of each row, over as many digits as its keys' range has."""
    assert isinstance(call.node.op, Argsort)
    (source,), (result,) = call.reads, call.writes
    rows, length = result.shape
    (each_row, r), (each, e) = _loop("r", rows), _loop("e", length)
    key = _as_ordered_integer(_flat(source, r * length + e))
    key = apply("invert", key) if call.node.op.descending else key
    dtype, bits = key.dtype, min(11, max(4, sizes.estimate(length).bit_length() - 2))
    keys, spots = (_temporary((rows, 2, length), x) for x in (dtype, INT64))
    ends, cursors = _temporary((rows, 2), dtype), _temporary((rows, 2**bits + 1), INT64)
    least, span = Load(ends, (r, 0)), Load(ends, (r, 1))

    first = Load(keys, (r, 0, e))
    low, high = (scalar.fold(kind, [each], first, True) for kind in ("min", "max"))
    prepare = (
        _fill([each], first, key),
        _fill([each], Load(spots, (r, 0, e)), Index(e)),
        Nest((), (_put(least, low), _put(span, apply("subtract", high, low))), False),
    )

    shifts = (Const(shift, dtype) for shift in range(0, 8 * dtype.itemsize, bits))
    needed = (apply("not_equal", apply("shift_right", span, x), Const(0, dtype)) for x in shifts)
    passes = sum(as_size(cast(test, INT64)) for test in needed)
    (each_pass, p), (each_digit, d) = _loop("p", 64), _loop("d", 2**bits)
    shifted = apply("subtract", Load(keys, (r, p % 2, e)), least)
    shifted = apply("shift_right", shifted, cast(Index(p * bits), dtype))
    cursor = Load(cursors, (r, as_size(apply("bitwise_and", shifted, Const(2**bits - 1, dtype)))))
    advance, total, slot = (
        _put(cursor, _plus(cursor, 1)),
        Load(cursors, (r, 2**bits)),
        Load(cursors, (r, d)),
    )
    moves = (
        _put(Load(x, (r, 1 - p % 2, as_size(cursor))), Load(x, (r, p % 2, e)))
        for x in (keys, spots)
    )
    one_pass = (
        _fill([each_digit], slot, Const(0, INT64)),
        _fill([], total, Const(0, INT64)),
        _in_order([each], advance),
        _in_order([each_digit], _put(slot, total), _put(total, _plus(total, slot))),
        _in_order([each], *moves, advance),
    )
    finish = _fill([each], Load(result, (r, e)), Load(spots, (r, passes % 2, e)))
    tiles = (Loop(each_pass.variable, 0, passes),)
    return [
        _kernel(call, [each_row], rows * length, *prepare),
        Kernel((each_row,), tiles, one_pass, 20 * rows * length, (call.node,)),
        _kernel(call, [each_row], rows * length, finish),
    ]


def _as_ordered_integer(x: Expr) -> Expr:
    """A signed integer that sorts as `x` does, with NaN last and the two zeros equal."""
    dtype = INT64 if x.dtype.itemsize == 8 or x.dtype == dtypes.UINT32 else INT32
    if x.dtype not in dtypes.FLOATS:
        return cast(x, dtype)
    largest, bits = Const(dtypes.limits(dtype)[1], dtype), Apply("bitcast", (x,), dtype)
    size = apply("bitwise_and", bits, largest)
    signed = apply("where", apply("less", bits, Const(0, dtype)), apply("negative", size), size)
    return apply("where", apply("equal", x, x), signed, largest)


_ROUTINES: dict[type, Callable[[Call, Machine], list[Kernel]]] = {
    Scan: _scan,
    Nonzero: _nonzero,
    GroupBy: _group_by,
    Argsort: _argsort,
}
