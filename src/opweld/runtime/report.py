"""What a compiled model holds: its kernels, rewrites, fallbacks and memory."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from opweld.backends.kernel_reports import KernelReport
from opweld.ir.source import Source
from opweld.transforms.log import Rewrite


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
    causes: tuple[str, ...] = ()  # of the latest compilations

    def __rich__(self) -> Table:
        summary = (
            f"kernels: {len(self.kernels)}, fallbacks: {len(self.fallbacks)}, "
            f"scratch: {self.scratch_bytes:,} bytes, compilations: {self.compilations}"
        )
        table = Table("Step", "What", "Where", caption=summary, box=box.SIMPLE_HEAD, min_width=72)

        def add(step: str, what: str, sources: Iterable[Source | None]) -> None:
            # Text, not str, which rich would read as markup.
            table.add_row(Text(step), Text(what), Text(short_places(sources)))

        for kernel in self.kernels:
            add(kernel.name, kernel.summary, kernel.sources)
        for rewrite in self.rewrites:
            add("rewrite", rewrite.name, [rewrite.source])
        for fallback in self.fallbacks:
            add("fallback", fallback.name, [fallback.source])
        for cause in self.causes:
            add("compiled", cause, [])
        return table

    def __str__(self) -> str:
        return plain_text(self)


def short_places(sources: Iterable[Source | None]) -> str:
    """Such as `model.py:7, 12; layers.py:40`."""
    files: dict[str, set[int]] = {}
    for source in filter(None, sources):
        files.setdefault(os.path.basename(source.file), set()).add(source.line)
    return "; ".join(f"{name}:{', '.join(map(str, sorted(x)))}" for name, x in files.items())


def plain_text(table: RenderableType, width: int = 100) -> str:
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def join_reports(parts: Iterable[Report], compilations: int, causes: Iterable[str] = ()) -> Report:
    """One report for executables that run one after another, such as forward and backward."""
    parts = list(parts)
    return Report(
        tuple(kernel for part in parts for kernel in part.kernels),
        tuple(rewrite for part in parts for rewrite in part.rewrites),
        tuple(fallback for part in parts for fallback in part.fallbacks),
        max((part.scratch_bytes for part in parts), default=0),
        compilations,
        tuple(causes),
    )
