"""The share of the CPUs that a container may use. OpenMP counts all of the machine's."""

import contextlib
import math
from pathlib import Path, PurePosixPath

# The files that hold the microseconds allowed and their period, in cgroups 2 and 1.
_LAYOUTS = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The least quota of this process's control group and those above it, in whole CPUs."""
    membership, quotas = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for name in _LAYOUTS.keys() & controllers.split(","):
            path = PurePosixPath(group.lstrip("/"))
            for level in (path, *path.parents):
                folder = root / "sys/fs/cgroup" / name / level
                # A container sees only the end of its path, and the topmost group has no limit.
                with contextlib.suppress(OSError):
                    allowed, period = " ".join(
                        map(Path.read_text, map(folder.joinpath, _LAYOUTS[name]))
                    ).split()
                    if allowed.isdecimal():
                        quotas.append(math.ceil(int(allowed) / int(period)))
    return min(quotas, default=None)
