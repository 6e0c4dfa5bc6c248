"""Data-parallel training: the ranks of a process group, and what they exchange.

The ranks meet before every exchange, and tell each other what they are about to do. A rank that
has failed goes straight to the next meeting and says so. That is the only place where the others
can be waiting, so all of them raise there, before any has changed a weight.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from opweld.errors import RankFailed, Unsupported
from opweld.ir.source import current_source
from opweld.pytorch import private
from opweld.pytorch.ranks import joining
from opweld.pytorch.ranks.channel import Channel
from opweld.pytorch.ranks.gradient_sums import Gradients, RowTensors, join_rows
from opweld.pytorch.ranks.joining import Meeting

BUCKET_BYTES = 25 * 2**20
_MESSAGE_BYTES = 1024
_FAILED = -1
# What a rank holds for a parameter, unless it is some number of rows.
_NOTHING, _DENSE = -1, -2

active_ranks: ContextVar["Ranks"] = ContextVar("active_ranks")


class Ranks:
    """The processes that train one model. `buffers` are kept equal to those of one of them.

    `sharers` is the number of ranks that the latest gradients are to be averaged over.
    """

    def __init__(
        self,
        group: Any,
        buffers: Callable[[], list[Tensor]],
        weights: Sequence[Tensor],
        wrappers: Sequence[DistributedDataParallel],
    ) -> None:
        self._buffers, self._wrappers = buffers, wrappers
        self._channel = channel = Channel(
            group, next((x.device for x in weights if x.is_cuda), None)
        )
        self.members, self.size, self.rank = channel.members, channel.size, channel.rank
        self.sharers = self.size
        self._joined_ranks_stay = False
        if wrappers and self.size > 1:
            joining.let_joined_ranks_attend()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error inside reaches the other ranks, as a `RankFailed`."""
        token = active_ranks.set(self)
        try:
            yield
        except RankFailed:
            raise
        except joining.RanOut as carrier:
            raise carrier.__cause__ or carrier from None
        except Exception as error:
            with contextlib.suppress(RankFailed, joining.RanOut), self._meeting("", error):
                pass
            raise
        finally:
            active_ranks.reset(token)

    def start_equal(self, weights: Iterable[Tensor]) -> None:
        """Gives every rank the first one's weights and buffers."""
        tensors = list({id(x): x for x in (*weights, *self._buffers())}.values())
        if any(map(is_lazy, tensors)):
            message = "a lazy module must run once before it is trained on several ranks"
            raise Unsupported(message, current_source())
        about = [(x.shape, x.dtype) for x in tensors]
        with self._meeting("the model's tensors", about=about) as meeting:
            self._broadcast(meeting, tensors, meeting.active[0])

    def start_update(self, before_writing: Callable[[Iterable[Tensor]], None]) -> None:
        """Under `join`, the last rank that has a batch gives its buffers, as in PyTorch.

        Who that is cannot be known at the end of the update before.
        """
        if private.in_join(self._wrappers) and (buffers := self._buffers()):
            before_writing(buffers)
            with self._meeting("the buffers", about=len(buffers), stay=True) as meeting:
                self._broadcast(meeting, buffers, meeting.active[-1])

    def add_up(self, x: Tensor, purpose: str = "the loss") -> Tensor:
        total = x.to(self._channel.device, copy=True, memory_format=torch.contiguous_format)
        with self._meeting(purpose, about=(x.shape, x.dtype)) as meeting:
            meeting.start_sum(total.view(-1))()
        return total.to(x.device)

    def combine(
        self,
        grads: Gradients,
        weights: Sequence[Tensor],
        settings: object,
        changed: Container[int],
        before_writing: Callable[[Iterable[Tensor]], None],
    ) -> Gradients:
        """The sum of all ranks' gradients. One that a rank lacks counts as zero.

        The ranks must agree on the `settings` of the update, or their weights would drift apart.
        Each buffer that some rank has `changed`, by id, gets the first rank's value, unless `join`
        leaves that to `start_update`.
        """
        buffers, joins = self._buffers(), private.in_join(self._wrappers)
        own = [_describe(grads.get(member)) for member in range(len(weights))]
        own += [id(x) in changed and not joins for x in buffers]
        about = len(weights), len(buffers), settings
        with self._meeting("the gradients", about=about) as meeting:
            held = list(zip(*meeting.gather(torch.tensor(own)).tolist(), strict=True))
            dense: dict[int, Tensor] = {}
            totals: Gradients = {}
            for member, (weight, kinds) in enumerate(zip(weights, held, strict=False)):
                if _DENSE in kinds:
                    dense[member] = _as_dense(grads.get(member), weight)
                elif max(kinds) != _NOTHING:
                    totals[member] = _exchange_rows(meeting, grads.get(member), weight, kinds)
            totals |= self._reduce_in_buckets(meeting, dense)
            stale = list(itertools.compress(buffers, map(any, held[len(weights) :])))
            before_writing(stale)
            self._broadcast(meeting, stale, meeting.active[0])
        counts_all = all(map(private.join_counts_all_ranks, joins))
        self.sharers = self.size if counts_all else len(meeting.active)
        return dict(sorted(totals.items()))

    @contextlib.contextmanager
    def _meeting(
        self,
        purpose: str,
        failure: Exception | None = None,
        about: object = None,
        stay: bool = False,
    ) -> Iterator[Meeting]:
        """Opens once every active rank has come with the same `purpose`, about the same things."""
        sign = _FAILED if failure else zlib.crc32(repr((purpose, about)).encode())
        channel, refusal = self._channel, None
        with channel.exchange(harmless=(joining.RanOut,)):
            if not self._joined_ranks_stay:
                joining.call_joined_ranks(channel, private.in_join(self._wrappers))
            meeting = Meeting(channel, signs := channel.swap(sign))
            if _FAILED in signs:
                refusal = self._hear_failure(meeting, signs.index(_FAILED), failure)
            elif any(signs[rank] != sign for rank in meeting.active):
                message = f"the ranks disagree where this one exchanges {purpose}"
                needs = "the same model, learning rate and other settings, and as many calls"
                refusal = RankFailed(f"{message}; all need {needs}", current_source())
            else:
                yield meeting
            # Other hooks of `join`, such as a sharded optimizer's, count on one round for a step.
            self._joined_ranks_stay = stay and not refusal
            meeting.end(self._joined_ranks_stay)
        if refusal:
            raise refusal

    def _hear_failure(
        self, meeting: Meeting, culprit: int, failure: Exception | None
    ) -> RankFailed:
        text = f"{type(failure).__name__}: {failure}".encode(errors="replace")[:_MESSAGE_BYTES]
        padded = torch.tensor(list(text.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        heard = bytes(meeting.gather(padded)[meeting.active.index(culprit)].tolist())
        reason = heard.decode(errors="replace").rstrip()
        return RankFailed(f"rank {self.members[culprit]} failed with {reason}")

    def _broadcast(self, meeting: Meeting, tensors: Sequence[Tensor], source: int) -> None:
        for bucket in _buckets(dict(enumerate(x.detach() for x in tensors))):
            flat = _flatten(bucket).to(self._channel.device)
            meeting.broadcast(flat, source)
            for key, received in _unflatten(flat, bucket).items():
                bucket[key].copy_(received)

    def _reduce_in_buckets(self, meeting: Meeting, dense: dict[int, Tensor]) -> Gradients:
        """A bucket travels while the next is packed."""
        started = []
        totals: Gradients = {}
        for bucket in _buckets(dense):
            flat = _flatten(bucket).to(self._channel.device)
            started.append((meeting.start_sum(flat), flat, bucket))
        for wait, flat, bucket in started:
            wait()
            totals |= _unflatten(flat, bucket)
        return totals


def _exchange_rows(meeting: Meeting, own: Any, weight: Tensor, counts: Sequence[int]) -> RowTensors:
    """Every active rank's rows, in the order of the ranks."""
    longest = max(counts)
    padded = RowTensors(
        weight.new_zeros(longest, dtype=torch.int64),
        weight.new_zeros(longest, *weight.shape[1:], dtype=_gradient_dtype(weight)),
    )
    for room, part in zip(padded, own or (), strict=False):
        room[: len(part)] = part
    parts = zip(*map(meeting.gather, padded), (max(n, 0) for n in counts), strict=True)
    return join_rows(RowTensors(ids[:n], values[:n]) for ids, values, n in parts)


def find_ranks(modules: Sequence[nn.Module]) -> Ranks | None:
    """The ranks that train these modules. None if this process is alone."""
    if not dist.is_available() or not dist.is_initialized():
        return None
    wrappers = [x for x in modules if isinstance(x, DistributedDataParallel)]
    groups: set[Any] = {x.process_group for x in wrappers} or {dist.group.WORLD}
    if len(groups) > 1 or any(map(private.customizes_reduction, wrappers)):
        raise Unsupported(
            "training_model needs DistributedDataParallel with one process group, and without "
            "communication hooks, ignored parameters or mixed precision of its own",
            current_source(),
        )

    def buffers() -> list[Tensor]:
        found = {id(x): x for module in modules for x in module.buffers(recurse=False)}
        return [x for x in found.values() if x.layout == torch.strided]

    parameters = [x for module in modules for x in module.parameters(recurse=False)]
    shares_buffers = all(x.broadcast_buffers for x in wrappers)
    ranks = Ranks(groups.pop(), buffers if shares_buffers else list, parameters, wrappers)
    return ranks if ranks.size > 1 else None


def _describe(grad: Tensor | RowTensors | None) -> int:
    return _NOTHING if grad is None else len(grad.ids) if isinstance(grad, RowTensors) else _DENSE


def _gradient_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _as_dense(grad: Tensor | RowTensors | None, weight: Tensor) -> Tensor:
    if isinstance(grad, Tensor):
        return grad
    zeros = weight.new_zeros(weight.shape, dtype=_gradient_dtype(weight))
    return zeros if grad is None else grad.added_to(zeros)


def _buckets(tensors: dict[int, Tensor]) -> Iterator[dict[int, Tensor]]:
    """Groups of one dtype. Only a single tensor may be larger than `BUCKET_BYTES`."""
    for dtype in dict.fromkeys(x.dtype for x in tensors.values()):
        bucket: dict[int, Tensor] = {}
        filled = 0
        for key, tensor in tensors.items():
            if tensor.dtype == dtype:
                if bucket and filled + tensor.nbytes > BUCKET_BYTES:
                    yield bucket
                    bucket, filled = {}, 0
                bucket[key], filled = tensor, filled + tensor.nbytes
        yield bucket


def _flatten(bucket: dict[int, Tensor]) -> Tensor:
    pieces = [x.contiguous().view(-1) for x in bucket.values()]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _unflatten(flat: Tensor, bucket: dict[int, Tensor]) -> dict[int, Tensor]:
    pieces = zip(bucket.items(), flat.split([x.numel() for x in bucket.values()]), strict=True)
    return {key: piece.view(like.shape).to(like.device) for (key, like), piece in pieces}
