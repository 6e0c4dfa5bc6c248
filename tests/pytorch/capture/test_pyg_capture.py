"""PyTorch Geometric code as people write it."""

import geometric  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
import torch_geometric
from eager import STRICT, assert_like_eager, assert_same, assert_trains_like_eager
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import (
    GATv2Conv,
    GCNConv,
    GINEConv,
    GPSConv,
    RGCNConv,
    SAGEConv,
    TopKPooling,
    global_mean_pool,
    to_hetero,
)
from torch_geometric.utils import to_torch_csr_tensor

import opweld
from opweld.backends.cpu.host import host_target
from opweld.ops.primitives.reductions import Reduce
from opweld.schedule.cost import GraphCosts
from opweld.transforms.pipeline import prepare_loops


def graph(nodes):
    edges, labels = torch.randint(nodes, (2, 3 * nodes)), torch.randint(3, (nodes,))
    return Data(torch.randn(nodes, 4), edges, y=labels, mask=torch.arange(nodes) % 3 > 0)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer


class Masked(Net):
    def forward(self, data):
        return F.cross_entropy(self.layer(data.x, data.edge_index)[data.mask], data.y[data.mask])


class Pooled(Net):
    def forward(self, data):
        pooled = global_mean_pool(self.layer(data.x, data.edge_index), data.batch)
        return F.cross_entropy(pooled, data.y[data.ptr[:-1]])


def test_a_cached_layer_with_a_masked_loss():
    assert_trains_like_eager(Masked(GCNConv(4, 3, cached=True)), sgd, [(graph(11),)] * 3)


def test_batches_of_changing_size_compile_twice():
    counts = (5, 7, 4), (6, 9, 8), (4, 7), (5, 5, 6, 8)
    batches = [(Batch.from_data_list([graph(n) for n in nodes]),) for nodes in counts]
    step = assert_trains_like_eager(Pooled(SAGEConv(4, 3)), sgd, batches)
    assert step.report().compilations == 2


def test_lazy_layers_on_a_heterogeneous_graph():
    class Sage(Net):
        def forward(self, x, edge_index):
            return self.layer(x, edge_index)

    class Typed(Net):
        def forward(self, data):
            return self.layer(data.x_dict, data.edge_index_dict)

    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(5, 4), torch.randn(6, 2)
    data["user", "buys", "item"].edge_index = edges = torch.randint(5, (2, 9))
    data["item", "sold", "user"].edge_index = edges.flip(0)
    model = Typed(to_hetero(Sage(SAGEConv((-1, -1), 3)), data.metadata()))
    assert_same(opweld.inference_model(model, options=STRICT)(data), model(data))


@pytest.mark.parametrize("make", [lambda: SAGEConv(4, 3), lambda: GCNConv(4, 3, cached=True)])
def test_a_sparse_adjacency(make):
    class Sparse(Net):
        def forward(self, x, adjacency):
            return self.layer(x, adjacency).square().mean()

    data = graph(11)
    adjacency = to_torch_csr_tensor(data.edge_index, size=(11, 11))
    assert_trains_like_eager(Sparse(make()), sgd, [(data.x, adjacency)] * 3)


def test_a_relational_layer_chooses_no_kernel_by_its_edges():
    edges, kinds = graph(9).edge_index, torch.randint(3, (27,))
    assert_like_eager(RGCNConv(4, 3, 3), (torch.randn(9, 4), edges, kinds))
    assert torch_geometric.backend.use_segment_matmul is None


def test_attention_over_graphs_whose_largest_size_depends_on_data():
    batches = [Batch.from_data_list([graph(n) for n in nodes]) for nodes in ((5, 3), (1, 7))]
    calls = ((x.x, x.edge_index[:, :20], x.batch) for x in batches)
    assert_like_eager(GPSConv(4, None, heads=2), *calls)


def test_a_sum_over_all_edges_joins_the_loop_of_their_destination():
    data = Data(torch.randn(200, 4), torch.randint(200, (2, 3000)), y=torch.randint(3, (200,)))
    data.mask = data.y > 0
    step = assert_trains_like_eager(Masked(GATv2Conv(4, 8, heads=2)), sgd, [(data,)] * 2)
    lowest = prepare_loops(step.graph("optimized"), GraphCosts(host_target().machine), None, False)
    sums = [node.inputs[0] for node in lowest.nodes if node.op == Reduce("sum", (0,))]
    assert (200, 2, 8) in [x.shape for x in sums]
    assert all(x.shape[0] == 200 for x in sums if x.shape[1:] == (2, 8))


def test_messages_with_projected_edge_features_are_not_stored():
    layer, edges, width = GINEConv(nn.Identity()), 40_000, 64
    layer.lin = nn.Linear(4, width)
    call = torch.randn(500, width), torch.randint(500, (2, edges)), torch.randn(edges, 4)
    predict = opweld.inference_model(layer, options=STRICT)
    assert_same(predict(*call), layer(*call).detach(), 1e-3)
    # The projection alone is kept, because it comes from a matmul.
    assert predict.report().scratch_bytes < 1.5 * edges * width * 4


def test_pooling_and_a_batch_norm_after_nodes_were_dropped():
    class Coarsened(Net):
        def forward(self, data):
            drop, norm = self.layer
            x, _, _, batch, *_ = drop(data.x, data.edge_index, batch=data.batch)
            return F.cross_entropy(norm(global_mean_pool(x, batch)), data.y[data.ptr[:-1]])

    counts = (5, 7, 4), (6, 9, 8, 3), (4, 7, 5)
    batches = [(Batch.from_data_list([graph(n) for n in nodes]),) for nodes in counts]
    model = Coarsened(nn.ModuleList([TopKPooling(4), nn.BatchNorm1d(4)]))
    assert assert_trains_like_eager(model, sgd, batches).report().compilations == 2


def test_a_selection_may_become_empty():
    def function(x, batch):
        return global_mean_pool(x[batch > 0], batch[batch > 0])

    batches = torch.arange(3), torch.zeros(3, dtype=torch.int64), torch.arange(3)
    assert_like_eager(function, *((torch.randn(3, 2), batch) for batch in batches))
