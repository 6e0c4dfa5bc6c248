"""A program's steps as a GPU takes them, cut into legs where the host needs a size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opweld.backends.gpu.cuda_driver import Launcher
from opweld.backends.gpu.kernels import Launch, write_kernel
from opweld.ir.graph import Form
from opweld.ir.loops import Call, Kernel, ReadSize, Step
from opweld.ir.scalar import Buffer, Failure


@dataclass(eq=False)
class Action:
    """A step, with the number of its first check and the buffers that nothing after it reads."""

    step: Launch | Call
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    first_check: int
    frees: list[Buffer] = field(default_factory=list)
    # By whether TF32 is allowed.
    launchers: dict[bool, Launcher] = field(default_factory=dict)

    @cached_property
    def needs_host(self) -> bool:
        return isinstance(self.step, Call) and self.step.node.op.form is Form.HOST


@dataclass(eq=False)
class Leg:
    """After its `actions`, the host waits for the device and reads `sizes`."""

    actions: list[Action] = field(default_factory=list)
    sizes: list[ReadSize] = field(default_factory=list)

    @cached_property
    def leftovers(self) -> list[Buffer]:
        """What it writes, and does not free."""
        freed = {buffer for action in self.actions for buffer in action.frees}
        return list(dict.fromkeys(b for x in self.actions for b in x.writes if b not in freed))


def plan_legs(
    steps: Sequence[Step], lasting: Collection[Buffer], failures: list[Failure]
) -> list[Leg]:
    """The steps' checks are added to `failures`. The last leg reads no size."""
    legs, earlier = [Leg()], len(failures)
    last: dict[Buffer, Action] = {}
    for step in steps:
        if isinstance(step, ReadSize):
            legs[-1].sizes.append(step)
            continue
        if legs[-1].sizes:
            legs.append(Leg())
        if isinstance(step, Kernel):
            launch = write_kernel(step, len(failures) > earlier)
            writes = (*(b for b in step.writes if b is not step.scratch), *launch.spills)
            action = Action(launch, step.reads, writes, len(failures) + 1)
            failures += launch.failures
        else:
            action = Action(step, step.reads, step.writes, len(failures) + 1)
        last.update(dict.fromkeys((*action.reads, *action.writes), action))
        legs[-1].actions.append(action)
    counts = {step.reads[0] for leg in legs for step in leg.sizes}
    for buffer, action in last.items():
        if buffer not in lasting and buffer not in counts:
            action.frees.append(buffer)
    return [*legs, Leg()] if legs[-1].sizes else legs
