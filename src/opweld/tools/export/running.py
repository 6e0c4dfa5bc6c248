"""The functions, in LLVM IR, that do for one version what Python's executable does for a plan."""

import functools
from collections.abc import Iterator

from opweld.backends.cpu import frame
from opweld.backends.cpu.addresses import PAGE, STAGGER
from opweld.backends.cpu.plan import Phase
from opweld.backends.cpu.writer import Register
from opweld.errors import IndexOutOfRange
from opweld.ir.loops import ReadSize
from opweld.ir.sizes import Atom, Shape
from opweld.schedule.machine import ALIGNMENT, THREADS
from opweld.schedule.memory import slot_bytes
from opweld.tools.export.compiling import CompiledVersion
from opweld.tools.export.interface import (
    MESSAGE,
    MOST,
    SCRATCH,
    SCRATCH_BYTES,
    SEED,
    Array,
    Interface,
    Status,
)
from opweld.tools.export.limits import UNKNOWN, limit_of
from opweld.tools.export.pointers import check_pointers
from opweld.tools.export.routine import Ranges, Routine
from opweld.tools.export.weights import Weights
from opweld.transforms.size_conditions import MAX_ELEMENTS

# Without OpenMP in the program, a weak function's address is null.
_THREADS = """
declare extern_weak void @GOMP_parallel(ptr, ptr, i32, i32)
declare extern_weak i32 @omp_get_max_threads()
declare extern_weak i32 @omp_get_thread_num()

define internal i64 @count_threads() {
  %can_start = icmp ne ptr @GOMP_parallel, null
  %can_count = icmp ne ptr @omp_get_max_threads, null
  %is_linked = and i1 %can_start, %can_count
  br i1 %is_linked, label %team, label %alone
team:
  %count = call i32 @omp_get_max_threads()
  %wide = zext i32 %count to i64
  ret i64 %wide
alone:
  ret i64 1
}
"""


class VersionWriter:
    """`fits` gives a status for the sizes, `bytes` the scratch for them, and `run` makes a call."""

    def __init__(self, compiled: CompiledVersion, interface: Interface, weights: Weights) -> None:
        self._compiled, self._interface, self._weights = compiled, interface, weights
        self._definitions = dict.fromkeys([_THREADS, weights.DECLARATION])
        self._regions = {compiled.words[x[0][0]]: x for x in compiled.program.regions}
        self._read = [x.size for x in compiled.program.steps if isinstance(x, ReadSize)]

    def modules(self, number: int) -> list[str]:
        explaining: dict[str, None] = {}
        explain = self._explain(explaining).text("i32", "explain")
        functions = [
            self._fits().text("i32", f"fits{number}"),
            self._bytes().text("i64", f"bytes{number}"),
            self._run().text("i32", f"run{number}"),
        ]
        own = [*self._definitions, *functions], [*explaining, explain]
        return [*map("\n\n".join, own), *(code.decode() for code in self._compiled.plan.code)]

    def _fits(self) -> Routine:
        r = Routine(
            self._definitions, dict.fromkeys(self._interface.sizes, "i64") | {MESSAGE: "ptr"}
        )
        version, known = self._compiled.version, self._known(r)
        numbers = {name: r.given[name] for name in self._interface.sizes}
        got = ", ".join(f"{name} = {{{name}}}" for name in numbers)

        def require(condition: Register, needed: str, **more: Register) -> None:
            is_broken = r.f.binary("xor", condition, -1)
            r.fail_if(is_broken, Status.BAD_SIZE, f"{needed}, got {got}", **numbers, **more)

        for name, size in numbers.items():
            require(
                r.f.binary("icmp ule", size, MAX_ELEMENTS), f"the model needs {name} in [0, 2**48]"
            )
        for extent, given in self._interface.axes(version):
            wanted = r.size(extent, known)
            is_equal = r.f.binary("icmp eq", numbers[str(given)], wanted)
            require(is_equal, f"the model needs {given} = {{wanted}}", wanted=wanted)
        symbols, named = version.signature.symbols, self._interface.named_sizes(version)
        for symbol in symbols:
            is_enough = r.f.binary("icmp sge", known[symbol][0], r.size(symbol.least, known))
            require(is_enough, f"the model needs {named[symbol]} >= {symbol.least}")
        holds = r.holds(version.condition, {symbol.name: known[symbol][0] for symbol in symbols})
        require(holds, f"the model needs {', '.join(self._interface.conditions(version))}")
        for condition in version.signature.conditions:
            require(r.f.binary("icmp sle", r.size(condition.excess, known), 0), condition.message)
        r.do("ret i32 0")
        return r

    def _bytes(self) -> Routine:
        r = Routine(self._definitions, dict.fromkeys([*self._interface.sizes, MOST], "i64"))
        known = self._known(r, has_threads=True) | {UNKNOWN.atoms[0]: (r.given[MOST],) * 2}
        for size in self._read:
            known[size] = r.f.constant(0), r.size(limit_of(size), known)
        counts = (
            x for phase in self._compiled.plan.phases for _, x in self._slots(r, phase, known)
        )
        r.do(f"ret {functools.reduce(r.add, counts, r.f.constant(self._first_bytes))}")
        return r

    @property
    def _first_bytes(self) -> int:
        """The frame and the seed come first, after what it takes to reach a cache line."""
        return ((self._compiled.plan.frame_length + 1) * 8 // ALIGNMENT + 2) * ALIGNMENT

    def _run(self) -> Routine:
        r = Routine(self._definitions, self._interface.run_parameters)
        f, plan, known = r.f, self._compiled.plan, self._known(r, has_threads=True)
        skipped = f.binary("and", f.binary("sub", f.constant(0), r.address(SCRATCH)), ALIGNMENT - 1)
        base, used = f.offset(r.given[SCRATCH], "i8", skipped), f.constant(self._first_bytes)

        def put(word: int, value: object) -> None:
            r.do(f"store {value}, {f.offset(base, 'i64', word)}")

        def get(word: int, element: str = "i64") -> Register:
            return r.emit(f"load {element}, {f.offset(base, 'i64', word)}", element)

        def require_scratch(count: Register) -> None:
            given = r.given[SCRATCH_BYTES]
            text = "the call needs at least {count} bytes of scratch, got {given}"
            r.fail_if(
                f.binary("icmp ugt", count, given), Status.TOO_SMALL, text, count=count, given=given
            )

        check_pointers(r, self._interface)
        # A short scratch is found before any work, unless data decides how much is needed.
        counts = () if self._read else (x for p in plan.phases for _, x in self._slots(r, p, known))
        require_scratch(functools.reduce(r.add, counts, used))
        for word, value in self._first_words(r, base, known).items():
            put(word, value)

        for phase in plan.phases:
            for source, word in phase.read_sizes:
                size = r.emit(f"load i64, {get(source, 'ptr')}", "i64")
                put(word, size)
                known[next(x for x in self._read if self._compiled.words[x] == word)] = size, size
            for word, count in self._slots(r, phase, known):
                put(word, f.offset(base, "i8", f.binary("sub", used, ALIGNMENT)))
                used = r.add(used, count)
            require_scratch(used)
            for position, word, *_ in phase.results:
                array = self._interface.outputs[position]
                if array.is_open:
                    _give_shape(r, array, self._compiled.results[position].shape, known)
                put(word, r.given[array.name])
            if phase.function:
                r.do(f.call("void", phase.function, base))
                is_failed = f.binary("icmp ne", get(frame.FAILED), 0)
                r.return_if(is_failed, "i32", "explain", base, r.given[MESSAGE])
        r.do("ret i32 0")
        return r

    def _first_words(self, r: Routine, base: Register, known: Ranges) -> dict[int, object]:
        compiled, f = self._compiled, r.f
        words: dict[int, object] = dict.fromkeys(range(frame.HEADER), "i64 0")
        words[frame.PARALLEL] = "ptr @GOMP_parallel"
        words[frame.THREAD_NUMBER] = "ptr @omp_get_thread_num"
        words |= {compiled.words[atom]: value for atom, (value, _) in known.items()}
        words |= {word: self._weights.place(array) for word, array in compiled.fixed.items()}
        inputs = enumerate(self._interface.inputs, frame.HEADER)
        words |= {word: r.given[array.name] for word, array in inputs}
        if compiled.version.random:
            spare = compiled.plan.frame_length
            words[spare] = f.binary("and", r.given[SEED], 2**63 - 1)
            words[frame.HEADER + compiled.plan.input_count - 1] = f.offset(base, "i64", spare)
        return words

    def _explain(self, definitions: dict[str, None]) -> Routine:
        r = Routine(definitions, {"frame": "ptr", MESSAGE: "ptr"})
        places = (
            r.f.offset(r.given["frame"], "i64", x) for x in range(frame.FAILED, frame.BOUND + 1)
        )
        failed, value, position, bound = [r.emit(f"load i64, {place}", "i64") for place in places]
        for number, failure in enumerate(self._compiled.plan.failures, 1):
            status = Status.BAD_INDEX if failure.error is IndexOutOfRange else Status.BAD_VALUE
            text = failure.message + (f" ({failure.source.place})" if failure.source else "")
            is_this = r.f.binary("icmp eq", failed, number)
            r.fail_if(is_this, status, text, value=value, position=position, bound=bound)
        r.do(f"ret i32 {Status.BAD_VALUE.value}")
        return r

    def _known(
        self, r: Routine, has_threads: bool = False
    ) -> dict[Atom, tuple[Register, Register]]:
        named = self._interface.named_sizes(self._compiled.version)
        values = {atom: r.given[str(size)] for atom, size in named.items()}
        values |= {atom: r.f.constant(size) for atom, size in self._compiled.settled.items()}
        if has_threads:
            values[THREADS.atoms[0]] = r.emit("call i64 @count_threads()", "i64")
        return {atom: (value, value) for atom, value in values.items()}

    def _slots(self, r: Routine, phase: Phase, known: Ranges) -> Iterator[tuple[int, Register]]:
        """The word and the room of each slot that comes into being, as `Formulas.offsets` gives it."""
        for first, *_ in phase.regions:
            for word, slot in enumerate(self._regions[first], first):
                count = r.size(slot_bytes(slot), known)
                large = r.add(r.round_up(count, PAGE), r.f.constant(STAGGER))
                is_small = r.f.binary("icmp slt", count, PAGE)
                yield word, r.f.select(is_small, r.round_up(count, ALIGNMENT), large)


def _give_shape(r: Routine, array: Array, shape: Shape, known: Ranges) -> None:
    extents = [r.size(extent, known) for extent in shape]
    for axis, extent in enumerate(extents):
        r.do(f"store {extent}, {r.f.offset(r.given[array.found], 'i64', axis)}")
    count, room = functools.reduce(r.multiply, extents), r.given[array.room]
    text = f"{array.name} needs room for {{count}} elements, got {{room}}"
    r.fail_if(r.f.binary("icmp sgt", count, room), Status.TOO_SMALL, text, count=count, room=room)
