"""Writes a module: a function for each distinct kernel or shared nest, and one for each phase."""

import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opweld.backends.cpu import frame
from opweld.backends.cpu.controlling import ControlWriter
from opweld.backends.cpu.expressions import Environment, Evaluator
from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.kernels import (
    BESIDE,
    CODE,
    CYCLES,
    FIRST_OPERAND,
    TASKS,
    kernel_parameters,
    write_kernel,
    write_nest,
)
from opweld.backends.cpu.launching import CHECKING, CLAIMING, CONTROLLING, launching
from opweld.backends.cpu.outlines import Outline
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.writer import WIDE_VECTORS, Function, Register
from opweld.backends.offsets import with_named_offsets
from opweld.ir import sizes
from opweld.ir.control import Control
from opweld.ir.loops import Kernel, Nest, waves_of
from opweld.ir.scalar import Buffer
from opweld.ir.sizes import Variable

# Less text than this is not worth a thread, in characters.
_SHORTEST_MODULE = 60_000
# A nest of this many cycles hides the cost of a call, and LLVM is slow on more nests than this.
_HEAVY_NEST, _MOST_NESTS = 4000, 32
_OURS = re.compile(r"@((?:kernel|nest|phase|control)\d+)")
_UNTUNED = "noinline optnone"
_TUNED = f"nounwind {WIDE_VECTORS}"


class Module:
    """Hands its functions to `compile` a part at a time, so that LLVM can work while it writes."""

    def __init__(self, target: Target, layout: FrameLayout, compile: Callable[[str], None]) -> None:
        self.target, self.layout, self._compile = target, layout, compile
        self._declarations: dict[str, None] = {}
        # The name of the function for each outline, and its operands' positions there.
        self._shared: dict[Hashable, tuple[str, list[int]]] = {}
        self._functions: dict[str, str] = {}
        self._signatures: dict[str, str] = {}
        self._unsent: list[str] = []
        self._names: dict[Kernel, str] = {}

    def flush(self) -> None:
        own = "\n\n".join(map(self._functions.__getitem__, self._unsent))
        others = (x for x in dict.fromkeys(_OURS.findall(own)) if x not in self._unsent)
        declared = (f"declare void @{name}({self._signatures[name]})" for name in others)
        support = {"@fail(": CHECKING, "@launch(": launching(2 * self.target.machine.grain)}
        support |= {"@enter(": CONTROLLING, "@claim(": CLAIMING}
        used = (text for name, text in support.items() if name in own)
        if own:
            self._compile("\n\n".join([*self._declarations, *declared, *used, own]))
        self._unsent = []

    def code_of(self, kernel: Kernel) -> str:
        names = dict.fromkeys(_OURS.findall(self._functions[self._names[kernel]]))
        return "\n\n".join(map(self._functions.__getitem__, names))

    def add_phase(self, steps: Sequence[Kernel | Control]) -> str:
        """A function of the frame that runs `steps` in order, until a check has failed."""
        f = Function(self._declarations)
        base, lines = Register("%frame", "ptr", 1, f.root), f.root.lines
        named = {x: with_named_offsets(x) for x in steps if isinstance(x, Kernel)}
        written = {x: self._kernel(kernel) for x, (kernel, _) in named.items()}
        controls = {x: self._control(x) for x in steps if isinstance(x, Control)}
        waves: list[list[Any]] = waves_of(steps)
        # Each kernel's words fill whole cache lines.
        lengths = {x: -(-(FIRST_OPERAND + len(written[x][1])) // 8) * 8 for x in written}
        length = max(sum(lengths.get(x, 0) for x in wave) for wave in waves)
        arguments = f.emit(f.root, f"alloca i64, i32 {length}, align 64", "ptr")

        def place(word: int) -> Register:
            return f.emit(f.root, f"getelementptr i64, {arguments}, i64 {word}", "ptr")

        def read(word: int) -> Register:
            return f.emit(f.root, f"load i64, {f.offset(base, 'i64', word)}", "i64")

        def size(key: Hashable) -> Register:
            return read(self.layout.word(key))

        def leave_if_failed() -> None:
            failed = f.binary("icmp ne", read(frame.FAILED), 0)
            f.when(f.root, failed, lambda scope: scope.lines.append("ret void"))

        evaluator = Evaluator(Environment(f, self.target, size, size, {}, base), f.root)
        # The words of the frame that are each kernel's operands. As data they cost LLVM no time.
        table, sources = f"@operands{len(self._functions)}", list[int]()
        for wave in waves:
            if wave[0] in controls:
                lines.append(f"call void @enter({base}, ptr @{controls[wave[0]]})")
                leave_if_failed()
                continue
            starts = itertools.accumulate(map(lengths.__getitem__, wave), initial=0)
            for kernel, (start, end) in zip(wave, itertools.pairwise(starts), strict=True):
                self._names[kernel], operands = written[kernel]
                words = {
                    CODE: f"ptr @{self._names[kernel]}",
                    TASKS: evaluator.index(sizes.product(loop.count for loop in kernel.grid)),
                    CYCLES: evaluator.index(kernel.cycles),
                    BESIDE: "ptr null" if kernel is wave[-1] else place(end),
                }
                for name, offset in named[kernel][1].items():
                    home = f.offset(base, "i64", self.layout.word(name))
                    lines.append(f"store {evaluator.index(offset)}, {home}")
                row = f"getelementptr (i32, ptr {table}, i64 {len(sources)})"
                lines.append(f"call void @prepare({base}, {place(start)}, ptr {row})")
                sources += [*map(self.layout.word, operands), -1]
                for word, value in words.items():
                    lines.append(f"store {value}, {place(start + word)}")
            lines.append(f"call void @launch({base}, {arguments})")
            if any(kernel.can_fail for kernel in wave):
                leave_if_failed()
        lines.append("ret void")
        listed = ", ".join(f"i32 {word}" for word in sources)
        data = f"{table} = private constant [{len(sources)} x i32] [{listed}]\n"
        return self._define("phase", f, [base], _UNTUNED, data)

    def _control(self, control: Control) -> str:
        f = Function(self._declarations)
        writer = ControlWriter(f, self.target, self.layout, self.add_phase)
        writer.write(control)
        return self._define("control", f, [writer.frame], _UNTUNED)

    def _kernel(self, kernel: Kernel) -> tuple[str, list[Hashable]]:
        """The function's name and its operands. Like layers share one function."""
        if len(kernel.nests) > _MOST_NESTS:
            return self._write_kernel(kernel)
        memory = kernel.scratch, kernel.stack_bytes, tuple(kernel.private.items())
        outline = Outline((kernel.grid, kernel.tiles, kernel.nests, memory))
        if (known := self._shared.get(outline.key)) is None:
            name, operands = self._write_kernel(kernel)
            known = self._shared[outline.key] = name, [outline.positions[x] for x in operands]
        return known[0], [outline.parts[at] for at in known[1]]

    def _write_kernel(self, kernel: Kernel) -> tuple[str, list[Hashable]]:
        f, share = self._new_function(), self._nest if _calls_nests(kernel) else None
        operands = write_kernel(f, kernel, self.target, self.layout.failures, share)
        traits = _UNTUNED if share else _TUNED
        return self._define("kernel", f, kernel_parameters(f), traits), operands

    def _nest(
        self, nest: Nest, outer: Sequence[Variable], settled: frozenset[Buffer]
    ) -> tuple[str, list[Hashable]]:
        """The same for a nest, so that layers share code however they were fused."""
        outline = Outline((tuple(outer), nest, tuple(x.buffer in settled for x in nest.loads)))
        if (known := self._shared.get(outline.key)) is None:
            f = self._new_function()
            given, operands = write_nest(f, nest, outer, settled, self.target, self.layout.failures)
            name = self._define("nest", f, [Register("%frame", "ptr", 1, f.root), *given], _TUNED)
            known = self._shared[outline.key] = name, [outline.positions[x] for x in operands]
        return known[0], [outline.parts[at] for at in known[1]]

    def _new_function(self) -> Function:
        return Function(self._declarations, self.target)

    def _define(
        self, kind: str, f: Function, parameters: Sequence[Register], traits: str, data: str = ""
    ) -> str:
        name, listed = f"{kind}{len(self._functions)}", ", ".join(map(str, parameters))
        self._functions[name] = data + f.text(f"define void @{name}({listed}) {traits}")
        self._signatures[name] = listed
        self._unsent.append(name)
        if sum(len(self._functions[x]) for x in self._unsent) >= _SHORTEST_MODULE:
            self.flush()
        return name


def _calls_nests(kernel: Kernel) -> bool:
    """Whether a call for each nest costs nothing beside its work, or the kernel is very long."""
    count = len(kernel.nests)
    tiles = sizes.estimate(sizes.product(loop.count for loop in (*kernel.grid, *kernel.tiles)))
    is_heavy = count > 1 and sizes.estimate(kernel.cycles) > _HEAVY_NEST * count * tiles
    return is_heavy or count > _MOST_NESTS
