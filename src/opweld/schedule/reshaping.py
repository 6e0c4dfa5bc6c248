"""Reorders, splits and joins loops, so that addresses move by fixed steps, the last one by 1."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from opweld.ir import sizes
from opweld.ir.dtypes import BOOL
from opweld.ir.scalar import Computed, Expr, Load, Loop
from opweld.ir.sizes import Atom, Binary, Poly, Shape, Size, Variable
from opweld.ops.primitives.products import is_narrow, is_wide

Values = dict[Atom, Size]


def memory_order(
    loops: Sequence[Loop], exprs: Iterable[Expr], channels_last: bool, last: Collection[Loop] = ()
) -> list[Loop]:
    """`loops` in the order in which they step through the load that most of them move.

    With `channels_last`, a wide loop goes inside narrow ones unless a load has it otherwise.
    """
    variables = {loop.variable for loop in loops}
    loads = [expr for expr in exprs if isinstance(expr, Load)]
    main = max(loads, key=lambda x: (len(x.leaves & variables), x.dtype != BOOL), default=None)
    ordered = order_by(loops, main.address, last) if main else list(loops)
    end = max((at for at, loop in enumerate(ordered) if not is_narrow(loop.count)), default=0)
    if channels_last and end and is_wide(ordered[end].count):
        wide, narrow = ordered[end].variable, {loop.variable for loop in ordered[end + 1 :]}
        if not any(wide in load.leaves and narrow & load.leaves for load in loads):
            ordered.append(ordered.pop(end))
    return ordered


def order_by(loops: Sequence[Loop], address: Size, last: Collection[Loop] = ()) -> list[Loop]:
    """Sorts the loops that move `address`, longest step first. The others keep their places.

    Among equal steps, those in `last` come last.
    """
    moving = [loop for loop in loops if loop.variable in sizes.leaves(address)]
    ordered = iter(sorted(moving, key=lambda x: (-step_length(address, x.variable), x in last)))
    return [next(ordered) if loop in moving else loop for loop in loops]


def layout_from(loops: Sequence[Loop], index: Shape) -> tuple[int, ...]:
    """The order of a buffer's axes under which `loops` write `index` front to back."""

    def depth(axis: int) -> int:
        found = [at for at, loop in enumerate(loops) if loop.variable in sizes.leaves(index[axis])]
        # A scattered axis moves with every loop of its index, and is placed by the one loop left.
        own = [at for at in found if not any(loops[at].variable.size == other for other in index)]
        return (own or found or [-1])[0]

    return tuple(sorted(range(len(index)), key=depth))


def step_length(address: Size, variable: Variable) -> int:
    """Roughly how far `variable` moves `address`: directly, or else through another term."""
    direct, indirect = [], []
    for monomial, factor in sizes.terms(address).items():
        others = (max(2, atom.estimate()) for atom in monomial if variable not in atom.leaves)
        length = abs(factor) * sizes.estimate(sizes.product(others))
        if variable in monomial:
            direct.append(length)
        elif any(variable in atom.leaves for atom in monomial):
            indirect.append(length)
    return max(direct or indirect or [0])


def find_split(loops: Sequence[Loop], places: Iterable[Size]) -> tuple[list[Loop], Values] | None:
    """Splits one loop whose variable is divided by a factor of its extent, if there is one."""
    whole = {loop.variable: loop for loop in loops if loop == Loop.over(loop.variable)}
    for atom in (atom for place in places for atom in _divisions(place)):
        for variable in (v for v in whole if v in atom.leaves):
            step = sizes.stride(atom.left, variable)
            inner = sizes.exact_quotient(atom.right, step) if step else None
            outer = sizes.exact_quotient(variable.extent, inner) if inner else None
            if inner is None or outer is None or 1 in (inner, outer) or sizes.estimate(inner) < 0:
                continue
            high, low = Variable(variable.name + "h", outer), Variable(variable.name + "l", inner)
            at = list(loops).index(whole[variable])
            changed = [*loops[:at], Loop.over(high), Loop.over(low), *loops[at + 1 :]]
            return changed, {variable: high.size * inner + low.size}
    return None


def join(outer: Loop, inner: Loop, places: Iterable[Size]) -> tuple[Loop, Values] | None:
    """One loop for two, if a step of `outer` moves every place as far as the whole of `inner`."""
    if inner != Loop.over(inner.variable) or outer.typical is not None:
        return None
    for place in places:
        steps = [own_stride(place, loop.variable) for loop in (outer, inner)]
        if steps[0] is None or steps[1] is None or steps[0] != steps[1] * inner.count:
            return None
    both = Variable(outer.variable.name + "j", outer.variable.extent * inner.count)
    loop = Loop(both, outer.start * inner.count, outer.count * inner.count)
    return loop, {outer.variable: both.size // inner.count, inner.variable: both.size % inner.count}


def own_stride(place: Size, variable: Variable) -> Size | None:
    """The stride of `variable`, leaving aside the indices that are loaded with its help."""
    plain = sizes.map_atoms(place, lambda atom: 0 if isinstance(atom, Computed) else atom.size)
    return sizes.stride(plain, variable)


def _divisions(size: Size) -> Iterator[Binary]:
    for atom in size.atoms if isinstance(size, Poly) else ():
        if isinstance(atom, Binary):
            if atom.function == "floordiv":
                yield atom
            yield from _divisions(atom.left)
