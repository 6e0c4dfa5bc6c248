"""Recomputes a shared pointwise value where that is cheaper than storing and loading it.

This never changes a result: the same operations give the same bits wherever they run.
"""

from collections import Counter, defaultdict
from collections.abc import Collection

from opweld.ir import sizes
from opweld.ir.scalar import Buffer, Expr, Load, Rewriter, walk
from opweld.schedule.fusion import Fusion, Group
from opweld.schedule.reshaping import own_stride
from opweld.schedule.stages import Stage, Unit, cost, estimated_bytes

# Costs for each element, in bytes fetched from memory.
INSTRUCTION = 0.16
STORE = 1.5
# The most instructions worth repeating inside a kernel, to save a row in each level of cache.
LEVEL1_OPS, LEVEL2_OPS = 2, 26
LONGEST = 96


def recompute(fusion: Fusion, pinned: Collection[Buffer]) -> None:
    """Inlines stages into their readers. `pinned` buffers are stored whatever it costs."""
    readers: dict[Buffer, list[Unit]] = defaultdict(list)
    for unit in fusion.units:
        for buffer in unit.reads:
            readers[buffer].append(unit)
    writers = Counter(buffer for unit in fusion.units for buffer in unit.writes)
    producer = {buffer: fusion.group_of[unit] for unit in fusion.units for buffer in unit.writes}

    for stage in fusion.units:
        if not isinstance(stage, Stage) or writers[stage.buffer] > 1 or not _can_move(stage):
            continue
        if stage.buffer in fusion.inputs:
            continue
        home, by_group = fusion.group_of[stage], defaultdict(list)
        for reader in readers[stage.buffer]:
            by_group[fusion.group_of[reader]].append(reader)
        updates = [producer[b] for b in stage.reads if b in fusion.inputs and b in producer]
        # Buffers that would never leave their kernel if this stage stayed where it is.
        private = {
            buffer
            for buffer in stage.reads
            if producer.get(buffer) is home
            and all(fusion.group_of[reader] is home for reader in readers[buffer])
        }
        for group, users in by_group.items():
            if group is home:
                pays = _pays_inside(stage, fusion)
            else:
                is_stale = any(group is update or group.follows(update) for update in updates)
                stores = 0 if stage.buffer in pinned else 1 / len(by_group.keys() - {home})
                pays = not is_stale and _pays_outside(stage, group, private, stores)
            commits = any(not fusion.inputs.isdisjoint(user.writes) for user in users)
            if not pays or commits and updates:
                continue
            values = [_inlined(stage, user) for user in users]
            if None in values:
                continue
            for user, value in zip(users, values, strict=True):
                assert isinstance(user, Stage) and value
                user.set_value(value)
                user.nodes = tuple(dict.fromkeys((*stage.nodes, *user.nodes)))
                for buffer in stage.reads:
                    if user not in readers[buffer]:
                        readers[buffer].append(user)
            for update in updates:
                fusion.require_order(group, update)


def _can_move(stage: Stage) -> bool:
    is_plain = not (stage.folds or stage.can_fail or stage.packs or stage.combine)
    return is_plain and sum(map(len, stage.axes.values())) == len(stage.loops)


def _inlined(stage: Stage, user: Unit) -> Expr | None:
    """The user's value with `stage` inlined, unless that would multiply or slow the work."""
    if not isinstance(user, Stage) or user.is_matmul:
        return None
    if sizes.estimate(user.points) > 2 * sizes.estimate(stage.points) and stage.loads:
        return None

    def replace(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer is stage.buffer:
            return Rewriter(stage.coordinates(expr.index)).expr(stage.value)
        return expr

    value = Rewriter(rule=replace).expr(user.value)
    exprs = walk([value])
    slower = _irregular_loads(exprs, user) > _irregular_loads(user.exprs, user)
    return None if slower or cost(exprs) > LONGEST + cost(user.exprs) else value


def _irregular_loads(exprs: list[Expr], user: Stage) -> int:
    lanes = [fold.loops[0].variable for fold in user.folds if fold.interleaved]
    lanes += [user.lane] if user.lane else []
    loads = [expr for expr in exprs if isinstance(expr, Load)]
    return sum(own_stride(x.address, lane) not in (0, 1) for x in loads for lane in lanes)


def _pays_inside(stage: Stage, fusion: Fusion) -> bool:
    cut = fusion.best_cut(fusion.group_of[stage])
    rows = sizes.estimate(cut.chunk) if cut.whole_chunks and cut.chunk else 1
    tile_bytes = estimated_bytes(stage.buffer) * rows // max(1, sizes.estimate(cut.extent))
    fits = tile_bytes <= fusion.machine.level1_bytes // 2
    return cost(stage.exprs) <= (LEVEL1_OPS if fits else LEVEL2_OPS)


def _pays_outside(stage: Stage, group: Group, private: set[Buffer], stores: float) -> bool:
    size, count = estimated_bytes(stage.buffer), sizes.estimate(stage.points)
    fetched = {b: min(estimated_bytes(b), count * b.dtype.itemsize) for b in stage.reads}
    work = cost(stage.exprs)
    if work > LONGEST or isinstance(stage.buffer.bytes, int) and size < 2**16 and work > LEVEL1_OPS:
        return False
    # A value far larger than all that it is made of, like the messages of a graph, is never kept.
    if 4 * sum(fetched.values()) < size and stage.loads:
        return True
    already = {buffer for unit in group.units for buffer in unit.reads}
    traffic = sum(n * (1 + STORE * (b in private)) for b, n in fetched.items() if b not in already)
    return traffic + INSTRUCTION * work * count < size * (1 + STORE * stores)
