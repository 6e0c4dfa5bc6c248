"""Writes a module: one function for each distinct kernel, and one for each run of kernels."""

from collections.abc import Hashable, Sequence

from opweld.backends.cpu import frame
from opweld.backends.cpu.expressions import Environment, Evaluator
from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.nests import emit_nest
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.writer import Function, Register, Scope
from opweld.ir import sizes
from opweld.ir.loops import Kernel
from opweld.ir.scalar import Buffer
from opweld.schedule.fusion import GRAIN

# A kernel's one argument points to these words. The counters have a cache line to themselves.
NEXT_TASK, NEXT_THREAD, FRAME, FIRST_OPERAND = 0, 1, 8, 9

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

define internal void @launch(ptr %frame, ptr %kernel, ptr %arguments, i64 %tasks, i64 %cycles) {{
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
  ret void
alone:
  call void %kernel(ptr %arguments)
  ret void
}}
"""


class Module:
    def __init__(self, target: Target, layout: FrameLayout) -> None:
        self.target, self.layout = target, layout
        self._declarations: dict[str, None] = {}
        self._kernels: dict[str, str] = {}
        self._segments: list[str] = []

    def text(self) -> str:
        kernels = (text.replace("@kernel", f"@{name}", 1) for text, name in self._kernels.items())
        return "\n\n".join([*self._declarations, _SUPPORT, *kernels, *self._segments])

    def add_segment(self, kernels: Sequence[Kernel]) -> str:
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

        evaluator = Evaluator(Environment(f, self.target, size, size, {}, base, {}), f.root)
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
        name = f"segment{len(self._segments)}"
        self._segments.append(f.text(f"define void @{name}(ptr %frame) noinline optnone"))
        return name

    def _kernel(self, kernel: Kernel) -> tuple[str, list[Hashable]]:
        """The function's name and its operands. Like layers give one text, so share a function."""
        f = Function(self._declarations)
        arguments = Register("%arguments", "ptr", 1, f.root)
        operands: dict[Hashable, Register] = {}

        def read(word: int, element: str) -> Register:
            return f.emit(f.root, f"load {element}, {f.offset(arguments, 'i64', word)}", element)

        def operand(key: Hashable, element: str = "i64") -> Register:
            if key not in operands:
                operands[key] = read(FIRST_OPERAND + len(operands), element)
            return operands[key]

        def claim(scope: Scope, word: int) -> Register:
            counter = f.offset(arguments, "i64", word)
            return f.emit(scope, f"atomicrmw add {counter}, i64 1 monotonic", "i64")

        def pointer(buffer: Buffer) -> Register:
            if buffer not in kernel.private:
                return operand(buffer, "ptr")
            return f.offset(own_scratch, "i8", evaluator.index(kernel.private[buffer]))

        environment = Environment(
            f, self.target, pointer, operand, self.layout.failures, read(FRAME, "ptr"), {}
        )
        evaluator = Evaluator(environment, f.root)
        if kernel.scratch:
            start = f.binary(
                "mul", claim(f.root, NEXT_THREAD), evaluator.index(kernel.scratch.shape[1])
            )
            own_scratch = f.offset(operand(kernel.scratch, "ptr"), "i8", start)

        def run_tile(scope: Scope, counter: Register | None = None, *_: object) -> list[Register]:
            if counter:
                environment.variables[kernel.tiles[0].variable] = counter
            for nest in kernel.nests:
                emit_nest(environment, scope, nest)
            return []

        # Threads claim tasks one by one, which evens out skewed work and changes no result.
        counts = [loop.count for loop in kernel.grid]
        top = Scope(1, "task")
        task = claim(top, NEXT_TASK)
        finished = f.binary("icmp sge", task, evaluator.index(sizes.product(counts)))
        f.when(top, finished, lambda scope: scope.lines.append("ret void"))
        position = sizes.unflatten(evaluator.counter(task, sizes.product(counts)), counts)
        for loop, at in zip(kernel.grid, position, strict=True):
            environment.variables[loop.variable] = evaluator.index(at)
        if kernel.tiles:
            f.loop(top, Evaluator(environment, top).index(kernel.tiles[0].count), run_tile)
        else:
            run_tile(top)
        f.root.lines += ["br label %task", "task:", *top.lines, "br label %task"]
        text = f.text(f"define void @kernel(ptr %arguments) {_ATTRIBUTES}")
        return self._kernels.setdefault(text, f"kernel{len(self._kernels)}"), list(operands)
