"""The routines that bring Triton kernels of their own: attention, and the sort of few keys."""

import ml_dtypes
import numpy as np
import pytest
import torch
from op_table import floats, integers

import opweld
from opweld import ops, testing
from opweld.backends.gpu import attention_text, grouping, toolchain
from opweld.ir.dtypes import BFLOAT16, FLOAT32
from opweld.runtime.backends import device_name, open_device
from opweld.testing.checks import builder_for

pytest_plugins = ["gpu_fixtures"]


def some_hidden(*shape):
    """The first line of it hides everything."""
    mask = floats(*shape) > -0.3
    mask[0] = False
    return mask


def least_bias(*shape):
    return np.where(some_hidden(*shape), floats(*shape), np.finfo(np.float32).min).astype("f4")


CASES = {
    "plain": ((2, 3), 70, 45, (20, 24), None, {}),
    "causal": ((1, 2), 130, 130, (16, 16), None, {"causal": True}),
    "causal with more keys": ((), 5, 100, (5, 3), None, {"causal": True, "scale": -0.7}),
    "padding": ((2, 2), 33, 70, (16, 16), some_hidden(2, 1, 1, 70), {"causal": True}),
    "hidden queries": ((3,), 33, 7, (16, 16), some_hidden(33, 1), {}),
    "the least number as a bias": ((2, 1, 2), 9, 40, (16, 16), least_bias(9, 40), {}),
    "dropout": ((2, 2), 70, 37, (16, 16), None, {"dropout": 0.3}),
}


def attention_with_gradients(name, dtype):
    batch, queries, keys, (width, value_width), mask, settings = CASES[name]
    shapes = (queries, width), (keys, width), (keys, value_width), (queries, value_width)
    *operands, seed = (floats(*batch, *shape).astype(dtype) for shape in shapes)
    extras = [np.array(7) if mask is None else mask]

    def function(q, k, v, extra):
        given = {"random_key" if mask is None else "mask": extra}
        return ops.attention(q, k, v, **given, **settings)

    forward = opweld.trace(function, *operands, *extras)
    return (forward, [*operands, *extras]), (opweld.vjp(forward), [*operands, *extras, seed])


def assert_like_cpu(device, name, dtype, tolerance):
    for graph, given in attention_with_gradients(name, dtype):
        run = builder_for(device)(graph)
        testing.assert_close(run(*given), opweld.build(graph)(*given), tolerance=tolerance)
    assert ("attention_gradient",) in [kernel.ops for kernel in run.__self__.report().kernels]


@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_gradients(device, name):
    assert_like_cpu(device, name, np.float32, None)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (ml_dtypes.bfloat16, 4e-2)])
def test_attention_in_halves(device, dtype, tolerance):
    assert_like_cpu(device, "padding", dtype, tolerance)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("width", [64, 128])
def test_wide_heads_fit_the_shared_memory_of_a_small_card(interpreter, dtype, width):
    variant = attention_text.Variant(dtype, width, width, 1.0, False, dtype, (True, True), 0.0)
    texts = attention_text.forward_text(variant), attention_text.backward_text(variant)
    assert max(x.metadata.shared for x in toolchain.compile_for(texts, 86)) <= 99 * 1024


def test_attention_takes_memory_in_proportion_to_its_length_on_cuda(cuda):
    def loss(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum()

    x = torch.randn(1, 1, 2**15, 16, device=cuda, requires_grad=True)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    opweld.compile(loss)(x).backward()
    assert torch.cuda.max_memory_allocated() - before < 30 * x.nbytes


@pytest.mark.parametrize(("length", "count"), [(1, 1), (700, 3), (40, 600), (0, 5), (20_000, 300)])
def test_grouping_keeps_the_order_of_equal_keys(device, length, count):
    opened, keys = open_device(device_name(device)), integers(length, high=count).astype(np.int32)
    order, offsets = grouping.group_by(opened, opened.upload(keys), count)
    assert order.tolist() == np.argsort(keys, stable=True).tolist()
    assert offsets.tolist() == np.searchsorted(np.sort(keys), np.arange(count + 1)).tolist()


def test_grouping_stays_in_bounds_on_the_keys_that_a_failed_step_leaves(device):
    opened, keys = open_device(device_name(device)), [2**31 - 1, 9, -(2**31), 2**31 - 2]
    _, offsets = grouping.group_by(opened, opened.upload(np.array(keys, np.int32)), 2)
    assert offsets.tolist() == [1, 1, 1]
