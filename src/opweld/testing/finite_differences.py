"""Compares every element of a Jacobian with central differences, in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweld.ir import dtypes
from opweld.ir.graph import Graph, reject
from opweld.ir.spec import leaves_of
from opweld.runtime.building import interpret
from opweld.testing.checks import is_differentiable, output_gradients
from opweld.transforms.tracing import trace, vjp


def check_gradients(
    function: Callable[..., Any],
    *arrays: np.ndarray,
    order: int = 1,
    step: float = 1e-6,
    tolerance: float = 1e-6,
) -> None:
    """Checks the slope of each floating output element by each floating input element.

    Inputs are widened to float64, and should keep clear of kinks. `order=2` checks the gradients
    of the gradients too.
    """
    if order < 1:
        reject("check_gradients", "an order of at least 1", order)
    inputs = [np.array(x, np.float64 if _is_floating(x) else None) for x in arrays]
    graph = trace(function, *inputs)
    if not is_differentiable(graph):
        reject("check_gradients", "a floating input and a floating output", "a function without")
    for level in range(1, order + 1):
        forward, graph = interpret(graph), vjp(graph)
        results = leaves_of(forward(*inputs))
        derived = _jacobian_by_rule(graph, inputs, results)
        measured = _jacobian_by_differences(forward, inputs, step).reshape(derived.shape)
        wrong = ~np.isclose(derived, measured, tolerance, tolerance)
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            raise AssertionError(
                f"the order {level} slope of output {_elements(results)[row]} by input "
                f"{_elements(inputs)[column]} is {derived[row, column]}, but finite differences "
                f"give {measured[row, column]}; {wrong.sum()} of {wrong.size} slopes differ"
            )
        inputs += output_gradients(results)


def _is_floating(array: Any) -> bool:
    return np.asarray(array).dtype in dtypes.FLOATS


def _elements(arrays: Sequence[np.ndarray]) -> list[tuple[int, tuple[int, ...]]]:
    """The position of the array, and the index in it, of every floating element."""
    return [(at, i) for at, x in enumerate(arrays) if _is_floating(x) for i in np.ndindex(x.shape)]


def _flat(results: Any) -> np.ndarray:
    return np.concatenate([y.ravel() for y in leaves_of(results) if _is_floating(y)], dtype=float)


def _jacobian_by_rule(
    backward: Graph, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]
) -> np.ndarray:
    run, seeds, rows = interpret(backward), [np.zeros_like(y) for y in results], []
    for position, index in _elements(results):
        seeds[position][index] = 1
        rows.append(_flat(run(*inputs, *seeds)))
        seeds[position][index] = 0
    return np.reshape(rows, (len(rows), len(_elements(inputs))))


def _jacobian_by_differences(
    forward: Callable[..., Any], inputs: Sequence[np.ndarray], step: float
) -> np.ndarray:
    columns = []
    for position, index in _elements(inputs):
        array, middle = inputs[position], inputs[position][index]
        array[index] = above = middle + step
        high = _flat(forward(*inputs))
        array[index] = below = middle - step
        low = _flat(forward(*inputs))
        array[index] = middle
        # An output that stays at infinity, such as a masked score, does not move.
        columns.append(
            np.subtract(high, low, np.zeros_like(low), where=high != low) / (above - below)
        )
    return np.transpose(columns)
