"""Checks that run a function in two ways and compare the results."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.ir import dtypes
from opweld.ir.graph import Graph, Value
from opweld.ir.spec import leaves_of
from opweld.options import Options
from opweld.runtime.array_files import load_arrays, save_arrays
from opweld.runtime.backends import device_name, has_gpu
from opweld.runtime.building import build, interpret
from opweld.runtime.gpu_functions import GpuGraph
from opweld.testing.comparison import assert_close
from opweld.transforms.tracing import to_prim, trace, vjp

Function = Callable[..., Any]
Builder = Callable[[Graph], Function]


def check_reference(
    function: Function,
    *arrays: np.ndarray,
    reference: Function | None = None,
    tolerance: float | None = None,
) -> None:
    """Compares the compiled function with `reference`, a NumPy function of the same arrays.

    By default that is each op's own reference. A given one is rounded to the results' dtypes.
    """
    graph = trace(function, *arrays)
    expected = interpret(graph)(*arrays)
    if reference is not None:
        given = _rounded(leaves_of(reference(*arrays)), graph.outputs)
        assert_close(expected, given, tolerance=tolerance, what="the interpreted result")
        expected = given
    assert_close(build(graph)(*arrays), expected, tolerance=tolerance, what="the compiled result")


def check_decomposition(
    function: Function, *arrays: np.ndarray, tolerance: float | None = None, backward: bool = True
) -> None:
    """Compares composite ops with their decompositions: the results, then the gradients when
    decomposing comes after differentiating, and when it comes before."""
    graph = trace(function, *arrays)
    results = interpret(graph)(*arrays)
    decomposed = interpret(to_prim(graph))(*arrays)
    assert_close(decomposed, results, tolerance=tolerance, what="the decomposed result")
    if backward and is_differentiable(graph):
        arguments = *arrays, *output_gradients(results)
        expected = interpret(vjp(graph))(*arguments)
        for what, other in {
            "the decomposed gradient": to_prim(vjp(graph)),
            "the gradient of the decomposition": vjp(to_prim(graph)),
        }.items():
            assert_close(interpret(other)(*arguments), expected, tolerance=tolerance, what=what)


def devices() -> dict[str, Builder]:
    """For each device on this machine, what compiles a graph for it."""
    return {"cpu": build, "cuda": builder_for("cuda")} if has_gpu() else {"cpu": build}


def builder_for(device: str) -> Builder:
    """What compiles a graph for a GPU or for Triton's interpreter, as a function on NumPy arrays."""
    return lambda graph: GpuGraph(graph, Options(), device_name(device)).on_numpy


def check_devices(
    function: Function,
    *arrays: np.ndarray,
    tolerance: float | None = None,
    backward: bool = True,
    builders: Mapping[str, Builder] | None = None,
) -> None:
    """Compares results and gradients on each device with the interpreter's, and requires a second
    run to give the same bits. `builders` stands in for `devices()`."""
    graph = trace(function, *arrays)
    cases = [("result", graph, arrays)]
    if backward and is_differentiable(graph):
        seeds = output_gradients(interpret(graph)(*arrays))
        cases.append(("gradient", vjp(graph), (*arrays, *seeds)))
    for kind, case, arguments in cases:
        expected = interpret(case)(*arguments)
        for device, builder in (builders or devices()).items():
            run, what = builder(case), f"the {kind} on {device}"
            first = run(*arguments)
            assert_close(first, expected, tolerance=tolerance, what=what)
            assert_close(run(*arguments), first, tolerance=0, what=f"the second run of {what}")


def check_golden(
    path: str | os.PathLike[str],
    function: Function,
    *arrays: np.ndarray,
    tolerance: float | None = None,
    update: bool = False,
) -> None:
    """Compares the compiled results with those in a safetensors file, which `update` writes."""
    results = leaves_of(build(trace(function, *arrays))(*arrays))
    now = {f"input{i}": np.asarray(x) for i, x in enumerate(arrays)}
    now |= {f"output{i}": y for i, y in enumerate(results)}
    if update:
        save_arrays(path, now)
    if not os.path.exists(path):
        raise AssertionError(f"there is no golden file {path}; pass update=True to record it")
    recorded = load_arrays(path)
    if recorded.keys() != now.keys():
        raise AssertionError(f"{path} holds {sorted(recorded)}, expected {sorted(now)}")
    for name, array in now.items():
        bound = 0 if name.startswith("input") else tolerance
        assert_close(array, recorded[name], tolerance=bound, what=f"{name} beside {path}")


def is_differentiable(graph: Graph) -> bool:
    sides = graph.inputs, graph.outputs
    return all(any(x.dtype in dtypes.FLOATS for x in side) for side in sides)


def output_gradients(results: Any) -> list[np.ndarray]:
    """An arbitrary gradient for each result, the same on every call."""
    draw = np.random.default_rng(0).uniform
    return [np.asarray(draw(-1, 1, y.shape)).astype(y.dtype) for y in leaves_of(results)]


def _rounded(results: Sequence[Any], outputs: Sequence[Value]) -> list[np.ndarray]:
    if len(results) != len(outputs):
        raise AssertionError(f"the reference gives {len(results)} arrays, expected {len(outputs)}")
    # Rounding to an integer dtype could hide a fraction, so only floats are rounded.
    return [
        np.asarray(result).astype(y.dtype) if y.dtype in dtypes.FLOATS else np.asarray(result)
        for result, y in zip(results, outputs, strict=True)
    ]
