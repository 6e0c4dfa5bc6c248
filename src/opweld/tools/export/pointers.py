"""Checks the caller's pointers, as far as that can be done."""

import functools
from collections.abc import Iterator

from opweld.backends.cpu.writer import Register
from opweld.ir import sizes
from opweld.tools.export.interface import SCRATCH, SCRATCH_BYTES, Interface, Status
from opweld.tools.export.routine import Routine


def check_pointers(r: Routine, interface: Interface) -> None:
    f, earlier = r.f, list[tuple[Register, Register]]()
    for name, count, unit in _spans(r, interface):
        is_missing = f.binary("and", r.is_null(r.given[name]), f.binary("icmp ne", count, 0))
        r.fail_if(is_missing, Status.BAD_POINTER, f"{name} is null")
        start = r.address(name)
        is_askew = f.binary("icmp ne", f.binary("and", start, unit - 1), 0)
        r.fail_if(is_askew, Status.BAD_POINTER, f"{name} is not aligned to {unit} bytes")
        end, overlaps = f.intrinsic("uadd.sat", start, count), f.constant(0, "i1")
        # Inputs may overlap each other, as nothing writes them.
        if len(earlier) >= len(interface.inputs):
            for other_start, other_end in earlier:
                first = f.intrinsic("umax", start, other_start)
                last = f.intrinsic("umin", end, other_end)
                overlaps = f.binary("or", overlaps, f.binary("icmp ult", first, last))
            r.fail_if(overlaps, Status.BAD_POINTER, f"{name} overlaps an argument before it")
        earlier.append((start, end))


def _spans(r: Routine, interface: Interface) -> Iterator[tuple[str, Register, int]]:
    """The name, the bytes and the alignment of each pointer, in the order of the parameters."""
    known = {sizes.symbol(x).atoms[0]: (r.given[x], r.given[x]) for x in interface.sizes}
    for array in (*interface.inputs, *interface.outputs):
        unit = array.dtype.itemsize
        if array.is_open:
            extents = [r.f.intrinsic("smax", r.given[array.room], r.f.constant(0))]
        else:
            extents = [r.size(extent or 0, known) for extent in array.shape]
        yield array.name, functools.reduce(r.multiply, extents, r.f.constant(unit)), unit
        if array.is_open:
            yield array.found, r.f.constant(8 * len(array.shape)), 8
    yield SCRATCH, r.given[SCRATCH_BYTES], 1
