"""A loop along sequences as one kernel: a task is some rows, and its tiles are the steps."""

import dataclasses
from collections.abc import Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.loops import Call, Kernel, Nest, Program, Store
from opweld.ir.scalar import Buffer, Expr, Load, Rewriter
from opweld.ir.sizes import Atom, Size
from opweld.ops.control.steps import FEWEST_ROWS, Steps
from opweld.schedule.machine import THREADS, Machine
from opweld.schedule.routines.parts import fill, flat, kernel, loop

# More rows no longer fit the cache.
_MOST_ROWS = 48
# For a buffer of the step, the buffer that holds it and its offset there.
Places = Mapping[Buffer, tuple[Buffer, Size]]


def loop_kernels(call: Call, step: Program, machine: Machine) -> list[Kernel]:
    """`step` is one kernel of one task, after a setup that reads only what the steps share."""
    op = call.node.op
    assert isinstance(op, Steps)
    states = call.writes[: op.states]
    length, rows = op.types[0].shape[0] - 1, op.types[0].shape[1]
    height = 1 if machine.is_gpu else _height(rows, machine.cores)
    (blocks, block), (steps, time) = (
        loop("block", sizes.ceil_divide(rows, height)),
        loop("step", length),
    )
    is_even = sizes.exact_quotient(rows, height) is not None
    own_rows = height if is_even else sizes.minimum(height, rows - block * height)

    def at(element: Buffer, whole: Buffer, time: Size) -> tuple[Buffer, Size]:
        return whole, (time * rows + block * height) * sizes.product(element.shape[1:])

    places: dict[Buffer, tuple[Buffer, Size]] = {
        x: (y, 0) for x, y in zip(step.inputs, call.reads, strict=True)
    }
    times = [*[time] * op.states, *(start + pace * time for start, pace in op.walks)]
    walked = zip(step.inputs, (*states, *call.reads[op.states :]), times, strict=False)
    places |= {x: at(x, y, position) for x, y, position in walked}
    places |= {x: at(x, y, time + 1) for x, y in zip(step.outputs, call.writes, strict=True)}

    (body,) = step.steps
    assert isinstance(body, Kernel)
    most: dict[Atom, Size] = {op.rows: height}
    private = {
        x: dataclasses.replace(x, shape=tuple(sizes.substitute(n, most) for n in x.shape))
        for x in body.private
    }
    scratch = body.scratch and dataclasses.replace(
        body.scratch,
        shape=(sizes.minimum(THREADS, blocks.count), sizes.substitute(body.scratch.shape[1], most)),
    )
    looped = Kernel(
        (blocks,),
        (steps,),
        _moved(body.nests, places | {x: (y, 0) for x, y in private.items()}, {op.rows: own_rows}),
        sizes.substitute(body.cycles, {op.rows: rows}) * length,
        body.nodes,
        {private[x]: sizes.substitute(offset, most) for x, offset in body.private.items()},
        scratch,
        stack_bytes=body.stack_bytes,
    )
    setup = [
        dataclasses.replace(x, nests=_moved(x.nests, places, {}))
        for x in step.setup
        if isinstance(x, Kernel)
    ]
    return [*setup, _first_states(call, states), looped]


def _height(rows: Size, cores: int) -> int:
    """The rows of a task. Where they can, all cores get as many whole tasks."""
    most = min(max(-(-sizes.estimate(rows) // cores), FEWEST_ROWS), _MOST_ROWS)
    if not isinstance(rows, int):
        return most
    even = (n for n in range(most, max(most // 2, FEWEST_ROWS), -1) if rows % (n * cores) == 0)
    return max(1, min(next(even, most), rows))


def _first_states(call: Call, stacks: Sequence[Buffer]) -> Kernel:
    nests = []
    for first, states in zip(call.reads, stacks, strict=False):
        every, at = loop("i", sizes.product(states.shape[1:]))
        nests.append(fill([every], flat(states, at), flat(first, at)))
    return kernel(call, [], sum(nest.loops[0].count for nest in nests), *nests)


def _moved(nests: Sequence[Nest], places: Places, values: Mapping[Atom, Size]) -> tuple[Nest, ...]:
    def move(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.buffer not in places:
            return expr
        whole, offset = places[expr.buffer]
        return flat(whole, offset + expr.address)

    def moved(store: Store) -> Store:
        target = change.expr(store.target)
        assert isinstance(target, Load)
        return Store(target.buffer, target.index, change.expr(store.value), store.combine)

    change = Rewriter(values, move)
    return tuple(
        Nest(
            tuple(x.rebuild(change.size) for x in nest.loops),
            tuple(map(moved, nest.stores)),
            nest.lanes,
        )
        for nest in nests
    )
