"""Small products on edges as `tl.dot`, and the blocks that the cost model chooses."""

import dataclasses

import numpy as np
import pytest
import torch
from gpu_fixtures import driver_on
from op_table import floats, integers

import opweld
from opweld import ops, testing
from opweld.backends.gpu import toolchain
from opweld.backends.gpu.backend import MACHINE, GpuBackend
from opweld.backends.gpu.devices import Interpreter
from opweld.backends.gpu.kernels import Launch
from opweld.backends.gpu.products import IEEE, TF32
from opweld.runtime.backends import INTERPRETER
from opweld.testing.checks import builder_for

pytest_plugins = ["gpu_fixtures"]
# What a card of any generation gives a program without being asked for more.
SHARED_BYTES = 48 * 1024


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


def in_library(run):
    return sum(x.name.startswith("library") and "matmul" in x.ops for x in run.report().kernels)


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
        assert graph is not forward or not in_library(run.__self__)


def test_one_version_serves_any_number_of_edges(device):
    x, weight = single(9, 20), single(20, 40)
    graph = opweld.trace(gathered_product, x, opweld.Spec(("edges",), "int64"), weight)
    run = builder_for(device)(graph)
    for edges in 100, 1, 0, 257:
        given = x, integers(edges, high=9), weight
        testing.assert_close(run(*given), opweld.interpret(graph)(*given))
    assert not in_library(run.__self__)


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
    assert not in_library(run.__self__)


@pytest.mark.parametrize("capability", [80, 90])
def test_an_mlp_is_one_kernel_that_uses_tensor_cores_only_with_tf32(interpreter, capability):
    launches, calls = steps_of(filtered, *inputs_of_filtered(50_000, 50, 64, 64))
    (launch,) = (x for x in launches if "tl.dot" in x.source.text)
    assert launch.source.text.count(IEEE) == 2 and not launch.spills and "matmul" not in calls
    exact, rounded = toolchain.compile_for([launch.source, launch.source.with_tf32()], capability)
    assert "mma" not in exact.asm["ptx"] and "tf32" not in exact.asm["ptx"]
    assert "mma" in rounded.asm["ptx"] and ".tf32" in rounded.asm["ptx"]
    assert max(exact.metadata.shared, rounded.metadata.shared) <= SHARED_BYTES


@pytest.mark.parametrize(
    ("weight", "dtype"),
    [((128, 128), "float32"), ((16, 256), "float32"), ((32, 4), "float32"), ((32, 32), "float64")],
)
def test_other_products_go_to_the_library(weight, dtype):
    x, w = opweld.Spec((900, weight[0]), dtype), opweld.Spec(weight, dtype)
    assert "matmul" in steps_of(gathered_product, x, opweld.Spec((1000,), "int64"), w)[1]


def test_a_product_that_is_not_on_edges_goes_to_the_library():
    assert steps_of(lambda x, w: x @ w, single(1000, 32), single(32, 32))[1] == ["matmul"]


def test_each_call_follows_the_users_precision(interpreter, monkeypatch, precision):
    def load(device, sources):
        def noting(source, launch):
            return lambda *arguments: (texts.append(source.text), launch(*arguments))

        return list(map(noting, sources, plain(device, sources)))

    plain, texts = Interpreter.load, []
    monkeypatch.setattr(Interpreter, "load", load)
    arrays = inputs_of_filtered(40, 16, 16, 16)
    run = opweld.build(opweld.trace(filtered, *arrays), device=interpreter)
    tensors = list(map(torch.from_numpy, arrays))
    for setting in "highest", "highest", "high", "high", "highest":
        precision(setting)
        texts.clear()
        run(*tensors)
        launched = "".join(texts)
        assert (IEEE in launched, TF32 in launched) == (setting == "highest", setting == "high")
    assert next(iter(run._versions.values())).executable.replay.recordings == 2


def test_a_product_keeps_every_bit_unless_tf32_is_allowed_on_cuda(cuda, precision):
    x, index = np.full((900, 32), 1 + 2**-20, np.float32), np.arange(1000) % 900
    arrays = x, index, np.eye(32, dtype=np.float32)
    run = builder_for(cuda)(opweld.trace(lambda x, i, w: ops.take(x, i) @ w, *arrays))
    assert (run(*arrays) == x[0, 0]).all() and not in_library(run.__self__)
    precision("high")
    assert (run(*arrays) == (1 if torch.cuda.get_device_capability() >= (8, 0) else x[0, 0])).all()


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
