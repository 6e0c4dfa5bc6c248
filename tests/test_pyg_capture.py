"""PyTorch Geometric code as people write it."""

import pytest
import torch
import torch.nn.functional as F
from eager import STRICT, assert_same, assert_trains_like_eager
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, SAGEConv, global_mean_pool, to_hetero
from torch_geometric.utils import to_torch_csr_tensor

import opweld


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
