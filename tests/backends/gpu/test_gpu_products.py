"""Products, small and on edges, and the blocks that the cost model chooses."""

import dataclasses

import numpy as np
import pytest
import torch
from gpu_fixtures import driver_on
from op_table import floats, integers

import opweld
from opweld import ops, testing
from opweld.backends.gpu.backend import MACHINE, GpuBackend
from opweld.backends.gpu.kernels import Launch
from opweld.runtime.backends import INTERPRETER
from opweld.testing.checks import builder_for

pytest_plugins = ["gpu_fixtures"]


def single(*shape):
    return (floats(*shape) / shape[0] ** 0.5).astype(np.float32)


def filtered(x, sources, targets, features, first, bias, second):
    weights = ops.tanh(features @ first + bias) @ ops.transpose(second)
    return ops.scatter_slices(x, targets, weights * ops.take(x, sources), kind="sum")


def inputs_of_filtered(edges, terms, hidden, width, nodes=20):
    ends = np.random.default_rng(0).integers(nodes, size=(2, edges))
    weights = single(terms, hidden), single(hidden), single(width, hidden)
    return single(nodes, width), *ends, single(edges, terms), *weights


def steps_of(function, *inputs):
    """The kernels, and the names of the calls to the library."""
    actions = driver_on(INTERPRETER, opweld.trace(function, *inputs)).executable.runner.actions
    launches = [x.step for x in actions if isinstance(x.step, Launch)]
    return launches, [x.step.node.op.name for x in actions if not isinstance(x.step, Launch)]


def gathered_product(x, index, weight):
    return ops.tanh(ops.take(x, index)) @ weight


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("shape", [(17, 16, 16, 16), (700, 50, 64, 24), (333, 3, 128, 9)], ids=str)
def test_an_mlp_on_edges_and_its_gradients_match_the_reference(device, shape):
    arrays = inputs_of_filtered(*shape)
    forward = opweld.trace(filtered, *arrays)
    seed = opweld.interpret(forward)(*arrays)
    for graph, given in (forward, arrays), (opweld.vjp(forward), [*arrays, seed]):
        run = builder_for(device)(graph)
        testing.assert_close(run(*given), opweld.interpret(graph)(*given))


def test_one_version_serves_any_number_of_edges(device):
    x, weight = single(9, 20), single(20, 40)
    graph = opweld.trace(gathered_product, x, opweld.Spec(("edges",), "int64"), weight)
    run = builder_for(device)(graph)
    for edges in 100, 1, 0, 257:
        given = x, integers(edges, high=9), weight
        testing.assert_close(run(*given), opweld.interpret(graph)(*given))


def test_padding_spreads_no_nan_and_hides_none(device):
    def function(x, index, weight):
        rows = ops.take(x, index)
        return (rows / rows) @ weight  # NaN in the padding, where 0 is loaded

    x, index, weight = single(9, 20), integers(300, high=9), single(20, 20)
    x[4, 7], weight[3, 5] = np.nan, np.inf
    graph = opweld.trace(function, x, index, weight)
    found = builder_for(device)(graph)(x, index, weight)
    testing.assert_close(found, opweld.build(graph)(x, index, weight))
    assert np.isfinite(found[index != 4, :5]).all() and np.isnan(found[index == 4]).all()


def test_rows_that_are_merged_or_stored_transposed_are_multiplied(device):
    def function(x, index, columns, weight):
        rows = ops.take(x, index)
        merged = ops.reshape(ops.transpose(ops.reshape(columns, (20, 10, 6)), (2, 1, 0)), (60, 20))
        return [(y @ weight) * rows for y in (ops.tanh(ops.transpose(columns)), merged)]

    arrays = single(9, 16), integers(60, high=9), single(20, 60), single(20, 16)
    graph = opweld.trace(function, *arrays)
    run = builder_for(device)(graph)
    testing.assert_close(run(*arrays), opweld.interpret(graph)(*arrays))


@pytest.mark.parametrize(
    ("left", "right", "is_ours"),
    [
        ((32, 128), (128, 128), True),
        (("n", 32, 5), ("n", 5, 3), True),
        ((1000, 64), (64, 64), False),
        (("n", 4), (4, 4), False),
        (("n", 64, 64), ("n", 64, 64), False),
    ],
    ids=str,
)
def test_only_products_that_are_sure_to_be_small_are_loops_of_ours(left, right, is_ours):
    specs = (opweld.Spec(shape, "float32") for shape in (left, right))
    assert steps_of(lambda a, b: a @ b, *specs)[1] == ([] if is_ours else ["matmul"])


def test_each_call_follows_the_users_precision_on_cuda(cuda, precision):
    x, one = torch.full((4096, 256), 1 + 2**-20, device=cuda), torch.eye(256, device=cuda)
    run = opweld.compile(lambda x, w: x @ w @ w @ w)
    rounded = 1 if torch.cuda.get_device_capability() >= (8, 0) else x[0, 0]
    for setting in ["highest"] * 3 + ["high"] * 3 + ["highest"]:
        precision(setting)
        assert (run(x, one) == (x[0, 0] if setting == "highest" else rounded)).all()


def programs_for(count):
    (launch,), _ = steps_of(ops.exp, opweld.Spec((count,), "float32"))
    return launch.tasks


def test_blocks_are_large_where_that_leaves_work_for_the_whole_card():
    assert programs_for(100) == 1
    assert 64 <= programs_for(2**16) <= MACHINE.cores
    assert programs_for(2**24) == 2**24 // 2048


@pytest.mark.parametrize("change", [{"cores": 8}, {"launch_cycles": 10**6}], ids=str)
def test_blocks_follow_the_description_of_the_card(monkeypatch, change):
    usual = programs_for(2**16)
    monkeypatch.setattr(GpuBackend, "machine", dataclasses.replace(MACHINE, **change))
    assert programs_for(2**16) < usual


def test_a_stage_that_is_inlined_elsewhere_takes_no_room_in_a_block():
    launches, _ = steps_of(filtered, *inputs_of_filtered(200_000, 16, 16, 64, nodes=5000))
    on_indices = [x for x in launches if all(b.dtype.kind == "i" for b in x.buffers)]
    assert on_indices and max(x.tasks for x in on_indices) <= MACHINE.cores
