"""Spreads a leg's actions over the branches of a CUDA graph, so that small ones run side by side."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opweld.backends.gpu.actions import Action
from opweld.backends.gpu.kernels import Launch
from opweld.ir.scalar import Buffer
from opweld.schedule.conflicts import Use, conflicts

# cuBLAS keeps up to 32 MiB for each lane on which it works.
LANES = 4
# Memory is given back only when all lanes have met. They do once so much is waiting.
MOST_WAITING_BYTES = 2**27
# A kernel takes as long to start as to move this much.
_START_BYTES = 2**22


class Turn(NamedTuple):
    """`action` runs on `lane`, once the turns at the positions `after` have ended too."""

    action: Action
    lane: int
    after: tuple[int, ...]


def plan_turns(
    actions: Sequence[Action], bytes_of: Callable[[Buffer], int]
) -> Iterator[list[Turn]]:
    """Lists of turns. All lanes meet after each list."""
    first = waiting = 0
    made = {x for action in actions for x in action.writes if x not in action.reads}
    last = {x: action for action in actions for x in action.reads if x in made}
    for at, action in enumerate(actions, start=1):
        waiting += sum(bytes_of(x) for x in action.reads if last.get(x) is action)
        if waiting > MOST_WAITING_BYTES or at == len(actions):
            yield list(_spread(actions[first:at], bytes_of))
            first, waiting = at, 0


def _spread(actions: Sequence[Action], bytes_of: Callable[[Buffer], int]) -> Iterator[Turn]:
    """Each takes the lane on which it could start first, and of those, the one that fell idle last."""
    ends: list[int] = []
    lanes: list[int] = []
    idle = [0] * LANES
    # For each lane, the last turn of each other lane that it is known to come after.
    passed = [[-1] * LANES for _ in range(LANES)]
    clocks: list[list[int]] = []
    for at, (action, needs) in enumerate(zip(actions, _dependencies(actions), strict=True)):
        ready = max((ends[x] for x in needs), default=0)
        lane = min(range(LANES), key=lambda x: (max(idle[x], ready), -idle[x]))
        after = []
        for other in sorted(needs, reverse=True):
            if passed[lane][lanes[other]] < other:
                after.append(other)
                passed[lane] = list(map(max, passed[lane], clocks[other]))
        passed[lane][lane] = at
        moved = sum(map(bytes_of, set(action.touches)))
        idle[lane] = max(idle[lane], ready) + action.starts * _START_BYTES + moved
        ends.append(idle[lane])
        lanes.append(lane)
        clocks.append(list(passed[lane]))
        yield Turn(action, lane, tuple(after))


def _dependencies(actions: Sequence[Action]) -> Iterator[set[int]]:
    """A kernel also waits for the checks before it, since it is skipped if one has failed."""
    last_check: list[int] = []
    found = conflicts(Use(action.reads, action.writes) for action in actions)
    for at, (action, needs) in enumerate(zip(actions, found, strict=True)):
        if isinstance(action.step, Launch):
            needs.update(last_check)
            last_check = [at] if action.step.failures else last_check
        yield needs
