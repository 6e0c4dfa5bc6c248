"""Products that move onto the edges of a small index, and loops over relations that become one scatter."""

import numpy as np
import pytest
import torch
from eager import assert_like_eager
from torch import nn

import opweld
from opweld import ops, testing
from opweld.transforms.indexing.partitions import sort_partitions
from opweld.transforms.indexing.sparse_products import move_onto_few_edges
from opweld.transforms.simplification import simplify

RNG = np.random.default_rng(0)
NODES, WIDTH, RELATIONS = 40, 16, 6
X, WEIGHT = RNG.normal(size=(NODES, WIDTH)), RNG.normal(size=(WIDTH, WIDTH))


def moved(graph):
    return move_onto_few_edges(sort_partitions(simplify(opweld.to_prim(graph))))


def products_on_nodes(graph):
    products = (node for node in graph.nodes if node.op.name == "matmul")
    return sum(any(NODES in x.shape for x in node.inputs) for node in products)


def layer(x, source, target, weight):
    return ops.scatter_slices(ops.zeros(x.shape, x.dtype), target, x[source]) @ weight


def with_gradients(function, *inputs):
    graph = opweld.trace(function, *inputs)
    seed = RNG.normal(size=graph.outputs[0].shape)
    return [(graph, inputs), (opweld.vjp(graph), (*inputs, seed))]


@pytest.mark.parametrize(("edges", "stays"), [(2, False), (29, False), (30, True), (90, True)])
def test_a_product_after_a_sum_runs_on_whichever_are_fewer(edges, stays):
    for graph, inputs in with_gradients(layer, X, *RNG.integers(NODES, size=(2, edges)), WEIGHT):
        assert bool(products_on_nodes(moved(graph))) == stays
        testing.assert_close(opweld.build(graph)(*inputs), opweld.interpret(graph)(*inputs))


def test_a_product_that_others_read_stays_whole():
    graph = opweld.trace(lambda x, w, i: ((y := x @ w), y[i]), X, WEIGHT, np.arange(3))
    assert moved(graph).op_names().count("matmul") == 1


@pytest.mark.parametrize("position", [3, 4])
def test_nan_in_a_weight_or_a_gradient_reaches_the_rows_without_edges(position):
    ends = RNG.integers(NODES - 1, size=(2, 9))
    for graph, inputs in with_gradients(layer, X, *ends, WEIGHT)[position - 3 :]:
        inputs = [x.copy() for x in inputs]
        inputs[position][-1, 2] = np.nan
        expected = opweld.interpret(graph)(*inputs)
        testing.assert_close(opweld.build(graph)(*inputs), expected)


def test_a_mean_that_divides_by_no_edges_keeps_its_nan():
    def function(x, target, weight):
        count = ops.scatter_slices(ops.zeros((NODES, 1), x.dtype), target, x[:9, :1] * 0 + 1)
        return ops.scatter_slices(ops.zeros(x.shape, x.dtype), target, x[:9]) / count @ weight

    found = opweld.build(opweld.trace(function, X, np.arange(9), WEIGHT))(X, np.arange(9), WEIGHT)
    assert np.isfinite(found[:9]).all() and np.isnan(found[9:]).all()


class Relations(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(RELATIONS))

    def forward(self, x, edges, kinds):
        y = x
        for kind, linear in enumerate(self.layers):
            source, target = edges[:, kinds == kind]
            count = x.new_zeros(len(x)).index_add(0, target, x.new_ones(target.shape)).clamp(min=1)
            y = y + linear(torch.zeros_like(x).index_add(0, target, x[source]) / count[:, None])
        return y


def relational_batch(edges, kinds=RELATIONS + 1):
    x = torch.randn(NODES, WIDTH, requires_grad=True)
    return x, torch.randint(NODES, (2, edges)), torch.randint(kinds, (edges,))


def test_a_loop_over_relations_does_no_work_on_all_nodes_for_each():
    torch.manual_seed(0)
    # The second batch leaves some relations without edges.
    assert_like_eager(Relations(), relational_batch(60), relational_batch(60, kinds=2))
    predict = opweld.inference_model(Relations())
    predict(*relational_batch(60))
    graph = moved(predict.graph("optimized"))
    scatters = [x for x in graph.nodes if x.op.name == "scatter_reduce" and x.outputs[0].ndim == 2]
    assert len(scatters) == 1 and not products_on_nodes(graph)


def test_symbolic_sizes_give_the_bits_of_fixed_ones_on_either_side_of_the_choice():
    torch.manual_seed(0)
    model = Relations()
    symbolic = opweld.inference_model(model, options=opweld.Options(dynamic=True))
    for batch in map(relational_batch, (60, 4, 70, 400)):
        assert torch.equal(symbolic(*batch), opweld.inference_model(model)(*batch))
    assert symbolic.report().compilations == 2


class Experts(nn.Module):
    """Each row goes to two experts, which find theirs in a table."""

    def __init__(self, table):
        super().__init__()
        self.table = table
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(RELATIONS))

    def forward(self, x, chosen):
        y, table = torch.zeros_like(x), self.table(chosen)
        for number, linear in enumerate(self.layers):
            rank, rows = torch.where(table[number])
            y.index_add_(0, rows, linear(x[rows]).tanh() * (1 + rank[:, None]))
        return y


@pytest.mark.parametrize(
    ("table", "searches"),
    [
        (lambda x: nn.functional.one_hot(x, RELATIONS).permute(2, 1, 0), 0),
        (lambda x: (x.T[None] - torch.arange(RELATIONS)[:, None, None]).abs() < 1, RELATIONS),
    ],
    ids=["one-hot", "another table"],
)
def test_an_expert_runs_only_on_the_rows_that_a_table_gives_it(table, searches):
    torch.manual_seed(0)
    batches = [
        (torch.randn(NODES, WIDTH, requires_grad=True), torch.randint(kinds, (NODES, 2)))
        for kinds in (RELATIONS, 2)
    ]
    assert_like_eager(Experts(table), *batches)
    predict = opweld.inference_model(Experts(table))
    predict(*batches[0])
    graph = moved(predict.graph("optimized"))
    assert not products_on_nodes(graph) and graph.op_names().count("nonzero") == searches
