"""Trains a stock PyTorch Geometric model in opweld and in eager PyTorch, from the same weights.

The graph joins each of scikit-learn's 1797 handwritten digits to its nearest neighbours.
One node in ten has a label.
"""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn.models import GCN
from torch_geometric.utils import from_scipy_sparse_matrix, to_undirected

import opweld

EPOCHS = 60


def digits_graph():
    pixels, labels = load_digits(return_X_y=True)
    edges, _ = from_scipy_sparse_matrix(kneighbors_graph(pixels, n_neighbors=10))
    return Data(
        x=torch.tensor(pixels / 16, dtype=torch.float32),
        edge_index=to_undirected(edges),
        y=torch.tensor(labels),
        train_mask=torch.rand(len(labels)) < 0.1,
    )


class NodeClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = GCN(in_channels=64, hidden_channels=64, num_layers=2, out_channels=10)

    def forward(self, data):
        scores = self.network(data.x, data.edge_index)
        return F.cross_entropy(scores[data.train_mask], data.y[data.train_mask])

    def accuracy(self, data):
        correct = self.network(data.x, data.edge_index).argmax(1) == data.y
        return correct[~data.train_mask].float().mean().item()


def train_with_opweld(model, data):
    step = opweld.training_model(model, torch.optim.Adam(model.parameters(), lr=0.01))
    # The graph never changes, so its edges are normalised and sorted once.
    opweld.declare_constant(data.edge_index)
    for _ in range(EPOCHS):
        step(data)
    print(step.report())


def train_eagerly(model, data):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        model(data).backward()
        optimizer.step()


def main():
    torch.manual_seed(0)
    data, compiled = digits_graph(), NodeClassifier()
    eager = copy.deepcopy(compiled)
    train_with_opweld(compiled, data)
    train_eagerly(eager, data)
    ours, theirs = compiled.accuracy(data), eager.accuracy(data)
    print(f"accuracy on the unlabelled nodes: opweld {ours:.1%}, eager {theirs:.1%}")
    assert abs(ours - theirs) < 0.01


if __name__ == "__main__":
    main()
