"""What the driver and a back end ask of each other."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from opweld.backends.kernel_reports import KernelReport
from opweld.ir.dtypes import DType
from opweld.ir.graph import Graph, Node, Type
from opweld.ir.loops import Program
from opweld.ir.sizes import Symbol
from opweld.schedule.machine import Machine
from opweld.transforms.log import Rewrite

# From an output's position, shape and dtype to a new row-major array and its address.
Allocate = Callable[[int, tuple[int, ...], DType], tuple[Any, int]]
# From the name of a kernel or a host call to a context that is entered while it runs.
Observe = Callable[[str], AbstractContextManager[Any]]


class HostAddress(int):
    """The address of an input that is in the host's memory, though the executable is a GPU's."""


@dataclass(frozen=True)
class Job:
    """What is to be compiled. Every input and output is dense and row-major.

    `updates` maps the position of an output to the position of an input that it overwrites.
    Those inputs are written only after the last check that can fail, and overlap no other input.
    `constants` lists inputs whose contents never change: work that depends only on them is done
    in the first run and kept. `symbols` names the run-time sizes, in the order that a run takes.
    """

    graph: Graph
    symbols: tuple[Symbol, ...]
    updates: Mapping[int, int]
    constants: tuple[int, ...]
    scratch_limit: int | None


@dataclass(frozen=True)
class Compilation:
    """`results` gives the type of each output that is allocated for the caller, by position."""

    optimized: Graph
    rewrites: tuple[Rewrite, ...]
    program: Program
    results: Mapping[int, Type]


class Executable(Protocol):
    """A back end's code for a job. Python runs its `host_nodes`, between the kernels."""

    kernels: tuple[KernelReport, ...]
    rewrites: tuple[Rewrite, ...]
    host_nodes: tuple[Node, ...]

    @property
    def scratch_bytes(self) -> int:
        """Of the latest run."""

    def run(
        self,
        addresses: Sequence[int],
        symbol_values: tuple[int, ...],
        allocate: Allocate | None = None,
        observe: Observe | None = None,
    ) -> list[Any]:
        """The outputs that are not updates, in order."""


class Backend(Protocol):
    @property
    def machine(self) -> Machine: ...

    def decompose(self, graph: Graph) -> Graph:
        """The graph in the primitives that this back end runs."""

    def prepare_loops(self, graph: Graph, job: Job) -> Graph:
        """The optimized graph, in the form that the scheduler does best with."""

    def load(self, job: Job, compilation: Compilation) -> Executable: ...
