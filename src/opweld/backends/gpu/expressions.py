"""Evaluates scalar expressions on blocks: a loop variable holds many of its values at once."""

import functools
from collections.abc import Callable, Collection, Iterable

from opweld.backends.gpu import instructions
from opweld.backends.gpu.instructions import constant, convert, extreme, operate
from opweld.backends.gpu.memory import Memory
from opweld.backends.gpu.writer import Block, Function
from opweld.errors import InternalError
from opweld.ir import dtypes, sizes
from opweld.ir.dtypes import INT32, INT64, DType
from opweld.ir.scalar import (
    Apply,
    Buffer,
    Checked,
    Computed,
    Const,
    Expr,
    Failure,
    Index,
    Load,
    Rewriter,
)
from opweld.ir.sizes import Atom, Binary, Size

# The words that `status` points to: the number of the check that failed, or 0, then its details.
STATUS_WORDS = 4


def index_type(*extents: Size) -> DType:
    """32 bits where that is sure to be enough, since a GPU's integers have no more."""
    ends = (end for extent in extents for end in sizes.bounds(extent))
    return INT32 if all(isinstance(end, int) and abs(end) < 2**30 for end in ends) else INT64


class Evaluator:
    """`symbol` gives the value of a run-time size. Each check adds itself to `failures`."""

    def __init__(
        self,
        f: Function,
        memory: Memory,
        symbol: Callable[[Atom], Block],
        failures: dict[Failure, int],
    ) -> None:
        self.f, self.memory, self.symbol, self.failures = f, memory, symbol, failures
        self.positions: dict[Atom, Block] = {}
        # For a variable whose block may pass the end of its loop, the elements that do not.
        self.masks: dict[Atom, Block] = {}
        # The variables whose block is all of a loop from 0, with the axis that each lies along.
        self.whole: dict[Atom, int] = {}
        self.values: dict[Expr, Block] = {}
        # What earlier nests have stored, and still have in registers.
        self.held: dict[Buffer, tuple[Size, Block]] = {}

    def mask(self, leaves: Iterable[Atom]) -> Block | None:
        masks = sorted({self.masks[x] for x in leaves if x in self.masks}, key=_outermost_first)
        both = functools.partial(operate, self.f, "bitwise_and")
        return functools.reduce(both, masks) if masks else None

    def blocks_of(self, leaves: Collection[Atom]) -> list[Block]:
        """The positions and masks of the loop variables among `leaves`."""
        return [table[x] for table in (self.positions, self.masks) for x in leaves if x in table]

    def value(self, expr: Expr) -> Block:
        if expr not in self.values:
            self.values[expr] = self._evaluate(expr)
        return self.values[expr]

    def _evaluate(self, expr: Expr) -> Block:
        match expr:
            case Const(value, dtype):
                return constant(self.f, value, dtype)
            case Index(size):
                return convert(self.f, self.index(size, index_type(size)), INT64)
            case Load(buffer):
                if held := self._from_registers(expr):
                    return held
                return self.memory.load(buffer, self.offset(expr), self.mask(expr.leaves))
            case Apply("cast", (x,), dtype):
                return convert(self.f, self.value(x), dtype)
            case Apply("bitcast", (x,), dtype):
                return instructions.bitcast(self.f, self.value(x), dtype)
            case Apply(function, operands):
                return operate(self.f, function, *map(self.value, operands))
            case Checked():
                return self._check(expr)
        raise InternalError(f"{type(expr).__name__} was not prepared")

    def _from_registers(self, load: Load) -> Block | None:
        """The stored elements themselves, or the first of each row, by which a norm is shifted."""
        if load.buffer not in self.held:
            return None
        f, (address, value) = self.f, self.held[load.buffer]
        gone = sizes.leaves(address) - sizes.leaves(load.address)
        if not self.whole.keys() >= gone:
            return None
        if Rewriter(dict.fromkeys(gone, 0)).size(address) != load.address:
            return None
        for variable in sorted(gone, key=self.whole.__getitem__):
            is_first = operate(f, "equal", self.positions[variable], 0)
            value = instructions.pick(f, value, is_first, [self.whole[variable]])
        return value

    def offset(self, load: Load) -> Block:
        return self.index(load.address, index_type(sizes.product(load.buffer.shape)))

    def index(self, size: Size, dtype: DType) -> Block:
        """Only the result has to fit `dtype`: a term that wraps around does no harm."""
        f, terms = self.f, []
        for monomial, factor in sizes.terms(size).items():
            factors = [convert(f, self._atom(atom), dtype) for atom in monomial]
            factors += [constant(f, factor, dtype)] if factor != 1 or not monomial else []
            terms.append(self._chain("multiply", factors))
        return self._chain("add", terms or [constant(f, 0, dtype)])

    def _chain(self, function: str, operands: list[Block]) -> Block:
        step = functools.partial(operate, self.f, function)
        return functools.reduce(step, sorted(operands, key=_outermost_first))

    def _atom(self, atom: Atom) -> Block:
        f = self.f
        if isinstance(atom, Computed):
            return self.value(atom.expr)
        if not isinstance(atom, Binary):
            return self.positions.get(atom) or self.symbol(atom)
        dtype = index_type(atom.left, atom.right)
        a, b = self.index(atom.left, dtype), self.index(atom.right, dtype)
        if atom.function != "floordiv":
            return operate(f, f"{atom.function}imum", a, b)
        b = b if isinstance(atom.right, int) else operate(f, "maximum", b, 1)
        if sizes.known_at_most(0, atom.left):
            return f.pure("{} // {}", dtype, a, b)
        sign = f.pure(f"{{}} >> {8 * dtype.itemsize - 1}", dtype, a)
        return f.pure("(({0} ^ {2}) // {1}) ^ {2}", dtype, a, b, sign)

    def _check(self, expr: Checked) -> Block:
        """The first program to fail leaves its number and details. Nothing traps."""
        f, number = self.f, self.failures.setdefault(expr.failure, len(self.failures))
        value, valid = self.value(expr.value), self.value(expr.valid)
        invalid = operate(f, "invert", valid)
        if mask := self.mask(expr.leaves):
            invalid = operate(f, "bitwise_and", invalid, mask)
        nowhere = constant(f, dtypes.limits(INT64)[1], INT64)
        position = operate(f, "where", invalid, self.index(expr.position, INT64), nowhere)
        first = extreme(f, "min", position)
        details = [convert(f, value, INT64), position, self.index(expr.bound, INT64)]

        scope = f.deepest([first, *details])
        branch, record = scope.child(), scope.child().child()
        words = ", ".join(f"tl.full((), {x}, tl.int64)" for x in (0, f"first_check + {number}"))
        before = f.emit(branch, f"tl.atomic_cas(status, {words})", INT64, ())
        for word, detail in enumerate(details, start=1):
            own = f"tl.where({position} == {first}, {detail}, {nowhere})"
            found = f"tl.reduce({own}, None, minimum)" if position.shape or detail.shape else own
            record.lines.append(f"tl.store(status + {word}, {found})")
        branch.attach(f"if {before} == 0", record)
        scope.attach(f"if {first} != {nowhere}", branch)
        return operate(f, "where", valid, value, 0)


def _outermost_first(block: Block) -> tuple[int, int, str]:
    return block.scope.depth, sum(block.shape), block.name
