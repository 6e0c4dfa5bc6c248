"""Chooses how many warps run a program.

Few warps are quickest: they meet less often in a reduction, and fewer of them repeat what is
computed once for a row. More are needed where registers or programs would run short.
"""

import re

from opweld.backends.gpu.writer import Function
from opweld.ir import sizes
from opweld.ir.sizes import Size

MOST_WARPS = 16
# The most and the fewest elements of the largest block that a warp takes.
_MOST_ELEMENTS, _FEWEST_ELEMENTS = 1024, 256
# The registers of a warp hold so many floats, beside its addresses and masks.
_LIVE_FLOATS = 2560
# So many warps keep a large card busy.
_BUSY_WARPS = 1600


def warps_for(f: Function, tasks: Size) -> int:
    to_fill = min(f.largest // _FEWEST_ELEMENTS, -(-_BUSY_WARPS // max(1, sizes.estimate(tasks))))
    wanted = max(1, f.largest // _MOST_ELEMENTS, -(-_most_live(f) // _LIVE_FLOATS), to_fill)
    return min(sizes.power_of_two(wanted), MOST_WARPS)


def _most_live(f: Function) -> int:
    """The most floats that are still to be read at a load, a store or a reduction.

    Between those, a thread can take its elements one after another.
    """
    live: set[str] = set()
    total = most = 0
    for line in reversed(f.root.lines):
        target, _, code = line.strip().rpartition(" = ")
        if target in live:
            live.remove(target)
            total -= f.floats[target]
        for name in (set(re.findall(r"v\d+", code)) & f.floats.keys()) - live:
            live.add(name)
            total += f.floats[name]
        if re.search(r"reduce|tl\.load|tl\.store", code):
            most = max(most, total)
    return most
