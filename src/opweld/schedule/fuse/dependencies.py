"""Which units must run before which."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.graph import Form
from opweld.ir.loops import Call, ReadSize
from opweld.ir.scalar import Buffer, Load
from opweld.ir.sizes import Atom
from opweld.schedule.stages import Stage, Unit


@dataclass(frozen=True)
class Dependency:
    """`before` runs first. With an `access` (writer, reader, load), only row by row."""

    before: Unit
    after: Unit
    access: tuple[Stage, Stage, Load] | None = None


def dependencies(units: Sequence[Unit], inputs: Collection[Buffer]) -> Iterator[Dependency]:
    writers: dict[Buffer, list[Unit]] = defaultdict(list)
    readers: dict[Buffer, list[Unit]] = defaultdict(list)
    sources: dict[Atom, Unit] = {unit.size: unit for unit in units if isinstance(unit, ReadSize)}
    fallible = [unit for unit in units if _can_fail(unit)]
    for unit in units:
        for buffer in unit.reads:
            readers[buffer].append(unit)
    # A list of rows is finished before its readers start, so that they can prefetch those rows.
    row_lists = {unit.row_list for unit in units if isinstance(unit, Stage)}
    for unit in units:
        for buffer in unit.reads:
            for writer in writers[buffer]:
                found = [None] if buffer in row_lists else _accesses(writer, unit, buffer)
                yield from (Dependency(writer, unit, x) for x in found)
        for leaf in unknown_sizes(unit):
            if leaf in sources:
                yield Dependency(sources[leaf], unit)
        for buffer in unit.writes:
            if buffer not in inputs:
                writers[buffer].append(unit)
                continue
            # An input is overwritten after its last reader, and after all that can still fail.
            yield from (Dependency(other, unit) for other in fallible)
            for reader in readers[buffer]:
                if reader is not unit:
                    yield from (
                        Dependency(reader, unit, x) for x in _accesses(unit, reader, buffer)
                    )


def unknown_sizes(unit: Unit) -> frozenset[Atom]:
    if isinstance(unit, Stage):
        return frozenset(leaf for leaf in unit.leaves if not isinstance(leaf, sizes.Variable))
    shapes = (size for buffer in (*unit.reads, *unit.writes) for size in buffer.shape)
    own = unit.node.op.leaves if isinstance(unit, Call) else ()
    return frozenset(own).union(*map(sizes.leaves, shapes))


def needed(units: Sequence[Unit], outputs: Collection[Buffer]) -> list[Unit]:
    """The units that the outputs depend on, and those that check something."""
    live, kept = set(outputs), []
    for unit in reversed(units):
        if _can_fail(unit) or not live.isdisjoint(unit.writes):
            live.update(unit.reads)
            kept.append(unit)
    return kept[::-1]


def _can_fail(unit: Unit) -> bool:
    """A step on the host can fail too, if only for lack of memory, and a loop can be interrupted."""
    if isinstance(unit, Stage):
        return unit.can_fail
    return isinstance(unit, ReadSize) or unit.node.op.form in (Form.HOST, Form.CONTROL)


def _accesses(
    writer: Unit, reader: Unit, buffer: Buffer
) -> Sequence[tuple[Stage, Stage, Load] | None]:
    if isinstance(writer, Stage) and isinstance(reader, Stage):
        return [(writer, reader, load) for load in reader.loads if load.buffer is buffer] or [None]
    return [None]
