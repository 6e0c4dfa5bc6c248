"""The tiles that a GPU may take. Each is one block, which a program holds in its registers."""

from opweld.ir import sizes
from opweld.schedule.fuse.rows import Cut

# The most points in a block. The segments of a block belong to one warp, since several would meet
# at a barrier in every step.
MOST_POINTS, MOST_RAGGED_POINTS = 2048, 512
# Rows that would fill the lanes may make a block so many times larger than that.
OVERFILL = 4


def block_heights(cut: Cut, least: int) -> list[int]:
    """Powers of two from `least`, which fit the registers and are no higher than needed."""
    width = sizes.power_of_two(round(cut.demand.block / max(1, sizes.estimate(cut.extent))))
    most = (MOST_RAGGED_POINTS if cut.is_ragged else MOST_POINTS) // width
    least = min(least, OVERFILL * max(most, 1))
    if isinstance(rows := cut.extent if cut.chunk is None else cut.chunk, int):
        most = min(most, sizes.power_of_two(rows))
    return [1 << n for n in range(least.bit_length() - 1, max(most, least).bit_length())]
