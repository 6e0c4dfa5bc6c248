"""What users are told of a kernel: its ops, and the lines that they come from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opweld.ir.graph import Node
from opweld.ir.source import Source

if TYPE_CHECKING:
    from opweld.ir.loops import Kernel

# Ops that cost nothing, which the table leaves out.
FREE_OPS = ("broadcast", "reshape", "transpose", "slice", "full")
_MAIN_OPS = ("matmul", "conv", "scatter_reduce", "reduce", "take")


@dataclass(frozen=True)
class KernelReport:
    name: str
    ops: tuple[str, ...]
    sources: tuple[Source, ...]

    @property
    def summary(self) -> str:
        """The ops that cost something, each with its count, and the main ones first."""
        counts = self._counts().items()
        return ", ".join(op if count == 1 else f"{count} {op}" for op, count in counts) or "copy"

    @property
    def label(self) -> str:
        """What other tools call the kernel."""
        return f"opweld::{self.name}_{self.gist}"

    @property
    def gist(self) -> str:
        return "_".join(list(self._counts())[:3]) or "copy"

    def _counts(self) -> Counter[str]:
        ops = sorted(self.ops, key=lambda op: op not in _MAIN_OPS)
        return Counter(op for op in ops if op not in FREE_OPS)


def describe_kernel(number: int, kernel: "Kernel") -> KernelReport:
    sources = dict.fromkeys(node.source for node in kernel.nodes if node.source)
    return KernelReport(f"kernel{number}", tuple(map(op_name, kernel.nodes)), tuple(sources))


def main_sources(nodes: Iterable[Node]) -> list[Source]:
    """The lines of the ops that a kernel is likely to spend most time on."""

    def rank(node: Node) -> tuple[int, bool]:
        name = op_name(node)
        weight = _MAIN_OPS.index(name) if name in _MAIN_OPS else len(_MAIN_OPS) + (name in FREE_OPS)
        return weight, not (node.source and node.source.module)

    ranked = [(rank(node), node.source) for node in nodes if node.source]
    best = min((own for own, _ in ranked), default=None)
    return [source for own, source in ranked if own == best]


def op_name(node: Node) -> str:
    # Users know a segment loop by the scatter that it carries out.
    return "scatter_reduce" if node.op.name == "segment_reduce" else node.op.name


def is_collective(node: Node) -> bool:
    """An exchange between processes runs on the host, and is no fallback."""
    return getattr(node.op, "collective", False)
