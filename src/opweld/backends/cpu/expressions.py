"""Evaluates scalar expressions. One that depends on a `Lane` becomes a vector."""

import itertools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from opweld.backends.cpu import instructions
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.writer import Function, Register, Scope, suffix, vector_type
from opweld.errors import InternalError
from opweld.ir import sizes
from opweld.ir.dtypes import BOOL, INT64, DType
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
    Prefetching,
)
from opweld.ir.sizes import Atom, Binary, Size, Variable
from opweld.schedule.cost import LINE_BYTES
from opweld.schedule.machine import LONGEST_STEP

# The largest table that is searched with permutes instead of a gather.
LARGEST_TABLE = 256


@dataclass(frozen=True, eq=False, repr=False)
class Lane(Variable):
    """The position within a vector."""


@dataclass
class Environment:
    """What a kernel's expressions refer to."""

    function: Function
    target: Target
    pointer: Callable[[Buffer], Register]
    size: Callable[[Atom], Register]
    failures: dict[Failure, int]
    frame: Register
    # The buffers that were complete before the kernel began.
    settled: frozenset[Buffer] = frozenset()
    variables: dict[Atom, Register] = field(default_factory=dict)


class Evaluator:
    """Evaluates the expressions of one nest, whose loads stay inside `scope`."""

    def __init__(self, environment: Environment, scope: Scope) -> None:
        self.environment, self.f, self.scope = environment, environment.function, scope
        self.variables = dict(environment.variables)
        self.masks: dict[Atom, Register] = {}
        self.values: dict[Expr, Register] = {}
        # Loads from these buffers may not leave the given loop, because it also stores to them.
        self.pinned: Mapping[Buffer, Scope] = {}
        self.written: Container[Buffer] = ()
        # For each loop of register tiles that pass by a matmul's panel, the position and the count.
        self.passing: dict[int, tuple[Size, Size]] = {}
        # What the present register tile is to prefetch: for each range, its place and its length.
        self.ranges: list[tuple[Buffer, Size, int]] = []
        # Whether the nest's lanes are at most one panel.
        self.is_narrow = False
        # How many lanes are active, where that is known now.
        self._counts: dict[Atom | None, int] = {}
        self._products: dict[tuple[sizes.Monomial, int], Register] = {}
        self._asked: set[tuple[Buffer, Size]] = set()
        self._numbers = itertools.count()

    def counter(self, register: Register, extent: Size) -> Size:
        variable = Variable(f"t{next(self._numbers)}", extent)
        self.variables[variable] = register
        return variable.size

    def lane(self, width: int, active: Size | None = None) -> Size:
        """The lanes of a vector, of which only the first `active` may touch memory."""
        if width == 1:
            return 0
        if active is None or active == width:
            return Lane("lane", width).size
        lane, steps = (
            Lane(f"lane{next(self._numbers)}", width),
            self.f.sequence(range(width), "i32"),
        )
        if isinstance(active, int):
            self._counts[lane] = active
            self.masks[lane] = self.f.sequence([at < active for at in range(width)], "i1")
        else:
            count = self.f.convert("trunc", self.index(sizes.minimum(active, width)), "i32")
            self.masks[lane] = self.f.binary("icmp slt", steps, count)
        return lane.size

    def scope_of(self, leaves: frozenset[Atom]) -> Scope:
        """The outermost scope in which these variables have their values."""
        known = (self.variables.get(leaf) or self.masks.get(leaf) for leaf in leaves)
        return self.within(*filter(None, known))

    def within(self, *registers: Register) -> Scope:
        return max(self.scope, self.f.deepest(registers), key=lambda scope: scope.depth)

    def value(self, expr: Expr) -> Register:
        if expr not in self.values:
            self.values[expr] = self._evaluate(expr)
        return self.values[expr]

    def _evaluate(self, expr: Expr) -> Register:
        match expr:
            case Const(value, dtype):
                return instructions.constant(self.f, value, dtype)
            case Index(size):
                return self.index(size)
            case Load():
                return self._look_up(expr) or self.load_at(expr.buffer, expr.address)
            case Apply("cast", (x,), dtype):
                return instructions.convert(self.f, self.value(x), x.dtype, dtype)
            case Apply("bitcast", (x,), dtype):
                return self.f.convert("bitcast", self.value(x), instructions.element_type(dtype))
            case Apply(function, operands):
                registers = [self.value(x) for x in operands]
                return instructions.operate(self.f, function, registers, operands[-1].dtype)
            case Checked():
                return self._check(expr)
            case Prefetching(value, buffer, address):
                line = LINE_BYTES // buffer.dtype.itemsize
                start = address - sizes.terms(address).get((), 0) % line
                # Vectors side by side share a line.
                if (buffer, start) not in self._asked:
                    self._asked.add((buffer, start))
                    self.prefetch(self.scope_of(expr.leaves), buffer, start)
                return self.value(value)
        raise InternalError(f"{type(expr).__name__} was not prepared")

    def index(self, size: Size) -> Register:
        total = None
        terms, constant = self._terms(size)
        for term in [*terms, self.f.constant(constant)] if constant or not terms else terms:
            total = self.f.binary("add", total, term) if total else term
        assert total
        return total

    def _terms(self, size: Size) -> tuple[list[Register], int]:
        """The terms that vary, those of outer loops first and vectors last, and the constant."""
        parts = sizes.terms(size)
        terms = [self._term(monomial, factor) for monomial, factor in parts.items() if monomial]
        return sorted(terms, key=lambda x: (x.lanes, x.scope.depth)), parts.get((), 0)

    def _term(self, monomial: sizes.Monomial, factor: int) -> Register:
        if (term := self._products.get((monomial, factor))) is None:
            term, *others = sorted(map(self._atom, monomial), key=lambda x: x.scope.depth)
            term = self.f.binary("mul", term, factor) if factor != 1 else term
            for other in others:
                term = self.f.binary("mul", term, other)
            self._products[monomial, factor] = term
        return term

    def _atom(self, atom: Atom) -> Register:
        f = self.f
        if isinstance(atom, Lane):
            return f.sequence(range(sizes.estimate(atom.extent)), "i64")
        if isinstance(atom, Computed):
            return instructions.convert(f, self.value(atom.expr), atom.expr.dtype, INT64)
        if not isinstance(atom, Binary):
            return self.variables.get(atom) or self.environment.size(atom)
        a, b = self.index(atom.left), self.index(atom.right)
        if atom.function != "floordiv":
            return f.intrinsic(f"s{atom.function}", a, b)
        b = b if isinstance(atom.right, int) else f.intrinsic("smax", b, f.constant(1))
        if sizes.known_at_most(0, atom.left):
            return f.binary("udiv", a, b)
        sign = f.binary("ashr", a, 63)
        return f.binary("xor", f.binary("udiv", f.binary("xor", a, sign), b), sign)

    def pointer(self, buffer: Buffer, address: Size) -> Register:
        pointer, element = self.environment.pointer(buffer), _memory_type(buffer.dtype)
        terms, constant = self._terms(address)
        # The constant comes after the scalars, so that copies of a body share one address register.
        steps: list[Register | int] = [*terms]
        steps.insert(sum(term.lanes == 1 for term in terms), constant)
        for step in steps:
            pointer = self.f.offset(pointer, element, step)
        return pointer

    def _place(self, buffer: Buffer, address: Size) -> tuple[Register, int, Register | None]:
        """One pointer, or one for each lane; then the number of lanes, and their mask."""
        lane = lane_of(sizes.leaves(address))
        if lane is None:
            return self.pointer(buffer, address), 1, None
        start = address - lane.size if sizes.stride(address, lane) == 1 else address
        return self.pointer(buffer, start), sizes.estimate(lane.extent), self.masks.get(lane)

    def load_at(self, buffer: Buffer, address: Size) -> Register:
        f, dtype = self.f, buffer.dtype
        if (picked := self._load_strided(buffer, address)) is not None:
            return picked
        pointer, lanes, mask = self._place(buffer, address)
        scope = self.pinned.get(buffer) or self.within(pointer, mask or pointer)
        element = _memory_type(dtype)
        if pointer.lanes == 1 and mask is None:
            code = f"load {vector_type(element, lanes)}, {pointer}, align {dtype.itemsize}"
        else:
            kind = "load" if pointer.lanes == 1 else "gather"
            name = f"llvm.masked.{kind}.{suffix(element, lanes)}.{suffix('ptr', pointer.lanes)}"
            zeros = f.constant(0, element, lanes)
            code = f.call(zeros.type, name, pointer, mask or f.constant(1, "i1", lanes), zeros)
        loaded = f.emit(scope, code, element, lanes)
        return f.binary("icmp ne", loaded, 0) if dtype == BOOL else loaded

    def _load_strided(self, buffer: Buffer, address: Size) -> Register | None:
        """A gather with a short step, as one longer load and a shuffle."""
        lane = lane_of(sizes.leaves(address))
        step = sizes.stride(address, lane) if lane else None
        if (
            lane is None
            or (lane in self.masks and self._counts.get(lane, 0) < 2)
            or not isinstance(step, int)
            or step not in (-1, *range(2, LONGEST_STEP + 1))
        ):
            return None
        width = sizes.estimate(lane.extent)
        offsets = [step * min(at, self._counts.get(lane, width) - 1) for at in range(width)]
        first, span = min(offsets), max(offsets) - min(offsets) + 1
        start = address - step * lane.size + first
        whole = self.load_at(buffer, start + self.lane(1 << (span - 1).bit_length(), span))
        return self.f.shuffle([offset - first for offset in offsets], whole)

    def store(self, scope: Scope, target: Load, value: Register) -> None:
        f, element = self.f, _memory_type(target.dtype)
        pointer, lanes, mask = self._place(target.buffer, target.address)
        value = f.splat(f.convert("zext", value, element), lanes)
        count = self._counts.get(lane_of(target.leaves))
        if count and pointer.lanes == 1 and "avx512f" not in self.environment.target.features:
            # A masked store takes dozens of cycles on some of these CPUs, so LLVM splits a short one.
            value, mask = f.shuffle(range(count), value), None
        if pointer.lanes == 1 and mask is None:
            scope.lines.append(f"store {value}, {pointer}, align {target.dtype.itemsize}")
        else:
            kind = "store" if pointer.lanes == 1 else "scatter"
            name = f"llvm.masked.{kind}.{suffix(element, lanes)}.{suffix('ptr', pointer.lanes)}"
            scope.lines.append(
                f.call("void", name, value, pointer, mask or f.constant(1, "i1", lanes))
            )

    def prefetch(self, scope: Scope, buffer: Buffer, address: Size, level: int = 2) -> None:
        """Asks for the first lane's cache line; in level 2 it displaces nothing that is in use."""
        lane = lane_of(sizes.leaves(address))
        pointer = self.pointer(buffer, sizes.substitute(address, {lane: 0} if lane else {}))
        flags = (self.f.constant(flag, "i32") for flag in (0, 4 - level, 1))
        scope.lines.append(self.f.call("void", "llvm.prefetch.p0", pointer, *flags))

    def _look_up(self, load: Load) -> Register | None:
        """A gather from a table that fits in a few registers, as permutes."""
        f, lane = self.f, lane_of(sizes.leaves(load.address))
        count = sizes.product(load.buffer.shape)
        if not lane or lane.extent != 16 or "avx512f" not in self.environment.target.features:
            return None
        if (
            not load.children
            or load.dtype.itemsize != 4
            or not sizes.known_at_most(count, LARGEST_TABLE)
        ):
            return None
        if not isinstance(count, int) or sizes.stride(load.address, lane) is not None:
            return None
        index = f.convert("trunc", self.index(load.address), "i32")
        vectors = []
        for start in range(0, count, 16):
            position = start + self.lane(16, min(16, count - start))
            part = self.value(Load(load.buffer, (position,)))
            vectors.append(f.convert("bitcast", part, "i32"))
        found = []
        for low, high in itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[0]):
            code = f.call(low.type, "llvm.x86.avx512.vpermi2var.d.512", low, index, high)
            found.append(f.pure(code, "i32", 16, low, index, high))
        bit = 32
        while len(found) > 1:
            upper = f.binary("icmp ne", f.binary("and", index, bit), 0)
            pairs = itertools.zip_longest(found[::2], found[1::2])
            found, bit = [f.select(upper, b, a) if b else a for a, b in pairs], 2 * bit
        return f.convert("bitcast", found[0], instructions.element_type(load.dtype))

    def _check(self, expr: Checked) -> Register:
        f, failures = self.f, self.environment.failures
        number = failures.setdefault(expr.failure, len(failures) + 1)
        value, valid = self.value(expr.value), self.value(expr.valid)
        lane, invalid = lane_of(expr.leaves), f.binary("xor", valid, -1)
        invalid = f.binary("and", invalid, self.masks[lane]) if lane in self.masks else invalid
        failed, bits = instructions.any_lane(f, invalid)
        wide = instructions.convert(f, value, expr.dtype, INT64)
        details = [wide, self.index(expr.position), self.index(expr.bound)]

        def record(scope: Scope) -> None:
            count = f.call(bits.type, f"llvm.cttz.{bits.type}", bits, f.constant(0, "i1"))
            first = f.emit(scope, count, bits.element)
            scalars = [
                x if x.lanes == 1 else f.emit(scope, f"extractelement {x}, {first}", "i64")
                for x in details
            ]
            arguments = ", ".join(map(str, (self.environment.frame, f.constant(number), *scalars)))
            scope.lines.append(f"call void @fail({arguments})")

        f.when(self.within(failed, *details), failed, record)
        return f.select(valid, value, f.constant(0, value.element))


def lane_of(leaves: frozenset[Atom]) -> Lane | None:
    return next((leaf for leaf in leaves if isinstance(leaf, Lane)), None)


def _memory_type(dtype: DType) -> str:
    return "i8" if dtype == BOOL else instructions.element_type(dtype)
