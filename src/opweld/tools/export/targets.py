"""The CPUs that an object file can be made for. The system is always Linux."""

import dataclasses

import llvmlite.binding as llvm

from opweld.backends.cpu.host import USUAL_CACHES, host_target
from opweld.backends.cpu.target import Target
from opweld.ir.graph import reject
from opweld.schedule.machine import Machine

NATIVE = "native"
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# Work is cut into enough tasks for this many cores, since the caller's are not known.
_CORES = 8
# The triple, LLVM's name, the features that we ask about, and the vectors' bytes and number.
_LEVELS = {
    "x86-64-v3": (_X86, "x86-64-v3", (), 32, 16),
    "x86-64-v4": (_X86, "x86-64-v4", ("avx512f",), 64, 32),
    "armv8-a": (_ARM, "generic", ("neon",), 16, 32),
}
CPUS = NATIVE, *_LEVELS


def target_for(cpu: str) -> Target:
    if cpu == NATIVE:
        family = llvm.get_process_triple().partition("-")[0]
        return dataclasses.replace(host_target(), triple=f"{family}-unknown-linux-gnu")
    if cpu not in _LEVELS:
        reject("--cpu", f"one of {', '.join(CPUS)}", repr(cpu))
    triple, name, features, width, registers = _LEVELS[cpu]
    machine = Machine(width, registers, *USUAL_CACHES, cores=_CORES)
    return Target(name, frozenset(features), machine, triple=triple)
