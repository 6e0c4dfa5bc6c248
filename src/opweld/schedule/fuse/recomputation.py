"""Recomputes a shared pointwise value where that is cheaper than storing and loading it.

This never changes a result: the same operations give the same bits wherever they run.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Expr, Load, Rewriter
from opweld.ops.primitives.products import is_wide
from opweld.schedule import cost
from opweld.schedule.cost import instructions
from opweld.schedule.fuse.fusion import Fusion
from opweld.schedule.fuse.groups import Group
from opweld.schedule.reshaping import own_stride
from opweld.schedule.stages import Stage, Unit

# A stage that is inlined has at most this many instructions, which bounds the size of the code.
LONGEST = 96
# So many instructions hide behind the wait for a gathered row.
_LIGHT = 4


class Recomputation:
    """Inlines stages into their readers. `pinned` buffers are stored whatever it costs."""

    def __init__(self, fusion: Fusion, pinned: Collection[Buffer]) -> None:
        self.fusion, self.pinned = fusion, pinned
        self.readers: dict[Buffer, dict[Unit, None]] = defaultdict(dict)
        self.producer: dict[Buffer, Group] = {}
        for unit in fusion.units:
            self.producer.update(dict.fromkeys(unit.writes, fusion.group_of[unit]))
            for buffer in unit.reads:
                self.readers[buffer][unit] = None
        self.products = {x.buffer for x in fusion.units if isinstance(x, Stage) and x.is_matmul}
        # Stages that stay inside their kernel, each as another kernel would have to compute it.
        self.inner: dict[Buffer, Stage] = {}

    def run(self) -> None:
        writers = Counter(buffer for unit in self.fusion.units for buffer in unit.writes)
        row_lists = {unit.row_list for unit in self.fusion.units if isinstance(unit, Stage)}
        for stage in self.fusion.units:
            is_own = isinstance(stage, Stage) and stage.buffer not in self.fusion.inputs
            if (
                is_own
                and isinstance(stage, Stage)
                and writers[stage.buffer] == 1
                and _can_move(stage)
                and stage.buffer not in row_lists
            ):
                self._place(stage)

    def _place(self, stage: Stage) -> None:
        home, by_group = self.fusion.group_of[stage], defaultdict(list)
        for reader in self.readers[stage.buffer]:
            by_group[self.fusion.group_of[reader]].append(reader)
        at_home = by_group.pop(home, [])
        if at_home and not self._is_tail(stage, home) and self._pays_inside(stage):
            self._inline(stage, at_home, home)
        # A source that is broadcast would be computed again for every point that reads it.
        sources = [self.inner[buffer] for buffer in stage.reads if buffer in self.inner]
        cheap = [x for x in sources if x.points == stage.points or _gathers_rows(x)]
        whole = _with_inlined(stage, cheap)
        # The groups share the cost of the store, by how much of the value they read.
        read = sum(_share_read(stage, users) for users in by_group.values())
        stores = 0 if stage.buffer in self.pinned else 1 / max(1, read)
        for group, users in by_group.items():
            # If its own kernel has no use for it, they also share the saving of its work there.
            # Inside a sum along the lanes, fewer copies of that work would overlap.
            folds = (fold for x in users if isinstance(x, Stage) for fold in x.folds)
            repeats = 1 if at_home or any(fold.interleaved for fold in folds) else 1 - stores
            if not self._pays_outside(whole, home, group, stores, repeats):
                continue
            if any(isinstance(user, Stage) and user.is_matmul for user in users):
                self._repeat(whole, users)
            else:
                self._inline(whole, users, group)
        if self._is_private(stage.buffer, home) and instructions(whole.exprs) <= LONGEST:
            self.inner[stage.buffer] = whole

    def _inline(self, stage: Stage, users: list[Unit], group: Group) -> None:
        """Inlines into all of one group's users, unless that would multiply or slow the work."""
        fusion, stages = self.fusion, [user for user in users if isinstance(user, Stage)]
        if len(stages) < len(users) or any(user.is_matmul for user in stages):
            return
        # An input that the step overwrites can be read only until then.
        updates = [
            self.producer[b] for b in stage.reads if b in fusion.inputs and b in self.producer
        ]
        is_away = group is not self.producer[stage.buffer]
        follows = fusion.ordering.follows
        if any(is_away if group is update else follows(group, update) for update in updates):
            return
        if updates and any(user.buffer in fusion.inputs for user in stages):
            return
        limit = 2 * sizes.estimate(stage.points)
        if stage.loads and any(sizes.estimate(user.points) > limit for user in stages):
            return
        changed = [_with_inlined(user, [stage]) for user in stages]
        for user, new in zip(stages, changed, strict=True):
            if (
                _irregular_loads(new) > _irregular_loads(user)
                or instructions(new.exprs) > 2 * LONGEST
            ):
                return
        for user, new in zip(stages, changed, strict=True):
            user.set_value(new.value, new.nodes)
            if stage.buffer not in user.reads:
                del self.readers[stage.buffer][user]
            for buffer in stage.reads:
                self.readers[buffer][user] = None
                group.reads.setdefault(buffer, (buffer.likely_bytes, 1))
        for update in updates:
            if update is not group:
                fusion.ordering.link(group, update)

    def _repeat(self, stage: Stage, users: list[Unit]) -> None:
        """A product reads its operands many times, so it gets a stage of its own for them."""
        fusion, stages = self.fusion, [user for user in users if isinstance(user, Stage)]
        if len(stages) < len(users):
            return
        if any(b in fusion.inputs and b in self.producer for b in stage.reads):
            return
        copy = dataclasses.replace(stage, buffer=dataclasses.replace(stage.buffer))

        def redirect(expr: Expr) -> Expr:
            is_read = isinstance(expr, Load) and expr.buffer is stage.buffer
            return Load(copy.buffer, expr.index) if is_read else expr  # type: ignore[attr-defined]

        loads = [
            (user, load) for user in stages for load in user.loads if load.buffer is stage.buffer
        ]
        if {user for user, _ in loads} != set(stages) or not fusion.adopt(copy, loads):
            return
        for user in stages:
            user.set_value(Rewriter(rule=redirect).expr(user.value), user.nodes)
            del self.readers[stage.buffer][user]
        for buffer in copy.reads:
            self.readers[buffer][copy] = None
        self.readers[copy.buffer].update(dict.fromkeys(stages))
        self.producer[copy.buffer] = fusion.group_of[copy]

    def _is_private(self, buffer: Buffer, home: Group) -> bool:
        is_own = self.producer.get(buffer) is home and buffer not in self.pinned
        return is_own and all(self.fusion.group_of[x] is home for x in self.readers[buffer])

    def _is_tail(self, stage: Stage, home: Group) -> bool:
        """Whether it takes a product from the registers, which would else be stored in its place."""
        return any(
            buffer in self.products
            and self.producer[buffer] is home
            and len(self.readers[buffer]) == 1
            and buffer.bytes == stage.buffer.bytes
            for buffer in stage.reads
        )

    def _pays_inside(self, stage: Stage) -> bool:
        """Whether its instructions take less time than a store and a load in the tile."""
        machine, (cut, _) = self.fusion.machine, self.fusion.group_of[stage].best
        rows = sizes.estimate(cut.chunk) if cut.whole_chunks and cut.chunk else 1
        footprint = 4 * stage.buffer.likely_bytes * rows / max(1, sizes.estimate(cut.extent))
        moved = (1 + cost.STORE_FACTOR) * machine.vector_bytes
        stored = cost.issue(2, machine) + cost.traffic(moved, footprint, machine)
        return cost.issue(instructions(stage.exprs), machine) <= stored

    def _pays_outside(
        self, stage: Stage, home: Group, group: Group, stores: float, repeats: float
    ) -> bool:
        """Whether another kernel computes it in less time than its share of storing and loading.

        That kernel pays for so many `stores` of it, and adds so many `repeats` of its work.
        """
        machine, size, work = (
            self.fusion.machine,
            stage.buffer.likely_bytes,
            instructions(stage.exprs),
        )
        count = sizes.estimate(stage.points)
        fetched = {b: min(b.likely_bytes, count * b.dtype.itemsize) for b in stage.reads}
        if work > LONGEST:
            return False
        if isinstance(stage.points, int) and size <= 2 * machine.level1_bytes:
            return work <= 2
        # A value far larger than all that it is made of, like a graph's messages, is never kept.
        if 4 * sum(fetched.values()) < size and stage.loads:
            return True
        moved = sum(
            amount * (1 + cost.STORE_FACTOR * self._is_private(buffer, home))
            for buffer, amount in fetched.items()
            if buffer not in group.reads
        )
        saved = cost.between_kernels(size * (1 + cost.STORE_FACTOR * stores) - moved, size, machine)
        added = cost.issue(work * count / machine.lanes(stage.buffer.dtype), machine)
        return (1 - cost.OVERLAP) * added * repeats < saved


def _share_read(stage: Stage, users: list[Unit]) -> float:
    count = max(1, sizes.estimate(stage.points))
    return min(
        1, max(sizes.estimate(x.points) / count if isinstance(x, Stage) else 1 for x in users)
    )


def _gathers_rows(stage: Stage) -> bool:
    """Whether it does little but gather wide rows, which are as quick to read where they are."""
    work = instructions(x for x in stage.exprs if not isinstance(x, Load))
    is_gather = any(x.children for x in stage.loads) and not _irregular_loads(stage)
    return is_gather and work <= _LIGHT and len(stage.loops) > 1 and is_wide(stage.loops[-1].count)


def _can_move(stage: Stage) -> bool:
    is_plain = not (stage.folds or stage.can_fail or stage.packs or stage.combine)
    return is_plain and sum(map(len, stage.axes.values())) == len(stage.loops)


def _with_inlined(user: Stage, stages: list[Stage]) -> Stage:
    if not (sources := {stage.buffer: stage for stage in stages}):
        return user

    def replace(expr: Expr) -> Expr:
        if isinstance(expr, Load) and (source := sources.get(expr.buffer)):
            return Rewriter(source.coordinates(expr.index)).expr(source.value)
        return expr

    nodes = dict.fromkeys(node for stage in (*sources.values(), user) for node in stage.nodes)
    value = Rewriter(rule=replace).expr(user.value)
    return dataclasses.replace(user, value=value, nodes=tuple(nodes))


def _irregular_loads(stage: Stage) -> int:
    lanes = [fold.loops[0].variable for fold in stage.folds if fold.interleaved]
    lanes += [stage.lane] if stage.lane else []
    return sum(own_stride(x.address, lane) not in (0, 1) for x in stage.loads for lane in lanes)
