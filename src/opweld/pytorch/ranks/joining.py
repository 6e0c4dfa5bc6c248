"""Uneven inputs: a rank that waits at the end of `DistributedDataParallel.join()` answers the rest.

That rank loops in PyTorch's code. In each round it asks whether the others will sum gradients, and
eager ranks say 0 or 1. Compiled ranks play one such round to call it to a meeting, and say -1.
There the waiting rank is told each collective, and adds zeros to it. So it needs no model, and
eager and compiled steps may take turns in one `join`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join

from opweld.pytorch import private
from opweld.pytorch.ranks.channel import Channel, blaming_peers

# The sign of a rank that has run out of inputs. Those of the others are -1 or more.
JOINED = -2
_END, _STAY, _SUM, _GATHER, _BROADCAST = range(5)
_DTYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)


class RanOut(Exception):
    """Carries the error that `throw_on_early_termination` raises on all ranks at once."""


class Meeting:
    """The collectives of the `active` ranks. The first of them announces each to any others."""

    def __init__(self, channel: Channel, signs: Sequence[int]) -> None:
        self._channel = channel
        self.active = [rank for rank, sign in enumerate(signs) if sign != JOINED]

    def start_sum(self, x: Tensor) -> Callable[[], None]:
        self._announce(_SUM, x)
        return self._channel.start(dist.all_reduce, x)

    def gather(self, x: Tensor) -> Tensor:
        """The active ranks' values, on the device of `x`."""
        self._announce(_GATHER, x)
        found = self._channel.gather(x.to(self._channel.device).reshape(-1)).to(x.device)
        found = found if len(self.active) == len(found) else found[self.active]
        return found.view(len(self.active), *x.shape)

    def broadcast(self, flat: Tensor, source: int) -> None:
        self._announce(_BROADCAST, flat, source)
        self._channel.broadcast(flat, source)

    def end(self, stay: bool) -> None:
        """Ranks that `stay` come to the next meeting without being called."""
        self._announce(_STAY if stay else _END, torch.empty(0))

    def shadow(self) -> bool:
        """What a rank that is not active does until the end. Gives whether it is to stay."""
        channel = self._channel
        while True:
            kind, dtype, count, source = self._spread([0] * 4)
            if kind in (_END, _STAY):
                return kind == _STAY
            zeros = torch.zeros(count, dtype=_DTYPES[dtype], device=channel.device)
            if kind == _SUM:
                channel.start(dist.all_reduce, zeros)()
            elif kind == _GATHER:
                channel.gather(zeros)
            else:
                channel.broadcast(zeros, source)

    def _announce(self, kind: int, x: Tensor, source: int = 0) -> None:
        if len(self.active) < self._channel.size:
            self._spread([kind, _DTYPES.index(x.dtype), x.numel(), source])

    def _spread(self, words: list[int]) -> list[int]:
        header = torch.tensor(words, dtype=torch.int64, device=self._channel.device)
        self._channel.broadcast(header, self.active[0])
        return header.tolist()


def call_joined_ranks(channel: Channel, wrappers: Sequence[Any]) -> None:
    """Plays one round of `join`, in which the last of its `wrappers` calls them to a meeting."""
    for wrapper in wrappers:
        try:
            with blaming_peers():
                work = Join.notify_join_context(wrapper)
        except RuntimeError as error:
            if type(error) is RuntimeError and "exhausted inputs" in str(error):
                raise RanOut from error
            raise
        if work:
            channel.waiter(work)()
        with blaming_peers():
            private.start_round_of_join(wrapper)
        answer = torch.full((1,), -float(wrapper is wrappers[-1]), device=wrapper.device)
        channel.start(dist.all_reduce, answer)()


@functools.cache
def let_joined_ranks_attend() -> None:
    """Lasts for the process. Among eager ranks, the question has the same answer as before."""

    def ask(wrapper: Any) -> bool:
        answer = torch.zeros(1, device=wrapper.device)
        dist.all_reduce(answer, group=wrapper.process_group)
        if answer.item() < 0:
            channel = Channel(wrapper.process_group, wrapper.device)
            with channel.exchange():
                while Meeting(channel, channel.swap(JOINED)).shadow():
                    pass
        return answer.item() > 0

    private.replace_question_of_join(ask)
