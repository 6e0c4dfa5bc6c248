"""Turns LLVM IR into machine code, and loads that into this process."""

import ctypes
from collections.abc import Callable

import llvmlite.binding as llvm

from opweld.backends.cpu.target import Target


def generate_object(text: str, target: Target) -> bytes:
    """The emitter has placed and vectorised everything, so only code generation runs."""
    with _machine(target) as machine, llvm.parse_assembly(text, llvm.create_context()) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


class NativeCode:
    """An object file in memory. Its functions are valid for as long as this lives."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def function(self, name: str) -> Callable[[int], None]:
        """A function of one address. A call releases the GIL."""
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address(name))


def _machine(target: Target) -> llvm.TargetMachine:
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=target.name, features=features, opt=2, jit=True
    )
