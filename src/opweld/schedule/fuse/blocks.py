"""The tiles that a GPU may take. Each is one block, which a program holds in its registers."""

from opweld.ir import sizes
from opweld.schedule.fuse.rows import Cut
from opweld.schedule.stages import Stage

# The most points in a block. A product takes more rows for each fetch of its weight. The segments
# of a block belong to one warp, since several would meet at a barrier in every step.
MOST_POINTS, MOST_PRODUCT_POINTS, MOST_RAGGED_POINTS = 2048, 4096, 512


def block_points(stage: Stage) -> int:
    """The points in its largest value, for all rows. A product never holds all of its terms."""
    points = sizes.estimate(stage.points)
    if not stage.is_matmul:
        return points
    terms = max(1, sizes.estimate(sizes.product(x.count for x in stage.folds[-1].loops)))
    columns = max(1, stage.loops[-1].estimate()) if stage.loops else 1
    return points // min(terms, columns)


def block_heights(cut: Cut, least: int) -> list[int]:
    """Powers of two from `least`, which fit the registers and are no higher than needed."""
    width = sizes.power_of_two(round(cut.demand.block / max(1, sizes.estimate(cut.extent))))
    room = MOST_PRODUCT_POINTS if cut.matmul_rows else MOST_POINTS
    most = (MOST_RAGGED_POINTS if cut.is_ragged else room) // width
    if isinstance(rows := cut.extent if cut.chunk is None else cut.chunk, int):
        most = min(most, sizes.power_of_two(rows))
    return [1 << n for n in range(least.bit_length() - 1, max(most, least).bit_length())]
