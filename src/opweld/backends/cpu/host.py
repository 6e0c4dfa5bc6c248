"""Describes the CPU that this process runs on."""

import dataclasses
import functools
import os
from pathlib import Path

import llvmlite.binding as llvm

from opweld.backends.cpu.target import Target
from opweld.backends.cpu.threads import team
from opweld.errors import InvalidArgument
from opweld.schedule.machine import Machine

WIDTH_VARIABLE = "OPWELD_VECTOR_BITS"
# The bytes of the three levels of cache, where the system does not tell.
USUAL_CACHES = 32 << 10, 512 << 10, 8 << 20
# These CPUs take their widest vectors in two halves.
_UNIT_BITS = {"znver1": 128, "znver4": 256}


def host_target() -> Target:
    """This CPU, held to the vector width in `OPWELD_VECTOR_BITS` if that is set."""
    bits = os.environ.get(WIDTH_VARIABLE, "").strip() or "512"
    if bits not in ("32", "128", "256", "512"):
        raise InvalidArgument(f"{WIDTH_VARIABLE} needs 32, 128, 256 or 512, got {bits!r}")
    return _target(int(bits), max(2, team().size()))


@functools.cache
def _target(most_bits: int, cores: int) -> Target:
    name = host = llvm.get_host_cpu_name()
    try:
        known = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system. The name then implies them.
        known = {}
    features = {feature for feature, present in known.items() if present}
    is_x86 = "sse2" in features
    if is_x86 and most_bits < 512:
        name, features = "x86-64", {f for f in features if not f.startswith(("avx512", "avx10"))}
    bits = 512 if "avx512vl" in features else 256 if "avx2" in features else 128
    registers = 16 if is_x86 and bits < 512 else 32
    has_dot = "avx512bf16" in features
    first, second, third = map(_cache_bytes, (1, 2, 3), USUAL_CACHES)
    width = min(bits, most_bits)
    machine = Machine(width // 8, registers, first, second, third, cores, bfloat16_dot=has_dot)
    machine = dataclasses.replace(machine, prefetches_near=host == "znver5")
    if width > _UNIT_BITS.get(host, width):
        machine = dataclasses.replace(machine, multiply_adds=1, bandwidths=(16, 10, 5))
    return Target(name, frozenset(features), machine, frozenset(known.keys() - features))


def _cache_bytes(level: int, usual: int) -> int:
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        if (folder / "size").exists() and int((folder / "level").read_text()) == level:
            return int((folder / "size").read_text().strip().rstrip("K")) << 10
    return usual
