"""What the indexing rewrites do to a graph, and that its results stay the same."""

import numpy as np
import pytest

import opweld
from opweld import ops
from opweld.transforms.indexing.rewrites import rewrite_indexing
from opweld.transforms.indexing.scatter_groups import group_scatters
from opweld.transforms.log import RewriteLog
from opweld.transforms.simplification import simplify

RNG = np.random.default_rng(0)
NODES, EDGES = 6, 40
X, MESSAGES = RNG.normal(size=(NODES, 3)), RNG.normal(size=(EDGES, 3))
# The last node has no edge.
SOURCE, TARGET = RNG.integers(NODES - 1, size=(2, EDGES))


def rewritten(graph, *inputs):
    log = RewriteLog()
    result = group_scatters(rewrite_indexing(simplify(opweld.to_prim(graph)), log), log)
    np.testing.assert_allclose(*(flat(opweld.interpret(g)(*inputs)) for g in (result, graph)))
    return result, [rewrite.name for rewrite in log]


def rewrite(function, *inputs):
    return rewritten(opweld.trace(function, *inputs), *inputs)


def flat(results):
    return np.concatenate([np.ravel(y) for y in results])


def nodes(graph, name):
    return [node for node in graph.nodes if node.op.name == name]


@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
def test_no_index_check_or_count_is_as_wide_as_the_messages(kind):
    def function(x, index, messages):
        wide = ops.transpose(ops.broadcast_to(index, (3, EDGES)))
        return ops.scatter(x, wide, messages, kind=kind, include_self=False)

    graph, names = rewrite(function, X, TARGET.astype(np.int32), MESSAGES)
    assert "remove_index_expansion" in names
    whole = [y for node in graph.nodes for y in node.outputs if y.dtype.kind == "i"]
    assert max(np.prod(y.shape) for y in whole) == EDGES


def test_a_gather_is_a_lookup_only_if_its_index_repeats_on_every_other_axis():
    def gather(x, index):
        return ops.gather(x, ops.broadcast_to(index, (4, 5, 6)))

    x = RNG.normal(size=(4, 5, 6))
    assert rewrite(gather, x, RNG.integers(4, size=(4, 1, 1)))[1] == ["gather_to_take"]
    assert rewrite(gather, x, RNG.integers(4, size=(4, 1, 6)))[1] == ["remove_index_expansion"]


def test_ops_on_one_index_share_its_check():
    def function(x, index):
        return ops.scatter_slices(x, index, x[index] * ops.take(x, index))

    graph, _ = rewrite(function, X, TARGET)
    assert len(nodes(graph, "check")) == 1 and "where" not in graph.op_names()
    with pytest.raises(IndexError, match="got -1"):
        opweld.interpret(graph)(X, TARGET - 1)


def test_checks_against_other_bounds_stay_apart():
    graph, _ = rewrite(lambda x, i: ops.take(x, i) + ops.take(x[:-1], i), X, TARGET)
    with pytest.raises(IndexError, match=r"\[0, 5\), got 5"):
        opweld.interpret(graph)(X, TARGET + 1)


def test_a_bucket_is_checked_only_if_it_can_miss_the_table():
    def checks(rows):
        inputs = MESSAGES / 9, np.arange(-1.0, 4), np.arange(float(rows))
        return len(nodes(rewrite(lambda x, b, t: t[ops.bucketize(x, b)], *inputs)[0], "check"))

    assert (checks(6), checks(5)) == (0, 1)


def test_only_independent_like_scatters_form_a_group():
    def function(x, index, messages):
        a, b = (ops.scatter_slices(x, index, source) for source in (messages, -messages))
        after = ops.scatter_slices(a, index, messages * b[index])
        return after, ops.scatter_slices(x, index, messages, kind="max")

    graph, names = rewrite(function, X, TARGET, MESSAGES)
    assert names == ["group_scatters"]
    assert sorted(len(node.outputs) for node in nodes(graph, "scatter_reduce")) == [1, 1, 2]
    assert len(nodes(opweld.to_prim(graph), "scatter_reduce")) == 4


@pytest.mark.parametrize("backward", [False, True])
def test_a_linear_layer_on_gathered_rows_runs_on_the_nodes(backward):
    def function(x, source, target, weight):
        messages = ops.tanh(ops.concat([x[source], x[target]], 1) @ weight)
        return ops.scatter_slices(ops.zeros((NODES, 4), "float64"), target, messages)

    x = X.copy()
    x[-1] = np.inf  # No edge reads it, so it must reach no result.
    inputs = x, SOURCE, TARGET, RNG.normal(size=(6, 4))
    graph = opweld.trace(function, *inputs)
    if backward:
        graph, inputs = opweld.vjp(graph), (*inputs, RNG.normal(size=(NODES, 4)))
    graph, names = rewritten(graph, *inputs)
    assert np.isfinite(flat(opweld.interpret(graph)(*inputs))).all()
    assert "matmul_before_gather" in names and ("matmul_after_scatter" in names) == backward
    assert not any(EDGES in x.shape for node in nodes(graph, "matmul") for x in node.inputs)


@pytest.mark.parametrize("towers", [1, 3])
def test_products_move_across_gathers_that_have_an_axis_of_towers(towers):
    def function(x, source, target, weights):
        joined = ops.concat([x[source], x[target]], 2)
        return sum(ops.tanh(joined[:, at] @ weights[at]) for at in range(towers))

    x, weights = RNG.normal(size=(NODES, towers, 3)), RNG.normal(size=(towers, 6, 4))
    forward = opweld.trace(function, *(inputs := (x, SOURCE, TARGET, weights)))
    graph, _ = rewritten(forward, *inputs)
    backward, _ = rewritten(opweld.vjp(forward), *inputs, RNG.normal(size=(EDGES, 4)))
    products = nodes(graph, "matmul") + nodes(backward, "matmul") * (towers == 1)
    assert products and not any(EDGES in x.shape for node in products for x in node.inputs)


@pytest.mark.parametrize("backward", [False, True])
def test_products_move_across_a_difference_of_gathers_and_a_bias(backward):
    def function(x, source, target, first, second, bias):
        joined = ops.concat([x[target], x[source] - x[target]], 1)
        messages = ops.tanh(joined @ first) @ second + bias
        return ops.scatter_slices(ops.zeros((NODES, 4), "float64"), target, messages, kind="sum")

    x, *weights = (RNG.normal(size=shape) for shape in [(NODES, 16), (32, 5), (5, 4), (4,)])
    inputs = x, SOURCE, TARGET, *weights
    graph = opweld.trace(function, *inputs)
    if backward:
        graph, inputs = opweld.vjp(graph), (*inputs, RNG.normal(size=(NODES, 4)))
    graph, _ = rewritten(graph, *inputs)
    assert not any(EDGES in x.shape for node in nodes(graph, "matmul") for x in node.inputs)


def test_a_difference_of_near_rows_alone_is_taken_before_its_product():
    x, weight = 1e6 + RNG.normal(size=(NODES, 16)), RNG.normal(size=(16, 4))
    _, names = rewrite(lambda x, i, j, w: (x[i] - x[j]) @ w, x, SOURCE, TARGET, weight)
    assert names == []


def test_a_few_rows_of_a_large_table_are_gathered_first():
    _, names = rewrite(lambda table, i, w: table[i] @ w, MESSAGES, TARGET[:5], X.T)
    assert names == []


@pytest.mark.parametrize("bad", [1.0, np.inf])
def test_blocks_of_zeros_need_no_product_but_still_spread_nan(bad):
    def function(x, source, weight, grad):
        joined = ops.concat([ops.zeros((EDGES, 16), "float64"), x[source] + 0.0], 1)
        return joined @ weight, ops.transpose(grad) @ joined

    weight, grad = RNG.normal(size=(19, 4)), RNG.normal(size=(EDGES, 5))
    weight[2, 1] = bad
    with np.errstate(invalid="ignore"):
        graph, _ = rewrite(function, X, SOURCE, weight, grad)
    assert {x.shape[0] for node in nodes(graph, "matmul") for x in node.inputs} == {NODES, 3}
