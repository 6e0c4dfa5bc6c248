"""The way from a graph of primitives to a program, step by step."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from opweld.ir import sizes
from opweld.ir.control import Control
from opweld.ir.graph import Form, Graph
from opweld.ir.loop_verifier import verify_nest, verify_program
from opweld.ir.loops import Call, Nest, Program, ReadSize, Step, Store
from opweld.ir.scalar import Buffer
from opweld.ops.control.steps import Steps
from opweld.schedule.fuse.dependencies import needed, unknown_sizes
from opweld.schedule.fuse.fusion import Fusion
from opweld.schedule.fuse.recomputation import Recomputation
from opweld.schedule.lower.copies import elide_copies
from opweld.schedule.lower.lowering import Lowering
from opweld.schedule.machine import Machine
from opweld.schedule.memory import plan_regions, share_scratch
from opweld.schedule.routines.looping import loop_kernels
from opweld.schedule.routines.nesting import control_step
from opweld.schedule.routines.table import routine_kernels
from opweld.schedule.stages import Stage, Unit
from opweld.schedule.tile.assembly import build_kernel
from opweld.schedule.waits import with_few_waits
from opweld.schedule.waves import in_waves

# The tests turn this on, and then each pass's outcome is verified.
verifies = False


def schedule(
    graph: Graph,
    updates: Mapping[int, int],
    constants: Collection[int],
    machine: Machine,
    scratch_limit: int | None,
    *,
    as_one_task: bool = False,
) -> Program:
    lowered = Lowering(graph, updates, constants, machine, scratch_limit)
    given = {*lowered.inputs, *lowered.constants}
    _verify(lowered.units)
    units, outputs = elide_copies(lowered.units, given, lowered.outputs)
    fixed = {*lowered.constants, *(lowered.inputs[at] for at in constants)}
    once, always = _split_setup(needed(units, outputs), fixed, outputs)

    refusals: list[str] = []
    steps = _steps(always, given, set(outputs), machine, refusals, as_one_task)
    computed = {buffer for unit in once for buffer in unit.writes}
    kept = tuple(dict.fromkeys(b for step in steps for b in step.reads if b in computed))
    setup = _steps(needed(once, kept), given, set(kept), machine, refusals)

    owned = {*given, *outputs, *kept}
    regions = (*plan_regions(setup, owned), *plan_regions(steps, owned))
    inner = (x.constants.items() for x in steps if isinstance(x, Control))
    arrays = dict(itertools.chain(lowered.constants.items(), *inner))
    program = Program(lowered.inputs, outputs, arrays, setup, steps, regions, kept, tuple(refusals))
    if verifies:
        verify_program(program)
    return program


def _verify(units: Sequence[Unit]) -> None:
    for x in units if verifies else ():
        if isinstance(x, Stage):
            verify_nest(
                Nest(x.loops, (Store(x.buffer, x.index, x.value, x.combine),), bool(x.lane))
            )


def _steps(
    units: list[Unit],
    given: set[Buffer],
    results: set[Buffer],
    machine: Machine,
    refusals: list[str],
    as_one_task: bool = False,
) -> tuple[Step, ...]:
    fusion = Fusion(units, given, results, machine)
    fusion.merge_segment_loops()
    # Updates stay apart for now: once a weight is overwritten, nothing can be recomputed from it.
    fusion.merge_producers(with_updates=False)
    # Whether to recompute depends on the kernels, and which buffers a kernel reads depends on that.
    Recomputation(fusion, results).run()
    fusion.reset(needed(fusion.with_adopted(), results))
    _verify(fusion.units)
    fusion.merge_producers(with_updates=True)
    fusion.merge_siblings()
    fusion.merge_small(everything=as_one_task)
    refusals += dict.fromkeys(fusion.refusals)

    groups = fusion.ordered()
    touched = [{b for unit in g.units for b in (*unit.reads, *unit.writes)} for g in groups]
    shared = {b for b, count in Counter(b for each in touched for b in each).items() if count > 1}
    # A check that nothing reads still runs.
    read = {buffer for unit in fusion.units for buffer in unit.reads}
    unread = {b for each in touched for b in each if b not in read}
    exported = shared | results | unread
    steps: list[Step] = []
    for group in groups:
        group.units.sort(key=fusion.position.__getitem__)
        if isinstance(first := group.units[0], Stage):
            steps.append(build_kernel(group, exported, unread, fusion.pricing))
        elif isinstance(first, Call) and isinstance(op := first.node.op, Steps):
            shared_inputs = range(op.states + len(op.walks), len(first.reads))
            step = schedule(op.step, {}, shared_inputs, machine, None, as_one_task=True)
            steps += loop_kernels(first, step, machine)
        elif isinstance(first, Call) and first.node.op.form is Form.CONTROL:
            steps.append(control_step(first, lambda x, same: schedule(x, {}, same, machine, None)))
        elif isinstance(first, Call) and first.node.op.form is Form.ROUTINE and not machine.is_gpu:
            steps += routine_kernels(first, machine)
        else:
            steps.append(first)
    if machine.is_gpu:
        return with_few_waits(steps, given)
    return in_waves(share_scratch(steps, machine), given, machine)


def _split_setup(
    units: Sequence[Unit], fixed: set[Buffer], outputs: Collection[Buffer]
) -> tuple[list[Unit], list[Unit]]:
    """The units that depend only on `fixed` buffers, so need to run once, and the others."""
    known = {leaf for buffer in fixed for leaf in sizes.leaves(buffer.bytes)}
    largest = 2 * max((buffer.likely_bytes for buffer in fixed), default=0) + 2**20
    writers = Counter(buffer for unit in units for buffer in unit.writes)
    pending: dict[Buffer, list[Unit]] = {}
    once: set[Unit] = set()
    results = set(outputs)
    for unit in units:
        settled = all(b in fixed or b in unit.writes for b in unit.reads)
        is_whole = isinstance(unit, Call) and unit.node.op.form in (Form.HOST, Form.CONTROL)
        # A value far larger than its sources is better recomputed than kept.
        keepable = all(b not in results and b.likely_bytes <= largest for b in unit.writes)
        if not settled or is_whole or not keepable or not unknown_sizes(unit) <= known:
            continue
        if isinstance(unit, ReadSize):
            once.add(unit)
            known.add(unit.size)
        for buffer in unit.writes:
            pending.setdefault(buffer, []).append(unit)
            if len(pending[buffer]) == writers[buffer]:
                once.update(pending[buffer])
                fixed.add(buffer)
    return [u for u in units if u in once], [u for u in units if u not in once]
