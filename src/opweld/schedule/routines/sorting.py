"""A stable sort of each row: by counting smaller keys if they are few, and else by radix.

Where only the first places are wanted, the keys that cannot reach them are dropped beforehand.
"""

import dataclasses

from opweld.ir import dtypes, scalar, sizes
from opweld.ir.dtypes import INT32, INT64
from opweld.ir.loops import Call, Kernel, Nest
from opweld.ir.scalar import Apply, Const, Expr, Index, Load, Loop, apply, as_size, cast
from opweld.ir.sizes import Size, Variable
from opweld.ops.primitives.routines import Argsort
from opweld.schedule.machine import Machine
from opweld.schedule.routines.parts import (
    RowByRow,
    counter,
    fill,
    flat,
    in_order,
    loop,
    plus,
    put,
    temporary,
)

# Up to this many keys are sorted by comparing each with all.
FEW = 96


def sort_kernels(call: Call, machine: Machine) -> list[Kernel]:
    return [_Sort(call, machine).kernel()]


class _Sort:
    """The keys and their positions move between two sides. A round is one pass of the radix sort.

    A nest that does not belong in a round has a loop of no points there.
    """

    def __init__(self, call: Call, machine: Machine) -> None:
        op, (source,) = call.node.op, call.reads
        assert isinstance(op, Argsort)
        rows, self.length = call.node.inputs[0].shape
        self.call, self.kept = call, call.node.outputs[0].shape[1]
        self.is_short = sizes.known_at_most(self.length, FEW)
        self.selects = not self.is_short and 0 < 8 * (op.keep or 0) <= sizes.estimate(self.length)
        likely = 8 * (op.keep or 0) if self.selects else sizes.estimate(self.length)
        self.bits = min(11, max(4, likely.bit_length() - 2))
        self.dtype = INT64 if source.dtype.itemsize == 8 or source.dtype == dtypes.UINT32 else INT32
        self.rounds = 1 if self.is_short else -(-8 * self.dtype.itemsize // self.bits)
        self.rows = RowByRow(rows, self.rounds, 30 * self.length, machine)
        self.in_first = 1 - sizes.minimum(self.rows.round, 1)

        self.element = Variable("e", self.length)
        self.keys, self.spots = (temporary((2, self.length), x) for x in (self.dtype, INT64))
        given = flat(source, self.rows.row * self.length + self.element.size)
        key = _as_ordered_integer(given, self.dtype)
        self.key = apply("invert", key) if op.descending else key

    def kernel(self) -> Kernel:
        e, count = self.element.size, self.length
        every = self._each(self.length * self.in_first)
        nests = [fill([every], Load(self.keys, (0, e)), self.key)]
        if self.selects:
            survivors = counter(INT64)
            nests, count = nests + self._select(survivors), as_size(survivors)
        else:
            nests.append(fill([every], Load(self.spots, (0, e)), Index(e)))

        side: Size = 1
        if self.is_short:
            nests += self._rank(count)
        else:
            is_few, passes = _holds("less_equal", Index(count), Const(FEW, INT64)), counter(INT64)
            nests += self._rank(count * is_few * self.in_first)
            nests += self._radix(count * (1 - is_few), passes)
            side = as_size(passes) % 2 + is_few

        in_last = sizes.maximum(self.rows.round - self.rounds + 2, 0)
        result = flat(self.call.writes[0], self.rows.row * self.kept + e)
        nests.append(fill([self._each(self.kept * in_last)], result, Load(self.spots, (side, e))))
        return self.rows.kernel(self.call, nests)

    def _each(self, count: Size) -> Loop:
        return Loop(self.element, 0, count)

    def _select(self, survivors: Load) -> list[Nest]:
        """With one group for each wanted place, no wanted key is above every group's least."""
        e, key = self.element.size, Load(self.keys, (0, self.element.size))
        (groups, g), share = loop("g", self.kept), self.length // sizes.maximum(self.kept, 1)
        least = scalar.fold("min", [Loop(self.element, g * share, share)], key, True)
        groups = dataclasses.replace(groups, count=self.kept * self.in_first)
        limit, place = counter(self.dtype), (0, as_size(survivors))
        start = put(limit, scalar.fold("max", [groups], least)), put(survivors, Const(0, INT64))
        return [
            Nest((_once(self.in_first),), start, False),
            in_order(
                [self._each(self.length * self.in_first)],
                put(Load(self.keys, place), key),
                put(Load(self.spots, place), Index(e)),
                put(survivors, plus(survivors, apply("less_equal", key, limit))),
            ),
        ]

    def _rank(self, count: Size) -> list[Nest]:
        e, other = self.element.size, Variable("other", self.length)
        ours, theirs = (Load(self.keys, (0, at)) for at in (e, other.size))
        is_earlier = apply("less", *(cast(Index(at), INT32) for at in (other.size, e)))
        wins_tie = apply("bitwise_and", apply("equal", theirs, ours), is_earlier)
        precedes = cast(apply("bitwise_or", apply("less", theirs, ours), wins_tie), self.dtype)
        rank = Load(self.keys, (1, e))
        move = put(Load(self.spots, (1, as_size(rank))), Load(self.spots, (0, e)))
        return [
            fill([self._each(count)], rank, scalar.fold("sum", [Loop(other, 0, count)], precedes)),
            in_order([self._each(count)], move),
        ]

    def _radix(self, count: Size, passes: Load) -> list[Nest]:
        """Takes as many passes as the range of the keys has digits."""
        e, now, dtype, bits = self.element.size, self.rows.round, self.dtype, self.bits
        given = [self._each(count * self.in_first)], Load(self.keys, (0, e))
        low, high = (scalar.fold(kind, *given, True) for kind in ("min", "max"))
        span, least = apply("subtract", high, low), counter(dtype)
        rests = (apply("shift_right", span, Const(at * bits, dtype)) for at in range(self.rounds))
        digits = sum(_holds("not_equal", rest, Const(0, dtype)) for rest in rests)
        start = put(least, low), put(passes, Index(digits * sizes.minimum(count, 1)))

        is_needed = _holds("less", Index(now), passes)
        each, (values, d) = self._each(count * is_needed), loop("d", 2**bits)
        values = dataclasses.replace(values, count=2**bits * is_needed)
        shifted = apply("subtract", Load(self.keys, (now % 2, e)), least)
        shifted = apply("shift_right", shifted, cast(Index(now * bits), dtype))
        cursors, total = temporary((2**bits,), INT64), counter(INT64)
        cursor = flat(cursors, as_size(apply("bitwise_and", shifted, Const(2**bits - 1, dtype))))
        advance, slot = put(cursor, plus(cursor, 1)), flat(cursors, d)
        moves = (
            put(Load(x, (1 - now % 2, as_size(cursor))), Load(x, (now % 2, e)))
            for x in (self.keys, self.spots)
        )
        return [
            Nest((_once(self.in_first),), start, False),
            fill([values], slot, Const(0, INT64)),
            fill([], total, Const(0, INT64)),
            in_order([each], advance),
            in_order([values], put(slot, total), put(total, plus(total, slot))),
            in_order([each], *moves, advance),
        ]


def _once(condition: Size) -> Loop:
    return Loop(Variable("once", 1), 0, condition)


def _holds(comparison: str, a: Expr, b: Expr) -> Size:
    return as_size(cast(apply(comparison, a, b), INT64))


def _as_ordered_integer(x: Expr, dtype: dtypes.DType) -> Expr:
    """A signed integer that sorts as `x` does, with NaN last and the two zeros equal."""
    if x.dtype not in dtypes.FLOATS:
        return cast(x, dtype)
    largest, bits = Const(dtypes.limits(dtype)[1], dtype), Apply("bitcast", (x,), dtype)
    size = apply("bitwise_and", bits, largest)
    signed = apply("where", apply("less", bits, Const(0, dtype)), apply("negative", size), size)
    return apply("where", apply("equal", x, x), signed, largest)
