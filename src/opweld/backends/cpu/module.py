"""Writes a module: one function for each distinct kernel, and one for each run of kernels."""

from collections.abc import Hashable, Sequence

from opweld.backends.cpu import frame
from opweld.backends.cpu.expressions import Environment, Evaluator
from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.kernels import FIRST_OPERAND, FRAME, write_kernel
from opweld.backends.cpu.outlines import Outline
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.writer import Function, Register
from opweld.ir import sizes
from opweld.ir.loops import Kernel
from opweld.schedule.machine import GRAIN

# Less text than this is not worth a thread, in characters.
_SHORTEST_MODULE = 60_000
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'

_SUPPORT = f"""
define internal void @fail(ptr %frame, i64 %number, i64 %value, i64 %position, i64 %bound) cold {{
  %slot = getelementptr i64, ptr %frame, i64 {frame.FAILED}
  %old = cmpxchg ptr %slot, i64 0, i64 %number monotonic monotonic
  %first = extractvalue {{i64, i1}} %old, 1
  br i1 %first, label %record, label %done
record:
  %a = getelementptr i64, ptr %frame, i64 {frame.VALUE}
  %b = getelementptr i64, ptr %frame, i64 {frame.POSITION}
  %c = getelementptr i64, ptr %frame, i64 {frame.BOUND}
  store i64 %value, ptr %a
  store i64 %position, ptr %b
  store i64 %bound, ptr %c
  br label %done
done:
  ret void
}}

define internal void @notify(ptr %frame) {{
  %slot = getelementptr i64, ptr %frame, i64 {frame.OBSERVER}
  %observer = load ptr, ptr %slot
  %absent = icmp eq ptr %observer, null
  br i1 %absent, label %done, label %tell
tell:
  call void %observer()
  br label %done
done:
  ret void
}}

define internal void @launch(ptr %frame, ptr %kernel, ptr %arguments, i64 %tasks, i64 %cycles) {{
  call void @notify(ptr %frame)
  %slot = getelementptr i64, ptr %frame, i64 {frame.THREAD_COUNT}
  %threads = load i64, ptr %slot
  %many_threads = icmp sgt i64 %threads, 1
  %many_tasks = icmp sgt i64 %tasks, 1
  %long = icmp sge i64 %cycles, {2 * GRAIN}
  %many = and i1 %many_threads, %many_tasks
  %share = and i1 %many, %long
  br i1 %share, label %team, label %alone
team:
  %parallel = load ptr, ptr %frame
  %count = trunc i64 %threads to i32
  call void %parallel(ptr %kernel, ptr %arguments, i32 %count, i32 0)
  call void @notify(ptr %frame)
  ret void
alone:
  call void %kernel(ptr %arguments)
  call void @notify(ptr %frame)
  ret void
}}
"""


class Module:
    def __init__(self, target: Target, layout: FrameLayout) -> None:
        self.target, self.layout = target, layout
        self._declarations: dict[str, None] = {}
        self._kernels: dict[Hashable, tuple[str, list[int]]] = {}
        self._functions: dict[str, str] = {}

    def texts(self) -> list[str]:
        """The functions, dealt out to modules of like length, one for each core to compile."""
        lengths = {name: len(text) for name, text in self._functions.items()}
        count = min(self.target.machine.cores, sum(lengths.values()) // _SHORTEST_MODULE + 1)
        parts: list[list[str]] = [[] for _ in range(count)]
        for name in sorted(lengths, key=lengths.__getitem__, reverse=True):
            min(parts, key=lambda part: sum(map(lengths.__getitem__, part))).append(name)

        def text(part: list[str]) -> str:
            others = (f"declare void @{name}(ptr)" for name in lengths if name not in part)
            own = map(self._functions.__getitem__, part)
            return "\n\n".join([*self._declarations, *others, _SUPPORT, *own])

        return list(map(text, parts))

    def code_of(self, kernel: Kernel) -> str:
        return self._functions[self._kernel(kernel)[0]]

    def add_phase(self, kernels: Sequence[Kernel]) -> str:
        """A function of the frame that runs `kernels` in order, until a check has failed."""
        f = Function(self._declarations)
        base, lines = Register("%frame", "ptr", 1, f.root), f.root.lines
        written = [self._kernel(kernel) for kernel in kernels]
        length = FIRST_OPERAND + max(len(operands) for _, operands in written)
        arguments = f.emit(f.root, f"alloca i64, i32 {length}, align 64", "ptr")

        def read(word: int) -> Register:
            return f.emit(f.root, f"load i64, {f.offset(base, 'i64', word)}", "i64")

        def size(key: Hashable) -> Register:
            return read(self.layout.word(key))

        evaluator = Evaluator(Environment(f, self.target, size, size, {}, base), f.root)
        lines.append(f"store {base}, {f.offset(arguments, 'i64', FRAME)}")
        for kernel, (name, operands) in zip(kernels, written, strict=True):
            lines.append(f"store <2 x i64> zeroinitializer, {arguments}")
            for at, key in enumerate(operands, FIRST_OPERAND):
                place = f.emit(f.root, f"getelementptr i64, {arguments}, i64 {at}", "ptr")
                lines.append(f"store {size(key)}, {place}")
            tasks = evaluator.index(sizes.product(loop.count for loop in kernel.grid))
            cycles = evaluator.index(kernel.cycles)
            lines.append(f"call void @launch({base}, ptr @{name}, {arguments}, {tasks}, {cycles})")
            if kernel.can_fail:
                failed = f.binary("icmp ne", read(frame.FAILED), 0)
                f.when(f.root, failed, lambda scope: scope.lines.append("ret void"))
        lines.append("ret void")
        name = f"phase{len(self._functions)}"
        self._functions[name] = f.text(f"define void @{name}(ptr %frame) noinline optnone")
        return name

    def _kernel(self, kernel: Kernel) -> tuple[str, list[Hashable]]:
        """The function's name and its operands. Like layers share one function."""
        outline = Outline(kernel)
        if (known := self._kernels.get(outline.key)) is None:
            f, name = Function(self._declarations), f"kernel{len(self._kernels)}"
            operands = write_kernel(f, kernel, self.target, self.layout.failures)
            self._functions[name] = f.text(f"define void @{name}(ptr %arguments) {_ATTRIBUTES}")
            known = self._kernels[outline.key] = name, [outline.positions[x] for x in operands]
        name, positions = known
        return name, [outline.parts[at] for at in positions]
