"""trace, vjp, grad, build and interpret, on NumPy arrays."""

import subprocess
import sys

import numpy as np
import pytest
from op_table import floats

import opweld
from opweld import Spec, ops
from opweld.testing import assert_close

each_runner = pytest.mark.parametrize("runner", [opweld.build, opweld.interpret])
X, Y = floats(3, 4), floats(3, 4, seed=1)


def test_a_graph_prints_as_typed_text():
    graph = opweld.trace(lambda x: ops.exp(x) + x, Spec(("n", 2), "float32"))
    assert graph.op_names() == ["exp", "add"]
    assert str(graph).splitlines() == [
        "graph(%x: float32[n, 2]):",
        "  %0: float32[n, 2] = exp(%x)",
        "  %1: float32[n, 2] = add(%0, %x)",
        "  return %1",
    ]


@each_runner
def test_results_are_nested_as_the_function_returned_them(runner):
    graph = opweld.to_prim(opweld.trace(lambda x: {"one": (x,), "none": None, "twice": 2 * x}, X))
    result = runner(graph)(X)
    assert result["none"] is None and isinstance(result["one"], tuple)
    assert_close(result, [X, 2 * X])
    assert not np.shares_memory(result["one"][0], X)


@each_runner
def test_operators_match_numpy(runner):
    def function(x, y):
        return (x**2 - y / 3) % 2, -abs(x) // 0.5, x[1:, ::-2], x[0] @ y[1], (x > y) & ~(x <= 0)

    assert_close(runner(opweld.trace(function, X, Y))(X, Y), function(X, Y))


@each_runner
def test_named_sizes_and_preallocated_outputs(runner):
    def function(x):
        return ops.layer_norm(x).output, ops.sum(x, axis=0)

    run = runner(opweld.trace(function, Spec(("n", 9), "float64")))
    for rows in (4, 1, 0, 300):
        x, out = floats(rows, 9), (np.full((rows, 9), np.nan), np.full(9, np.nan))
        assert run(x, out=out) is out
        centred = x - x.mean(1, keepdims=True)
        assert_close(out, (centred / np.sqrt(x.var(1, keepdims=True) + 1e-5), x.sum(0)))


def test_only_an_empty_size_compiles_again():
    run = opweld.build(opweld.trace(lambda x: x + 1, Spec(["n"], "float64")))
    compilations = [run(floats(n)).size == n and run.report().compilations for n in (3, 1, 9, 0, 0)]
    assert compilations == [1, 1, 1, 2, 2]


@each_runner
def test_strided_and_overlapping_arrays(runner):
    square = floats(5, 5)
    run = runner(opweld.trace(lambda x: ops.transpose(x) + 1, square))
    assert_close(run(square[::-1].T), square[::-1] + 1)
    wide = np.zeros((5, 10))
    run(square, out=wide[:, ::2])
    assert_close((wide[:, ::2], wide[:, 1::2]), (square.T + 1, 0 * square))
    in_place = square.copy()
    run(in_place, out=in_place)
    assert_close(in_place, square.T + 1)


@each_runner
def test_a_bad_out_is_refused_and_left_alone(runner):
    run = runner(opweld.trace(lambda x: (x + 1, x * 2), X))
    good, frozen = np.zeros_like(X), np.broadcast_to(0.0, X.shape)
    for out, message in [
        (good, "the form"),
        ((good, good), "overlap"),
        ((good, frozen), "read-only"),
        ((good, np.zeros((3, 5))), r"float64\[3, 4\], got float64\[3, 5\]"),
        ((good, np.zeros((4, 3), "float32").T), "got float32"),
    ]:
        with pytest.raises(opweld.InvalidArgument, match=message):
            run(X, out=out)
    assert not good.any()


@each_runner
def test_bad_arguments_name_the_input_and_the_line(runner):
    run = runner(opweld.trace(lambda a, b: a + b, *[Spec(("n", 4), "float64")] * 2))
    for arguments, message in [
        ((X,), r"2 arguments \(a, b\), got 1"),
        ((X, Y[:2]), r"'b' needs type float64\[n, 4\] with n = 3, got float64\[2, 4\]"),
        ((X.astype("float32"), Y), r"'a' needs .* got float32\[3, 4\]"),
        ((X, None), "got object"),
    ]:
        with pytest.raises(opweld.InvalidArgument, match=message) as caught:
            run(*arguments)
        assert "run(*arguments)" in str(caught.value)


def test_python_numbers_take_the_dtype_that_they_fit():
    run = opweld.build(opweld.trace(lambda x, k: x * k, Spec((), "float32"), Spec((), "int8")))
    assert_close(run(0.5, 3), np.float32(1.5))
    for unfit in (300, 1.5):
        with pytest.raises(opweld.InvalidArgument, match="int8"):
            run(0.5, unfit)


@each_runner
def test_what_a_graph_assumes_of_named_sizes_is_checked(runner):
    pairs = runner(opweld.trace(lambda x: ops.reshape(x, (-1, 2)), Spec(["n"], "float64")))
    assert pairs(floats(6)).shape == (3, 2)
    with pytest.raises(opweld.InvalidArgument, match="reshape needs .* got n = 5"):
        pairs(floats(5))
    fourth = runner(opweld.trace(lambda x: x[3], Spec(["n"], "float64")))
    assert fourth(np.arange(4.0)) == 3
    for length in (3, 0):
        with pytest.raises(opweld.Error):
            fourth(floats(length))


@each_runner
def test_a_size_may_depend_on_data(runner):
    graph = opweld.trace(lambda x: x[x > 0], X)
    assert_close(runner(graph)(X), X[X > 0])
    with pytest.raises(opweld.Unsupported, match="depends on data"):
        opweld.vjp(graph)


def test_gradients_of_gradients():
    graph = opweld.trace(lambda x: ops.sin(2 * x), Spec((), "float64"))
    third = opweld.grad(opweld.grad(opweld.grad(graph)))
    assert_close(opweld.build(third)(0.3), -8 * np.cos(np.float64(0.6)))


def test_vjp_and_grad_cover_the_floating_inputs():
    ids = np.array([2, 2])
    graph = opweld.trace(lambda x, ids, unused: ops.sum(x[ids]), X, ids, Y)
    to_x = np.array([0.0, 0, 2])[:, None] + 0 * X
    assert_close(opweld.build(opweld.vjp(graph))(X, ids, Y, 3.0), (3 * to_x, 0 * Y))
    assert_close(opweld.build(opweld.grad(graph, "x"))(X, ids, Y), to_x)
    with pytest.raises(opweld.InvalidArgument, match=r"0 \(x\), 2 \(unused\), got 'ids'"):
        opweld.grad(graph, "ids")
    with pytest.raises(opweld.InvalidArgument, match="scalar"):
        opweld.grad(opweld.trace(lambda x: x, X))


def test_to_prim_keeps_and_picks_ops():
    graph = opweld.trace(lambda x: ops.softmax(ops.layer_norm(x).output), X)

    def composites(**choice):
        return {"layer_norm", "softmax"} & set(opweld.to_prim(graph, **choice).op_names())

    assert composites() == set()
    assert composites(only={"softmax"}) == composites(keep={"layer_norm"}) == {"layer_norm"}
    assert composites(only={"softmax"}, keep={"softmax"}) == {"layer_norm", "softmax"}


def test_a_stopped_gradient_stays_stopped_after_to_prim():
    graph = opweld.to_prim(opweld.trace(lambda x: ops.sum(x * ops.stop_gradient(x)), X))
    assert_close(opweld.build(opweld.grad(graph))(X), X)


def test_tracing_refuses_mistakes():
    leaked = []
    opweld.trace(lambda x: leaked.append(x) or x, X)
    for attempt, message in [
        (lambda: opweld.trace(lambda x: x + leaked[0], X), "its own inputs"),
        (lambda: opweld.trace(lambda x: None, X), "at least one result"),
        (lambda: opweld.trace(lambda x, y: x, X), "an example for each"),
        (lambda: opweld.trace(lambda x: x if x > 0 else -x, X), "ops.where"),
        (lambda: opweld.build(lambda x: x), "needs a graph"),
        (lambda: opweld.to_prim(opweld.trace(abs, X), keep="abs"), "set of op names"),
        (lambda: Spec((-1, 2)), "got -1"),
        (lambda: Spec((2,), "complex64"), "got complex64"),
    ]:
        with pytest.raises(opweld.InvalidArgument, match=message):
            attempt()


def test_no_module_hides_behind_a_public_op():
    assert all(callable(getattr(ops, name)) for name in ops.__all__)
    assert [name for name in ops.__all__ if f"opweld.ops.{name}" in sys.modules] == []


def test_the_graph_api_runs_without_torch():
    script = """
import sys; sys.modules["torch"] = None
import numpy as np, opweld, opweld.testing
x = np.ones(5, np.float32)
print(opweld.build(opweld.trace(lambda x: x * 2 + 1, x))(x).sum())"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"15.0\n"
