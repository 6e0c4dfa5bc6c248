"""What a compiled model holds: its kernels, rewrites, fallbacks and memory."""

from collections.abc import Iterable
from dataclasses import dataclass

from opweld.ir.source import Source
from opweld.transforms.log import Rewrite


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
