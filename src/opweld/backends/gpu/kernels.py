"""Writes a kernel of the loop IR as a Triton function, with one program for each task."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from opweld.backends import maths
from opweld.backends.gpu.expressions import Evaluator, index_type
from opweld.backends.gpu.folds import evaluate_all, room_for_folds
from opweld.backends.gpu.memory import Memory
from opweld.backends.gpu.products import IEEE, TF32
from opweld.backends.gpu.stepping import Loops, plan
from opweld.backends.gpu.writer import Block, Function, Scope, stored_as
from opweld.backends.offsets import with_named_offsets
from opweld.errors import InternalError
from opweld.ir import sizes
from opweld.ir.dtypes import INT32, INT64, DType
from opweld.ir.loops import Kernel, Nest
from opweld.ir.scalar import Buffer, Failure, Load, Rewriter
from opweld.ir.sizes import Atom, Size, Variable

# Warps that share a segment would meet at a barrier in every step, so one takes more of those.
ELEMENTS_PER_WARP, SEGMENT_ELEMENTS_PER_WARP, MOST_WARPS = 256, 1024, 16
# A product needs many registers in each thread, and with more warps those would spill.
MOST_PRODUCT_WARPS = 8

# Skips the kernel after an earlier one has failed. Its own failures do not count, because they
# may come while it runs, and all of a program's threads must go the same way.
_GUARD = ["failed = tl.load(status)", "if (failed != 0) & (failed < first_check):", "    return"]


@dataclass(frozen=True)
class KernelText:
    """A function named `kernel`. It takes a pointer to each of `pointers`, then `numbers` sizes.

    The first pointer is to the status words, and the first number is that of its first check.
    """

    text: str
    pointers: tuple[DType, ...]
    numbers: int
    warps: int

    def with_tf32(self) -> "KernelText":
        """The same kernel, whose products may round their factors to 10 bits."""
        return replace(self, text=self.text.replace(IEEE, TF32))


@dataclass(frozen=True)
class Launch:
    """`tasks` programs of `source`. `spills` are those of its `buffers` that no other step uses."""

    source: KernelText
    tasks: Size
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    spills: tuple[Buffer, ...]
    failures: tuple[Failure, ...]


def write_kernel(kernel: Kernel, guarded: bool) -> Launch:
    """A private buffer gets memory only if some nest cannot take it from registers."""
    kernel, offsets = with_named_offsets(kernel)
    writer = _KernelWriter(kernel, ())
    if spilled := [buffer for buffer in kernel.private if buffer in writer.memory.loaded]:
        writer = _KernelWriter(kernel, spilled)
    return writer.finish(guarded, offsets)


class _KernelWriter:
    def __init__(self, kernel: Kernel, spilled: Collection[Buffer]) -> None:
        self.kernel, self.f = kernel, Function()
        counts = [loop.count for loop in kernel.grid]
        self.tasks = sizes.product(counts)
        self.spills = {b: Buffer(b.name, (self.tasks, *b.shape), b.dtype) for b in spilled}
        self.buffers: dict[Buffer, Block] = {}
        self.symbols: dict[Atom, Block] = {}

        f, tile = self.f, self.f.root.child() if kernel.tiles else self.f.root
        written = {store.buffer for nest in kernel.nests for store in nest.stores}
        self.memory = Memory(f, tile, written, self._pointer)
        self.evaluator = evaluator = Evaluator(f, self.memory, self._symbol)
        self.loops = Loops(evaluator)
        self.task = task = Variable("task", self.tasks)
        evaluator.positions[task] = f.pure("tl.program_id(0)", INT32)
        for loop, at in zip(kernel.grid, sizes.unflatten(task.size, counts), strict=True):
            evaluator.positions[loop.variable] = evaluator.index(at, INT32)
        for loop in kernel.tiles:
            evaluator.positions[loop.variable] = f.emit(
                tile, "tl.full((), tile, tl.int32)", INT32, ()
            )
        for nest in kernel.nests:
            self._write_nest(tile, nest)
        for loop in kernel.tiles:
            self.memory.finish_tile()
            f.root.attach(f"for tile in range({evaluator.index(loop.count, INT32)})", tile)

    def finish(self, guarded: bool, offsets: Mapping[Atom, Size]) -> Launch:
        pointers = ["status", *map(str, self.buffers.values())]
        numbers = ["first_check", *(f"size{at}" for at in range(len(self.symbols)))]
        parameters = ", ".join([*pointers, *(f"{name}: tl.int64" for name in numbers)])
        module, body = Scope(0), Scope(1, [*_GUARD * guarded, *self.f.root.lines])
        module.attach(f"def kernel({parameters})", body)
        per_warp = SEGMENT_ELEMENTS_PER_WARP if self.loops.has_segments else ELEMENTS_PER_WARP
        most_warps = MOST_PRODUCT_WARPS if self.loops.has_products else MOST_WARPS
        source = KernelText(
            "".join(f"{line}\n" for line in module.lines),
            (INT64, *(stored_as(buffer.dtype) for buffer in self.buffers)),
            len(numbers),
            min(max(self.f.largest // per_warp, 1), most_warps),
        )
        spills, failures = tuple(self.spills.values()), tuple(self.evaluator.failures)
        numbers_given = tuple(offsets.get(atom, atom.size) for atom in self.symbols)
        return Launch(source, self.tasks, (*self.buffers,), numbers_given, spills, failures)

    def _pointer(self, buffer: Buffer) -> Block:
        whole = self.spills.get(buffer, buffer)
        if whole not in self.buffers:
            self.buffers[whole] = Block(f"buffer{len(self.buffers)}", INT64, (), self.f.root)
        if whole is buffer:
            return self.buffers[whole]
        dtype = index_type(sizes.product(whole.shape))
        start = self.evaluator.index(self.task.size * sizes.product(buffer.shape), dtype)
        return self.f.pure("{} + {}", INT64, self.buffers[whole], start)

    def _symbol(self, atom: Atom) -> Block:
        if atom not in self.symbols:
            self.symbols[atom] = self.f.pure(
                f"tl.full((), size{len(self.symbols)}, tl.int64)", INT64
            )
        return self.symbols[atom]

    def _write_nest(self, scope: Scope, nest: Nest) -> None:
        if nest.ordered:
            raise InternalError("a nest that must run in order reached the GPU")
        evaluator, expand = self.evaluator, Rewriter(rule=maths.expand)
        evaluator.values.clear()
        # After `parallelize_scatters`, points that share an element all store the same value.
        exprs = [expand.expr(store.new_value) for store in nest.stores]
        levels = plan(nest.loops, nest.lanes, (), *room_for_folds(nest.loops, exprs))
        with self.loops.enter(scope, levels, ()) as inside:
            values = evaluate_all(self.loops, list(map(inside.change.expr, exprs)))
            targets = [
                Load(store.buffer, tuple(map(inside.change.size, store.index)))
                for store in nest.stores
            ]
            stores = [
                (target.buffer, evaluator.offset(target), value)
                for target, value in zip(targets, values, strict=True)
                if target.buffer not in self.kernel.private or target.buffer in self.spills
            ]
            mask = evaluator.mask(inside.variables)
            self.memory.prepare_stores(inside.scope, [buffer for buffer, _, _ in stores])
            for buffer, offset, value in stores:
                self.memory.store(inside.scope, buffer, offset, value, mask)
        for store, target, value in zip(nest.stores, targets, values, strict=True):
            evaluator.held.pop(target.buffer, None)
            if inside.scope is scope and not store.combine:
                evaluator.held[target.buffer] = target.address, value
