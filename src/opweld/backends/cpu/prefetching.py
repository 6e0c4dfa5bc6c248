"""Prefetches gathered rows. They can be anywhere, so the hardware cannot foresee them."""

from collections.abc import Iterable

from opweld.backends.cpu.expressions import Evaluator
from opweld.backends.cpu.writer import Scope
from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Expr, Fold, Load, Loop, Rewriter, walk
from opweld.ir.sizes import Size, Variable

# How many rows ahead to fetch, and the most of each row.
LOOKAHEAD, LINE_BYTES, MOST_LINES = 12, 64, 8


def prefetch_rows(
    evaluator: Evaluator, scope: Scope, loop: Loop, point: Size, exprs: Iterable[Expr]
) -> None:
    """At `point` of `loop`, asks for the rows that `exprs` will gather some points later."""
    variable, environment = loop.variable, evaluator.environment
    ahead = sizes.minimum(point + LOOKAHEAD, variable.extent - 1)
    lines: dict[tuple[Buffer, Size], None] = {}
    for load in walk(exprs):
        if not isinstance(load, Load) or not load.children:
            continue
        # The index of a later row must be there to be read already.
        sources = [x for x in walk(load.children) if isinstance(x, Load | Fold)]
        is_ready = all(isinstance(x, Load) and x.buffer in environment.settled for x in sources)
        is_far = sizes.estimate(load.buffer.bytes) > environment.target.machine.level2_bytes // 2
        if not is_far or not is_ready:
            continue
        inner = {x for x in load.leaves - {variable} if isinstance(x, Variable)}
        inner -= evaluator.variables.keys()
        if not any(variable in x.leaves for x in sources) or any(inner & x.leaves for x in sources):
            continue
        steps = (sizes.stride(load.address, x) for x in inner)
        span = sum(
            sizes.estimate((s or 0) * (x.extent - 1)) for s, x in zip(steps, inner, strict=True)
        )
        first = Rewriter({**dict.fromkeys(inner, 0), variable: ahead}).size(load.address)
        step = LINE_BYTES // load.dtype.itemsize
        lines.update(
            ((load.buffer, first + at), None) for at in range(0, span + 1, step)[:MOST_LINES]
        )
    for buffer, address in lines:
        evaluator.prefetch(scope, buffer, address)
