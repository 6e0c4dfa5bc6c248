"""Steps through a loop several points at a time: whole vectors first, then a masked tail."""

from collections.abc import Callable, Sequence

from opweld.backends.cpu.expressions import Evaluator
from opweld.backends.cpu.writer import Register, Scope
from opweld.ir import sizes
from opweld.ir.scalar import Loop
from opweld.ir.sizes import Size

# Takes the scope, the loop variable's value in each copy of the body, and the carried values.
Visit = Callable[[Scope, list[Size], list[Register]], list[Register]]


def step_through(
    evaluator: Evaluator,
    scope: Scope,
    loop: Loop,
    visit: Visit,
    carried: Sequence[Register] = (),
    *,
    lanes: int = 1,
    copies: int = 1,
) -> list[Register]:
    """Visits the loop's points in order, `copies` vectors of `lanes` at a time."""
    count, state = loop.count, list(carried)

    def repeat(times: Size, start: Size, step: int, points: Callable[[Size], list[Size]]) -> None:
        nonlocal state

        def body(inner: Scope, counter: Register, current: list[Register]) -> list[Register]:
            return visit(inner, points(start + step * evaluator.counter(counter, times)), current)

        if times == 1:
            state = visit(scope, points(start), state)
        elif times != 0:
            state = evaluator.f.loop(scope, evaluator.index(times), body, state)

    def vectors(first: Size, length: int) -> list[Size]:
        starts = range(0, length, lanes)
        return [first + at + evaluator.lane(lanes, min(lanes, length - at)) for at in starts]

    def masked(first: Size) -> list[Size]:
        return [first + evaluator.lane(lanes, loop.start + count - first)]

    if not isinstance(count, int) and (lanes > 1 or copies > 1):
        copies = 1 if sizes.known_at_most(count, lanes * copies - 1) else copies
        if sizes.known_at_most(count, lanes) and lanes > 1:
            repeat(sizes.minimum(count, 1), loop.start, lanes, masked)
            return state
    step = lanes * copies
    if isinstance(count, int) and lanes == 1 and count > step and 0 < count % step < step / 2:
        # Few points would wait for each other's results. They share out the last whole step.
        half, odd = divmod(step + count % step, 2)
        if not odd:
            repeat(count // step - 1, loop.start, step, lambda first: vectors(first, step))
            repeat(2, loop.start + count - 2 * half, half, lambda first: vectors(first, half))
            return state
    repeat(count // step, loop.start, step, lambda first: vectors(first, step))
    rest, start = count % step, loop.start + count // step * step
    if isinstance(rest, int):
        repeat(min(rest, 1), start, 0, lambda first: vectors(first, rest))
    else:
        repeat(sizes.ceil_divide(rest, lanes), start, lanes, masked)
    return state


def fitting_lanes(count: Size, lanes: int) -> int:
    """The narrowest vector, up to `lanes`, that holds `count` points."""
    while lanes > 1 and sizes.known_at_most(count, lanes // 2):
        lanes //= 2
    return lanes


def is_regular(count: Size) -> bool:
    """Whether several copies of a body need no loop for a tail whose length is unknown."""
    return isinstance(count, int) or sizes.exact_quotient(count, 64) is not None
