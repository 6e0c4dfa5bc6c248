"""Turns a program into a plan: lays out the frame, and generates the code of its segments."""

import itertools
from collections.abc import Sequence
from typing import Any

from opweld.backends.cpu.frame import FrameLayout
from opweld.backends.cpu.jit import generate_objects
from opweld.backends.cpu.module import Module
from opweld.ir.graph import leaves_in
from opweld.ir.loops import Call, Kernel, ReadSize, Step
from opweld.ir.sizes import Size
from opweld.runtime.compilation import Compilation, Job
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.plan import HostCall, Phase, Plan, to_formula
from opweld.runtime.report import describe_kernel
from opweld.schedule.memory import capacity


class Planner:
    """Making one writes the LLVM `module`, and `plan` compiles it."""

    def __init__(self, job: Job, compilation: Compilation) -> None:
        self._job, self._compilation = job, compilation
        program = compilation.program
        self.layout = layout = FrameLayout()
        for buffer in (*program.inputs, *program.outputs, *program.constants, *program.kept):
            layout.word(buffer)
        for slot in program.slots:
            layout.word(*slot)
        for step in (*program.setup, *program.steps):
            if isinstance(step, ReadSize):
                layout.word(step.size)
        for symbol in job.symbols:
            layout.word(symbol)

        kernels = (step for step in program.steps if isinstance(step, Kernel))
        self._reports = {x: describe_kernel(number, x) for number, x in enumerate(kernels)}
        # The buffers that have no memory yet.
        self._slotted, self._kept = set(itertools.chain(*program.slots)), set(program.kept)
        self._results = {program.outputs[at]: at for at in compilation.results}
        self.module = Module(job.target, layout)
        with compiler_settings():
            self._setup, self._phases = self._split(program.setup), self._split(program.steps)
        # Nothing writes an empty result. It is allocated before any input is overwritten.
        if self._results and not (self._phases and self._phases[-1].function):
            self._phases.append(Phase())
        for position in self._results.values():
            self._add_result(self._phases[-1], position)

    def plan(self) -> Plan:
        program, words = self._compilation.program, self.layout.words
        with compiler_settings():
            code = generate_objects(self.module.texts(), self._job.target)
        return Plan(
            code=code,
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
        )

    def _split(self, steps: Sequence[Step]) -> list[Phase]:
        runs = itertools.groupby(steps, lambda step: None if isinstance(step, Kernel) else step)
        return [self._phase(list(run)) for _, run in runs]

    def _phase(self, steps: list[Any]) -> Phase:
        first, words = steps[0], self.layout.words
        if isinstance(first, ReadSize):
            phase = Phase(read_size=(words[first.reads[0]], words[first.size]))
        elif isinstance(first, Call):
            phase = Phase(call=self._host_call(first))
        else:
            names = [self._reports[x].label for x in steps if x in self._reports]
            phase = Phase(self.module.add_segment(steps), names)

        # Each buffer is allocated for the first phase that uses it, when its size is known.
        tenants: dict[int, set[Size]] = {}
        for buffer in (b for step in steps for b in step.writes):
            if buffer in self._slotted:
                self._slotted.remove(buffer)
                tenants.setdefault(words[buffer], set()).add(capacity(buffer))
            elif buffer in self._kept:
                self._kept.remove(buffer)
                phase.kept.append((words[buffer], to_formula(capacity(buffer), words)))
            elif buffer in self._results:
                self._add_result(phase, self._results.pop(buffer))
        phase.scratch = [(at, [to_formula(n, words) for n in each]) for at, each in tenants.items()]
        return phase

    def _add_result(self, phase: Phase, position: int) -> None:
        type, words = self._compilation.results[position], self.layout.words
        word = words[self._compilation.program.outputs[position]]
        shape = [to_formula(size, words) for size in type.shape]
        phase.results.append((position, word, shape, type.dtype.name))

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
