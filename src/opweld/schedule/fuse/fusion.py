"""Groups stages into kernels.

Every stage starts as a group with all its cuts. Two groups merge when no third must run between
them and they agree on a cut (legality, in `rows`), and that cut leaves enough tasks (profit).
"""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from opweld.ir import sizes
from opweld.ir.scalar import Buffer
from opweld.schedule.fuse.dependencies import Dependency, dependencies
from opweld.schedule.fuse.rows import Cut, combine, cuts_of, whole
from opweld.schedule.lower.sum_order import LANE_RUN
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Stage, Unit, estimated_bytes

# Reading a smaller buffer twice costs too little to merge its readers for it, in bytes.
SHARED_BYTES = 16_384


@dataclass(eq=False)
class Group:
    units: list[Unit]
    cuts: list[Cut]
    cycles: sizes.Size
    bit: int
    parents: set[Group] = field(default_factory=set)
    ancestors: int = 0

    @property
    def stages(self) -> list[Stage]:
        return [unit for unit in self.units if isinstance(unit, Stage)]

    def follows(self, other: Group) -> bool:
        return bool(self.ancestors & other.bit)


class Fusion:
    def __init__(self, units: Sequence[Unit], inputs: set[Buffer], machine: Machine) -> None:
        self.inputs, self.machine = inputs, machine
        self.refusals: list[str] = []
        self.group_of: dict[Unit, Group] = {}
        for number, unit in enumerate(units):
            cuts = cuts_of(unit, machine) if isinstance(unit, Stage) else []
            cycles = unit.cycles if isinstance(unit, Stage) else 0
            self.group_of[unit] = Group([unit], cuts, cycles, 1 << number)
        self.reset(units)

    def reset(self, units: Sequence[Unit]) -> None:
        """Takes `units` as all that is left, and works out their dependencies again."""
        self.units = list(units)
        self.position = {unit: number for number, unit in enumerate(units)}
        self.groups = dict.fromkeys(self.group_of[unit] for unit in units)
        for group in self.groups:
            group.units = [unit for unit in group.units if unit in self.position]
            group.cycles = sum(stage.cycles for stage in group.stages)
            group.parents, group.ancestors = set(), 0
        self.edges = list(dependencies(units, self.inputs))
        self.touching: dict[Unit, list[Dependency]] = defaultdict(list)
        for edge in self.edges:
            self.touching[edge.before].append(edge)
            self.touching[edge.after].append(edge)
            self.group_of[edge.after].parents.add(self.group_of[edge.before])
        for group in self.groups:
            group.parents.discard(group)
        for group in graphlib.TopologicalSorter({g: g.parents for g in self.groups}).static_order():
            for parent in group.parents:
                group.ancestors |= parent.ancestors | parent.bit

    def require_order(self, first: Group, second: Group) -> None:
        if first is not second and not second.follows(first):
            second.parents.add(first)
            for group in self.groups:
                if group is second or group.follows(second):
                    group.ancestors |= first.ancestors | first.bit

    def merge_producers(self, *, with_updates: bool) -> None:
        """Merges along the flow of data, earliest consumer and largest buffer first.

        Without `with_updates`, an update of an input merges only with its own arithmetic.
        """
        updates = self._only_for_updates()

        def priority(edge: Dependency) -> tuple[int, int, int]:
            assert edge.access
            writer, reader, _ = edge.access
            # An update is merged with its own arithmetic before that is tied to anything else.
            # Packing comes last, and is better done where it is used than where its data is made.
            turn = 0 if writer in updates else 3 if reader.packs else 2 if writer.packs else 1
            return turn, self.position[reader], -estimated_bytes(writer.buffer)

        flows = [e for e in self.edges if e.access and e.access[0] is e.before]
        for edge in sorted(flows, key=priority):
            if with_updates or (edge.before in updates) == (edge.after in updates):
                self._try_merge(edge.before, edge.after)

    def merge_siblings(self) -> None:
        """Merges groups that read the same large buffer, so that it is fetched once."""
        readers: dict[Buffer, list[Stage]] = defaultdict(list)
        for stage in self.units:
            if isinstance(stage, Stage) and not stage.is_matmul and not stage.packs:
                for buffer in stage.reads:
                    if estimated_bytes(buffer) >= SHARED_BYTES:
                        readers[buffer].append(stage)
        for stages in readers.values():
            for at, stage in enumerate(stages):
                any(self._try_merge(other, stage) for other in stages[max(0, at - 8) : at])

    def merge_small(self) -> None:
        """Runs neighbours that are too small for threads as one kernel."""
        for a, b in itertools.pairwise(self.ordered()):
            self._try_merge(a.units[0], b.units[0], as_one_row=True)

    def best_cut(self, group: Group) -> Cut:
        """The cut with enough tasks that reads memory in the longest runs, then the finest."""
        return max(
            group.cuts or [whole(group.stages)],
            key=lambda cut: (
                min(_tasks(cut), self._wanted_tasks(group.cycles)),
                -cut.alignment,
                cut.fits(self.machine),
                cut.chunk is not None,
                cut.is_flat,
                sizes.estimate(cut.extent),
            ),
        )

    def ordered(self) -> list[Group]:
        """The groups in an order that frees memory early and otherwise follows the graph."""
        last = {g: max(map(self.position.__getitem__, g.units)) for g in self.groups}
        reads = {g: {b for unit in g.units for b in unit.reads} for g in self.groups}
        users: dict[Buffer, set[Group]] = defaultdict(set)
        children: dict[Group, list[Group]] = defaultdict(list)
        for group in self.groups:
            for buffer in reads[group]:
                users[buffer].add(group)
            for parent in group.parents:
                children[parent].append(group)

        def rank(group: Group) -> tuple[bool, int]:
            written = {b for unit in group.units for b in unit.writes}
            made = (b for b in written if b not in self.inputs and users[b] != {group})
            freed = (b for b in reads[group] - written if users[b] == {group})
            growth = sum(map(estimated_bytes, made))
            growth -= sum(estimated_bytes(b) for b in freed if b not in self.inputs)
            return growth > 0, last[group]

        waiting = {group: len(group.parents) for group in self.groups}
        ready = {group: rank(group) for group in self.groups if not group.parents}
        order = []
        while ready:
            group = min(ready, key=ready.__getitem__)
            del ready[group]
            order.append(group)
            for child in children[group]:
                waiting[child] -= 1
                if not waiting[child]:
                    ready[child] = rank(child)
            for buffer in reads[group]:
                users[buffer].discard(group)
                if len(users[buffer]) == 1 and (user := next(iter(users[buffer]))) in ready:
                    ready[user] = rank(user)
        return order

    def _try_merge(self, first: Unit, second: Unit, *, as_one_row: bool = False) -> bool:
        a, b = self.group_of[first], self.group_of[second]
        if a is b or not a.stages or not b.stages:
            return a is b
        cuts = self._common_cuts(a, b, as_one_row)
        if isinstance(cuts, str):
            if not as_one_row and a.stages[-1].nodes and b.stages[0].nodes:
                ends = a.stages[-1].nodes[-1], b.stages[0].nodes[-1]
                names = (x.op.name + (f" at {x.source.place}" if x.source else "") for x in ends)
                self.refusals.append(f"{' and '.join(names)}: {cuts}")
            return False
        a.units = sorted(a.units + b.units, key=self.position.__getitem__)
        a.cuts, a.cycles = cuts, a.cycles + b.cycles
        a.parents = (a.parents | b.parents) - {a, b}
        del self.groups[b]
        self.group_of.update(dict.fromkeys(b.units, a))
        both, ancestors = a.bit | b.bit, (a.ancestors | b.ancestors) & ~(a.bit | b.bit)
        for group in self.groups:
            if b in group.parents:
                group.parents.remove(b)
                group.parents.add(a)
            if group.ancestors & both:
                group.ancestors |= ancestors | a.bit
        a.ancestors = ancestors
        return True

    def _common_cuts(self, a: Group, b: Group, as_one_row: bool) -> list[Cut] | str:
        """The cuts that the merged group could use, or why there is none."""
        for early, late in ((a, b), (b, a)):
            if any(parent.follows(early) for parent in late.parents):
                return "another kernel must run between them"
        small, large = sorted((a, b), key=lambda group: len(group.units))
        between = [
            edge.access
            for unit in small.units
            for edge in self.touching[unit]
            if large in (self.group_of[edge.before], self.group_of[edge.after])
        ]
        accesses = [access for access in between if access]
        if len(accesses) < len(between):
            return "state is written only after every check has passed"
        wanted = self._wanted_tasks(a.cycles + b.cycles)
        if as_one_row:
            return [] if wanted == 1 else "the work is worth threads"
        cuts = [cut for x in a.cuts for y in b.cuts if (cut := combine(x, y, accesses))]
        if not cuts:
            return "one reads rows that other threads write"
        least = max(min((x.row_bytes for x in g.cuts if x.matmul_rows), default=0) for g in (a, b))
        if not any(all(self._is_wasteful(cut, least) for cut in g.cuts) for g in (a, b)):
            cuts = [cut for cut in cuts if not self._is_wasteful(cut, least)]
            if not cuts:
                return "their tile would not suit the cache"
        alone = max(min(self._wanted_tasks(g.cycles), max(map(_tasks, g.cuts))) for g in (a, b))
        cuts = [cut for cut in cuts if _tasks(cut) >= alone]
        if any(writer.packs for writer, _, _ in accesses):
            # Packing for each batch is no reason to hold a whole matrix of attention scores.
            finest = max(min(map(_row_bytes, group.cuts)) for group in (a, b))
            most = max(self.machine.level2_bytes, 4 * finest)
            cuts = [cut for cut in cuts if _row_bytes(cut) <= most]
        return cuts[:8] or "too few rows would be left for the threads"

    def _is_wasteful(self, cut: Cut, least_row_bytes: int) -> bool:
        # A chunk that is summed in lanes is long, so it suits only rows of single numbers.
        if cut.whole_chunks and cut.chunk == LANE_RUN and cut.row_bytes > 8:
            return True
        # A short chunk gives a matmul too few rows for each pass over a large operand.
        is_short = cut.chunk is not None and sizes.estimate(cut.chunk) < 2 * cut.matmul_rows
        if is_short and cut.shared_bytes > self.machine.level2_bytes:
            return True
        # A cut across all of attention's heads has such tiles. If even one head's rows are too long
        # for the cache, a tile of them is still better than the whole matrix of scores.
        if cut.matmul_rows > 1 and not cut.fits(self.machine) and cut.row_bytes > least_row_bytes:
            return True
        return cut.is_choppy(self.machine)

    def _wanted_tasks(self, cycles: sizes.Size) -> int:
        most = 4 * self.machine.cores
        return max(1, min(most, cycles // self.machine.grain)) if isinstance(cycles, int) else most

    def _only_for_updates(self) -> set[Unit]:
        """Stages without folds whose results go nowhere but into the inputs."""
        found: set[Unit] = set()
        for stage in reversed(self.units):
            if isinstance(stage, Stage) and not stage.folds:
                uses = [e.after for e in self.touching[stage] if e.access and e.access[0] is stage]
                if stage.buffer in self.inputs or uses and found.issuperset(set(uses) - {stage}):
                    found.add(stage)
        return found


def _tasks(cut: Cut) -> int:
    rows = sizes.estimate(cut.extent) * (1 if isinstance(cut.extent, int) else 4)
    return max(1, rows // (cut.least_tile if cut.chunk is None else sizes.estimate(cut.chunk)))


def _row_bytes(cut: Cut) -> int:
    written: Iterable[Buffer] = {stage.buffer for stage in cut.variables}
    return sum(map(estimated_bytes, written)) // max(1, sizes.estimate(cut.extent))
