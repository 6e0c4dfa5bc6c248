"""Predicts the Wiener index of alkanes with a graph network. It needs torch-geometric.

The index is the sum of the distances between all pairs of carbon atoms.
"""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_add_pool

import opweld


def alkane(atoms: int) -> Data:
    """Each carbon bonds to an earlier one that has fewer than four bonds."""
    distances, degrees, bonds = torch.zeros(atoms, atoms), torch.zeros(atoms, dtype=torch.long), []
    for atom in range(1, atoms):
        other = int(torch.multinomial((degrees[:atom] < 4).float(), 1))
        distances[atom, :atom] = distances[:atom, atom] = distances[other, :atom] + 1
        degrees[[atom, other]] += 1
        bonds += [(atom, other), (other, atom)]
    edges, index = torch.tensor(bonds).T, distances.sum() / 2
    return Data(degrees, edges, y=index.log()[None], formula=f"C{atoms}H{2 * atoms + 2}")


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 64), nn.Linear(64, 1)
        self.layers = GIN(64, 64, num_layers=4, norm="batch_norm")

    def forward(self, batch: Data) -> torch.Tensor:
        atoms = self.layers(self.embed(batch.x), batch.edge_index)
        return self.head(global_add_pool(atoms, batch.batch) / 20).squeeze(1)


def fit(compiled: bool, epochs: int = 8) -> tuple[float, float]:
    """The last epoch's mean error, and its seconds."""
    torch.manual_seed(0)
    molecules = [alkane(int(torch.randint(8, 32, ()))) for _ in range(1024)]
    batches = list(DataLoader(molecules, batch_size=32, shuffle=True))
    model = Network()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train(batch: Data) -> float:
        optimizer.zero_grad()
        loss = F.l1_loss(model(batch), batch.y)
        loss.backward()
        optimizer.step()
        return loss.item()

    if compiled:
        train = opweld.compile(train)  # the one line

    for _ in range(epochs):
        start = time.perf_counter()
        error = sum(map(train, batches)) / len(batches)
    return error, time.perf_counter() - start


if __name__ == "__main__":
    for name in ("PyTorch", "opweld"):
        error, seconds = fit(name == "opweld")
        print(f"{name:8} error {error:.3f}, {seconds * 1e3:.0f} ms an epoch")
