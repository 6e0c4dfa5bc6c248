"""Turns a program into a plan: lays out the frame, and generates the code of its phases."""

import contextlib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from opweld.backends.contract import Compilation, Job
from opweld.backends.cpu.controlling import POLL
from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.jit import CodeGenerator, Translate, generate_object
from opweld.backends.cpu.module import Module
from opweld.backends.cpu.plan import HostCall, Phase, Plan
from opweld.backends.cpu.target import Target
from opweld.backends.kernel_reports import describe_kernel
from opweld.ir.control import Control, kernels_in
from opweld.ir.graph import leaves_in
from opweld.ir.loops import Call, Kernel, ReadSize, Step
from opweld.ir.sizes import Atom, Binary, Poly, terms_as_text
from opweld.schedule.memory import capacity, slot_bytes

# Batches of new sizes evaluate these at every step, and calls would be slower.
_ON_TEXT = {
    "floordiv": "{b} and {a} // {b}",
    "min": "{a} if {a} < {b} else {b}",
    "max": "{a} if {a} > {b} else {b}",
}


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
        runs = itertools.groupby(steps, lambda step: None if _is_native(step) else step)
        phases = [list(run) for _, run in runs]
        if is_setup:
            return [self._phase(x, False) for x in phases]
        # Nothing writes an empty result. It is allocated before any input is overwritten.
        if not phases or not _is_native(phases[-1][0]):
            phases.append([])
        return [self._phase(x, x is phases[-1]) for x in phases]

    def _phase(self, steps: list[Any], is_last: bool) -> Phase:
        first, words = next(iter(steps), None), self.layout.words
        if first is None:
            phase = Phase()
        elif isinstance(first, ReadSize):
            phase = Phase(read_size=(words[first.reads[0]], words[first.size]))
        elif not _is_native(first):
            phase = Phase(call=self._host_call(first))
        else:
            names = [self._label(x) for x in steps if x in self._reports or isinstance(x, Control)]
            phase = Phase(self.module.add_phase(steps), names)

        self._add_memory(phase, steps, is_last)
        return phase

    def _label(self, step: Kernel | Control) -> str:
        if isinstance(step, Control):
            return f"opweld::{step.node.op.title}"
        return self._reports[step].label

    def _add_memory(self, phase: Phase, steps: Sequence[Step], is_last: bool) -> None:
        """Memory is allocated for the first phase that writes it, when its size is known."""
        program, words = self._compilation.program, self.layout.words
        slots, kept, shapes = [], [], []
        written = [buffer for step in steps for buffer in step.writes]
        for buffer in (*written, *(self._results if is_last else ())):
            if (number := self._region_of.get(buffer)) is not None and number not in self._last_use:
                self._last_use[number] = phase
                phase.regions.append(words[program.regions[number][0][0]])
                slots.append(list(map(slot_bytes, program.regions[number])))
            elif buffer in self._kept:
                self._kept.remove(buffer)
                phase.kept.append(words[buffer])
                kept.append(capacity(buffer))
            elif buffer in self._results:
                type = self._compilation.results[position := self._results.pop(buffer)]
                phase.results.append((position, words[buffer], type.dtype.name))
                shapes.append(type.shape)
        used = map(self._region_of.get, (*written, *(b for step in steps for b in step.reads)))
        self._last_use.update((number, phase) for number in used if number in self._last_use)
        if slots or kept or shapes:
            phase.sizes = _as_function([slots, kept, shapes], words)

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


def _as_function(wanted: list[Any], words: Mapping[Hashable, int]) -> str:
    """Nested lists of sizes as a function of the frame in Python. It computes each formula once."""
    names: dict[Hashable, str] = {}
    definitions: list[str] = []

    def text(x: Any) -> str:
        if isinstance(x, int):
            return str(x)
        if isinstance(x, list | tuple):
            return f"({''.join(f'{text(item)},' for item in x)})"
        if x not in names:
            formula = terms_as_text(x, text) if isinstance(x, Poly) else atom_text(x)
            names[x] = f"n{len(names)}"
            definitions.append(f"({names[x]}:={formula})")
        return names[x]

    def atom_text(x: Atom) -> str:
        if not isinstance(x, Binary):
            return f"frame[{words[x]}]"
        a, b = text(x.left), text(x.right)
        return _ON_TEXT[x.function].format(a=a, b=b)

    result = text(wanted)
    return f"lambda frame: ({', '.join([*definitions, result])},)[-1]"
