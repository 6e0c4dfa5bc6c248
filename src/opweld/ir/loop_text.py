"""Programs of the loop IR as text. Names follow the order of first use, so like programs read alike."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opweld.ir import sizes
from opweld.ir.control import Block, Branch, Control, Place, Repeat
from opweld.ir.graph import DataSize
from opweld.ir.loops import Call, Kernel, Nest, Program, Step
from opweld.ir.scalar import (
    Apply,
    Buffer,
    Checked,
    Computed,
    Const,
    Expr,
    Fold,
    Index,
    Load,
    Loop,
    Prefetching,
)
from opweld.ir.sizes import Atom, Size

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<"}
_SIGNS |= {"less_equal": "<=", "equal": "==", "not_equal": "!=", "bitwise_and": "&"}


def format_program(program: Program) -> str:
    writer = _Writer(program)
    given = ", ".join(map(writer.declare, program.inputs))
    lines = [f"program({given}):"]
    lines += (f"  constant {writer.declare(buffer)}" for buffer in program.constants)
    for title, steps in (("once", program.setup), ("each call", program.steps)):
        lines += [f"  {title}:"] if program.setup else []
        lines += (f"  {line}" for step in steps for line in writer.step(step))
    return "\n".join([*lines, f"  return {', '.join(map(writer.name, program.outputs))}"])


class _Writer:
    def __init__(self, program: Program) -> None:
        self._names: dict[object, str] = {x: f"in{at}" for at, x in enumerate(program.inputs)}
        self._counts: Counter[str] = Counter()
        self._outputs, self._kernels = set(program.outputs), 0
        self._bound: dict[Expr, str] = {}

    def name(self, x: object, prefix: str = "t") -> str:
        if x not in self._names:
            prefix = "out" if x in self._outputs else prefix
            self._names[x] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[x]

    def declare(self, buffer: Buffer, prefix: str = "t") -> str:
        stored = (self._size(buffer.shape[axis]) for axis in buffer.layout)
        return f"{self.name(buffer, prefix)}: {buffer.dtype.name}[{', '.join(stored)}]"

    def step(self, step: Step) -> Iterator[str]:
        scratch = step.scratch if isinstance(step, Kernel) else None
        new = [self.declare(x) for x in step.writes if x is not scratch and x not in self._names]
        if isinstance(step, Kernel):
            title = f"kernel{self._kernels}" + " beside" * step.is_beside
            yield title + (f" -> {', '.join(new)}:" if new else ":")
            self._kernels += 1
            yield from (f"  {line}" for line in self._kernel(step))
        elif isinstance(step, Call):
            yield f"{', '.join(new)} = {step.node.op.name}({', '.join(map(self.name, step.reads))})"
            if isinstance(step, Control):
                yield from (f"  {self._atom(x)} = {self._size(n)}" for x, n in step.sizes.items())
                yield from self._block(step.block)
        else:
            yield f"size {self._atom(step.size)} = {self.name(step.reads[0])}[0]"

    def _block(self, block: Block) -> Iterator[str]:
        for statement in block:
            self._bound = {}
            match statement:
                case Place(buffer, within, offset):
                    further = "" if offset == 0 else f" + {self._size(offset)} bytes"
                    lines = [f"{self.name(buffer)} at {self.name(within)}{further}"]
                case Branch(condition, then, otherwise):
                    lines = [f"if {self._expr(condition)}:", *self._block(then)]
                    lines += ["else:", *self._block(otherwise)] if otherwise else []
                case Repeat(head, condition, body):
                    lines = ["repeat:", *self._block(head)]
                    lines += [f"  stop unless {self._expr(condition)}", *self._block(body)]
                case _:
                    lines = list(self.step(statement))
            yield from (f"  {line}" for line in lines)

    def _kernel(self, kernel: Kernel) -> Iterator[str]:
        yield from (f"private {self.declare(buffer, 'p')}" for buffer in kernel.private)
        heads = [f"parallel for {self._loops(kernel.grid)}:"] if kernel.grid else []
        heads += [f"for {self._loops(kernel.tiles)}:"] if kernel.tiles else []
        yield from ("  " * depth + head for depth, head in enumerate(heads))
        yield from ("  " * len(heads) + line for nest in kernel.nests for line in self._nest(nest))

    def _nest(self, nest: Nest) -> Iterator[str]:
        self._bound = {}
        traits = " in order" * nest.ordered + " in lanes" * nest.lanes
        yield f"for {self._loops(nest.loops)}{traits}:" if nest.loops else "once:"
        uses = Counter(child for expr in nest.exprs for child in expr.children)
        uses.update(store.value for store in nest.stores)
        inner = {x.variable for fold in nest.exprs if isinstance(fold, Fold) for x in fold.loops}
        for expr in nest.exprs:
            if uses[expr] > 1 and expr.children:
                # A value that is shared inside a fold is written as a function of its variables.
                given = ", ".join(sorted(map(str, expr.leaves & inner)))
                name = f"v{len(self._bound)}" + (f"({given})" if given else "")
                yield f"  {name} = {self._expr(expr)}"
                self._bound[expr] = name
        for store in nest.stores:
            sign = f"{store.combine}=" if store.combine else "="
            hint = " past the caches" * store.bypasses_caches
            yield f"  {self._access(store.target)}{hint} {sign} {self._expr(store.value)}"
        pace = f" for {self._loops([nest.meanwhile])}" if nest.meanwhile else ""
        yield from (f"  prefetch {self._access(load)}{pace}" for load in nest.prefetches)
        yield from (f"  prefetch {n} from {self._access(load)}" for load, n in nest.ranges)

    def _expr(self, expr: Expr, *, is_operand: bool = False) -> str:
        if expr in self._bound:
            return self._bound[expr]
        match expr:
            case Const(value):
                return f"{value:.7g}" if isinstance(value, float) else str(value)
            case Index(size):
                return f"index({self._size(size)})"
            case Load():
                return self._access(expr)
            case Apply(function, operands) if function in _SIGNS:
                text = f" {_SIGNS[function]} ".join(
                    self._expr(x, is_operand=True) for x in operands
                )
                return f"({text})" if is_operand else text
            case Apply(function, operands, dtype):
                name = {"cast": dtype.name, "bitcast": f"as_{dtype.name}"}.get(function, function)
                return f"{name}({', '.join(map(self._expr, operands))})"
            case Fold(kind, loops, body, initial, interleaved):
                start = "" if isinstance(initial, Const) else f" from {self._expr(initial)}"
                over = f" for {self._loops(loops)}" if loops else ""
                return f"{kind}({self._expr(body)}{over}{' in lanes' * interleaved}{start})"
            case Prefetching(value, buffer, address):
                return f"{self._expr(value)} and prefetch {self._access(Load(buffer, (address,)))}"
        assert isinstance(expr, Checked)
        return f"check({self._expr(expr.value)} if {self._expr(expr.valid)})"

    def _access(self, load: Load) -> str:
        return f"{self.name(load.buffer)}[{self._size(load.address)}]"

    def _loops(self, loops: Sequence[Loop]) -> str:
        starts = ("" if x.start == 0 else f" from {self._size(x.start)}" for x in loops)
        pairs = zip(loops, starts, strict=True)
        return ", ".join(f"{x.variable} in {self._size(x.count)}{start}" for x, start in pairs)

    def _size(self, size: Size) -> str:
        return sizes.to_text(size, self._atom, in_order=True)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Computed):
            return self._expr(atom.expr, is_operand=True)
        return self.name(atom, "u") if isinstance(atom, DataSize) else repr(atom)
