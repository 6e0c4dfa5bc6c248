"""What a profile holds."""

from collections import defaultdict
from dataclasses import dataclass, field

from opweld.ir.source import Source
from opweld.transforms.log import Rewrite


@dataclass(frozen=True)
class DrawnOp:
    """An op in a kernel. `operands` are the positions of earlier ones in the same kernel."""

    name: str
    type: str
    source: Source | None
    operands: tuple[int, ...]


@dataclass(frozen=True)
class KernelProfile:
    """One kernel, or one op that PyTorch runs, which has no `code`, `flops` or `predicted_seconds`.

    Its `name` has the module and the line of its first main op, and `modules` the module of each.
    The shares compare its rates with this machine's bandwidth and peak. It reads the named
    `inputs`, and what the kernels at the positions `after` wrote.
    """

    name: str
    summary: str
    sources: tuple[Source, ...]
    seconds: float
    predicted_seconds: float
    bytes: int
    flops: int
    bandwidth_share: float
    peak_share: float
    modules: tuple[str, ...]
    inputs: tuple[str, ...] = field(repr=False)
    after: tuple[int, ...] = field(repr=False)
    ops: tuple[DrawnOp, ...] = field(repr=False)
    code: str = field(repr=False)


@dataclass(frozen=True, repr=False)
class Measurements:
    """`bandwidth` is in bytes a second and `peak` in float32 operations a second.

    `refusals` say why fusions were not made, and `compilations` why each version was compiled.
    """

    title: str
    kernels: tuple[KernelProfile, ...]
    threads: int
    bandwidth: float
    peak: float
    rewrites: tuple[Rewrite, ...]
    refusals: tuple[str, ...]
    compilations: tuple[str, ...]

    @property
    def seconds(self) -> float:
        """The time in all kernels."""
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def modules(self) -> dict[str, float]:
        """The seconds by module, from the most. A kernel's time is shared among its main ops."""
        totals: defaultdict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            for module in kernel.modules:
                totals[module or "outside any module"] += kernel.seconds / len(kernel.modules)
        return dict(sorted(totals.items(), key=lambda pair: -pair[1]))
