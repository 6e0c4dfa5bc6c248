"""Joins all versions into one object file, which shows two functions and hides the rest."""

from collections.abc import Container, Iterable, Sequence

import llvmlite.binding as llvm

from opweld.backends.cpu.jit import target_machine
from opweld.backends.cpu.target import Target
from opweld.tools.export.compiling import CompiledVersion
from opweld.tools.export.interface import MESSAGE, MOST, Interface
from opweld.tools.export.routine import Routine
from opweld.tools.export.running import VersionWriter
from opweld.tools.export.weights import Weights


def make_object(
    name: str,
    interface: Interface,
    versions: Sequence[CompiledVersion],
    target: Target,
    has_most: bool,
) -> bytearray:
    weights, context, definitions = Weights(), llvm.create_context(), dict[str, None]()

    def parse(text: str) -> llvm.ModuleRef:
        return llvm.parse_assembly(text, context)

    parts = []
    for number, version in enumerate(versions):
        own, *others = map(parse, VersionWriter(version, interface, weights).modules(number))
        shown = {f"{kind}{number}" for kind in ("fits", "bytes", "run")}
        parts.append(_joined(own, others, shown))
    public = {
        f"{name}_scratch_bytes": ("i64", _scratch_bytes(definitions, interface, has_most)),
        f"{name}_run": ("i32", _run(definitions, interface)),
    }
    functions = (routine.text(result, title) for title, (result, routine) in public.items())
    top = parse("\n\n".join([*definitions, weights.definition(), *functions]))
    with target_machine(target) as machine, _joined(top, parts, public) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.name = name
        module.verify()
        return weights.fill(machine.emit_object(module))


def _joined(
    first: llvm.ModuleRef, others: Iterable[llvm.ModuleRef], shown: Container[str]
) -> llvm.ModuleRef:
    for other in others:
        first.link_in(other)
    for value in (*first.functions, *first.global_variables):
        is_open = not value.is_declaration and value.linkage == llvm.Linkage.external
        if is_open and value.name not in shown:
            value.linkage = llvm.Linkage.internal
    return first


def _scratch_bytes(definitions: dict[str, None], interface: Interface, has_most: bool) -> Routine:
    r = Routine(definitions, dict.fromkeys(interface.sizes + [MOST] * has_most, "i64"))
    given = [r.given[name] for name in interface.sizes]
    most = r.f.intrinsic("smax", r.given.get(MOST, r.f.constant(0)), r.f.constant(0))
    nowhere = r.emit("inttoptr i64 0 to ptr", "ptr")
    for number in range(len(interface.versions)):
        status = r.emit(r.f.call("i32", f"fits{number}", *given, nowhere), "i32")
        r.return_if(r.f.binary("icmp eq", status, 0), "i64", f"bytes{number}", *given, most)
    r.do("ret i64 0")
    return r


def _run(definitions: dict[str, None], interface: Interface) -> Routine:
    """The first version that takes the sizes runs. If none does, the last one says why."""
    r = Routine(definitions, interface.run_parameters)
    f, message = r.f, r.given[MESSAGE]
    given = [r.given[name] for name in interface.sizes]
    first_letter = f.select(r.is_null(message), r.emit("alloca i8", "ptr"), message)
    for number in range(len(interface.versions)):
        r.do(f"store i8 0, {first_letter}")
        status = r.emit(f.call("i32", f"fits{number}", *given, message), "i32")
        r.return_if(f.binary("icmp eq", status, 0), "i32", f"run{number}", *r.given.values())
    r.do(f"ret {status}")
    return r
