"""Keeps groups in an order in which they could run, while they merge.

Each has a rank above those of its parents. So a way between two groups is looked for only among
the ranks between theirs, and from the end at which there is less to look at.
"""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections.abc import Collection
from typing import Any

# The room between two ranks, which moves use up by halves.
_SPACING = 1 << 256


class Ranked:
    def __init__(self) -> None:
        self.parents: dict[Any, None] = {}
        self.children: dict[Any, None] = {}
        self.rank = 0


class Ordering:
    """`members` is the caller's own collection of all that are left."""

    def __init__(self, members: Collection[Any]) -> None:
        self._members = members

    def renumber(self) -> None:
        graph = graphlib.TopologicalSorter({x: x.parents for x in self._members})
        graph.prepare()
        # Members keep their order where they can, since neighbours in it are likely to merge.
        ready: list[tuple[int, int, Any]] = []
        turns, ranks = itertools.count(), itertools.count(0, _SPACING)
        while graph.is_active():
            for member in graph.get_ready():
                heapq.heappush(ready, (member.rank, next(turns), member))
            member = heapq.heappop(ready)[2]
            member.rank = next(ranks)
            graph.done(member)

    def follows(self, late: Ranked, early: Ranked) -> bool:
        return early in late.parents or early.rank < late.rank and _search(early, late) is None

    def has_between(self, a: Ranked, b: Ranked) -> bool:
        """Whether a third member must run after one of the two and before the other."""
        return _search(*sorted((a, b), key=_rank)) is None

    def link(self, parent: Ranked, child: Ranked) -> None:
        """`parent` must not follow `child`."""
        found = _search(child, parent) if parent.rank >= child.rank else None
        parent.children[child] = child.parents[parent] = None
        if found:
            is_forward, moved = found
            moving, fixed = (child, parent) if is_forward else (parent, child)
            self._move({moving: None, **moved}, fixed, is_forward)

    def merge(self, kept: Ranked, gone: Ranked) -> None:
        """`gone` must have left the members, and nothing may stand between the two."""
        early, late = sorted((kept, gone), key=_rank)
        found = _search(early, late)
        assert found
        is_forward, moved = found
        for parent in gone.parents:
            del parent.children[gone]
            parent.children[kept] = kept.parents[parent] = None
        for child in gone.children:
            del child.parents[gone]
            child.parents[kept] = kept.children[child] = None
        kept.parents.pop(kept, None)
        kept.children.pop(kept, None)
        kept.rank = late.rank if is_forward else early.rank
        if moved:
            self._move(moved, kept, is_forward)

    def _move(self, moved: Collection[Ranked], fixed: Ranked, is_forward: bool) -> None:
        """Puts some members just after `fixed`, or just before it, in their own order."""
        beyond = (y for x in moved for y in (x.children if is_forward else x.parents))
        gaps = (abs(x.rank - fixed.rank) for x in beyond if x not in moved and x is not fixed)
        step = min(gaps, default=_SPACING) // (len(moved) + 1) * (1 if is_forward else -1)
        for number, member in enumerate(sorted(moved, key=_rank, reverse=not is_forward), 1):
            member.rank = fixed.rank + number * step
        if not step:
            self.renumber()


def _rank(member: Ranked) -> int:
    return member.rank


def _search(early: Ranked, late: Ranked) -> tuple[bool, dict[Ranked, None]] | None:
    """None if a way leads through a third member from `early` to `late`.

    Otherwise all that follows `early` up to `late`, with True, or the like backwards, with False.
    """
    reached: tuple[dict[Ranked, None], ...] = {}, {}
    pending, effort = ([early], [late]), [0, 0]
    while pending[0] and pending[1]:
        costs = effort[0] + len(pending[0][-1].children), effort[1] + len(pending[1][-1].parents)
        side = int(costs[1] < costs[0])
        member, effort[side] = pending[side].pop(), costs[side]
        for other in member.parents if side else member.children:
            is_within = early.rank <= other.rank <= late.rank and other not in (early, late)
            if is_within and other not in reached[side]:
                if other in reached[1 - side] or (
                    early in other.parents if side else late in other.children
                ):
                    return None
                reached[side][other] = None
                pending[side].append(other)
    return (True, reached[0]) if not pending[0] else (False, reached[1])
