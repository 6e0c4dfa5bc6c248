"""Turns LLVM IR into machine code in this process."""

import ctypes
from collections.abc import Callable

import llvmlite.binding as llvm

from opweld.backends.cpu.target import Target


class NativeCode:
    """The emitter has placed and vectorised everything, so only code generation runs."""

    def __init__(self, text: str, target: Target) -> None:
        features = ",".join(f"+{feature}" for feature in sorted(target.features))
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=target.name, features=features, opt=2, jit=True
        )
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def function(self, name: str) -> Callable[[int], None]:
        """A function of one address. A call releases the GIL."""
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address(name))
