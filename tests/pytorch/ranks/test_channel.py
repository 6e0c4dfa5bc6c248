"""What only NCCL would do, with stand-ins for its process group and its work."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from opweld.errors import RankFailed
from opweld.pytorch.ranks import channel as channels
from opweld.pytorch.ranks.channel import Channel


@pytest.fixture
def nccl(monkeypatch):
    """The back end, whose `channel` is that of the first of two ranks. A nap takes a second."""
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda group: [0, 1])
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    backend = mock.Mock(now=0)
    backend.options._timeout = datetime.timedelta(seconds=600)
    clock = mock.Mock(monotonic=lambda: backend.now)
    clock.sleep = lambda seconds: setattr(backend, "now", backend.now + 1)
    monkeypatch.setattr(channels, "time", clock)
    backend.channel = Channel(mock.Mock(_get_backend=lambda card: backend), torch.device("cuda:0"))
    return backend


def run(channel, work):
    with channel.exchange():
        channel.start(lambda group, async_op: work)()


def test_work_that_ends_in_time_is_waited_for(nccl):
    run(nccl.channel, work := mock.Mock(is_completed=lambda: nccl.now >= 400))
    assert work.wait.called and not nccl.abort.called and not nccl.channel.is_broken


def test_late_work_is_aborted_before_the_watchdog_would_end_the_process(nccl):
    with pytest.raises(RankFailed, match="died or timed out: NCCL timed out after 480 s"):
        run(nccl.channel, work := mock.Mock(is_completed=lambda: False))
    assert nccl.abort.called and nccl.now < 600 and not work.wait.called
    with pytest.raises(RankFailed, match="an earlier exchange"):
        run(nccl.channel, mock.Mock())


@pytest.mark.parametrize(
    ("error", "is_peer"),
    [
        (RuntimeError("[pair.cc:534] Connection closed by peer [127.0.0.1]:1"), True),
        (RuntimeError("[unbound_buffer.cc:78] Timed out waiting 10ms for recv"), True),
        (dist.DistBackendError("NCCL error: remote process exited or there was a network"), True),
        (dist.DistNetworkError("failed to recv, got 0 bytes"), True),
        (dist.DistBackendError("NCCL error: invalid usage\nDuplicate GPU detected"), False),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (RuntimeError("CUDA error: the launch timed out and was terminated"), False),
        (RuntimeError("Invalid scalar type"), False),
    ],
)
def test_only_a_lost_peer_is_blamed_on_another_rank(nccl, error, is_peer):
    with pytest.raises(RuntimeError) as caught:
        run(nccl.channel, mock.Mock(wait=mock.Mock(side_effect=error)))
    assert isinstance(caught.value, RankFailed) == is_peer
    assert (caught.value.__cause__ if is_peer else caught.value) is error
