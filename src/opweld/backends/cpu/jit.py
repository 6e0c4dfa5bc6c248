"""Turns LLVM IR into machine code, and loads that into this process."""

import ctypes
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from opweld.backends.cpu.target import Target
from opweld.errors import InternalError
from opweld.schedule.machine import Machine

# llvmlite holds this during every call, also when any thread frees compiled code.
LLVM_LOCK = ffi.lib._lock
# From a module in LLVM IR to what a plan holds for it, which is usually an object file.
Translate = Callable[[str, Target], bytes]
_ANY_CPU = Target("", frozenset(), Machine(16, 16, 0, 0, 0, cores=1))


class CodeGenerator:
    """Makes an object file of each module, on the cores that the writer of modules leaves idle."""

    def __init__(self, target: Target, translate: Translate) -> None:
        self._translate = translate
        self._target, self._pool = target, ThreadPoolExecutor(target.machine.cores - 1)
        self._started: list[tuple[str, Future[bytes]]] = []

    def start(self, text: str) -> None:
        self._started.append((text, self._pool.submit(self._translate, text, self._target)))

    def finish(self) -> list[bytes]:
        """This thread takes the modules that no other has begun, from the last."""
        own = {
            job: self._translate(text, self._target)
            for text, job in reversed(self._started)
            if job.cancel()
        }
        return [own.get(job) or job.result() for _, job in self._started]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def generate_object(text: str, target: Target) -> bytes:
    """The emitter has placed and vectorised everything, so only code generation runs."""
    # This leaves out unwind tables. Those of code in scattered pages would claim all that lies
    # between, and a recent libgcc then keeps a freed one, on which the next backtrace crashes.
    text = re.sub(r"(define .*) \{\n", r"\1 nounwind {\n", text)
    with (
        target_machine(target) as machine,
        llvm.parse_assembly(text, llvm.create_context()) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The module has a context and a machine to itself, so this needs no lock.
        with ffi.OutputString() as problem:
            output = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)
            if not output:
                raise InternalError(f"LLVM made no code: {problem}")
    start, length = ffi.lib.LLVMPY_GetBufferStart(output), ffi.lib.LLVMPY_GetBufferSize(output)
    code = ctypes.string_at(start, length)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(output)
    return code


class NativeCode:
    """Object files, linked in memory. Their functions are valid for as long as this lives."""

    def __init__(self, code: Sequence[bytes], target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        for part in code:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(part))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


_helpers: dict[str, NativeCode] = {}


def helper_code(text: str) -> NativeCode:
    """A module that serves all programs, and lives as long as the process.

    Threads that ask at once all get the first. `functools.cache` would give each its own, and then
    free all but one under the addresses that were taken from them.
    """
    if text not in _helpers:
        _helpers.setdefault(text, NativeCode([generate_object(text, _ANY_CPU)], _ANY_CPU))
    return _helpers[text]


def target_machine(target: Target) -> llvm.TargetMachine:
    """Code for a named triple is for a linker, which may put it anywhere, as in a shared library."""
    signed = ("+", target.features), ("-", target.absent)
    features = ",".join(sign + feature for sign, some in signed for feature in sorted(some))
    style: dict[str, object]
    if target.triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        family, style = (
            llvm.Target.from_triple(target.triple),
            {"reloc": "pic", "codemodel": "small"},
        )
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        family, style = llvm.Target.from_default_triple(), {"jit": True}
    return family.create_target_machine(cpu=target.name, features=features, opt=2, **style)
