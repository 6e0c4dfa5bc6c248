"""The collectives of one process group: how long they may take, and whose fault an error is."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opweld.errors import RankFailed
from opweld.pytorch import private

# NCCL's watchdog ends the process at the group's timeout, so we give up at this share of it.
PATIENCE = 0.8
# Most collectives end sooner than a sleep would, so the host first polls for so many seconds.
_BUSY_SECONDS, _NAP_SECONDS = 0.005, 0.0002
# gloo raises plain RuntimeErrors, so only their words tell a lost peer from a fault of this rank.
_LOST_PEER = re.compile(
    r"(?<!launch )timed out|\btimeout|(closed|reset) by peer|connection (closed|refused)|broken pipe"
    r"|(read|write) error|socket (unexpectedly )?closed|remote process|ncclRemoteError",
    re.IGNORECASE,
)


class Channel:
    """Collectives on tensors that are on `device`. Each has ended when its method returns."""

    def __init__(self, group: Any, card: torch.device | None) -> None:
        """NCCL needs each rank on a `card` of its own, and that is the one with the rank's model."""
        self._group = group
        self.members = dist.get_process_group_ranks(group)
        self.size, self.rank = len(self.members), dist.get_rank(group)
        self.device = torch.device("cpu")
        self._nccl: Any = None
        if card and card.type == "cuda" and "nccl" in dist.get_backend_config(group):
            self.device, self._nccl = card, private.backend_of(group, card)
        self.is_broken = False

    def swap(self, sign: int) -> list[int]:
        """Every rank's sign. Each talks to every other itself, so each notices a dead one at once."""
        own = torch.full((self.size,), sign, dtype=torch.int64, device=self.device)
        signs = torch.empty_like(own)
        self.start(dist.all_to_all_single, signs, own)()
        return signs.tolist()

    def gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty((self.size, *x.shape))
        self.start(dist.all_gather, list(gathered), x)()
        return gathered

    def broadcast(self, flat: Tensor, source: int) -> None:
        self.start(dist.broadcast, flat.view(torch.uint8), self.members[source])()

    def start(self, collective: Callable[..., Any], *operands: Any) -> Callable[[], None]:
        """Gives the function that waits for it."""
        with blaming_peers():
            return self.waiter(collective(*operands, group=self._group, async_op=True))

    def waiter(self, work: Any) -> Callable[[], None]:
        started = time.monotonic()

        def wait() -> None:
            with blaming_peers():
                if self._nccl:
                    self._poll(work, started)
                work.wait()

        return wait

    @contextlib.contextmanager
    def exchange(self, harmless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """An error inside leaves the ranks out of step for good, unless it is among `harmless`."""
        if self.is_broken:
            message = "an earlier exchange between the ranks was cut short"
            raise RankFailed(f"{message}; start a new process group and a new training_model")
        try:
            yield
        except BaseException as error:
            if not isinstance(error, harmless):
                self.is_broken = True
                if self._nccl:
                    # This ends the kernels that wait for a peer, so the watchdog finds none late.
                    with contextlib.suppress(RuntimeError):
                        self._nccl.abort()
            raise

    def _poll(self, work: Any, started: float) -> None:
        """NCCL's `wait` only orders streams. The host would then block where nothing can stop it."""
        limit = PATIENCE * private.timeout_of(self._nccl).total_seconds()
        while not work.is_completed():
            if (waited := time.monotonic() - started) > limit:
                raise TimeoutError(f"NCCL timed out after {limit:.3g} s")
            time.sleep(0 if waited < _BUSY_SECONDS else _NAP_SECONDS)


@contextlib.contextmanager
def blaming_peers() -> Iterator[None]:
    """Any other error, such as a lack of memory, is this rank's own and stays as it is."""
    try:
        yield
    except (RuntimeError, TimeoutError) as error:
        is_network = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
        if isinstance(error, RankFailed) or not (is_network or _LOST_PEER.search(str(error))):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise RankFailed(f"another rank has died or timed out: {reason}") from error
