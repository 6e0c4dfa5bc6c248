"""Writes a kernel of the loop IR as a Triton function, with one program for each task."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from opweld.backends import maths
from opweld.backends.gpu.expressions import Evaluator, index_type
from opweld.backends.gpu.folds import (
    RunningSum,
    evaluate_all,
    keep_running,
    room_for_folds,
    running_sums,
)
from opweld.backends.gpu.instructions import constant
from opweld.backends.gpu.memory import Memory
from opweld.backends.gpu.stepping import Loops, plan
from opweld.backends.gpu.strands import strands_of
from opweld.backends.gpu.warps import warps_for
from opweld.backends.gpu.writer import Block, Function, Scope, stored_as
from opweld.backends.kernel_reports import describe_kernel
from opweld.backends.offsets import with_named_offsets
from opweld.errors import InternalError
from opweld.ir import sizes
from opweld.ir.dtypes import INT32, INT64, DType
from opweld.ir.loops import Kernel, Nest
from opweld.ir.scalar import Buffer, Failure, Load, Rewriter
from opweld.ir.sizes import Atom, Size, Variable

# Skips the kernel after an earlier one has failed. Its own failures do not count, because they
# may come while it runs, and all of a program's threads must go the same way.
_GUARD = ["failed = tl.load(status)", "if (failed != 0) & (failed < first_check):", "    return"]


@dataclass(frozen=True)
class KernelText:
    """A function that takes a pointer to each of `pointers`, then so many `numbers`."""

    name: str
    text: str
    pointers: tuple[DType, ...]
    numbers: int
    warps: int
    # With more than one, a loop's loads start so many steps ahead, into shared memory.
    stages: int = 1


@dataclass(frozen=True)
class Launch:
    """`tasks` programs of `source`. `spills` are those of its `buffers` that no other step uses.

    The address of the status words goes before the buffers, and the number of its first check
    before the `sizes`.
    """

    source: KernelText
    tasks: Size
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    spills: tuple[Buffer, ...]
    failures: tuple[Failure, ...]


def write_kernel(kernel: Kernel, guarded: bool) -> Launch:
    """A private buffer gets memory only if some nest cannot take it from registers."""
    kernel, offsets = with_named_offsets(kernel)
    signature, strands = _Signature(), strands_of(kernel)
    writers = [_Writer(kernel, nests, (), signature) for nests in strands]
    spilled = [[b for b in kernel.private if b in x.memory.loaded] for x in writers]
    if any(spilled):
        signature = _Signature()
        writers = [_Writer(kernel, *pair, signature) for pair in zip(strands, spilled, strict=True)]
    body = Scope(1, _GUARD * guarded)
    for number, writer in enumerate(writers):
        if len(writers) == 1:
            body.lines += writer.f.root.lines
        else:
            body.attach(f"{'elif' if number else 'if'} tl.program_id(0) == {number}", writer.f.root)
    pointers = ["status", *signature.buffers.values()]
    numbers = ["first_check", *signature.symbols.values()]
    parameters = ", ".join([*pointers, *(f"{name}: tl.int64" for name in numbers)])
    name = re.sub(r"\W+", "_", f"opweld {describe_kernel(0, kernel).gist}", flags=re.ASCII)
    (module := Scope(0)).attach(f"def {name}({parameters})", body)
    tasks = len(writers) * writers[0].tasks
    source = KernelText(
        name,
        "".join(f"{line}\n" for line in module.lines),
        (INT64, *map(stored_as, (buffer.dtype for buffer in signature.buffers))),
        len(numbers),
        max(warps_for(x.f, tasks) for x in writers),
    )
    return Launch(
        source,
        tasks,
        tuple(signature.buffers),
        tuple(offsets.get(atom, atom.size) for atom in signature.symbols),
        tuple(spill for writer in writers for spill in writer.spills.values()),
        tuple(signature.failures),
    )


@dataclass
class _Signature:
    """What the strands of a kernel share: its parameters, and the numbers of its checks and values."""

    buffers: dict[Buffer, str] = field(default_factory=dict)
    symbols: dict[Atom, str] = field(default_factory=dict)
    failures: dict[Failure, int] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)


class _Writer:
    def __init__(
        self,
        kernel: Kernel,
        nests: Sequence[Nest],
        spilled: Collection[Buffer],
        signature: _Signature,
    ) -> None:
        self.kernel, self.signature, self.f = kernel, signature, Function(signature.numbers)
        counts = [loop.count for loop in kernel.grid]
        self.tasks = sizes.product(counts)
        self.spills = {b: Buffer(b.name, (self.tasks, *b.shape), b.dtype) for b in spilled}

        f, tile = self.f, self.f.root.child() if kernel.tiles else self.f.root
        written = {store.buffer for nest in nests for store in nest.stores}
        self.memory = Memory(f, tile, written, self._pointer)
        self.evaluator = evaluator = Evaluator(f, self.memory, self._symbol, signature.failures)
        self.loops, self.task = Loops(evaluator), Variable("task", self.tasks)
        evaluator.positions[self.task] = (
            f.pure("tl.program_id(0)", INT32) if counts else constant(f, 0, INT32)
        )
        for loop, at in zip(kernel.grid, sizes.unflatten(self.task.size, counts), strict=True):
            evaluator.positions[loop.variable] = evaluator.index(at, INT32)
        for loop in kernel.tiles:
            evaluator.positions[loop.variable] = f.emit(
                tile, "tl.full((), tile, tl.int32)", INT32, ()
            )
        self._running = running_sums(kernel) if kernel.tiles else set()
        self._last_stores: list[tuple[Buffer, Block, RunningSum, Block | None]] = []
        for nest in nests:
            self._write_nest(tile, nest)
        for loop in kernel.tiles:
            self.memory.finish_tile()
            f.root.attach(f"for tile in range({evaluator.index(loop.count, INT32)})", tile)
        for buffer, offset, total, mask in self._last_stores:
            self.memory.store(f.root, buffer, offset, total.result(f), mask)

    def _pointer(self, buffer: Buffer) -> Block:
        whole, names = self.spills.get(buffer, buffer), self.signature.buffers
        pointer = Block(names.setdefault(whole, f"buffer{len(names)}"), INT64, (), self.f.root)
        if whole is buffer:
            return pointer
        dtype = index_type(sizes.product(whole.shape))
        start = self.evaluator.index(self.task.size * sizes.product(buffer.shape), dtype)
        return self.f.pure("{} + {}", INT64, pointer, start)

    def _symbol(self, atom: Atom) -> Block:
        name = self.signature.symbols.setdefault(atom, f"size{len(self.signature.symbols)}")
        return self.f.pure(f"tl.full((), {name}, tl.int64)", INT64)

    def _write_nest(self, scope: Scope, nest: Nest) -> None:
        if nest.ordered:
            raise InternalError("a nest that must run in order reached the GPU")
        evaluator, expand = self.evaluator, Rewriter(rule=maths.expand)
        evaluator.values.clear()
        # After `parallelize_scatters`, points that share an element all store the same value.
        exprs = {store: expand.expr(store.new_value) for store in nest.stores}
        room = room_for_folds(nest.loops, exprs.values())
        levels = plan(nest.loops, nest.lanes, (), *room)
        with self.loops.enter(scope, levels, ()) as inside:
            targets = {x: Load(x.buffer, tuple(map(inside.change.size, x.index))) for x in exprs}
            mask = evaluator.mask(inside.variables)
            for store in nest.stores:
                if store.buffer in self._running and inside.scope is scope:
                    total = keep_running(self.loops, inside.change.expr(exprs.pop(store)))
                    offset = evaluator.offset(targets.pop(store))
                    self._last_stores.append((store.buffer, offset, total, mask))
            values = evaluate_all(self.loops, list(map(inside.change.expr, exprs.values())))
            stores = [
                (target.buffer, evaluator.offset(target), value)
                for target, value in zip(targets.values(), values, strict=True)
                if target.buffer not in self.kernel.private or target.buffer in self.spills
            ]
            self.memory.prepare_stores(inside.scope, [buffer for buffer, _, _ in stores])
            for buffer, offset, value in stores:
                self.memory.store(inside.scope, buffer, offset, value, mask)
        for (store, target), value in zip(targets.items(), values, strict=True):
            evaluator.held.pop(target.buffer, None)
            if inside.scope is scope and not store.combine:
                evaluator.held[target.buffer] = target.address, value
