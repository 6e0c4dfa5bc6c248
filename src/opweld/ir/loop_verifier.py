"""Checks what the back ends assume of the loop IR."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from opweld.errors import InternalError
from opweld.ir import sizes
from opweld.ir.graph import DataSize, Form
from opweld.ir.loops import Call, Kernel, Nest, Program, ReadSize, Step, waves_of
from opweld.ir.scalar import Buffer, Fold, Loop
from opweld.ir.sizes import Atom, Variable


def verify_nest(nest: Nest, outer: Sequence[Loop] = ()) -> None:
    """Every variable has its loop, every store its buffer's dtype, and every index its rank."""
    bound: set[Atom] = set()
    for loop in (*outer, *nest.loops):
        _require_bound(sizes.leaves(loop.start) | sizes.leaves(loop.count), bound)
        _require(loop.variable not in bound, f"{loop.variable} has two loops")
        bound.add(loop.variable)
    for store in nest.stores:
        _require_bound(store.value.leaves | store.target.leaves, bound)
        _require(store.value.dtype == store.buffer.dtype, f"{store.buffer} gets another dtype")
    for access in (*nest.loads, *(store.target for store in nest.stores)):
        _require(len(access.index) in (1, len(access.buffer.shape)), f"{access.buffer}'s rank")
    _require(bool(nest.loops) or not nest.lanes, "a nest with no loop has lanes")
    if nest.lanes:
        lane = nest.loops[-1].variable
        for fold in (x for x in nest.exprs if isinstance(x, Fold)):
            ends = (n for loop in fold.loops for n in (loop.start, loop.count))
            _require(all(lane not in sizes.leaves(n) for n in ends), "lanes differ in length")
            _require(not fold.interleaved or lane not in fold.leaves, "two loops have the lanes")


def verify_program(program: Program) -> None:
    """What is read has been written, and memory that is shared is not needed twice at a time."""
    known: set[Atom] = set()
    lasting = {*program.inputs, *program.constants}
    _verify_steps(program.setup, set(lasting), known)
    _verify_steps(program.steps, lasting | set(program.kept), known)

    steps = (*program.setup, *program.steps)
    uses: dict[Buffer, list[int]] = {}
    for at, wave in enumerate(waves_of(steps)):
        users: dict[Buffer, list[Step]] = defaultdict(list)
        for step in wave:
            for buffer in dict.fromkeys((*step.reads, *step.writes)):
                users[buffer].append(step)
                uses.setdefault(buffer, []).append(at)
        for buffer, found in users.items():
            are_apart = all(_only_fills(x, buffer) for x in found)
            is_safe = len(found) == 1 or are_apart or not any(buffer in x.writes for x in found)
            _require(is_safe, f"two kernels of a wave race for {buffer}")
    slots = list(itertools.chain(*program.regions))
    placed = lasting.union(program.outputs, program.kept, *slots)
    _require(uses.keys() <= placed, f"{uses.keys() - placed} have no memory")
    for early, late in (pair for slot in slots for pair in itertools.pairwise(slot)):
        _require(uses[early][-1] < uses[late][0], f"{early} and {late} are alive in one slot")

    updates = [at for at, step in enumerate(steps) if not lasting.isdisjoint(step.writes)]
    for step in steps[updates[0] :] if updates else ():
        _require(
            isinstance(step, Kernel) and not step.can_fail or _is_routine(step),
            "a step can fail after an update",
        )


def _is_routine(step: Step) -> bool:
    return isinstance(step, Call) and step.node.op.form is Form.ROUTINE


def _only_fills(step: Step, buffer: Buffer) -> bool:
    return isinstance(step, Kernel) and buffer in step.fills and buffer not in step.reads


def _verify_steps(steps: Sequence[Step], written: set[Buffer], known: set[Atom]) -> None:
    for step in steps:
        if not isinstance(step, Kernel):
            _require_written(step.reads, written)
            written.update(step.writes)
            known.update([step.size] if isinstance(step, ReadSize) else ())
            continue
        for nest in step.nests:
            verify_nest(nest, (*step.grid, *step.tiles))
            for leaf in (leaf for expr in nest.exprs for leaf in expr.leaves):
                _require(not isinstance(leaf, DataSize) or leaf in known, f"{leaf} is not read yet")
            # A tile's partial sum starts from the one before, and a round from the round before.
            again = step.nests if any(x.ordered for x in step.nests) else [nest] * bool(step.tiles)
            written.update(store.buffer for x in again for store in x.stores)
            _require_written((load.buffer for load in nest.loads), written)
            written.update(store.buffer for store in nest.stores)


def _require_written(buffers: Iterable[Buffer], written: Collection[Buffer]) -> None:
    for buffer in buffers:
        _require(buffer in written or buffer.bytes == 0, f"{buffer} is read before it is written")


def _require_bound(leaves: frozenset[Atom], bound: Collection[Atom]) -> None:
    loose = [leaf for leaf in leaves if isinstance(leaf, Variable) and leaf not in bound]
    _require(not loose, f"no loop runs over {loose}")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise InternalError(f"the loop IR is malformed: {fault}")
