"""Names the offsets of a concatenation's pieces, and of the matrices in a stack of weights.

Then the kernels of a loop over groups differ only in an operand, and share their code.
"""

import dataclasses
import math
from typing import Any

from opweld.ir import sizes
from opweld.ir.loops import Kernel, Nest
from opweld.ir.scalar import Expr, Load, Rewriter
from opweld.ir.sizes import Poly, Size, Symbol, Variable

# A nest may read all of a shorter stack, and each name takes a register.
_MANY_MATRICES = 8


def with_named_offsets(kernel: Kernel) -> tuple[Kernel, dict[sizes.Atom, Size]]:
    """The kernel, and the value of each name."""
    names: dict[Size, sizes.Atom] = {}

    def rename(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or not (found := _offset_of(expr)):
            return expr
        offset, unit = found
        name = names.setdefault(offset // unit, Symbol(f"offset {len(names)}", 0, 0))
        return Load(expr.buffer, (expr.address - offset + unit * name.size,))

    def renamed(nest: Nest) -> Nest:
        if not any(map(_offset_of, (*nest.loads, *(x.target for x in nest.stores)))):
            return nest
        change: Any = Rewriter(rule=rename).expr
        stores = (
            dataclasses.replace(x, index=change(x.target).index, value=change(x.value))
            for x in nest.stores
        )
        hints, ranges = map(change, nest.prefetches), ((change(x), n) for x, n in nest.ranges)
        return dataclasses.replace(
            nest, stores=tuple(stores), prefetches=tuple(hints), ranges=tuple(ranges)
        )

    nests = tuple(map(renamed, kernel.nests))
    values = {name: offset for offset, name in names.items()}
    return dataclasses.replace(kernel, nests=nests) if names else kernel, values


def _offset_of(access: Load) -> tuple[Size, int] | None:
    """A part of its address, and a factor of that which stays in the code to show its alignment.

    It is several terms that are multiples of one size each, or a whole number of matrices.
    """
    terms: dict[sizes.Monomial, int] = {
        atoms: factor
        for atoms, factor in sizes.terms(access.address).items()
        if len(atoms) == 1 and factor > 0 and _is_size(atoms[0])
    }
    if len(terms) > 1:
        return Poly(terms), math.gcd(*terms.values())
    count, *matrix = [access.buffer.shape[at] for at in access.buffer.layout] or [0]
    start, unit = sizes.terms(access.address).get((), 0), sizes.product(matrix)
    is_stack = len(matrix) == 2 and isinstance(count, int) and count >= _MANY_MATRICES
    is_picked = is_stack and isinstance(unit, int) and start >= unit > 0 and start % unit == 0
    return (start, sizes.estimate(unit)) if is_picked else None


def _is_size(atom: sizes.Atom) -> bool:
    return atom.leaves == {atom} and not isinstance(atom, Variable) and not atom.is_opaque
