"""Triton kernels against the CPU back end, through the graph API."""

import dataclasses
import functools
import math
import re
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from gpu_fixtures import driver_on
from op_table import all_rows, floats, inputs_in, integers
from races import watched
from random_graphs import RandomGraph

import opweld
from opweld import ops, testing
from opweld.backends.gpu import kernels, memory, toolchain
from opweld.backends.gpu.devices import Interpreter
from opweld.ir.dtypes import BY_NAME, FLOATS
from opweld.ops.primitives.pointwise import TABLE, pointwise
from opweld.runtime.backends import INTERPRETER, device_name, open_device
from opweld.testing.checks import builder_for

pytest_plugins = ["gpu_fixtures"]
ROWS = all_rows()
ROWS_IN_A_GRAPH = 12


def assert_like_cpu(device, function, *arrays, tolerance=None, specs=None):
    graph = opweld.trace(function, *(specs or arrays))
    run = builder_for(device)(graph)
    testing.assert_close(run(*arrays), opweld.build(graph)(*arrays), tolerance=tolerance)
    return run


def run_in_place(device, graph, arrays, symbol_values, **settings):
    opened = open_device(name := device_name(device))
    tensors = list(map(opened.upload, arrays))
    driver = driver_on(name, graph, **settings)
    try:
        results = driver.run([x.data_ptr() for x in tensors], symbol_values)
    finally:
        for array, tensor in zip(arrays, tensors, strict=True):
            array[...] = opened.download(tensor).reshape(array.shape)
    return list(map(opened.download, results))


def launches(run):
    (driver,) = run.__self__._versions.values()
    return [x.step for x in driver.executable.runner.actions if isinstance(x.step, kernels.Launch)]


def single(x):
    return x.astype(np.float32)


@pytest.mark.parametrize("first", range(0, len(ROWS), ROWS_IN_A_GRAPH))
def test_the_op_table(device, first):
    """Rows share a graph, and so their kernels: most of the time goes to compiling each kernel."""
    rows = {row.name: row for row in ROWS[first : first + ROWS_IN_A_GRAPH]}
    inputs = {name: inputs_in(row, row.dtypes[-1]) for name, row in rows.items()}
    arrays = [x for own in inputs.values() for x in own]

    def all_rows(*values):
        rest = iter(values)
        return {
            name: row.function(*(next(rest) for _ in inputs[name])) for name, row in rows.items()
        }

    graph = opweld.trace(all_rows, *arrays)
    results, expected = builder_for(device)(graph)(*arrays), opweld.build(graph)(*arrays)
    for name in rows:
        testing.assert_close(results[name], expected[name], what=name)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_dtype_and_gradient_on_cuda(row, cuda):
    for dtype in row.dtypes:
        backward = row.order > 0 and dtype == row.dtypes[0]
        builders = {"cuda": testing.devices()["cuda"]}
        testing.check_devices(
            row.function, *inputs_in(row, dtype), backward=backward, builders=builders
        )


@pytest.mark.parametrize("name", ["bool", "uint8", "int8", "uint32", "int64", "float32", "float64"])
def test_every_pointwise_function_on_awkward_numbers(device, name):
    dtype = BY_NAME[name]
    if dtype in FLOATS:
        numbers = [0.0, -0.0, 0.5, -2.5, 3, 1e-40, -87.5, 1e10, np.inf, -np.inf, np.nan]
    else:
        numbers = [0, 1, -1, 2, 7, -9, 31, 64, 127, -128, -(2**63), 2**63 - 1]
    a, b = np.meshgrid(*[np.array(numbers).astype(dtype)] * 2)

    def everything(a, b):
        given = {"where": (a < b, a, b), "fma": (a, b, a)}
        unary = "negative abs floor ceil trunc round sqrt invert "
        unary += "exp decay expm1 log log1p log1p_exp logistic tanh erf normal_mass sin cos"
        given |= dict.fromkeys(unary.split(), (a,))
        chosen = (function for function, row in TABLE.items() if dtype in row.accepts)
        results = [pointwise(function, *given.get(function, (a, b))) for function in chosen]
        return [*results, ops.amax(a, 0), ops.amin(a, 0), ops.amax(a, 1)]

    run = assert_like_cpu(device, everything, a, b)
    if dtype in FLOATS:
        np.testing.assert_array_equal(np.signbit(run(a, b)[0][0, :2]), [True, False])


def test_halves_round_to_the_nearest_even(device):
    ties = 1 + np.arange(64) * 2.0**-11
    x = single(np.r_[ties, -ties * 4, 3.4e38, 65520, 1e-40, 6e-8, np.inf, np.nan])

    def convert(x):
        halves = [ops.cast(x, dtype) for dtype in ("bfloat16", "float16")]
        return *halves, ops.cast(halves[0], "float16"), ops.cast(halves[1], "float64")

    assert_like_cpu(device, convert, x, tolerance=0)
    half = floats(5, 40).astype(ml_dtypes.bfloat16)
    assert_like_cpu(device, lambda a: (a @ ops.transpose(a), ops.sum(a, 1)), half)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph(device, seed):
    case = RandomGraph(seed, [5, 37, 301][seed % 3], [9, 5000][seed // 3], steps=6)
    results = case.compiled(seed % 2, functools.partial(run_in_place, device))
    testing.assert_close(results, case.expected(), tolerance=1e-9)


@pytest.mark.parametrize("shape", [(3, 9001), (1100, 20)])
def test_long_rows_and_columns(device, shape):
    def function(x):
        return ops.layer_norm(x).output, ops.var(x, 0), ops.sum(x), ops.amax(x, 0)

    assert_like_cpu(device, function, floats(*shape))


def test_a_norm_keeps_its_row_in_registers(device):
    def twice(x, w):
        return ops.layer_norm(ops.tanh(ops.layer_norm(x, w).output) + x).output

    run = assert_like_cpu(device, twice, single(floats(6, 768)), single(floats(768)))
    (launch,) = launches(run)
    assert not launch.spills and "for " not in launch.source.text


def written_for(function, *shapes):
    specs = [x if isinstance(x, opweld.Spec) else opweld.Spec(x, "float32") for x in shapes]
    actions = driver_on(INTERPRETER, opweld.trace(function, *specs)).executable.runner.actions
    return [x.step for x in actions if isinstance(x.step, kernels.Launch)]


@pytest.mark.parametrize("axes", [(0, 2, 3), (0, 1, 2), (1,), (0,), (0, 1, 2, 3)])
def test_no_large_reduction_takes_one_term_at_a_time(axes):
    for launch in written_for(lambda x: ops.var(x, axes), (32, 64, 56, 56)):
        lengths = re.findall(r"tl.arange\(0, (\d+)\)", launch.source.text)
        assert "for step" not in launch.source.text or math.prod(map(int, lengths)) >= 1024


@pytest.mark.parametrize("shape", [(3, 2**20), (2, 2**15, 64)])
def test_a_long_sum_with_few_results_is_shared_among_programs(shape):
    assert written_for(lambda x: ops.sum(x, 1), shape)[0].tasks >= 256


@pytest.mark.parametrize("shape", [(2, 17_000), (2, 1100, 5)])
def test_long_reductions_with_few_results(device, shape):
    assert_like_cpu(device, lambda x: (ops.softmax(x, 1), ops.var(x, 1)), floats(*shape))


def test_a_transposing_copy_reads_and_writes_whole_lines():
    (launch,) = written_for(lambda x: ops.transpose(x, (0, 2, 1)), (128, 32, 1024))
    assert launch.tasks != 1024, "each would take one element of every line"


def test_small_work_that_shares_only_numbers_gets_a_program_for_each_part(device):
    def function(rate, a, b, c):
        return [ops.exp(rate) * x for x in (a, b, c)]

    run = assert_like_cpu(device, function, floats(), floats(3), floats(5), floats(7))
    (launch,) = launches(run)
    assert launch.tasks >= 3


def test_a_size_from_data_needs_no_check_beside_it(device):
    assert_like_cpu(device, ops.nonzero, floats(7) > 0)


def test_each_segment_has_a_warp_of_its_own():
    def function(base, index, source):
        return (total := ops.scatter_slices(base, index, source, kind="sum")), ops.sum(total, 0)

    found = written_for(function, (5000, 64), opweld.Spec((75_000,), "int64"), (75_000, 64))
    assert (5000, 1) in [(launch.tasks, launch.source.warps) for launch in found]


@pytest.mark.parametrize(
    ("image", "settings"),
    [
        ((8, 8), {"stride": 2, "padding": 1}),
        ((9,), {"stride": 3, "dilation": 2, "groups": 2}),
        ((4, 5, 4), {"padding": "same"}),
    ],
)
def test_a_convolution_and_its_gradients_go_to_the_library(device, image, settings):
    weight = floats(6, 4 // settings.get("groups", 1), *[3] * len(image))
    arrays = [floats(2, 4, *image), weight]
    forward = opweld.trace(functools.partial(ops.conv, **settings), *arrays)
    seed, steps = opweld.interpret(forward)(*arrays), set()
    for graph, given in (forward, arrays), (opweld.vjp(forward), [*arrays, seed]):
        run = builder_for(device)(graph)
        testing.assert_close(run(*given), opweld.interpret(graph)(*given))
        steps |= {x.ops for x in run.__self__.report().kernels if x.name.startswith("library")}
    assert steps == {("conv",), ("conv_transpose",), ("conv_weight_grad",)}


def test_one_version_serves_every_size(device):
    def function(x):
        return ops.softmax(x, 1), ops.sum(x, 0), ops.nonzero(x[:, 0] > 0), x @ ops.transpose(x)

    graph = opweld.trace(function, opweld.Spec(("n", "m"), "float64"))
    run, on_cpu = builder_for(device)(graph), opweld.build(graph)
    for x in floats(1, 1), floats(70, 5), -abs(floats(3, 1500)), floats(0, 4):
        testing.assert_close(run(x), on_cpu(x))


def test_a_node_with_most_of_the_edges_is_shared_among_programs(device):
    index = np.where(np.arange(3000) % 10, 7, integers(3000, high=20))

    def function(base, index, source):
        return [ops.scatter_slices(base, index, source, kind=kind) for kind in ("sum", "max")]

    arrays = floats(20, 3), index, floats(3000, 3)
    run = assert_like_cpu(device, function, *arrays)
    testing.assert_close(run(*arrays), run(*arrays), tolerance=0)


def test_a_maximum_finds_the_sum_that_it_came_from(device):
    def function(base, index, terms):
        return ops.scatter_slices(base, index, ops.sum(terms, 1), kind="max")

    arrays = floats(9, 3), integers(900, high=9), floats(900, 4, 3)
    graph, given = opweld.vjp(opweld.trace(function, *arrays)), (*arrays, floats(9, 3))
    run = builder_for(device)(graph)
    testing.assert_close(run(*given), opweld.interpret(graph)(*given))
    sums = sum(kernel.ops.count("reduce") for kernel in run.__self__.report().kernels)
    assert sums == 1, "another kernel would add the terms in another order"


def test_scatters_of_single_elements_need_no_atomics(device):
    def function(base, index, source):
        return [ops.scatter(base, index, source, 1, kind=kind) for kind in ("set", "sum", "prod")]

    assert_like_cpu(device, function, floats(3, 4, 2), integers(3, 30, 2, high=4), floats(3, 30, 2))


@pytest.mark.parametrize("kind", ["sum", "set"])
def test_an_update_of_a_few_rows_costs_no_more_for_a_large_table(device, kind):
    arrays = [floats(100_000, 2), np.array([5, 99_999, 5, 0, 5]), floats(5, 2)]
    graph = opweld.trace(functools.partial(ops.scatter_slices, kind=kind), *arrays)
    expected = opweld.build(graph)(*arrays)
    run_in_place(device, graph, arrays, (), updates={0: 0})
    testing.assert_close(arrays[0], expected)
    steps = driver_on(device_name(device), graph, updates={0: 0}).executable.runner.actions
    assert max(x.step.tasks for x in steps if isinstance(x.step, kernels.Launch)) <= 5


def test_a_bad_index_raises_and_changes_nothing(device):
    def function(table, index):
        return table + ops.sum(ops.take(table, index), 0)

    table, index = floats(6, 3), integers(700)
    graph, before = opweld.trace(function, table, index), table.copy()
    bad = np.where(np.arange(700) == 613, 2**40, index)
    with pytest.raises(opweld.Error, match=f"6\\), got {2**40} at position 613") as caught:
        run_in_place(device, graph, [table, bad], (), updates={0: 0})
    assert isinstance(caught.value, IndexError) and "test_gpu_kernels.py:" in str(caught.value)
    np.testing.assert_array_equal(table, before)
    run_in_place(device, graph, [table, index], (), updates={0: 0})
    testing.assert_close(table, before + before[index].sum(0))


def test_memory_that_is_not_aligned_is_read_and_updated(device):
    opened, start = open_device(name := device_name(device)), single(floats(601))
    graph = opweld.trace(lambda w, x: (w + x, ops.sum(w * x)), start[1:], start[1:])
    driver, (w, x) = (
        driver_on(name, graph, updates={0: 0}),
        map(opened.upload, [start] * 2),
    )
    for calls in 1, 2, 3:
        (total,) = driver.run([w[1:].data_ptr(), x[1:].data_ptr()])
        testing.assert_close(opened.download(total), calls * (start[1:] ** 2).sum())
    testing.assert_close(opened.download(w), np.r_[start[:1], 4 * start[1:]])


def test_other_checks_raise_too(device):
    run = builder_for(device)(opweld.trace(lambda a, b: a // b, integers(3), integers(3)))
    with pytest.raises(ZeroDivisionError):
        run(np.arange(3), np.arange(3))
    run = builder_for(device)(opweld.trace(ops.take, floats(0, 2), integers(3)))
    with pytest.raises(IndexError):
        run(floats(0, 2), integers(3))


class Foreign:
    """Another library's array, which has nothing but DLPack."""

    def __init__(self, tensor):
        self._tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)


def test_arrays_come_and_go_through_dlpack(device):
    place = open_device(device_name(device)).place
    graph = opweld.trace(lambda x, k: x * k, *(opweld.Spec(x, "float32") for x in [("n", 3), ()]))
    run, x = opweld.build(graph, device=device), torch.rand(3, 5, device=place).T
    assert torch.equal(torch.from_dlpack(run(Foreign(x), 2.0)), x * 2)
    target = torch.zeros(5, 3, device=place)
    out = Foreign(target)
    assert run(x, 3, out=out) is out and torch.equal(target, x * 3)
    np.testing.assert_array_equal(opweld.build(graph)(Foreign(x.cpu()), 2), x.cpu().numpy() * 2)
    for wrong, message in (x.double(), "float64"), ("text", "DLPack"), (x.to("meta"), "on meta"):
        with pytest.raises(opweld.Error, match=message):
            run(wrong, 2.0)
    with pytest.raises(opweld.Error, match=r"float32\[5, 3\], got float32\[4, 3\]"):
        run(x, 2.0, out=target[1:])


def test_a_missing_triton_or_card_gets_a_clear_error(monkeypatch):
    graph = opweld.trace(ops.exp, floats(3))
    for name, message in ("cuda:999", "needs that NVIDIA GPU"), ("tpu", '"cpu", "cuda"'):
        with pytest.raises(opweld.Error, match=message):
            opweld.build(graph, device=name)
    assert ("cuda" in testing.devices()) == torch.cuda.is_available()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(opweld.Error, match=r"needs triton.*opweld\[gpu\]"):
        opweld.build(graph, device="cuda")
    assert list(testing.devices()) == ["cpu"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda text: text.replace(memory.BARRIER, "pass"), "a barrier is missing"),
        (lambda text: text.replace("tl.program_id(0)", "tl.program_id(0) + 1"), "out of bounds"),
        (lambda text: text.replace("tl.program_id(0)", "tl.program_id(0) // 2"), "programs race"),
    ],
)
def test_the_watch_for_races_notices_a_planted_fault(fault, message, monkeypatch):
    def launcher(source):
        def launch(stream, tasks, words):
            status, start = words[:2]
            with watched(range(status, status + 32), range(start, start + x.nbytes)):
                toolchain.interpreted(faulty)(stream, tasks, words)

        faulty = dataclasses.replace(source, text=fault(source.text))
        return launch

    monkeypatch.setattr(Interpreter, "load", lambda _, given: list(map(launcher, given)))
    # Room after it keeps the planted overrun harmless.
    x = torch.zeros(2 * 2048, dtype=torch.float64)[:2048]
    driver = driver_on(INTERPRETER, opweld.trace(lambda x: x + 1, x.numpy()), updates={0: 0})
    with pytest.raises(AssertionError, match=message):
        driver.run([x.data_ptr()])
