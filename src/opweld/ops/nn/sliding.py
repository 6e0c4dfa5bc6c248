"""How a kernel slides over images: what convolution and pooling have in common.

Images here are channels-last, [batch, *image, channels]. That order is only a view, but every op
is written so that its vector lanes can run along the last axis.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from opweld.ir import sizes
from opweld.ir.graph import Op, Value, reject
from opweld.ir.sizes import Poly, Shape, Size
from opweld.ops.primitives.sources import full
from opweld.ops.primitives.views import concat, narrow, reshape, transpose
from opweld.ops.primitives.windows import Window, surround, windows_over

MAX_STRIDE = 2**20
PerAxis = Size | Sequence[Size]


class Run(NamedTuple):
    """`width` neighbouring phases of one axis, whose elements meet the kernel alike.

    The element `place * period + phase` meets `taps` taps. The first is `tap` for the run's first
    phase, at the position `place + position`.
    """

    width: Size
    taps: Size
    tap: Size = 0
    position: Size = 0


class Phases(NamedTuple):
    """An axis as [places, period]. From one tap that an element meets to the next, the position
    rises by `position_step` and the tap falls by `tap_step`."""

    places: Size
    runs: list[Run]
    position_step: int = 1
    tap_step: int = 1


@dataclass(frozen=True)
class Sliding(Op):
    """Along each axis, a position's tap meets the element `position * stride + tap * dilation` of
    the image with its margins `before` and `after`."""

    image: Shape
    kernel: Shape
    positions: Shape
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(set(map(len, self.geometry))) != 1 or not self.image:
            reject("a sliding kernel", "one setting for each axis", self.geometry)
        if not all(1 <= step <= MAX_STRIDE for step in (*self.stride, *self.dilation)):
            got = f"{self.stride} and {self.dilation}"
            reject("a sliding kernel", f"strides and dilations from 1 to {MAX_STRIDE}", got)

    @property
    def rank(self) -> int:
        return len(self.image)

    @property
    def geometry(self) -> tuple[Any, ...]:
        """The arguments that give another op the same geometry."""
        return tuple(getattr(self, field.name) for field in fields(Sliding))

    def windows(self, x: Value, border: float = 0) -> Value:
        """From [batch, *image, channels] to [batch, *positions, *kernel, channels]."""
        padded = surround(x, (0, *self.before, 0), (0, *self.after, 0), border)
        axes = zip(self.positions, self.kernel, self.stride, self.dilation, strict=True)
        return windows_over(padded, [Window(at, *axis) for at, axis in enumerate(axes, 1)])

    def spread(
        self,
        sources: Sequence[Value],
        table: Value,
        channels: Size,
        combine: Callable[..., Value],
    ) -> Value:
        """The way back from positions to the image, as gathers that skip no stride's gap.

        Each of `sources` is [batch, *positions, any], and `table` is [*kernel, ...]. For each block
        of phases, `combine` gets what their elements meet: the table as [*phases, *taps, ...], then
        each source as [batch, *places, *taps, any]. It gives [batch, *places, *phases, channels].
        """
        axes = [self._phases(axis) for axis in range(self.rank)]
        front, back = zip(*map(_margins, axes, self.positions), strict=True)
        padded = [surround(x, (0, *front, 0), (0, *back, 0)) for x in sources]
        places = (sources[0].shape[0], *(axis.places for axis in axes))

        def block(runs: Sequence[Run]) -> Value:
            if any(run.taps == 0 for run in runs):
                return full((*places, *(run.width for run in runs), channels), 0, sources[0].dtype)
            over_table, over_sources = [], []
            for at, (axis, run) in enumerate(zip(axes, runs, strict=True)):
                over_table.append(Window(at, run.width, run.taps, 1, -axis.tap_step, run.tap))
                start = front[at] + run.position
                over_sources.append(
                    Window(at + 1, axis.places, run.taps, 1, axis.position_step, start)
                )
            met = (windows_over(x, over_sources) for x in padded)
            return combine(windows_over(table, over_table), *met)

        def joined(runs: Sequence[Run]) -> Value:
            """The blocks that start with `runs`, as [batch, place, phase, place, ..., channels]."""
            if len(runs) == self.rank:
                pairs = [axis for at in range(1, len(places)) for axis in (at, at + self.rank)]
                return transpose(block(runs), [0, *pairs, -1])
            return interleave([joined([*runs, r]) for r in axes[len(runs)].runs], 2 * len(runs) + 2)

        x = joined([])
        whole = (x.shape[at] * x.shape[at + 1] for at in range(1, x.ndim - 1, 2))
        x = reshape(x, (places[0], *whole, channels))
        for axis, size in enumerate(self.image, 1):
            x = narrow(x, axis, 0, size)
        return x

    def _phases(self, axis: int) -> Phases:
        image, kernel, before = self.image[axis], self.kernel[axis], self.before[axis]
        stride, dilation = self.stride[axis], self.dilation[axis]
        if self.positions[axis] == 1 and dilation == 1:
            covered = sizes.maximum(sizes.minimum(kernel - before, image), 0)
            runs = [Run(covered, 1, before), Run(image - covered, 0)]
            return Phases(1, [run for run in runs if run.width != 0] or runs[1:])
        common = math.gcd(stride, dilation)
        tap_step, position_step = stride // common, dilation // common
        inverse, runs = pow(position_step, -1, tap_step), []
        for at in range(before, before + stride):
            lowest = at // common * inverse % tap_step
            taps = sizes.maximum(sizes.ceil_divide(kernel - lowest, tap_step), 0)
            run = Run(1, 0)
            if at % common == 0 and taps != 0:
                position = (at - lowest * dilation) // stride - (taps - 1) * position_step
                run = Run(1, taps, lowest + (taps - 1) * tap_step, position)
            if runs and _continues(runs[-1], run):
                runs[-1] = runs[-1]._replace(width=runs[-1].width + 1)
            else:
                runs.append(run)
        return Phases(sizes.ceil_divide(image, stride), runs, position_step, tap_step)

    def reference_taps(self) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...], tuple[Any, ...]]]:
        """Each tap, then the positions at which it is inside an image, and where: NumPy indices."""
        image, kernel, positions, stride, dilation, before, _ = self.geometry
        for tap in itertools.product(*map(range, kernel)):
            met = [
                np.arange(positions[a]) * stride[a] + tap[a] * dilation[a] - before[a]
                for a in range(self.rank)
            ]
            inside = [
                np.flatnonzero((at >= 0) & (at < n)) for at, n in zip(met, image, strict=True)
            ]
            places = [at[kept] for at, kept in zip(met, inside, strict=True)]
            yield tap, (slice(None), *np.ix_(*inside)), (slice(None), *np.ix_(*places))


def _continues(run: Run, phase: Run) -> bool:
    return run.taps == phase.taps == 0 or phase == Run(
        1, run.taps, run.tap + run.width, run.position
    )


def _margins(axis: Phases, positions: Size) -> tuple[Size, Size]:
    """How far the runs read before the first position and past the last."""
    front: Size = 0
    back: Size = 0
    for run in axis.runs:
        if run.taps != 0:
            end = run.position + axis.places + (run.taps - 1) * axis.position_step
            front, back = sizes.maximum(front, -run.position), sizes.maximum(back, end - positions)
    return front, back


def interleave(pieces: Sequence[Value], axis: int) -> Value:
    """`concat`, with the axes from `axis` on as one, so that memory keeps their order."""
    first = pieces[0].shape
    rows = [reshape(x, (*first[:axis], sizes.product(x.shape[axis:]))) for x in pieces]
    length = sum(x.shape[axis] for x in pieces)
    return reshape(concat(rows, axis), (*first[:axis], length, *first[axis + 1 :]))


def per_axis(op: str, name: str, given: PerAxis, rank: int, least: int) -> Shape:
    """A setting for each of `rank` axes, from one for all or one for each."""
    found = list(given) if isinstance(given, Sequence) else [given]
    found = [int(n) if isinstance(n, np.integer) else n for n in found]
    valid = all(isinstance(n, Poly) or isinstance(n, int) and n >= least for n in found)
    if len(found) not in (1, rank) or not valid:
        reject(op, f"a {name} of at least {least}, for all {rank} axes or for each", given)
    return tuple(found * (rank // len(found)))


def fixed(op: str, name: str, given: PerAxis, rank: int, least: int) -> tuple[int, ...]:
    """`per_axis` for a setting that shapes the loops, so cannot wait until run time."""
    found = per_axis(op, name, given, rank, least)
    if not all(isinstance(n, int) for n in found):
        reject(op, f"a {name} that is known when it is compiled", given)
    return found  # type: ignore[return-value]


def slide(
    op: str,
    image: Shape,
    kernel: Shape,
    stride: PerAxis,
    dilation: PerAxis,
    before: PerAxis,
    after: PerAxis,
    ceil_mode: bool = False,
) -> Sliding:
    """Every position of `kernel` inside the padded image.

    With `ceil_mode` a last position may stick out, if it starts before the image ends.
    """
    rank = len(image)
    steps = list(per_axis(op, "stride", stride, rank, 1))
    gaps = fixed(op, "dilation", dilation, rank, 1)
    front, back = (list(fixed(op, "padding", side, rank, 0)) for side in (before, after))
    positions = []
    for axis, (size, taps) in enumerate(zip(image, kernel, strict=True)):
        span = (taps - 1) * gaps[axis] + 1
        room = front[axis] + size + back[axis] - span
        count = room // steps[axis] + 1
        if ceil_mode and room != 0:
            most = sizes.ceil_divide(front[axis] + size, steps[axis])
            count = sizes.minimum(sizes.ceil_divide(room, steps[axis]) + 1, most)
            back[axis] += sizes.estimate(steps[axis]) - 1
        if sizes.known_at_most(count, 0) or taps == 0:
            reject(op, f"a kernel that fits the image {image} with its padding", kernel)
        if isinstance(needed := (count - 1) * steps[axis] + span - front[axis] - size, int):
            back[axis] = max(needed, 0)
        if count == 1 and gaps[axis] == 1:
            steps[axis] = 1
        positions.append(count)
    strides = fixed(op, "stride", steps, rank, 1)
    return Sliding(image, kernel, tuple(positions), strides, gaps, tuple(front), tuple(back))


def channels_last(x: Value) -> Value:
    return transpose(x, [0, *range(2, x.ndim), 1])


def channels_first(x: Value) -> Value:
    return transpose(x, [0, -1, *range(1, x.ndim - 1)])
