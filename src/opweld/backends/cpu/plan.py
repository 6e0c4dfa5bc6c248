"""All that running a program needs, as plain data. Buffers and sizes are words of the frame."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from opweld import errors
from opweld.backends.kernel_reports import KernelReport
from opweld.ir.graph import Node
from opweld.ir.scalar import Failure
from opweld.ir.sizes import Atom
from opweld.ir.source import Source
from opweld.transforms.log import Rewrite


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

    First it copies the sizes at some words' addresses into other words (`read_sizes`). Then it calls
    the native `function`, which runs `kernels`, or makes a host `call`. A whole branch or loop is
    one of `kernels`.

    `formulas` read those sizes, and then fill the words for bytes and shapes that the rest names.
    Each of `regions` has the word of its first slot, the word of its bytes, and the formulas that
    place its other slots. `frees` has those that end here. `kept` has the words of the address and
    the bytes of memory that outlives the call. Each of `results` has an output's position, word and
    dtype, and the words of its shape.
    """

    function: str | None = None
    kernels: list[str] = field(default_factory=list)
    read_sizes: list[tuple[int, int]] = field(default_factory=list)
    call: HostCall | None = None
    formulas: list[int] = field(default_factory=list)
    regions: list[tuple[int, int, list[int]]] = field(default_factory=list)
    frees: list[int] = field(default_factory=list)
    kept: list[tuple[int, int]] = field(default_factory=list)
    results: list[tuple[int, int, str, list[int]]] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """`code` holds object files. `setup` runs once, and `phases` on every call.

    A long loop calls the function whose address is in `poll_word`, unless that word holds 0.
    """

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
    poll_word: int | None = None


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
