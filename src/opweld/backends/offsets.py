"""Names the offsets that are sums of run-time sizes, as those of a concatenation's pieces are.

Then the kernels that write such pieces differ only in an operand, and share their code.
"""

import dataclasses
import math
from typing import Any

from opweld.ir import sizes
from opweld.ir.loops import Kernel, Nest
from opweld.ir.scalar import Expr, Load, Rewriter
from opweld.ir.sizes import Poly, Size, Symbol, Variable


def with_named_offsets(kernel: Kernel) -> tuple[Kernel, dict[sizes.Atom, Size]]:
    """The kernel, and the value of each name."""
    names: dict[Size, sizes.Atom] = {}

    def rename(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or not (offset := _offset_of(expr)):
            return expr
        # The common factor stays in the code, where it shows how rows are aligned.
        unit = math.gcd(*sizes.terms(offset).values())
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
        return dataclasses.replace(
            nest, stores=tuple(stores), prefetches=tuple(map(change, nest.prefetches))
        )

    nests = tuple(map(renamed, kernel.nests))
    values = {name: offset for offset, name in names.items()}
    return dataclasses.replace(kernel, nests=nests) if names else kernel, values


def _offset_of(access: Load) -> Size:
    """The terms of its address that are multiples of one size each, if there are several; else 0."""
    terms: dict[sizes.Monomial, int] = {
        atoms: factor
        for atoms, factor in sizes.terms(access.address).items()
        if len(atoms) == 1 and factor > 0 and _is_size(atoms[0])
    }
    return Poly(terms) if len(terms) > 1 else 0


def _is_size(atom: sizes.Atom) -> bool:
    return atom.leaves == {atom} and not isinstance(atom, Variable) and not atom.is_opaque
