"""A group is the stages that will be one kernel, or one step that is no stage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opweld.ir import sizes
from opweld.ir.scalar import Buffer
from opweld.schedule import cost
from opweld.schedule.fuse.ordering import Ranked
from opweld.schedule.fuse.profit import Price, Pricing, alignment
from opweld.schedule.fuse.rows import Cut, whole
from opweld.schedule.stages import Stage, Unit


class Sharing(NamedTuple):
    """The time that one kernel would save on memory, and the bytes that it would touch again."""

    saved: float
    reused: float


class Group(Ranked):
    """`reads` has the bytes that it fetches of each buffer, and how many of its stages read that.

    `outside` is the time that it spends on what other kernels see. Its `units` are in no order.
    """

    def __init__(self, unit: Unit, pricing: Pricing) -> None:
        super().__init__()
        self.units, self._pricing, self._fetch = [unit], pricing, pricing.fetch
        self.is_stage = isinstance(unit, Stage)
        self.cuts = pricing.cuts(unit) if isinstance(unit, Stage) else []
        self.sweep = unit.sweep if isinstance(unit, Stage) else None
        self.count_memory({}, set())

    def count_memory(self, readers: Mapping[Buffer, int], results: set[Buffer]) -> None:
        """Works out from the stages what merging keeps up to date."""
        self.reads: dict[Buffer, tuple[float, int]] = {}
        self.writes: dict[Buffer, float] = {}
        self.work = self.outside = self.reused = 0.0
        self.may_grow = False
        self._best: tuple[Cut, Price] | None = None
        for cut in self.cuts:
            self._pricing.measure_blocks(cut, self.stages)
        for stage in self.stages:
            self.work += self._pricing.cycles(stage)
            self.may_grow |= not isinstance(stage.points, int)
            self.writes[stage.buffer] = stage.touched[stage.target]
            own = dict.fromkeys(stage.reads, 0.0)
            for load in stage.loads:
                own[load.buffer] += stage.touched[load]
            for buffer, count in own.items():
                before, users = self.reads.get(buffer, (0, 0))
                self.reads[buffer] = max(before, min(count, buffer.likely_bytes)), users + 1
                self.reused += min(count, buffer.likely_bytes)
        for buffer, (count, _) in self.reads.items():
            if buffer not in self.writes:
                self.outside += self._fetch(count, buffer)
                self.reused -= count
        for buffer, count in self.writes.items():
            inside = self.reads.get(buffer, (0, 0))[1] / readers.get(buffer, 1)
            share = 0 if buffer in results else min(1, inside)
            self.outside += (1 - share) * cost.STORE_FACTOR * self._fetch(count, buffer)
            self.reused += share * count

    @property
    def stages(self) -> list[Stage]:
        return self.units if self.is_stage else []  # type: ignore[return-value]

    @property
    def best(self) -> tuple[Cut, Price]:
        """The cut that takes the least time. Of like ones, that with the simplest and finest rows."""
        if self._best is None:
            priced = [
                (x, self._pricing.price(x, self.outside, self.reused, self.may_grow))
                for x in self.cuts
            ]
            if not priced:
                cycles = cost.kernel_cycles(self.work + self.outside, 1, self._pricing.machine)
                priced = [(whole([]), Price(cycles, 1, 1))]
            least = min(found.cycles for _, found in priced)
            like = (pair for pair in priced if pair[1].cycles <= 1.02 * least)
            self._best = max(like, key=lambda pair: _preference(pair[0]))
        return self._best

    def sharing(self, small: Group, readers: Mapping[Buffer, int], results: set[Buffer]) -> Sharing:
        saved = reused = 0.0
        for buffer in {**small.reads, **small.writes}:
            for maker, user in ((self, small), (small, self)):
                if buffer in maker.writes and buffer in user.reads and buffer not in user.writes:
                    count, users = user.reads[buffer]
                    stored = (
                        maker.writes[buffer] * (buffer not in results) * users / readers[buffer]
                    )
                    saved += self._fetch(count + cost.STORE_FACTOR * stored, buffer)
                    reused += count + stored
                    break
            else:
                count = min(
                    x.reads.get(buffer, (x.writes.get(buffer, 0),))[0] for x in (self, small)
                )
                saved, reused = saved + self._fetch(count, buffer), reused + count
        return Sharing(saved, reused)

    def absorb(self, small: Group, cuts: list[Cut], sharing: Sharing) -> None:
        self.units += small.units
        self.cuts, self.work, self._best = cuts, self.work + small.work, None
        self.outside = max(0, self.outside + small.outside - sharing.saved)
        self.reused += small.reused + sharing.reused
        self.may_grow |= small.may_grow
        self.writes |= small.writes
        for buffer, (count, users) in small.reads.items():
            before, others = self.reads.get(buffer, (0, 0))
            self.reads[buffer] = max(before, count), users + others


def _preference(cut: Cut) -> tuple[int, bool, bool, int]:
    return -alignment(cut), cut.chunk is not None, cut.is_flat, sizes.estimate(cut.extent)
