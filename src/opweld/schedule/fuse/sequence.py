"""Puts the finished groups in the order in which they will run."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping

from opweld.ir.scalar import Buffer
from opweld.schedule.fuse.groups import Group
from opweld.schedule.stages import Unit


def in_sequence(
    groups: Collection[Group], position: Mapping[Unit, int], inputs: set[Buffer]
) -> list[Group]:
    """An order that frees memory early, and otherwise follows the units' positions."""
    last = {g: max(map(position.__getitem__, g.units)) for g in groups}
    reads = {g: {b for unit in g.units for b in unit.reads} for g in groups}
    writes = {g: {b for unit in g.units for b in unit.writes} for g in groups}
    users: dict[Buffer, set[Group]] = defaultdict(set)
    for group in groups:
        for buffer in reads[group] - inputs:
            users[buffer].add(group)
    # The bytes that each group would add to those alive, if it ran next.
    growth = {g: sum(b.likely_bytes for b in writes[g] - inputs if users[b] != {g}) for g in groups}
    waiting = {group: len(group.parents) for group in groups}
    ready: list[tuple[bool, int]] = []
    by_last = {at: group for group, at in last.items()}
    order: dict[Group, None] = {}

    def offer(group: Group) -> None:
        if not waiting[group]:
            heapq.heappush(ready, (growth[group] > 0, last[group]))

    def note_last_user(buffer: Buffer) -> None:
        if len(users[buffer]) == 1 and buffer not in writes[user := next(iter(users[buffer]))]:
            growth[user] -= buffer.likely_bytes
            offer(user)

    for buffer in list(users):
        note_last_user(buffer)
    for group in groups:
        offer(group)
    while ready:
        if (group := by_last[heapq.heappop(ready)[1]]) in order:
            continue
        order[group] = None
        for child in group.children:
            waiting[child] -= 1
            offer(child)
        for buffer in reads[group] - inputs:
            users[buffer].discard(group)
            note_last_user(buffer)
    return list(order)
