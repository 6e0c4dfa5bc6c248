"""Hands a kernel's text to Triton: to compile for a GPU, or to run in its interpreter."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import linecache
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, no_type_check

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

from opweld.backends.gpu.cuda_driver import Launcher
from opweld.backends.gpu.kernels import KernelText
from opweld.ir.dtypes import BFLOAT16, FLOATS

# Every kernel counts on pointers that are multiples of this, so that it can load whole vectors.
ALIGNMENT = 16

# The same operations must give the same bits in every kernel, and keep subnormal numbers.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_KINDS = dict.fromkeys(FLOATS, "fp") | {BFLOAT16: "bf"}
# The interpreter is quick only on the reductions that it knows by these functions.
_COMBINERS = {
    "add": tl.standard._sum_combine,
    "multiply": tl.standard._prod_combine,
    "maximum": tl.standard._elementwise_max,
    "minimum": tl.standard._elementwise_min,
}
# The interpreter changes `triton.language` while it runs.
_language = threading.Lock()
_pausing = threading.RLock()


def compile_for(sources: Sequence[KernelText], capability: int) -> list[Any]:
    """Triton's compiled kernels for a compute capability, such as 90. This needs no GPU."""
    # A collection can switch threads inside `ast.parse`, which then fails in Python 3.11.
    pool = ThreadPoolExecutor(torch.get_num_threads())
    with _language, collector_paused(), _without_slp(), pool:
        return list(pool.map(functools.partial(_compile, capability=capability), sources))


@contextlib.contextmanager
def _without_slp() -> Iterator[None]:
    """In Triton 3.9, LLVM's SLP vectorizer ends the process on some sums of long rows.

    Triton turns it off for sm_80 alone, and has no option for it. It mainly pairs up arithmetic on
    halves, which our kernels do not have.
    """
    optimize = llvm.optimize_module
    if "disable_slp_vectorizer" in (optimize.__doc__ or ""):
        llvm.optimize_module = lambda *given, **named: optimize(
            *given, **named | {"disable_slp_vectorizer": True}
        )
    try:
        yield
    finally:
        llvm.optimize_module = optimize


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Threads take turns, so that none starts the collector under another."""
    with _pausing:
        was_on = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_on:
                gc.enable()


def interpreted(source: KernelText) -> Launcher:
    """Runs on CPU tensors, one program after another."""
    function = InterpretedFunction(_define(source, _INTERPRETED_NAMES))
    dtypes = [getattr(torch, dtype.name) for dtype in source.pointers]

    def launch(stream: int, tasks: int, words: Sequence[int]) -> None:
        pointers = list(map(_first_element, words, dtypes))
        with _language, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            function[tasks,](*pointers, *words[len(dtypes) :])

    return launch


def _first_element(address: int, dtype: torch.dtype) -> Tensor:
    """The interpreter takes nothing but the address and the dtype from a tensor."""
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def _compile(source: KernelText, capability: int) -> Any:
    function = triton.JITFunction(_define(source, _COMPILED_NAMES))
    pointers = [f"*{_KINDS.get(x, x.kind)}{8 * x.itemsize}" for x in source.pointers]
    signature = dict(zip(function.arg_names, pointers + ["i64"] * source.numbers, strict=True))
    aligned = {(at,): [["tt.divisibility", ALIGNMENT]] for at in range(len(pointers))}
    return triton.compile(
        triton.compiler.ASTSource(function, signature, attrs=aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": source.warps, "num_stages": source.stages, **_OPTIONS},
    )


def _define(source: KernelText, functions: dict[str, Any]) -> Any:
    # Triton reads a function's text back through `inspect`.
    name = f"<opweld kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source.text), None, source.text.splitlines(True), name
    names = {"__name__": __name__, "tl": tl, **_COMBINERS, **functions}
    exec(compile(source.text, name, "exec"), names)  # noqa: S102 (it holds no text of the user's)
    return names[source.name]


# Triton takes annotations for types of its own, so these have none.
@triton.JITFunction
@no_type_check
def _larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.JITFunction
@no_type_check
def _smaller(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)


def _reduce_in_numpy(x: Any, axis: int, function: Any, keep_dims: bool) -> Any:
    result = function.reduce(x.handle.data, axis, keepdims=keep_dims)
    return tl.tensor(TensorHandle(result, x.dtype), tl.block_type(x.dtype, list(result.shape)))


def _on_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*blocks: Any) -> Any:
        widest, arrays = sum(blocks[1:], blocks[0]), [x.handle.data for x in blocks]
        result = function(*(x.astype(np.longdouble) for x in arrays)).astype(arrays[0].dtype)
        return tl.tensor(TensorHandle(result, widest.dtype), widest.type)

    return apply


_COMPILED_NAMES = {
    "libdevice": libdevice,
    "fma": tl.fma,
    "reduce_with_nan": tl.reduce,
    "max_or_nan": _larger,
    "min_or_nan": _smaller,
}
# The interpreter has no libdevice, rounds its fma twice, and reduces one element at a time with a
# function that it does not know.
_IN_NUMPY = "atan2 ceil cos exp expm1 floor fmod log log1p pow rint sin sqrt tanh trunc"
_INTERPRETED_NAMES = {
    "libdevice": SimpleNamespace(
        **{name: _on_blocks(getattr(np, name)) for name in _IN_NUMPY.split()},
        erf=_on_blocks(np.vectorize(math.erf, otypes=[np.float64])),
    ),
    "fma": _on_blocks(lambda a, b, c: a * b + c),
    "reduce_with_nan": _reduce_in_numpy,
    "max_or_nan": np.maximum,
    "min_or_nan": np.minimum,
}
