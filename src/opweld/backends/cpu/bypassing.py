"""Stores that pass by the caches, which x86 calls non-temporal."""

import functools
from collections.abc import Sequence

from opweld.backends.cpu.expressions import Evaluator, lane_of
from opweld.backends.cpu.writer import Register, Scope
from opweld.ir import sizes
from opweld.ir.dtypes import BOOL
from opweld.ir.scalar import Load
from opweld.schedule.machine import ALIGNMENT


def can_bypass(evaluator: Evaluator, target: Load) -> bool:
    """Whether it is a whole vector, a whole number of vectors from the start of its buffer."""
    lane = lane_of(target.leaves)
    if "sse2" not in evaluator.environment.target.features or not lane or lane in evaluator.masks:
        return False
    is_whole = sizes.exact_quotient(target.address - lane.size, lane.extent) is not None
    length = sizes.estimate(lane.extent) * target.dtype.itemsize
    return is_whole and 16 <= length <= ALIGNMENT and target.dtype != BOOL


def store_past_caches(
    evaluator: Evaluator, scope: Scope, stores: Sequence[tuple[Load, Register]]
) -> None:
    """These stores fault unless they are aligned, and a caller's array need not be.

    One branch decides for all of them, or LLVM would pull their woven polynomials apart.
    """
    if not stores:
        return
    f, past, plain = evaluator.f, [], []
    for target, value in stores:
        lane = lane_of(target.leaves)
        assert lane
        lanes, size = sizes.estimate(lane.extent), target.dtype.itemsize
        pointer = evaluator.pointer(target.buffer, target.address - lane.size)
        store = f"store {f.splat(value, lanes)}, {pointer}"
        past.append(f"{store}, align {lanes * size}, !nontemporal !{{i32 1}}")
        plain.append(f"{store}, align {size}")
    starts = (f.convert("ptrtoint", evaluator.pointer(x.buffer, 0), "i64") for x, _ in stores)
    bits = functools.reduce(functools.partial(f.binary, "or"), dict.fromkeys(starts))
    f.either(scope, f.binary("icmp eq", f.binary("and", bits, ALIGNMENT - 1), 0), past, plain)
