"""Turns a program into a plan: lays out the frame, and generates the code of its phases."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from opweld.backends.contract import Compilation, Job
from opweld.backends.cpu.controlling import POLL
from opweld.backends.cpu.formulas import Formulas
from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.jit import CodeGenerator, Translate, generate_object
from opweld.backends.cpu.module import Module
from opweld.backends.cpu.plan import HostCall, Phase, Plan
from opweld.backends.cpu.target import Target
from opweld.backends.kernel_reports import describe_kernel
from opweld.ir.control import Control, kernels_in
from opweld.ir.graph import leaves_in
from opweld.ir.loops import Call, Kernel, ReadSize, Region, Step
from opweld.schedule.memory import capacity, slot_bytes


class Planner:
    """Making one writes the LLVM `module` and compiles it, and `plan` gives the outcome."""

    def __init__(
        self,
        job: Job,
        compilation: Compilation,
        target: Target,
        translate: Translate = generate_object,
    ) -> None:
        self._job, self._compilation = job, compilation
        program = compilation.program
        self.layout = layout = FrameLayout()
        for buffer in (*program.inputs, *program.outputs, *program.constants, *program.kept):
            layout.word(buffer)
        for slot in itertools.chain(*program.regions):
            layout.word(*slot)
        for step in (*program.setup, *program.steps):
            if isinstance(step, ReadSize):
                layout.word(step.size)
        for symbol in job.symbols:
            layout.word(symbol)

        kernels = kernels_in(program.steps)
        self._reports = {x: describe_kernel(number, x) for number, x in enumerate(kernels)}
        self._region_of = {
            b: at for at, x in enumerate(program.regions) for b in itertools.chain(*x)
        }
        # What has no memory yet, and the last phase that uses each region.
        self._kept = set(program.kept)
        self._results = {program.outputs[at]: at for at in compilation.results}
        self._last_use: dict[int, Phase] = {}
        with contextlib.closing(CodeGenerator(target, translate)) as generator:
            self.module = Module(target, layout, generator.start)
            self._setup = self._split(program.setup, is_setup=True)
            self._phases = self._split(program.steps)
            self.module.flush()
            self._code = generator.finish()
        for number, phase in self._last_use.items():
            if phase is not self._phases[-1]:
                phase.frees.append(layout.words[program.regions[number][0][0]])

    def plan(self) -> Plan:
        program, words = self._compilation.program, self.layout.words
        return Plan(
            code=self._code,
            constants={words[buffer]: array for buffer, array in program.constants.items()},
            frame_length=self.layout.length,
            input_count=len(program.inputs),
            symbol_words=[words[symbol] for symbol in self._job.symbols],
            result_positions=list(self._compilation.results),
            setup=self._setup,
            phases=self._phases,
            failures=list(self.layout.failures),
            kernels=tuple(self._reports.values()),
            rewrites=self._compilation.rewrites,
            poll_word=words.get(POLL),
        )

    def _split(self, steps: Sequence[Step], *, is_setup: bool = False) -> list[Phase]:
        """Sizes are read at the start of a phase, and a call to Python ends one."""
        parts: list[tuple[list[ReadSize], list[Any]]] = [([], [])]
        for step in steps:
            work = parts[-1][1]
            if work and not (_is_native(step) and _is_native(work[0])):
                parts.append(([], []))
            parts[-1][not isinstance(step, ReadSize)].append(step)  # type: ignore[arg-type]
        if is_setup:
            return [self._phase(*x, False) for x in parts if any(x)]
        # Nothing writes an empty result. It is allocated before any input is overwritten.
        if not all(map(_is_native, parts[-1][1])):
            parts.append(([], []))
        return [self._phase(*x, x is parts[-1]) for x in parts]

    def _phase(self, reads: Sequence[ReadSize], steps: list[Any], is_last: bool) -> Phase:
        words = self.layout.words
        phase = Phase(read_sizes=[(words[x.reads[0]], words[x.size]) for x in reads])
        if steps and _is_native(steps[0]):
            phase.function = self.module.add_phase(steps)
            named = (x for x in steps if x in self._reports or isinstance(x, Control))
            phase.kernels = list(map(self._label, named))
        elif steps:
            phase.call = self._host_call(steps[0])
        self._add_memory(phase, [*reads, *steps], is_last)
        return phase

    def _label(self, step: Kernel | Control) -> str:
        if isinstance(step, Control):
            return f"opweld::{step.node.op.title}"
        return self._reports[step].label

    def _add_memory(self, phase: Phase, steps: Sequence[Step], is_last: bool) -> None:
        """Memory is allocated for the first phase that writes it, when its size is known."""
        program, words = self._compilation.program, self.layout.words
        formulas = Formulas(self.layout)
        for source, word in phase.read_sizes:
            formulas.put(word, "load", source, source)
        written = [buffer for step in steps for buffer in step.writes]
        for buffer in (*written, *(self._results if is_last else ())):
            if (number := self._region_of.get(buffer)) is not None and number not in self._last_use:
                self._last_use[number] = phase
                phase.regions.append(self._lay_out(program.regions[number], formulas))
            elif buffer in self._kept:
                self._kept.remove(buffer)
                phase.kept.append((words[buffer], formulas.size(capacity(buffer))))
            elif buffer in self._results:
                type = self._compilation.results[position := self._results.pop(buffer)]
                shape = list(map(formulas.size, type.shape))
                phase.results.append((position, words[buffer], type.dtype.name, shape))
        used = map(self._region_of.get, (*written, *(b for step in steps for b in step.reads)))
        self._last_use.update((number, phase) for number in used if number in self._last_use)
        phase.formulas = formulas.rows

    def _lay_out(self, region: Region, formulas: Formulas) -> tuple[int, int, list[int]]:
        first, placing = self.layout.words[region[0][0]], Formulas(self.layout)
        _, *offsets, end = formulas.offsets(map(slot_bytes, region))
        for word, offset in enumerate(offsets, first + 1):
            placing.put(word, "add", first, offset)
        return first, end, placing.rows

    def _host_call(self, call: Call) -> HostCall:
        node, words = call.node, self.layout.words
        leaves = leaves_in([*node.inputs, *node.outputs])
        return HostCall(
            node.op.title,
            node,
            [words[buffer] for buffer in call.reads],
            [words[buffer] for buffer in call.writes],
            {leaf: words[leaf] for leaf in (*leaves, *node.op.leaves)},
        )


def _is_native(step: Step) -> bool:
    return isinstance(step, Kernel | Control)
