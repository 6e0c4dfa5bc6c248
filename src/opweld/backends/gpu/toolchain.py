"""Hands a kernel's text to Triton: to compile for a GPU, or to run in its interpreter."""

import functools
import hashlib
import linecache
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from opweld.backends.gpu.kernels import Source

# From the number of programs and the arguments to a launch.
Launcher = Callable[[int, Sequence[Any]], None]

# The same operations must give the same bits in every kernel, and keep subnormal numbers.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
# The interpreter is quick only on the reductions that it knows by these functions.
_COMBINERS = {
    "add": tl.standard._sum_combine,
    "multiply": tl.standard._prod_combine,
    "maximum": tl.standard._elementwise_max,
    "minimum": tl.standard._elementwise_min,
}
# The interpreter changes `triton.language` while it runs.
_language = threading.Lock()


@functools.lru_cache(maxsize=4096)
def compiled(source: Source) -> Launcher:
    """Launches on the current device and stream, and compiles on the first launch."""
    function = _jit(source)

    def launch(tasks: int, arguments: Sequence[Any]) -> None:
        function[tasks,](*arguments, num_warps=source.warps, **_OPTIONS)

    return launch


def compile_ahead(source: Source, capability: int) -> Any:
    """Triton's compiled kernel for a compute capability, such as 90. This needs no GPU."""
    function = _jit(source)
    pointers = [f"*{'fp' if x.kind == 'f' else x.kind}{8 * x.itemsize}" for x in source.pointers]
    signature = dict(zip(function.arg_names, pointers + ["i64"] * source.numbers, strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(pointers))}
    with _language:
        return triton.compile(
            triton.compiler.ASTSource(function, signature, attrs=aligned),
            target=GPUTarget("cuda", capability, 32),
            options={"num_warps": source.warps, **_OPTIONS},
        )


@functools.lru_cache(maxsize=4096)
def interpreted(source: Source) -> Launcher:
    """Runs on CPU tensors, one program after another."""
    function = InterpretedFunction(_define(source, _NUMPY_LIBRARY, _NUMPY_LIBRARY.fma))

    def launch(tasks: int, arguments: Sequence[Any]) -> None:
        with _language, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            function[tasks,](*arguments)

    return launch


def _jit(source: Source) -> Any:
    numbers = range(len(source.pointers), len(source.pointers) + source.numbers)
    return triton.JITFunction(_define(source, libdevice, tl.fma), do_not_specialize=list(numbers))


def _define(source: Source, library: Any, fma: Any) -> Any:
    # Triton reads a function's text back through `inspect`.
    name = f"<opweld kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source.text), None, source.text.splitlines(True), name
    names = {"__name__": __name__, "tl": tl, "libdevice": library, "fma": fma, **_COMBINERS}
    exec(compile(source.text, name, "exec"), names)  # noqa: S102 (it holds no text of the user's)
    return names["kernel"]


def _on_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*blocks: Any) -> Any:
        widest, arrays = sum(blocks[1:], blocks[0]), [x.handle.data for x in blocks]
        result = function(*(x.astype(np.longdouble) for x in arrays)).astype(arrays[0].dtype)
        return tl.tensor(TensorHandle(result, widest.dtype), widest.type)

    return apply


# The interpreter has no libdevice, and rounds its fma twice.
_NUMPY_LIBRARY = SimpleNamespace(
    **{
        name: _on_blocks(getattr(np, name))
        for name in [
            "atan2",
            "ceil",
            "cos",
            "exp",
            "expm1",
            "floor",
            "fmod",
            "log",
            "log1p",
            "pow",
            "rint",
            "sin",
            "sqrt",
            "tanh",
            "trunc",
        ]
    },
    erf=_on_blocks(np.vectorize(math.erf, otypes=[np.float64])),
    fma=_on_blocks(lambda a, b, c: a * b + c),
)
