"""Writes one kernel as a function that every thread of a team runs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opweld.backends.cpu.expressions import Environment, Evaluator
from opweld.backends.cpu.nests import emit_nest
from opweld.backends.cpu.target import Target
from opweld.backends.cpu.writer import Function, Register, Scope
from opweld.ir import sizes
from opweld.ir.loops import Kernel, Nest
from opweld.ir.scalar import Buffer, Failure
from opweld.ir.sizes import Variable
from opweld.schedule.machine import ALIGNMENT, THREADS

# The tasks of a kernel are dealt into at most this many ranges, each the home of some threads.
HOMES, LINE_WORDS = 8, 8
# A kernel takes the address of these words and its thread's number. Each home's counter has a cache
# line to itself. `BESIDE` points to the words of the next kernel in its wave, if there is one.
NEXT_TASK, NEXT_THREAD = 0, 1
FRAME, CODE, TASKS, CYCLES, BESIDE, FIRST_OPERAND = (HOMES * LINE_WORDS + at for at in range(6))


# From a nest, and the variables and settled buffers around it, to its function and its operands.
Share = Callable[[Nest, Sequence[Variable], frozenset[Buffer]], tuple[str, list[Hashable]]]


def write_nest(
    f: Function,
    nest: Nest,
    outer: Sequence[Variable],
    settled: frozenset[Buffer],
    target: Target,
    failures: dict[Failure, int],
) -> tuple[list[Register], list[Hashable]]:
    """Fills `f`, and returns its parameters after the frame, and what each of them stands for."""
    given: dict[Hashable, Register] = {}

    def parameter(key: Hashable, element: str = "i64") -> Register:
        return given.setdefault(key, Register(f"%p{len(given)}", element, 1, f.root))

    frame = Register("%frame", "ptr", 1, f.root)
    environment = Environment(
        f, target, lambda x: parameter(x, "ptr"), parameter, failures, frame, settled
    )
    environment.variables.update((variable, parameter(variable)) for variable in outer)
    emit_nest(environment, f.root, nest)
    f.root.lines.append("ret void")
    return list(given.values()), list(given)


def kernel_parameters(f: Function) -> list[Register]:
    return [Register("%arguments", "ptr", 1, f.root), Register("%thread", "i64", 1, f.root)]


def write_kernel(
    f: Function, kernel: Kernel, target: Target, failures: dict[Failure, int], share: Share | None
) -> list[Hashable]:
    """Fills `f`, and returns the buffers and sizes that it expects as operands.

    With `share`, it calls a function for each nest.
    """
    arguments, thread = kernel_parameters(f)
    operands: dict[Hashable, Register] = {}

    def read(word: int, element: str) -> Register:
        return f.emit(f.root, f"load {element}, {f.offset(arguments, 'i64', word)}", element)

    def operand(key: Hashable, element: str = "i64") -> Register:
        if key not in operands:
            operands[key] = read(FIRST_OPERAND + len(operands), element)
        return operands[key]

    def pointer(buffer: Buffer) -> Register:
        if buffer not in kernel.private:
            return operand(buffer, "ptr")
        return f.offset(own_scratch, "i8", evaluator.index(kernel.private[buffer]))

    def run_tile(scope: Scope, counter: Register | None = None, *_: object) -> list[Register]:
        if counter:
            environment.variables[kernel.tiles[0].variable] = counter
        for nest in kernel.nests:
            if share:
                name, needed = share(nest, outer, settled)
                given = ", ".join(map(str, (environment.frame, *map(pass_on, needed))))
                scope.lines.append(f"call void @{name}({given})")
            else:
                emit_nest(environment, scope, nest)
        return []

    def pass_on(key: Any) -> Register:
        if key in environment.variables:
            return environment.variables[key]
        return pointer(key) if isinstance(key, Buffer) else operand(key)

    outer = [loop.variable for loop in (*kernel.grid, *kernel.tiles)]
    settled = frozenset(kernel.reads) - frozenset(kernel.writes)
    environment = Environment(f, target, pointer, operand, failures, read(FRAME, "ptr"), settled)
    evaluator = Evaluator(environment, f.root)
    if kernel.scratch:
        # There is a row for each thread, or for each task if those are fewer.
        row, (rows, width) = thread, map(evaluator.index, kernel.scratch.shape)
        if kernel.scratch.shape[0] != THREADS:
            counter = f.offset(arguments, "i64", NEXT_THREAD)
            row = f.emit(f.root, f"atomicrmw add {counter}, i64 1 monotonic", "i64")
            f.when(f.root, f.binary("icmp sge", row, rows), _leave)
        start = f.binary("mul", row, width)
        own_scratch = f.offset(operand(kernel.scratch, "ptr"), "i8", start)
    elif kernel.stack_bytes:
        own_scratch = f.emit(
            f.root, f"alloca i8, i32 {kernel.stack_bytes}, align {ALIGNMENT}", "ptr"
        )

    counts, top = [loop.count for loop in kernel.grid], Scope(1, "task")
    f.root.lines[:0] = ["%emptied = alloca i64", "store i64 0, ptr %emptied"]
    task = f.emit(top, f"call i64 @claim({arguments}, {thread}, ptr %emptied)", "i64")
    f.when(top, f.binary("icmp slt", task, 0), _leave)
    position = sizes.unflatten(evaluator.counter(task, sizes.product(counts)), counts)
    for loop, at in zip(kernel.grid, position, strict=True):
        environment.variables[loop.variable] = evaluator.index(at)
    if kernel.tiles:
        f.loop(top, Evaluator(environment, top).index(kernel.tiles[0].count), run_tile)
    else:
        run_tile(top)
    bypasses = any(x.bypasses_caches for nest in kernel.nests for x in nest.stores)
    if bypasses and "sse2" in target.features:
        # Such stores are not ordered with others, so another core might see them late.
        top.lines.append(f.call("void", "llvm.x86.sse.sfence"))
    f.root.lines += ["br label %task", "task:", *top.lines, "br label %task"]
    return list(operands)


def _leave(scope: Scope) -> None:
    scope.lines.append("ret void")
