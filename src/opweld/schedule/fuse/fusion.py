"""Groups stages into kernels.

Every stage starts as a group with all its cuts. Neighbours are taken from a list, and two groups
merge when no third must run between them (`ordering`), they agree on a cut (`rows`), and the
cost model expects one kernel to be faster than two (`profit`). A merge takes time in proportion to
the smaller group.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Load
from opweld.ops.control.row_major import RowMajor
from opweld.schedule.fuse.dependencies import Dependency, dependencies
from opweld.schedule.fuse.groups import Group, Sharing
from opweld.schedule.fuse.ordering import Ordering
from opweld.schedule.fuse.profit import Pricing
from opweld.schedule.fuse.rows import Access, Cut, combine, divides_matrix, streamed_shapes
from opweld.schedule.fuse.sequence import in_sequence
from opweld.schedule.machine import Machine
from opweld.schedule.stages import Stage, Unit

# A group keeps this many cuts, and a stage looks at this many earlier siblings.
_WINDOW = 8
# A merge lets stages share a nest, be recomputed and merge further, none of which is priced yet.
_BENEFIT_OF_DOUBT = 1.1
# A tile of a long attention holds about this many rows of scores and of weights.
_ROWS_OF_SCORES = 128


class Fusion:
    def __init__(
        self, units: Sequence[Unit], inputs: set[Buffer], results: set[Buffer], machine: Machine
    ) -> None:
        self.inputs, self.results, self.machine = inputs, inputs | results, machine
        self.refusals: list[str] = []
        self.pricing = Pricing(machine)
        self.group_of = {unit: Group(unit, self.pricing) for unit in units}
        self._streamed = streamed_shapes(unit for unit in units if isinstance(unit, Stage))
        for number, group in enumerate(self.group_of.values()):
            group.rank = number
            for stage in group.stages:
                if stage.buffer.shape[-2:] in self._streamed:
                    group.cuts = [cut for cut in group.cuts if divides_matrix(cut, stage)]
        self.reset(units)

    def reset(self, units: Sequence[Unit]) -> None:
        """Takes `units` as all that is left, and works out their dependencies again."""
        self.units = list(units)
        self.adopted: dict[Unit, list[Stage]] = defaultdict(list)
        self.position = {unit: number for number, unit in enumerate(units)}
        self.readers = Counter(buffer for unit in units for buffer in unit.reads)
        self.groups = dict.fromkeys(self.group_of[unit] for unit in units)
        for group in self.groups:
            group.units = [unit for unit in group.units if unit in self.position]
            group.parents, group.children = {}, {}
            if len(group.units) > 1 or group.reads.keys() != set(group.units[0].reads):
                group.count_memory(self.readers, self.results)
        self.edges = list(dependencies(units, self.inputs))
        self.touching: dict[Unit, list[Dependency]] = defaultdict(list)
        for edge in self.edges:
            self.touching[edge.before].append(edge)
            self.touching[edge.after].append(edge)
            parent, child = self.group_of[edge.before], self.group_of[edge.after]
            if parent is not child:
                parent.children[child] = child.parents[parent] = None
        self.ordering = Ordering(self.groups)
        self.ordering.renumber()

    def merge_segment_loops(self) -> None:
        """Merges sums over the same segments that read the same computed rows, and so share them."""
        stages = [x for x in self.units if isinstance(x, Stage)]
        computed, first = {x.buffer for x in stages if not x.folds}, dict[Hashable, Stage]()
        for stage in (x for x in stages if x.is_ragged and not self.machine.is_gpu):
            loops = stage.folds[0].loops
            along = {stage.lane, *(loop.variable for loop in loops)}
            for x in stage.loads:
                if x.buffer in computed and along <= x.leaves and not x.children:
                    self._try_merge(first.setdefault((loops, x), stage), stage)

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
            return turn, self.position[reader], -writer.buffer.likely_bytes

        flows = [e for e in self.edges if e.access and e.access[0] is e.before]
        for edge in sorted(flows, key=priority):
            if with_updates or (edge.before in updates) == (edge.after in updates):
                self._try_merge(edge.before, edge.after)

    def merge_siblings(self) -> None:
        """Merges groups that read one large buffer, and scatters that are alike."""
        families: dict[Hashable, list[Stage]] = defaultdict(list)
        for stage in self.units:
            if isinstance(stage, Stage) and not stage.is_matmul and not stage.packs:
                for buffer in stage.reads:
                    if 2 * buffer.likely_bytes >= self.machine.level1_bytes:
                        families[buffer].append(stage)
                if stage.combine or stage.is_ragged:
                    families[stage.nodes[-1].op, stage.buffer.shape].append(stage)
        for stages in families.values():
            for at, stage in enumerate(stages):
                any(self._try_merge(other, stage) for other in stages[max(0, at - _WINDOW) : at])

    def merge_small(self, *, everything: bool = False) -> None:
        """Runs neighbours that are too small for threads as one kernel of one task."""
        firsts = [group.units[0] for group in self.ordered()]
        for first, second in itertools.pairwise(firsts):
            a, b = self.group_of[first], self.group_of[second]
            is_small = a.work + a.outside + b.work + b.outside < 2 * self.machine.grain
            if (
                everything
                or is_small
                and a.is_stage
                and b.is_stage
                and not (a.may_grow or b.may_grow)
            ):
                small, large = sorted((a, b), key=_size)
                if not isinstance(self._accesses(small, large), str):
                    self._merge(large, small, [], large.sharing(small, self.readers, self.results))
        if everything:
            self.group_of[firsts[0]].cuts = []

    def adopt(self, stage: Stage, loads: Sequence[tuple[Stage, Load]]) -> bool:
        """Adds a new stage to the group of its readers, if it has the rows of that group's best cut.

        Until the next `reset`, it is known only through `adopted` and `group_of`.
        """
        group, own = self.group_of[loads[0][0]], Group(stage, self.pricing)
        if not group.writes.keys().isdisjoint(stage.reads):
            return False
        accesses = [(stage, reader, load) for reader, load in loads]
        found = {}
        for ours, theirs in itertools.product(group.cuts, own.cuts):
            if ours not in found and (cut := combine(theirs, ours, accesses)):
                cut.variables = ours.variables | theirs.variables
                found[ours] = cut
        if group.best[0] not in found:
            return False
        group.absorb(own, list(found.values()), Sharing(0, 0))
        self.group_of[stage] = group
        self.adopted[min((reader for reader, _ in loads), key=self.position.__getitem__)].append(
            stage
        )
        return True

    def with_adopted(self) -> list[Unit]:
        return [x for unit in self.units for x in (*self.adopted.get(unit, ()), unit)]

    def ordered(self) -> list[Group]:
        return in_sequence(self.groups, self.position, self.inputs)

    def _try_merge(self, first: Unit, second: Unit) -> bool:
        a, b = self.group_of[first], self.group_of[second]
        if a is b or not (a.is_stage and b.is_stage):
            return a is b
        if _stays_apart(first) or _stays_apart(second):
            return False
        small, large = sorted((a, b), key=_size)
        is_gain = _share_pass(first, second) or any(
            x.shape[-2:] in self._streamed for x in first.writes
        )
        if (refusal := self._merge_if_faster(large, small, is_gain)) is None:
            return True
        if isinstance(first, Stage) and isinstance(second, Stage) and first.nodes and second.nodes:
            ends = first.nodes[-1], second.nodes[-1]
            names = (x.op.name + (f" at {x.source.place}" if x.source else "") for x in ends)
            self.refusals.append(f"{' and '.join(names)}: {refusal}")
        return False

    def _merge_if_faster(self, large: Group, small: Group, is_gain: bool) -> str | None:
        """Gives the reason if they stay apart."""
        if {x.extent for x in large.cuts}.isdisjoint(x.extent for x in small.cuts):
            return "they have no rows in common"
        # Work that ran ahead of its sweep would have to store its rows until then.
        if large.sweep != small.sweep:
            return "they are in different sweeps over the edges"
        if isinstance(accesses := self._accesses(small, large), str):
            return accesses
        pairs = itertools.product(large.cuts, small.cuts)
        cuts = [(cut, x, y) for x, y in pairs if (cut := combine(x, y, accesses))]
        if not cuts:
            return "one reads rows that other threads write"
        most = self._longest_row(large, small)
        if not (cuts := [found for found in cuts if _row_bytes(found[0]) <= most]):
            return "their rows would take too much memory"
        sharing, may_grow = (
            large.sharing(small, self.readers, self.results),
            large.may_grow or small.may_grow,
        )
        outside = max(0, large.outside + small.outside - sharing.saved)
        reused = large.reused + small.reused + sharing.reused
        prices = {x: self.pricing.price(x, outside, reused, may_grow) for x, _, _ in cuts}
        # A launch that is saved at the sizes seen so far must not cost the threads at larger ones.
        alone = max((x.best[1].tasks for x in (large, small) if x.may_grow), default=0)
        least = min(alone, 4 * self.machine.cores)
        cuts = [x for x in cuts if prices[x[0]].tasks >= least or not isinstance(x[0].extent, int)]
        if not (times := {cut: prices[cut].cycles for cut, _, _ in cuts}):
            return "too few rows would be left for the threads"
        apart = large.best[1].cycles + small.best[1].cycles
        if not is_gain and min(times.values()) > _BENEFIT_OF_DOUBT * apart:
            return "one kernel would be slower than two"
        taken = set()
        cuts = sorted(cuts, key=lambda found: times[found[0]])[:_WINDOW]
        for cut, ours, theirs in cuts:
            cut.variables = dict(ours.variables) if ours in taken else ours.variables
            cut.variables.update(theirs.variables)
            taken.add(ours)
        self._merge(large, small, [cut for cut, _, _ in cuts], sharing)
        return None

    def _longest_row(self, *groups: Group) -> float:
        """Whatever the time, a tile of attention's scores must not grow into the whole matrix.

        A long attention's tile must not even take in more heads, once it fills the second cache.
        """
        machine, finest = self.machine, max(min(map(_row_bytes, x.cuts)) for x in groups)
        is_long = any(x.shape[-2:] in self._streamed for group in groups for x in group.writes)
        if is_long and not machine.is_gpu:
            return max(finest, machine.level2_bytes / _ROWS_OF_SCORES)
        return max(machine.level3_bytes // machine.cores, machine.level2_bytes, 4 * finest)

    def _accesses(self, small: Group, large: Group) -> list[Access] | str:
        """What connects the two, or why they cannot be one kernel."""
        if self.ordering.has_between(small, large):
            return "another kernel must run between them"
        between = [
            edge.access
            for unit in small.units
            for edge in self.touching[unit]
            if self.group_of[edge.before] is large or self.group_of[edge.after] is large
        ]
        accesses = [access for access in between if access]
        if len(accesses) < len(between):
            return "state is written only after every check has passed"
        return accesses

    def _merge(self, large: Group, small: Group, cuts: list[Cut], sharing: Sharing) -> None:
        large.absorb(small, cuts, sharing)
        self.group_of.update(dict.fromkeys(small.units, large))
        del self.groups[small]
        self.ordering.merge(large, small)

    def _only_for_updates(self) -> set[Unit]:
        """Stages without folds whose results go nowhere but into the inputs."""
        found: set[Unit] = set()
        for stage in reversed(self.units):
            if isinstance(stage, Stage) and not stage.folds:
                uses = [e.after for e in self.touching[stage] if e.access and e.access[0] is stage]
                if stage.buffer in self.inputs or uses and found.issuperset(set(uses) - {stage}):
                    found.add(stage)
        return found


def _stays_apart(unit: Unit) -> bool:
    """A mask's copy is made for many heads, and would tie their kernel to its own rows."""
    return isinstance(unit, Stage) and any(isinstance(x.op, RowMajor) for x in unit.nodes[-1:])


def _share_pass(a: Unit, b: Unit) -> bool:
    """Scatters by one index share a nest, so it is read once whatever a tile holds."""
    if not (isinstance(a, Stage) and isinstance(b, Stage) and a.combine and b.combine):
        return False
    return (a.loops, a.index) == (b.loops, b.index)


def _row_bytes(cut: Cut) -> float:
    return cut.demand.widest / max(1, sizes.estimate(cut.extent))


def _size(group: Group) -> int:
    return len(group.units)
