"""The norms, against values recorded from Caffe2 and PaddlePaddle, and at their edges."""

import json
from pathlib import Path

import numpy as np
import pytest
from op_table import floats

import opweld
from opweld import Spec, ops, testing
from opweld.testing import assert_close

CAFFE2, PADDLE = (
    json.loads((Path(__file__).parents[1] / "recorded" / f"{system}.json").read_text())
    for system in ("caffe2", "paddle")
)


def arrays(case, names, dtype="float64"):
    return [np.array(case[name], dtype) for name in names.split() if name in case]


def assert_gives(graph, inputs, expected, tolerance=None, pick=lambda results: results):
    for runner in (opweld.interpret, opweld.build):
        assert_close(pick(runner(graph)(*inputs)), expected, tolerance=tolerance)


@pytest.mark.parametrize("case", CAFFE2["layer_norm"])
def test_layer_norm_matches_caffe2(case):
    def forward(*inputs):
        result = ops.layer_norm(*inputs, axis=case["axis"], eps=case["eps"])
        return result.output, result.mean, result.std

    def backward(*inputs):
        return ops.layer_norm_grad(*inputs, axis=case["axis"])[: 3 if "weight" in case else 1]

    for function, given, wanted in [
        (forward, "x weight bias", "y mean std"),
        (backward, "dy x mean std weight", "dx dweight dbias"),
    ]:
        inputs = arrays(case, given, "float32")
        assert_gives(opweld.trace(function, *inputs), inputs, arrays(case, wanted, "float32"))


@pytest.mark.parametrize("case", PADDLE["layer_norm"])
def test_layer_norm_matches_paddle(case):
    *inputs, dy = arrays(case, "x weight bias dy")
    graph = opweld.trace(lambda *a: ops.layer_norm(*a, axis=case["axis"]).output, *inputs)
    assert_gives(graph, inputs, arrays(case, "y"), 1e-9)
    assert_gives(opweld.vjp(graph), [*inputs, dy], arrays(case, "dx dweight dbias"), 1e-9)


@pytest.mark.parametrize("case", PADDLE["batch_norm"])
def test_batch_norm_matches_paddle(case):
    options = {name: case[name] for name in ("training", "eps", "layout", "use_global_stats")}
    options.update(momentum=1 - case["paddle_momentum"], unbiased_running_var=False)
    *inputs, dy = arrays(case, "x running_mean running_var weight bias dy")
    graph = opweld.trace(lambda *a: ops.batch_norm(*a, **options)[:3], *inputs)
    assert_gives(graph, inputs, arrays(case, "y new_running_mean new_running_var"))
    if "dx" in case:
        backward = opweld.vjp(opweld.trace(lambda *a: ops.batch_norm(*a, **options)[0], *inputs))
        expected = arrays(case, "dx dweight dbias")
        assert_gives(backward, [*inputs, dy], expected, pick=lambda g: (g[0], *g[3:]))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("layout", "shape"), [("NCHW", (9, 3, 2, 5, 4)), ("NHWC", (70, 3))])
def test_batch_norm_keeps_wide_statistics(dtype, layout, shape):
    def function(*inputs):
        return [ops.batch_norm(*inputs, training=mode, layout=layout) for mode in (True, False)]

    wide = "float64" if dtype == "float64" else "float32"
    inputs = [
        floats(*shape).astype(dtype),
        *(floats(3, low=1, seed=s).astype(wide) for s in range(4)),
    ]
    assert [y.dtype.name for y in opweld.trace(function, *inputs).outputs] == [
        dtype,
        *[wide] * 4,
    ] * 2
    testing.check_devices(function, *inputs)


def test_the_running_variance_is_unbiased_by_default():
    x, zero = floats(5, 3), np.zeros(3)
    graph = opweld.trace(lambda x: ops.batch_norm(x, zero, zero, training=True)[1:3], x)
    assert_gives(graph, [x], (0.1 * x.mean(0), 0.1 * x.var(0, ddof=1)))


@pytest.mark.parametrize("rows", [0, "n"])
def test_an_empty_batch_changes_no_statistics_and_has_zero_gradients(rows):
    def function(x, w):
        result = ops.batch_norm(ops.layer_norm(x, w, w).output, w, w, w, w, training=True)
        return result.output, result.running_mean, result.running_var

    x, w = floats(0, 3), floats(3, low=1)
    graph = opweld.trace(function, Spec((rows, 3), "float64"), w)
    assert_gives(graph, [x, w], (x, w, w))
    backward = opweld.vjp(opweld.trace(lambda *a: function(*a)[0], Spec((rows, 3), "float64"), w))
    assert_gives(backward, [x, w, x], (x, 0 * w))


def test_a_constant_row_is_exactly_zero_and_a_large_mean_loses_no_variance():
    x = np.stack([np.full(100, 1e6 / 3), 4096 + np.arange(100) / 64]).astype("float32")
    result = opweld.build(opweld.trace(ops.layer_norm, x))(x)
    assert not result.output[0].any()
    assert_close(result.variance, x.astype(float).var(1, keepdims=True).astype("float32"))


def test_batch_norm_reduces_twice_in_each_direction():
    graph = opweld.trace(
        lambda x, w: ops.batch_norm(x, None, None, w, w, training=True).output,
        floats(4, 3, 5),
        floats(3),
    )
    assert opweld.to_prim(opweld.vjp(graph)).op_names().count("reduce") == 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.layer_norm(x, floats(5), axis=1), r"shape \(3, 4\) or \(12,\), got \(5,\)"),
        (lambda x: ops.layer_norm(x, axis=3), r"axis in \[-3, 3\), got 3"),
        (lambda x: ops.layer_norm(x, eps=float("nan")), "a finite eps, got nan"),
        (lambda x: ops.rms_norm(x > 0), "floating-point x, got bool"),
        (lambda x: ops.layer_norm_grad(x, x, x, x), r"mean of shape \(2, 3, 1\)"),
        (lambda x: ops.batch_norm(x, None, None, training=False), "running_mean, got None"),
        (lambda x: ops.batch_norm(x, None, None, training=True, layout="NC"), "NCHW or NHWC"),
        (lambda x: ops.group_norm(x, 2), "divides the 3 channels, got 2"),
        (lambda x: ops.instance_norm(x[0]), "at least 3 axes"),
    ],
)
def test_bad_arguments_are_refused_at_their_line(function, message):
    with pytest.raises(opweld.InvalidArgument, match=message) as caught:
        opweld.trace(function, floats(2, 3, 4))
    assert caught.value.source.line == function.__code__.co_firstlineno
