"""What a compiled model holds: its kernels, rewrites, fallbacks and memory."""

import io
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opweld.ir.source import Source
from opweld.transforms.log import Rewrite

# Ops that cost nothing, which the table leaves out.
_FREE = ("broadcast", "reshape", "transpose", "slice", "full")


@dataclass(frozen=True)
class KernelReport:
    name: str
    ops: tuple[str, ...]
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Fallback:
    """Work that PyTorch does for us."""

    name: str
    source: Source | None


@dataclass(frozen=True)
class Report:
    kernels: tuple[KernelReport, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()
    scratch_bytes: int = 0
    compilations: int = 0

    def __rich__(self) -> Table:
        summary = (
            f"kernels: {len(self.kernels)}, fallbacks: {len(self.fallbacks)}, "
            f"scratch: {self.scratch_bytes:,} bytes, compilations: {self.compilations}"
        )
        table = Table("Step", "What", "Where", caption=summary, box=box.SIMPLE_HEAD, min_width=72)

        def add(step: str, what: str, sources: Iterable[Source | None]) -> None:
            places = (f"{os.path.basename(x.file)}:{x.line}" for x in sources if x)
            # Text, not str, which rich would read as markup.
            table.add_row(Text(step), Text(what), Text(", ".join(dict.fromkeys(places))))

        for kernel in self.kernels:
            counts = Counter(op for op in kernel.ops if op not in _FREE).items()
            ops = ", ".join(op if count == 1 else f"{count} {op}" for op, count in counts)
            add(kernel.name, ops or "copy", kernel.sources)
        for rewrite in self.rewrites:
            add("rewrite", rewrite.name, [rewrite.source])
        for fallback in self.fallbacks:
            add("fallback", fallback.name, [fallback.source])
        return table

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def join_reports(parts: Iterable[Report], compilations: int) -> Report:
    """One report for executables that run one after another, such as forward and backward."""
    parts = list(parts)
    return Report(
        tuple(kernel for part in parts for kernel in part.kernels),
        tuple(rewrite for part in parts for rewrite in part.rewrites),
        tuple(fallback for part in parts for fallback in part.fallbacks),
        max((part.scratch_bytes for part in parts), default=0),
        compilations,
    )
