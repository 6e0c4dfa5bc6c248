"""What fusion and the memory plan make of typical graphs, and how inputs are overwritten."""

import dataclasses
import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opweld
from opweld import ops, testing
from opweld.backends.contract import Job
from opweld.backends.cpu.backend import CpuBackend
from opweld.backends.cpu.host import host_target
from opweld.backends.cpu.planning import Planner
from opweld.ir.sizes import Poly
from opweld.ops.primitives.indexing import ScatterReduce, along_axis, check_index
from opweld.runtime.driver import Driver, compile_job
from opweld.schedule.cost import GraphCosts
from opweld.schedule.fuse import profit
from opweld.transforms.pipeline import prepare_loops


def arrays(*shapes):
    draw = np.random.default_rng(0).standard_normal
    return [draw(shape, np.float32) for shape in shapes]


def run(graph, inputs, **options):
    driver = Driver(graph, **options)
    return driver.run([x.ctypes.data for x in inputs]), driver.report()


def trained(function, *inputs):
    """The report for a function with its gradients."""
    graph = opweld.trace(function, *inputs)
    return run(opweld.vjp(graph), [*inputs, *arrays(graph.outputs[0].shape)])[1]


@pytest.fixture(params=[256, 512, 1280, 2048])
def each_cache_size(request, monkeypatch):
    """What is stored must not depend on the size of this CPU's second cache, here in KiB."""
    host = host_target()
    machine = dataclasses.replace(host.machine, level2_bytes=request.param << 10)
    target = dataclasses.replace(host, machine=machine)
    monkeypatch.setattr("opweld.runtime.backends.host_target", lambda: target)


def test_a_layer_norm_and_its_backward_keep_no_activation(each_cache_size):
    x, weight = arrays((4096, 300), (300,))
    report = trained(lambda x, w: ops.tanh(ops.layer_norm(x, w).output), x, weight)
    assert len(report.kernels) == 2
    assert report.scratch_bytes < x.nbytes / 10


@pytest.mark.parametrize(("layout", "shape"), [("NCHW", (8, 256, 900)), ("NHWC", (64, 900, 32))])
def test_a_batch_norm_and_its_backward_keep_no_activation(layout, shape, each_cache_size):
    def function(x, mean, variance):
        return ops.relu(ops.batch_norm(x, mean, variance, training=True, layout=layout).output)

    x, *statistics = arrays(shape, *[shape[1 if layout == "NCHW" else -1]] * 2)
    assert trained(function, x, *statistics).scratch_bytes < x.nbytes / 10


@pytest.mark.parametrize(("length", "causal"), [(4096, False), (4096, True), (12_000, False)])
def test_attention_never_stores_its_scores(length, causal, each_cache_size):
    inputs = arrays(*[(2, length, 16)] * 3)
    with threadpool_limits(2):
        report = trained(lambda *qkv: ops.attention(*qkv, causal=causal), *inputs)
    assert report.scratch_bytes < length * length * 4


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(1, 8), (4, 64), (70, 16)])
def test_the_backward_of_long_attention_takes_five_products_in_tiles(heads, width, symbolic):
    shape, length = (heads, 2048, width), 2048
    spec = opweld.Spec((heads, "n" if symbolic else length, width), "float32")
    graph = opweld.vjp(opweld.trace(lambda *qkv: ops.attention(*qkv, causal=True), *[spec] * 3))
    assert opweld.to_prim(graph).op_names().count("matmul") == 2 + 5
    inputs = arrays(*[shape] * 4)
    with threadpool_limits(2):
        _, report = run(graph, inputs)
    assert report.scratch_bytes < 26 * inputs[0].nbytes + length * length * 3


def test_long_attention_has_the_gradient_of_its_decomposition():
    inputs = [
        x.astype(np.float64) for x in arrays((2, 300, 5), (2, 290, 5), (2, 290, 3), (300, 290))
    ]
    testing.check_decomposition(lambda *a: ops.attention(*a, causal=True), *inputs)


def test_a_chain_of_products_reuses_its_memory():
    def function(x, w):
        for _ in range(8):
            x = ops.transpose(ops.tanh(x @ w))
        return x

    inputs = arrays((512, 512), (512, 512))
    _, report = run(opweld.trace(function, *inputs), inputs)
    assert report.scratch_bytes < 5 * inputs[0].nbytes


@pytest.mark.parametrize("size", [3, 200])
def test_updates_read_only_old_values(size):
    def function(a, b, c):
        return b, a, ops.transpose(c) + a, c[::-1] * 2

    inputs = arrays(*[(size, size)] * 3)
    a, b, c = (x.copy() for x in inputs)
    (result,), _ = run(opweld.trace(function, *inputs), inputs, updates={0: 0, 1: 1, 2: 2})
    for ours, expected in zip([*inputs, result], [b, a, c.T + a, c[::-1] * 2], strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_scatter_updates_in_place_and_only_after_its_check():
    def function(table, count, index):
        rows = along_axis(check_index("update", index, 50_000), 0, 2)
        return ScatterReduce("set", 0)(table, rows, ops.take(table, index) + 1), count + 1

    inputs = [np.zeros((50_000, 16)), np.zeros(()), np.array([4, 9])]
    graph = opweld.trace(function, *inputs)
    _, report = run(graph, inputs, updates={0: 0, 1: 1})
    assert report.scratch_bytes < 10_000
    inputs[2][1] = 50_000
    with pytest.raises(IndexError, match="got 50000 at position 1"):
        run(graph, inputs, updates={0: 0, 1: 1})
    assert (inputs[0].sum(), inputs[0][9, 0], inputs[1]) == (32, 1, 1)


def test_work_on_constants_is_done_once():
    x, w = arrays((5, 8), (8, 8))
    driver = Driver(opweld.trace(lambda x, w: x @ ops.exp(w), x, w), constants=[1])
    for scale in (1, 2):
        x *= scale
        np.testing.assert_allclose(
            driver.run([x.ctypes.data, w.ctypes.data])[0], x @ np.exp(w), 1e-4
        )
    assert not any("exp" in kernel.ops for kernel in driver.report().kernels)


def test_calls_from_several_threads_have_their_own_scratch():
    inputs = arrays(*[(300, 300)] * 8)
    compiled = opweld.build(opweld.trace(lambda x: ops.transpose(ops.tanh(x @ x)) @ x, inputs[0]))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(compiled, inputs))
    np.testing.assert_array_equal(together, [compiled(x) for x in inputs])


def test_a_product_in_blocks_has_the_bits_of_a_whole_one(each_cache_size):
    """Only a fixed number of terms is cut."""
    x, w = arrays((30, 20_001), (20_001, 70))
    open_specs = opweld.Spec((30, "k"), "float32"), opweld.Spec(("k", 70), "float32")
    cut, whole = (
        opweld.build(opweld.trace(lambda x, w: ops.relu(x @ w), *given))(x, w)
        for given in ((x, w), open_specs)
    )
    np.testing.assert_array_equal(cut, whole)
    np.testing.assert_allclose(cut, np.maximum(x.astype(float) @ w, 0), atol=5e-3)


def test_more_threads_than_tasks_give_the_same_bits():
    (x,) = arrays((3, 20_000))
    compiled = opweld.build(opweld.trace(lambda x: ops.softmax(ops.tanh(x)), x))
    expected = compiled(x)
    with threadpool_limits(16, "openmp"):
        for _ in range(100):
            np.testing.assert_array_equal(compiled(x), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    (x,) = arrays((1000, 1000))
    compiled = opweld.build(opweld.trace(ops.tanh, x))
    compiled(x)
    child = multiprocessing.get_context("fork").Process(target=compiled, args=(x,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def depthwise(x, weight):
    return ops.conv(ops.transpose(x, (0, 3, 1, 2)), weight, padding=1, groups=20)


def channels_last(x, weight):
    return ops.conv(ops.transpose(x, (0, 3, 1, 2)), weight, padding=1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: ops.transpose(a) @ b, [(20, 600), (20, 200)]),
        (depthwise, [(2, 9, 9, 20), (20, 1, 3, 3)]),
        (channels_last, [(2, 6, 5, 64), (136, 64, 3, 3)]),
        (lambda x, w: ops.conv(x, w, groups=3), [(2, 3, 9, 21), (3, 1, 3, 3)]),
        (lambda x, w: ops.group_norm(x, 4, w, layout="NHWC").output, [(2, 17, 18, 12), (12,)]),
    ],
)
def test_operands_that_are_packed_keep_their_values(function, shapes):
    inputs = [x.astype(np.float64) for x in arrays(*shapes)]
    graph = opweld.trace(function, *inputs)
    testing.check_reference(function, *inputs)
    inputs.append(np.cos(opweld.interpret(graph)(*inputs)))
    backward = opweld.vjp(graph)
    pairs = zip(opweld.build(backward)(*inputs), opweld.interpret(backward)(*inputs), strict=True)
    for ours, expected in pairs:
        np.testing.assert_allclose(ours, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("shapes", [[(40, 8), (8, 3000)], [(3, 33, 5), (3, 5, 700)]])
def test_a_product_that_is_returned_transposed_is_never_copied(shapes):
    def turned(a, b):
        return ops.transpose(a @ b, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))

    inputs = arrays(*shapes)
    graph = opweld.trace(turned, *inputs)
    assert (
        prepare_loops(graph, GraphCosts(host_target().machine), None, False).outputs[0].op.name
        == "matmul"
    )
    plain = opweld.build(opweld.trace(ops.matmul, *inputs))(*inputs)
    np.testing.assert_array_equal(opweld.build(graph)(*inputs), plain.swapaxes(-1, -2))

    both = opweld.trace(lambda a, b: (turned(a, b), a @ b), *inputs)
    assert (
        prepare_loops(both, GraphCosts(host_target().machine), None, False)
        .op_names()
        .count("matmul")
        == 1
    )


def test_a_total_over_many_short_rows_leaves_the_tiles_small():
    def step(x, weight):
        y = ops.tanh(ops.layer_norm(x, weight).output)
        return ops.sum(y), ops.sum(y, 0)

    inputs = arrays((40_000, 32), (32,))
    report = run(opweld.trace(step, *inputs), inputs)[1]
    assert report.scratch_bytes < inputs[0].nbytes / 10


@pytest.mark.parametrize("width", [96, 100, 250])
def test_a_matmuls_last_panel_is_loaded_in_whole_vectors(width):
    x, weight = arrays((512, 40), (40, width))
    compiled = opweld.build(opweld.trace(ops.matmul, x, weight))
    np.testing.assert_allclose(compiled(x, weight), x @ weight, atol=1e-4)
    assert not any("gather" in kernel.code for kernel in compiled.profile(x, weight).kernels)


def test_kernels_that_differ_only_in_a_run_time_size_share_their_code():
    def function(*tables):
        return [ops.exp(x[ops.sum(x, 1) > 0]) for x in tables]

    inputs = arrays((3000, 40), (3000, 40))
    compiled = opweld.build(opweld.trace(function, *inputs))
    results = compiled(*inputs)
    assert results[0].shape != results[1].shape
    for ours, x in zip(results, inputs, strict=True):
        np.testing.assert_allclose(ours, np.exp(x[x.sum(1) > 0]), rtol=1e-6)
    codes = [kernel.code for kernel in compiled.profile(*inputs).kernels if "exp" in kernel.summary]
    assert len(codes) == 2 and codes[0] == codes[1]


def test_repeated_layers_are_analysed_and_emitted_once(monkeypatch):
    def stack(x, *weights):
        for weight in weights:
            x = x + ops.tanh(ops.layer_norm(x).output @ weight)
        return x

    def effort(depth):
        analysed.clear()
        inputs = arrays((256, 64), *[(64, 64)] * depth)
        driver = Driver(opweld.vjp(opweld.trace(stack, *inputs)))
        planner = Planner(driver.job, driver.compilation, host_target())
        return len(analysed), sum(x.count("llvm.fma") for x in planner.module._functions.values())

    analysed, find = [], profit.legal_cuts
    monkeypatch.setattr(profit, "legal_cuts", lambda *x: analysed.append(x) or find(*x))
    (stages, code), (more_stages, more_code) = effort(8), effort(32)
    assert 0 < stages == more_stages
    assert 0 < more_code < 2 * code


@pytest.mark.parametrize("share", [1.0, 1e-6])
@pytest.mark.parametrize("columns", [2, 3, 40])
def test_a_product_has_the_same_bits_with_any_lanes_and_copies(columns, share):
    def product(x, w):
        return ops.set_available_memory(ops.transpose(x) @ w, share)

    x, w = arrays((30, 301), (30, 40))
    (wide,), _ = run(opweld.trace(lambda x, w: ops.transpose(x) @ w, x, w), [x, w])
    w = w[:, :columns].copy()
    (found,), _ = run(opweld.trace(product, x, w), [x, w], scratch_limit=10**6)
    np.testing.assert_array_equal(found, wide[:, :columns])


@pytest.mark.parametrize("width", [4992, 5000, 1030])
def test_the_columns_of_a_wide_product_are_shared_evenly(width):
    specs = (opweld.Spec(shape, "float32") for shape in [(64, width), (width, width), (width,)])
    job = Job(opweld.trace(lambda x, w, b: x @ ops.transpose(w) + b, *specs), (), {}, (1, 2), None)
    target = host_target()
    two_cores = dataclasses.replace(target, machine=dataclasses.replace(target.machine, cores=2))
    (*_, kernel) = compile_job(job, CpuBackend(two_cores)).program.steps
    tasks = math.prod(loop.count for loop in kernel.grid)
    assert tasks >= 4 or tasks == 2 and not isinstance(kernel.nests[-1].loops[-1].count, Poly)


def test_the_kernels_that_write_the_pieces_of_a_concatenation_share_their_code():
    def functions(count):
        specs = [opweld.Spec((f"n{at}", 64), "float32") for at in range(count)]
        graph = opweld.trace(lambda *xs: ops.concat([ops.tanh(x) for x in xs]), *specs)
        pieces = arrays(*[(at, 64) for at in range(count)])
        testing.assert_close(opweld.build(graph)(*pieces), np.tanh(np.concatenate(pieces)))
        driver = Driver(graph, symbols=[x.shape[0].atoms[0] for x in graph.inputs])
        module = Planner(driver.job, driver.compilation, host_target()).module
        return len({module.code_of(kernel) for kernel in driver.program.steps})

    assert functions(9) == functions(4) < 4


def test_the_pieces_of_a_concatenation_are_written_side_by_side_and_read_after():
    def function(*xs):
        joined = ops.concat([ops.tanh(x) for x in xs])
        return joined + joined[::-1]

    specs = [opweld.Spec((f"n{at}", 64), "float32") for at in range(5)]
    graph, pieces = opweld.trace(function, *specs), arrays(*[(900 + at, 64) for at in range(5)])
    testing.assert_close(opweld.build(graph)(*pieces), opweld.interpret(graph)(*pieces))
    steps = Driver(graph, symbols=[x.shape[0].atoms[0] for x in graph.inputs]).program.steps
    assert [kernel.is_beside for kernel in steps] == [False, True, True, True, True, False]


def test_the_gradient_of_a_weight_gathers_its_operand_again():
    def function(x, index, scales, weight, target):
        rows = x[index] * scales
        total = ops.sum(ops.tanh(rows @ weight), 0)
        return ops.transpose(rows) @ (target * total)

    x, scales, weight, target = arrays((100, 32), (50_000, 1), (32, 32), (50_000, 32))
    inputs = x, np.arange(50_000) % 100, scales, weight / 6, target
    graph = opweld.trace(function, *inputs)
    with threadpool_limits(2):
        (ours,), report = run(graph, inputs)
    expected = opweld.interpret(graph)(*inputs)
    assert np.linalg.norm(ours - expected) < 1e-4 * np.linalg.norm(expected)
    assert report.scratch_bytes < target.nbytes / 2


@pytest.mark.parametrize("rows", [1, 700, 9001])
def test_each_task_runs_once_at_any_number_of_threads(rows):
    def function(total, x, weight):
        return total + ops.softmax(ops.softmax(x @ weight, 1) @ weight, 1) + 1

    x, weight = arrays((rows, 96), (96, 96))
    driver, totals = Driver(opweld.trace(function, x, x, weight), updates={0: 0}), []
    for threads in (1, 2, 3, 8, 11):
        totals.append(np.zeros_like(x))
        with threadpool_limits(threads, "openmp"):
            driver.run([array.ctypes.data for array in (totals[-1], x, weight)])
        np.testing.assert_array_equal(totals[-1], totals[0])
    np.testing.assert_allclose(totals[0].sum(1), 97, rtol=1e-5)


def test_a_left_operand_whose_batch_axis_is_last_is_copied_into_rows():
    a, b = arrays((70, 16, 48), (48, 16, 256))
    compiled = opweld.build(opweld.trace(lambda a, b: ops.transpose(a, (2, 0, 1)) @ b, a, b))
    testing.assert_close(compiled(a, b), a.transpose(2, 0, 1) @ b)
    products = [line for line in compiled.graph("loops").splitlines() if "dot(" in line]
    assert products and not any("in0[" in line for line in products)
