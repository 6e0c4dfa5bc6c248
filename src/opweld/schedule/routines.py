"""Scans and sorts, as kernels whose nests run in order."""

from collections.abc import Callable, Sequence

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import INT32, INT64, DType
from opweld.ir.loops import Call, Kernel, Nest, Store
from opweld.ir.scalar import Buffer, Const, Expr, Index, Load, Loop, apply, as_size, cast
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
    """A merge sort from the bottom up, between two copies of each row's keys and positions."""
    assert isinstance(call.node.op, Argsort)
    (source,), (result,) = call.reads, call.writes
    rows, length = result.shape
    (each_row, r), (each, e) = _loop("r", rows), _loop("e", length)
    keys, spots = (_temporary((rows, 2, length), dtype) for dtype in (source.dtype, INT64))
    taken = Load(_temporary((rows, 8), INT64), (r, 0))

    passes: Size = max(length - 1, 0).bit_length() if isinstance(length, int) else 0
    if not isinstance(length, int):
        longer = (apply("less", Const(1 << bit, INT64), Index(length)) for bit in range(40))
        passes = sum(as_size(cast(test, INT64)) for test in longer)
    level = Loop(Variable("level", 64), 0, passes)
    width = as_size(apply("shift_left", Const(1, INT64), Index(level.variable.size)))
    pair = Loop(Variable("pair", length), 0, sizes.ceil_divide(length, 2 * width))
    first = pair.variable.size * 2 * width
    step = Loop(Variable("step", length), 0, sizes.minimum(2 * width, length - first))
    middle, old, done = first + width, level.variable.size % 2, step.variable.size

    from_left = apply("where", apply("equal", Index(done), Const(0, INT64)), Const(0, INT64), taken)
    left, right = first + as_size(from_left), middle + done - as_size(from_left)
    a, b = (Load(keys, (r, old, sizes.minimum(at, length - 1))) for at in (left, right))
    low, high = (a, b) if call.node.op.descending else (b, a)
    is_number = apply("bitwise_and", apply("equal", low, low), apply("not_equal", high, high))
    right_wins = apply("bitwise_or", apply("less", low, high), is_number)
    left_done = apply("equal", from_left, Index(width))
    right_left = apply("less", Index(right), Index(first + step.count))
    go_right = apply("bitwise_and", right_left, apply("bitwise_or", left_done, right_wins))
    chosen = as_size(apply("where", go_right, Index(right), Index(left)))
    moves = [
        _put(Load(x, (r, 1 - old, first + done)), Load(x, (r, old, chosen))) for x in (keys, spots)
    ]
    moves.append(_put(taken, _plus(from_left, apply("invert", go_right))))
    nests = (
        _fill([each], Load(keys, (r, 0, e)), _flat(source, r * length + e)),
        _fill([each], Load(spots, (r, 0, e)), Index(e)),
        _in_order([level, pair, step], *moves),
        _fill([each], Load(result, (r, e)), Load(spots, (r, passes % 2, e))),
    )
    return [_kernel(call, [each_row], 100 * rows * length, *nests)]


_ROUTINES: dict[type, Callable[[Call, Machine], list[Kernel]]] = {
    Scan: _scan,
    Nonzero: _nonzero,
    GroupBy: _group_by,
    Argsort: _argsort,
}
