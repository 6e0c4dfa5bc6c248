"""A CPU's executables in the cache. Finding one there needs none of the compiler."""

from collections.abc import Sequence

from opweld.backends.cpu import plan
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.target import Target
from opweld.runtime import cache
from opweld.transforms.log import RewriteLog


def find(key: str, target: Target, files: Sequence[str] = ()) -> CpuExecutable | None:
    if not (content := cache.read(key)):
        return None
    stored, log = plan.from_bytes(content, files), RewriteLog()
    for rewrite in stored.rewrites:
        log.note(rewrite.name, rewrite.source)
    return CpuExecutable(stored, target)


def keep(key: str, made: CpuExecutable, files: Sequence[str] = ()) -> None:
    """A plan that calls Python cannot be stored."""
    if not any(phase.call for phase in (*made.plan.setup, *made.plan.phases)):
        cache.write(key, plan.to_bytes(made.plan, files))
