"""While a product runs, fetches the long rows that the nests after it would wait for.

Such rows, as an image's or a head's are, may leave the cache no room for a second tile. So each is
asked for as late as can be: by the last product before its first use, in this tile or the one before.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.loops import Nest
from opweld.ir.scalar import Buffer, Load
from opweld.ir.sizes import Size
from opweld.schedule.cost import LINE_BYTES
from opweld.schedule.machine import Machine
from opweld.schedule.tile.overlapping import MOST_LINES, product_cycles
from opweld.schedule.tile.tiling import Tiling

# A product asks for up to this many times what memory gives in its time. The wait would come anyway.
_OVERDRAW = 3


def fetch_long_rows(
    nests: Sequence[Nest], streams: Mapping[Buffer, Size], tiling: Tiling, machine: Machine
) -> list[Nest]:
    """`streams` has the length of each one's rows."""
    result, times = list(nests), [product_cycles(nest, machine) for nest in nests]
    if machine.is_gpu or tiling.strip or not any(times):
        return result
    room = [min(machine.level2_bytes / 2, _OVERDRAW * x * machine.bandwidths[-1]) for x in times]
    for at, buffer in _first_uses(nests, times):
        width, size = streams.get(buffer, 0), buffer.dtype.itemsize
        if sizes.estimate(width) * size <= MOST_LINES * LINE_BYTES:
            continue
        count = max(1, tiling.rows.estimate()) * sizes.estimate(width)
        # A position below zero is in the tile before.
        hosts = (x for x in range(at - 1, at - 1 - len(nests), -1) if count * size <= room[x])
        if (host := next(hosts, None)) is not None:
            room[host] -= count * size
            row = tiling.base + tiling.rows.start + (tiling.rows.count if host < 0 else 0)
            ranges = *result[host].ranges, (Load(buffer, (row * width,)), count)
            result[host] = dataclasses.replace(result[host], ranges=ranges)
    return result


def _first_uses(nests: Sequence[Nest], times: Sequence[float]) -> Iterator[tuple[int, Buffer]]:
    """A product's own results are left out. Each register tile asks for its part of those."""
    seen: set[Buffer] = set()
    for at, nest in enumerate(nests):
        reads, writes = [x.buffer for x in nest.loads], [x.buffer for x in nest.stores]
        wanted = dict.fromkeys(reads if times[at] else reads + writes)
        yield from ((at, buffer) for buffer in wanted if buffer not in seen)
        seen.update(reads, writes)
