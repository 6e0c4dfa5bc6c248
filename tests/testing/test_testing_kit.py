"""User-defined ops, and that each check in `opweld.testing` catches a planted fault."""

import numpy as np
import pytest
from hypothesis import find, given, settings
from op_table import floats

import opweld
from opweld import ops, testing
from opweld.testing import strategies

X = floats(3, 4)
LAST = np.arange(12).reshape(3, 4) == 11


def square_with(gradient=lambda grad, y, x: 2 * grad * x, reference=np.square):
    @opweld.define_op
    def my_square(x):
        return x * x

    my_square.define_gradient(gradient)
    my_square.define_reference(reference)
    return my_square


def test_a_sound_op_passes_every_check():
    for check in (testing.check_reference, testing.check_decomposition, testing.check_devices):
        check(square_with(), X)
    testing.check_gradients(square_with(), X, order=2)


def test_a_wrong_reference_is_caught():
    off_by_a_little = square_with(reference=lambda x: x * x + 1e-9 * LAST)
    with pytest.raises(AssertionError, match="compiled result"):
        testing.check_reference(off_by_a_little, X)
    with pytest.raises(AssertionError, match="decomposed result"):
        testing.check_decomposition(off_by_a_little, X)
    with pytest.raises(AssertionError, match="interpreted result"):
        testing.check_reference(square_with(), X, reference=np.abs)


def test_a_gradient_that_is_wrong_in_one_element_is_caught():
    faulty = square_with(lambda grad, y, x: 2 * grad * x + grad * LAST * 1e-3)
    with pytest.raises(AssertionError, match=r"by input \(0, \(2, 3\)\).* 1 of 144 slopes"):
        testing.check_gradients(faulty, X)
    with pytest.raises(AssertionError, match="gradient of the decomposition"):
        testing.check_decomposition(faulty, X)


def test_a_wrong_second_gradient_is_caught():
    faulty = square_with(lambda grad, y, x: 2 * grad * ops.stop_gradient(x))
    testing.check_gradients(faulty, X)
    with pytest.raises(AssertionError, match="order 2"):
        testing.check_gradients(faulty, X, order=2)


def test_a_device_that_is_wrong_or_unsteady_is_caught():
    def device(errors):
        return {"test": lambda graph: lambda x: opweld.build(graph)(x) + errors.pop(0)}

    with pytest.raises(AssertionError, match="the result on test"):
        testing.check_devices(ops.exp, X, builders=device([1e-6]))
    with pytest.raises(AssertionError, match="second run"):
        testing.check_devices(ops.exp, X, builders=device([0, 1e-13]))


def test_a_change_from_the_golden_file_is_caught(tmp_path):
    path = tmp_path / "exp.safetensors"
    with pytest.raises(AssertionError, match="update=True"):
        testing.check_golden(path, ops.exp, X)
    testing.check_golden(path, ops.exp, X, update=True)
    testing.check_golden(path, ops.exp, X)
    with pytest.raises(AssertionError, match="output0"):
        testing.check_golden(path, ops.expm1, X)
    with pytest.raises(AssertionError, match="input0"):
        testing.check_golden(path, ops.exp, -X)


def test_a_wrong_dtype_shape_or_count_is_caught():
    for wrong in (X.astype("float32"), X[None], (X, X), np.where(LAST, np.nan, X)):
        with pytest.raises(AssertionError):
            testing.assert_close(wrong, X)


@settings(max_examples=8, deadline=None, database=None, derandomize=True)
@given(strategies.tensors(strategies.shapes(min_size=0), strategies.float_dtypes(), special=True))
def test_drawn_tensors_suit_the_checks(x):
    testing.check_reference(square_with(), x)


def test_the_strategy_finds_a_fault_that_only_nan_shows():
    steady = settings(database=None, derandomize=True)
    tensors = strategies.tensors((2,), special=True)
    found = find(
        tensors, lambda x: np.isnan(x).any() and not np.isnan(np.fmax(x, 0)).any(), settings=steady
    )
    with pytest.raises(AssertionError):
        testing.check_reference(ops.relu, found, reference=lambda x: np.fmax(x, 0))


def test_a_defined_op_is_one_node_until_it_is_decomposed():
    @opweld.define_op
    def scaled_pair(x, offset=None, *, scale=2.0):
        return scale * x, x if offset is None else x + offset

    graph = opweld.trace(lambda x: scaled_pair(x, scale=3.0), X)
    assert graph.op_names() == ["scaled_pair"]
    assert "scaled_pair" not in opweld.to_prim(graph).op_names()
    testing.assert_close(opweld.interpret(graph)(X), (3 * X, X))
    testing.check_gradients(scaled_pair, X, floats(4))


def test_a_defined_op_fuses_with_its_neighbours():
    graph = opweld.trace(lambda x: ops.exp(square_with()(x + 1)), X)
    (kernel,) = opweld.build(graph).report().kernels
    assert {"add", "multiply", "exp"} <= set(kernel.ops)


def test_a_misused_definition_is_refused():
    def captures(x):
        return opweld.define_op(lambda y: x * y)(x + 1)

    def gradient_of(rule):
        return lambda: opweld.vjp(opweld.trace(square_with(rule), X))

    for attempt, message in [
        (lambda: opweld.trace(captures, X), "every tensor as an argument"),
        (lambda: opweld.trace(opweld.define_op(lambda x: x[x > 0]), X), "sizes follow"),
        (lambda: opweld.trace(lambda x: square_with()(x, x), X), "my_square needs the arguments"),
        (gradient_of(lambda grad, y, x: grad[0]), r"type float64\[3, 4\]"),
        (gradient_of(lambda grad, y, x: (grad, grad)), "1 results, got 2"),
    ]:
        with pytest.raises(opweld.InvalidArgument, match=message):
            attempt()
