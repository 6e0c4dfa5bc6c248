"""Reads a square of elements along its other side, and turns it in registers."""

from collections.abc import Sequence

from opweld.backends.cpu.expressions import Evaluator, lane_of
from opweld.ir import sizes
from opweld.ir.loops import Nest
from opweld.ir.scalar import Expr, Load, Loop, Rewriter
from opweld.ir.sizes import Variable


def transposed_loads(nest: Nest, loop: Loop, lanes: int) -> list[Load]:
    """The loads that are contiguous along `loop`, and would be gathers along the nest's lanes."""
    if lanes < 4 or loop.estimate() < min(4, lanes // 2) or len(nest.exprs) > 24:
        return []
    lane = nest.loops[-1].variable
    return [
        load
        for load in nest.exprs
        if isinstance(load, Load)
        and _is_contiguous(load, loop)
        and (step := sizes.stride(load.address, lane)) not in (0, 1)
        and (step is not None or not load.children)
    ]


def _is_contiguous(load: Load, loop: Loop) -> bool:
    """An address may divide the loop's variable, and still not jump within the loop's own range."""
    if sizes.stride(load.address, loop.variable) in (1, -1):
        return True
    if not isinstance(loop.count, int):
        return False
    within = Variable("within", loop.count)
    address = Rewriter({loop.variable: loop.start + within.size}).size(load.address)
    return sizes.stride(address, within) == 1


def load_transposed(evaluator: Evaluator, columns: Sequence[Expr]) -> None:
    """Gives values to `columns`: vector loads whose addresses go up or down by one from each to the next."""
    f, first, last = evaluator.f, columns[0], columns[-1]
    assert isinstance(first, Load) and isinstance(last, Load)
    if first.address - last.address == len(columns) - 1:
        first, columns = last, columns[::-1]
    lane = lane_of(first.leaves)
    if lane is None or lane in evaluator.masks or 4 * len(columns) < sizes.estimate(lane.extent):
        return
    width = sizes.estimate(lane.extent)
    along = evaluator.lane(width, len(columns))
    starts = (sizes.substitute(first.address, {lane: row}) for row in range(width))
    rows = [evaluator.value(Load(first.buffer, (start + along,))) for start in starts]
    # Each round swaps one bit of the row's number with the same bit of the lane's.
    bit = 1
    while bit < width:
        low = [at - bit + width if at & bit else at for at in range(width)]
        high = [at + width if at & bit else at + bit for at in range(width)]
        rows = [
            f.shuffle(high if r & bit else low, rows[r & ~bit], rows[r | bit]) for r in range(width)
        ]
        bit *= 2
    evaluator.values.update(zip(columns, rows, strict=False))
