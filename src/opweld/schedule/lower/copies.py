"""Drops copies that leave every element at the same offset."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence

from opweld.ir import sizes
from opweld.ir.graph import DataSize
from opweld.ir.scalar import Buffer, Load
from opweld.schedule.stages import Stage, Unit


def elide_copies(
    units: Sequence[Unit], given: Collection[Buffer], outputs: Sequence[Buffer]
) -> tuple[list[Unit], tuple[Buffer, ...]]:
    """The remaining units, and the buffers that now hold the outputs.

    Whoever wanted the copy uses its source, as flat memory. An output is the exception where the
    source is `given` by the caller or is another output: each output needs memory of its own.
    """
    writers = Counter(buffer for unit in units for buffer in unit.writes)
    addressed = {buffer for unit in units if isinstance(unit, Stage) for buffer in unit.reads}
    source_of: dict[Buffer, Buffer] = {}
    taken, results = set(given), set(outputs)
    kept: list[Unit] = []
    for unit in units:
        if not isinstance(unit, Stage):
            kept.append(
                dataclasses.replace(unit, reads=tuple(source_of.get(b, b) for b in unit.reads))
            )
            continue
        source, copy = _source(unit), unit.buffer
        if source is None or writers[copy] > 1 or copy in addressed or copy in given:
            kept.append(unit)
        elif copy not in results:
            source_of[copy] = source
        elif source in taken or any(isinstance(x, DataSize) for x in sizes.leaves(source.bytes)):
            kept.append(unit)
        else:
            source_of[copy] = source
            taken.add(source)
    return kept, tuple(source_of.get(buffer, buffer) for buffer in outputs)


def _source(stage: Stage) -> Buffer | None:
    load = stage.value
    if not isinstance(load, Load) or stage.combine or load.buffer.bytes != stage.buffer.bytes:
        return None
    return load.buffer if load.address == stage.target.address else None
