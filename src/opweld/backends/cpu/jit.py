"""Turns LLVM IR into machine code, and loads that into this process."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from opweld.backends.cpu.target import Target
from opweld.errors import InternalError

# llvmlite holds this during every call, also when any thread frees compiled code.
LLVM_LOCK = ffi.lib._lock


class CodeGenerator:
    """Makes an object file of each module, on the cores that the writer of modules leaves idle."""

    def __init__(self, target: Target) -> None:
        self._target, self._pool = target, ThreadPoolExecutor(target.machine.cores - 1)
        self._started: list[tuple[str, Future[bytes]]] = []

    def start(self, text: str) -> None:
        self._started.append((text, self._pool.submit(_generate_object, text, self._target)))

    def finish(self) -> list[bytes]:
        """This thread takes the modules that no other has begun, from the last."""
        own = {
            job: _generate_object(text, self._target)
            for text, job in reversed(self._started)
            if job.cancel()
        }
        return [own.get(job) or job.result() for _, job in self._started]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _generate_object(text: str, target: Target) -> bytes:
    """The emitter has placed and vectorised everything, so only code generation runs."""
    with _machine(target) as machine, llvm.parse_assembly(text, llvm.create_context()) as module:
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
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        for part in code:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(part))
        self._engine.finalize_object()

    def function(self, name: str) -> Callable[[int], None]:
        """A function of one address. A call releases the GIL."""
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address(name))


def _machine(target: Target) -> llvm.TargetMachine:
    signed = ("+", target.features), ("-", target.absent)
    features = ",".join(sign + feature for sign, some in signed for feature in sorted(some))
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=target.name, features=features, opt=2, jit=True
    )
