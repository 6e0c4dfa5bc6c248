"""Writes the C header. Only checked names and numbers go into it, so nothing can end a comment."""

import textwrap
from collections.abc import Sequence

from opweld.ir import dtypes, sizes
from opweld.ir.dtypes import DType
from opweld.tools.export.interface import (
    MESSAGE,
    MESSAGE_BYTES,
    MOST,
    SCRATCH,
    SCRATCH_BYTES,
    SEED,
    Array,
    Interface,
    Status,
)

_C_TYPES: dict[DType, str] = {
    dtypes.BOOL: "bool",
    dtypes.FLOAT32: "float",
    dtypes.FLOAT64: "double",
    **dict.fromkeys(dtypes.HALVES, "uint16_t"),
    **{dtype: f"{dtype.name}_t" for dtype in dtypes.INTEGERS},
}
_MEANINGS = {
    Status.OK: "The results are written.",
    Status.BAD_SIZE: "The model does not take these sizes.",
    Status.BAD_INDEX: "An index points outside what it indexes.",
    Status.BAD_VALUE: "Another check on the data failed, such as for a division by 0.",
    Status.BAD_POINTER: "An array is null, misaligned, or overlaps another.",
    Status.TOO_SMALL: "The scratch, or the room for a result, is too small.",
}
_TEMPLATE = """\
{about}
#ifndef OPWELD_MODEL_{name}
#define OPWELD_MODEL_{name}

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef OPWELD_MESSAGE_BYTES
/* The room that a message needs, with its final zero. */
#define OPWELD_MESSAGE_BYTES {message_bytes}

/* What a run returns. All models share these. */
enum {{
{statuses}
}};
#endif

#ifdef _OPENMP
#include <omp.h>
/* The model looks for OpenMP at run time. This keeps the linker from leaving it out. */
static int (*const {name}_needs_openmp)(void) __attribute__((used)) = omp_get_max_threads;
#endif

#ifdef __cplusplus
extern "C" {{
#endif

{about_scratch}
size_t {name}_scratch_bytes({scratch_parameters});

{about_run}
int {name}_run({run_parameters});

#ifdef __cplusplus
}}
#endif

#endif
"""


def write_header(name: str, interface: Interface, cpu: str, has_most: bool) -> str:
    lengths = [(f"int64_t {size}", "") for size in interface.sizes]
    most = [(f"int64_t {MOST}", "a limit on each size that the data decides")] * has_most
    arrays = [(f"const {_C_TYPES[x.dtype]} *{x.name}", _described(x)) for x in interface.inputs]
    for x in interface.outputs:
        arrays.append((f"{_C_TYPES[x.dtype]} *{x.name}", _described(x)))
        if x.is_open:
            arrays.append((f"int64_t {x.room}", f"how many elements fit in {x.name}"))
            arrays.append((f"int64_t *{x.found}", f"[{len(x.shape)}]: receives its shape"))
    others = [(f"uint64_t {SEED}", "equal seeds draw equal numbers")] * interface.is_random + [
        (f"void *{SCRATCH}", "any alignment and contents"),
        (f"size_t {SCRATCH_BYTES}", f"at least what {name}_scratch_bytes gives"),
        (f"char *{MESSAGE}", "[OPWELD_MESSAGE_BYTES] or NULL: receives the reason for a status"),
    ]
    statuses = (f"    OPWELD_{x.name} = {x.value}, /* {text} */" for x, text in _MEANINGS.items())
    taken = (", ".join(interface.conditions(version)) for version in interface.versions)
    return _TEMPLATE.format(
        name=name,
        message_bytes=MESSAGE_BYTES,
        statuses="\n".join(statuses),
        about=_comment(
            f"The model {name}, as exported by opweld for Linux on the CPU {cpu}. Another CPU "
            "runs it only if it has all of that one's instructions.",
            f"Link with {name}.o -lm. With -fopenmp as well, a run uses OpenMP's threads.",
        ),
        about_scratch=_comment(
            "The bytes of scratch memory that a run with these sizes needs, or 0 if the model "
            "does not take them. It grows with the number of OpenMP threads.",
            *([f"The model takes: {'; or '.join(taken)}."] if interface.sizes else ()),
        ),
        about_run=_comment(
            "Runs the model, and returns OPWELD_OK or another status. After another, the results "
            "hold nothing of use. Arrays are dense and row-major. The results and the scratch "
            "may overlap nothing else.",
            "It allocates no memory and keeps nothing between calls, so threads may call it at "
            "the same time, each with its own scratch.",
        ),
        scratch_parameters=_parameters(lengths + most),
        run_parameters=_parameters(lengths + arrays + others),
    )


def _described(array: Array) -> str:
    shape = ("?" if x is None else sizes.to_text(x, str, in_order=True) for x in array.shape)
    text = "".join(f"[{extent}]" for extent in shape) or "one value"
    return f"{text}, the bits of {array.dtype.name}" if array.dtype in dtypes.HALVES else text


def _parameters(parameters: Sequence[tuple[str, str]]) -> str:
    lines = (
        f"\n    {declared}{',' * (at < len(parameters))}" + (note and f" /* {note} */")
        for at, (declared, note) in enumerate(parameters, 1)
    )
    return "".join(lines) or "void"


def _comment(*paragraphs: str) -> str:
    lines = "\n\n".join(textwrap.fill(text, 92) for text in paragraphs).splitlines()
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in lines), " */"])
