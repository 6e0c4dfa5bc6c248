"""Integer polynomials: the one algebra for symbolic sizes, loop bounds and addresses.

A `Size` is an int or a `Poly` over atoms. `a % b` is written `a - b * (a // b)`, so splitting an
index and flattening it again cancels with no rule of its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from opweld.ir.interning import Interned, cached


class Atom(Interned):
    """A factor that the algebra does not look into. By default it is an unknown of at least 0."""

    # Whether it holds something other than sizes.
    is_opaque = False

    @cached
    def leaves(self) -> frozenset[Atom]:
        """The unknowns that the atom's value depends on."""
        return frozenset((self,))

    @cached
    def size(self) -> Poly:
        return Poly({(self,): 1})

    def rebuild(self, change: Callable[[Size], Size]) -> Size:
        """The atom with `change` applied to the sizes inside it."""
        return self.size

    def bounds(self) -> tuple[Size | None, Size | None]:
        """The least and greatest value over all loop variables, or None where unknown."""
        return self.size, self.size

    def estimate(self) -> int:
        raise NotImplementedError


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A sum of products of atoms with integer coefficients. It is never a plain number."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (int, Poly)):
            return NotImplemented
        if not other:
            return self
        summed = self.terms.copy()
        for monomial, factor in terms(other).items():
            summed[monomial] = summed.get(monomial, 0) + factor
        return _from_terms(summed)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return (
                self
                if other == 1
                else other and Poly({m: f * other for m, f in self.terms.items()})
            )
        if not isinstance(other, Poly):
            return NotImplemented
        return _collect(
            (tuple(sorted(left + right, key=_serial)), a * b)
            for left, a in self.terms.items()
            for right, b in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    @cached
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @cached
    def leaves(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.leaves for atom in self.atoms))

    @cached
    def opaque(self) -> tuple[Atom, ...]:
        """The opaque atoms, also those inside other atoms."""
        found = [atom for atom in self.atoms if atom.is_opaque]
        for atom in self.atoms:
            for side in (atom.left, atom.right) if isinstance(atom, Binary) else ():
                found += side.opaque if isinstance(side, Poly) else ()
        return tuple(found)

    @cached
    def estimate(self) -> int:
        return _number(self, lambda atom: atom.estimate())

    def __repr__(self) -> str:
        return to_text(self, repr)


Size: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom):
    """A size given at run time. `typical` guides tuning only; `least` is a promise."""

    name: str
    typical: int
    least: int

    def estimate(self) -> int:
        return self.typical

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Variable(Atom):
    """A loop variable. It stays in [0, extent)."""

    name: str
    extent: Size

    def bounds(self) -> tuple[Size | None, Size | None]:
        return 0, self.extent - 1

    def estimate(self) -> int:
        return 0

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom):
    """`floordiv` by a positive size, `min` or `max`, where the algebra cannot resolve it."""

    function: str
    left: Size
    right: Size

    @cached
    def leaves(self) -> frozenset[Atom]:
        return leaves(self.left) | leaves(self.right)

    def rebuild(self, change: Callable[[Size], Size]) -> Size:
        left, right = change(self.left), change(self.right)
        is_same = left is self.left and right is self.right
        return self.size if is_same else ON_SIZES[self.function](left, right)

    def bounds(self) -> tuple[Size | None, Size | None]:
        function = ON_SIZES[self.function]
        low, high = (
            None if a is None or b is None else function(a, b)
            for a, b in zip(bounds(self.left), bounds(self.right), strict=True)
        )
        return low, high

    def estimate(self) -> int:
        return self.size.estimate

    def __repr__(self) -> str:
        return repr(self.size)


def symbol(name: str, typical: int = 1024, least: int = 0) -> Poly:
    return Symbol(name, typical, least).size


def terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Poly) else {(): size} if size else {}


def leaves(size: Size) -> frozenset[Atom]:
    return size.leaves if isinstance(size, Poly) else frozenset()


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is no more than one."""
    return size.atoms[0] if isinstance(size, Poly) and size == size.atoms[0].size else None


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)  # type: ignore[arg-type]


def map_atoms(size: Size, change: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    changed = {x: new for x in size.atoms if (new := change(x)) is not x.size and new != x.size}
    if not changed:
        return size
    items: list[tuple[Monomial, int]] = []
    for monomial, factor in size.terms.items():
        if changed.keys().isdisjoint(monomial):
            items.append((monomial, factor))
        else:
            new = product([changed.get(atom, atom.size) for atom in monomial])
            items += [(part, factor * scale) for part, scale in terms(new).items()]
    return _collect(items)


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    """`size` with some of its leaves replaced."""
    if leaves(size).isdisjoint(values):
        return size
    return map_atoms(
        size,
        lambda atom: (
            values[atom] if atom in values else atom.rebuild(lambda s: substitute(s, values))
        ),
    )


def evaluate(size: Size, values: Mapping[Atom, int]) -> int:
    """The number that `size` stands for when every leaf is given."""
    return size if isinstance(size, int) else _number(size, values.__getitem__)


def estimate(size: Size) -> int:
    """A likely value. It may steer speed, and never a result."""
    return size if isinstance(size, int) else size.estimate


def _number(size: Size, value_of: Callable[[Atom], int]) -> int:
    total = 0
    for monomial, factor in terms(size).items():
        for atom in monomial:
            if isinstance(atom, Binary):
                sides = _number(atom.left, value_of), _number(atom.right, value_of)
                factor *= ON_NUMBERS[atom.function](*sides)
            else:
                factor *= value_of(atom)
        total += factor
    return total


def to_text(size: Size, name_of: Callable[[Atom], str], *, in_order: bool = False) -> str:
    """An expression in Python, which calls the functions of `ON_NUMBERS`.

    With `in_order`, its terms are sorted, so the text does not depend on how it was computed.
    """

    def factor_text(atom: Atom) -> str:
        if not isinstance(atom, Binary):
            return name_of(atom)
        left, right = (to_text(x, name_of, in_order=in_order) for x in (atom.left, atom.right))
        return f"{atom.function}({left}, {right})"

    return terms_as_text(size, factor_text, in_order=in_order)


def terms_as_text(size: Size, factor_text: Callable[[Atom], str], *, in_order: bool = False) -> str:
    parts = [(sorted(map(factor_text, atoms)), factor) for atoms, factor in terms(size).items()]
    if in_order:
        parts.sort(key=lambda part: (part[1] < 0, not part[0], -abs(part[1]), part[0]))
    texts = (
        "*".join([str(factor)] * (factor != 1 or not names) + names) for names, factor in parts
    )
    return " + ".join(texts).replace("+ -1*", "- ").replace("+ -", "- ") or "0"


@functools.lru_cache(maxsize=1024)
def stride(size: Size, variable: Atom) -> Size | None:
    """How far `size` moves for one step of `variable`, or None if not by a fixed amount."""
    steps = []
    for monomial, factor in terms(size).items():
        moving = [atom for atom in monomial if variable in atom.leaves]
        if moving == [variable]:
            steps.append((tuple(atom for atom in monomial if atom is not variable), factor))
        elif moving:
            return None
    return _collect(steps)


def bounds(size: Size) -> tuple[Size | None, Size | None]:
    """The least and greatest value over all loop variables, or None where unknown."""
    total: list[Size | None] = [0, 0]
    for monomial, factor in terms(size).items():
        ranges = [atom.bounds() for atom in monomial]
        if len(monomial) > 1 and not all(map(_never_negative, monomial)):
            return None, None
        for side in (0, 1):
            ends = [pair[side if factor > 0 else 1 - side] for pair in ranges]
            known, so_far = [end for end in ends if end is not None], total[side]
            if so_far is None or len(known) < len(ends):
                total[side] = None
            else:
                total[side] = so_far + factor * product(known)
    return total[0], total[1]


def known_at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved. False means only that it could not."""
    gap = b - a
    return gap >= 0 if isinstance(gap, int) else _is_at_least_zero(gap)


@functools.lru_cache(maxsize=4096)
def _is_at_least_zero(gap: Poly) -> bool:
    raised = map_atoms(gap, lambda x: x.size + x.least if isinstance(x, Symbol) else x.size)
    if all(f > 0 and all(map(_never_negative, m)) for m, f in terms(raised).items()):
        return True
    for atom in gap.atoms:
        slope = _divide(gap, atom.size)[0]
        if isinstance(atom, Binary) and atom.function != "floordiv" and isinstance(slope, int):
            rest = gap - slope * atom.size
            either = (known_at_most(0, rest + slope * side) for side in (atom.left, atom.right))
            return any(either) if (atom.function == "max") == (slope > 0) else all(either)
    return False


def minimum(a: Size, b: Size) -> Size:
    return a if known_at_most(a, b) else b if known_at_most(b, a) else Binary("min", a, b).size


def maximum(a: Size, b: Size) -> Size:
    return b if known_at_most(a, b) else a if known_at_most(b, a) else Binary("max", a, b).size


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if `b` divides `a` whatever the symbols are."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    quotient, rest = _divide(a, b) if b != 0 else (0, 1)
    return quotient if rest == 0 else None


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `index`."""
    position: Size = 0
    for coordinate, extent in zip(index, shape, strict=True):
        position = position * extent + coordinate
    return position


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The index at a row-major position."""
    if 0 in shape:
        return (0,) * len(shape)
    above = [position // product(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(
        above[axis] - shape[axis] * above[axis - 1] if axis else above[0]
        for axis in range(len(shape))
    )


def _serial(atom: Atom) -> int:
    return atom.serial


def _collect(items: Iterable[tuple[Monomial, int]]) -> Size:
    summed: dict[Monomial, int] = {}
    for monomial, factor in items:
        summed[monomial] = summed.get(monomial, 0) + factor
    return _from_terms(summed)


def _from_terms(summed: dict[Monomial, int]) -> Size:
    if 0 in summed.values():
        summed = {monomial: factor for monomial, factor in summed.items() if factor}
    return Poly(summed) if any(summed) else summed.get((), 0)


def _never_negative(atom: Atom) -> bool:
    if not isinstance(atom, Binary):
        return True
    if atom.function == "floordiv":
        return known_at_most(0, atom.left)
    sides = (known_at_most(0, side) for side in (atom.left, atom.right))
    return all(sides) if atom.function == "min" else any(sides)


def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Polynomial long division: `a == quotient * b + rest`."""
    lead, scale = max(terms(b).items(), key=lambda t: (len(t[0]), [x.serial for x in t[0]]))
    quotient: Size = 0
    while True:
        step = _collect(
            (remaining, factor // scale)
            for monomial, factor in terms(a).items()
            if factor % scale == 0 and (remaining := _without(monomial, lead)) is not None
        )
        if step == 0:
            return quotient, a
        quotient, a = quotient + step, a - step * b


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for atom in factors:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _within(size: Size, start: Size, stop: Size) -> bool:
    low, high = bounds(size)
    if low is None or high is None:
        return False
    return known_at_most(start, low) and known_at_most(high + 1, stop)


@functools.lru_cache(maxsize=4096)
def _floor_divide(a: Size, b: Size) -> Size:
    """Division by a size that is zero only where nothing is computed, so that gives zero."""
    if b in (0, 1):
        return a * b
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient, rest = _divide(a, b)
    # (80 + j) // 64 is 1 + (16 + j) // 64.
    if isinstance(b, int) and 0 < b <= (constant := terms(rest).get((), 0)):
        quotient, rest = quotient + constant // b, rest - constant // b * b
    if rest == 0 or _within(rest, 0, b):
        return quotient
    if isinstance(rest, int) and isinstance(b, int):
        return quotient + rest // b
    if rest == -1:
        return quotient - 1
    inner = as_atom(rest)
    if isinstance(inner, Binary) and inner.function == "floordiv":
        return quotient + inner.left // (inner.right * b)
    # (16 * i + j) // 64 is i // 4 when j < 16.
    for variable in sorted(leaves(rest), key=_serial):
        unit = stride(rest, variable) if isinstance(variable, Variable) else None
        if unit is not None and unit not in (0, 1) and (units := exact_quotient(b, unit)):
            high, low = _divide(rest, unit)
            if known_at_most(0, unit) and _within(low, 0, unit):
                return quotient + high // units
    return quotient + Binary("floordiv", rest, b).size


ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: b and a // b,
    "min": min,
    "max": max,
}
ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": _floor_divide,
    "min": minimum,
    "max": maximum,
}
