"""Kernels assume that what they write overlaps nothing else that they are given."""

import bisect
from collections.abc import Iterable, Sequence

from torch import Tensor

from opweld.errors import Unsupported
from opweld.ir.source import current_source
from opweld.pytorch.layouts import byte_span


class OverlapCheck:
    """Refuses a call that would write to memory which another of its tensors covers.

    The first `count` tensors are arguments. The others seldom move, so they are sorted only then, and
    a check for other sizes of the arguments takes that order over from an `earlier` one.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        count: int,
        written: Sequence[int],
        earlier: "OverlapCheck | None" = None,
    ) -> None:
        self._spans, self._count = list(map(byte_span, tensors)), count
        self._written = set(written)
        self._writes_arguments = any(position < count for position in written)
        # The addresses of the others, and the starts and ends of those that are written, in order.
        self._order: tuple[list[int] | None, list[int], list[int]] = None, [], []
        self._lasting = count, self._spans[count:], self._written
        if earlier and earlier._lasting == self._lasting:
            self._order = earlier._order

    def __call__(self, addresses: list[int]) -> None:
        count = self._count
        if self._writes_arguments or addresses[count:] != self._order[0]:
            self._check_all(addresses)
        if self.meets(addresses[:count], self._spans):
            _refuse_overlap()

    def meets(self, addresses: Iterable[int], spans: Iterable[int]) -> bool:
        """Whether bytes of these arguments are written, with the others where they last were."""
        _, starts, ends = self._order
        for start, span in zip(addresses, spans, strict=False):
            after = bisect.bisect_right(ends, start)
            if span > 0 and after < len(starts) and starts[after] < start + span:
                return True
        return False

    def written_ranges(self) -> tuple[list[int], list[int]]:
        """The starts and the ends that `meets` goes by."""
        return self._order[1:]

    def _check_all(self, addresses: list[int]) -> None:
        pairs = enumerate(zip(addresses, self._spans, strict=True))
        ranges = sorted((start, start + span, i) for i, (start, span) in pairs if span)
        end_of_any = end_of_written = 0
        for start, end, position in ranges:
            if start < (end_of_any if position in self._written else end_of_written):
                _refuse_overlap()
            end_of_any = max(end_of_any, end)
            end_of_written = end if position in self._written else end_of_written
        lasting = [x for x in ranges if x[2] >= self._count and x[2] in self._written]
        self._order = addresses[self._count :], [x[0] for x in lasting], [x[1] for x in lasting]


def _refuse_overlap() -> None:
    raise Unsupported(
        "the call changes a tensor in place that shares memory with another of its arguments, "
        "parameters or buffers; pass a clone",
        current_source(),
    )
