"""The CPU that code is made for."""

from dataclasses import dataclass

from opweld.schedule.machine import Machine


@dataclass(frozen=True)
class Target:
    """A virtual machine may mask features that the CPU's `name` implies, so `absent` lists those.

    `triple` names the architecture and the system to LLVM. If it is empty, they are this process's.
    """

    name: str
    features: frozenset[str]
    machine: Machine
    absent: frozenset[str] = frozenset()
    triple: str = ""

    def __str__(self) -> str:
        """Equal in any process for equal targets, which the `repr` of a set is not."""
        return str(
            (self.name, sorted(self.features), self.machine, sorted(self.absent), self.triple)
        )
