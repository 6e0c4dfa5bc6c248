"""All that running a program needs, as plain data. Buffers and sizes are words of the frame."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from opweld import errors
from opweld.ir import sizes
from opweld.ir.graph import Node
from opweld.ir.scalar import Failure
from opweld.ir.sizes import Atom, Binary, Size
from opweld.ir.source import Source
from opweld.runtime.report import KernelReport
from opweld.transforms.log import Rewrite

# A size as a list of terms, each a number followed by its factors. A factor is the word that holds
# it, or a function's name and two formulas.
Formula = list[list[Any]]
_FUNCTIONS: dict[str, Any] = {"min": min, "max": max, "floordiv": lambda a, b: b and a // b}


def to_formula(size: Size, words: Mapping[Any, int]) -> Formula:
    def factor(atom: Atom) -> Any:
        if isinstance(atom, Binary):
            return [atom.function, to_formula(atom.left, words), to_formula(atom.right, words)]
        return words[atom]

    return [[scale, *map(factor, atoms)] for atoms, scale in sizes.terms(size).items()]


def evaluate(formula: Formula, frame: Any) -> int:
    total = 0
    for term, *factors in formula:
        for x in factors:
            if isinstance(x, int):
                term *= frame[x]
            else:
                term *= _FUNCTIONS[x[0]](evaluate(x[1], frame), evaluate(x[2], frame))
        total += term
    return total


@dataclass(frozen=True)
class HostCall:
    """A node that Python runs, with the words of its inputs, its outputs and their sizes."""

    label: str
    node: Node
    reads: Sequence[int]
    writes: Sequence[int]
    sizes: Mapping[Atom, int]


@dataclass(eq=False)
class Phase:
    """One thing to do, and the memory that comes into being for it.

    It calls the native `function`, which runs `kernels`, or copies the size at one word's address
    into another (`read_size`), or makes a host `call`. A word in `scratch` needs room for the
    largest of its formulas. Each of `results` is an output's position, word, shape and dtype.
    """

    function: str | None = None
    kernels: list[str] = field(default_factory=list)
    read_size: tuple[int, int] | None = None
    call: HostCall | None = None
    scratch: list[tuple[int, list[Formula]]] = field(default_factory=list)
    kept: list[tuple[int, Formula]] = field(default_factory=list)
    results: list[tuple[int, int, list[Formula], str]] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """`code` holds object files. `setup` runs once, and `phases` on every call."""

    code: Sequence[bytes]
    constants: Mapping[int, np.ndarray]
    frame_length: int
    input_count: int
    symbol_words: Sequence[int]
    result_positions: Sequence[int]
    setup: Sequence[Phase]
    phases: Sequence[Phase]
    failures: Sequence[Failure]
    kernels: tuple[KernelReport, ...]
    rewrites: tuple[Rewrite, ...]


def to_bytes(plan: Plan, files: Sequence[str]) -> bytes:
    """A plan that makes no host calls, as a safetensors file. It names `files` by position."""

    def encode(x: Any) -> Any:
        if isinstance(x, type):
            return x.__name__
        if isinstance(x, Source):
            file, *rest = dataclasses.astuple(x)
            return [files.index(file) if file in files else file, *rest]
        return {each.name: getattr(x, each.name) for each in dataclasses.fields(x)}

    fields = encode(plan)
    parts = {str(word): x.tobytes() for word, x in fields.pop("constants").items()}
    parts |= {f"code{at}": part for at, part in enumerate(fields.pop("code"))}
    parts |= {"plan": json.dumps(fields, default=encode).encode()}
    return safetensors.numpy.save({name: np.frombuffer(x, np.uint8) for name, x in parts.items()})


def from_bytes(content: bytes, files: Sequence[str]) -> Plan:
    parts = safetensors.numpy.load(content)
    code = [parts.pop(name).tobytes() for name in sorted(parts) if name.startswith("code")]
    fields = json.loads(parts.pop("plan").tobytes())

    def source(record: Any) -> Any:
        if record and isinstance(record[0], int):
            return Source(files[record[0]], *record[1:])
        return record and Source(*record)

    fields["setup"] = [Phase(**x) for x in fields["setup"]]
    fields["phases"] = [Phase(**x) for x in fields["phases"]]
    fields["failures"] = [
        Failure(getattr(errors, x["error"]), x["message"], source(x["source"]))
        for x in fields["failures"]
    ]
    fields["kernels"] = tuple(
        KernelReport(x["name"], tuple(x["ops"]), tuple(map(source, x["sources"])))
        for x in fields["kernels"]
    )
    fields["rewrites"] = tuple(Rewrite(x["name"], source(x["source"])) for x in fields["rewrites"])
    return Plan(code, {int(word): x for word, x in parts.items()}, **fields)
