"""A hand-written message function with edge features fuses like a stock layer.

Eager PyTorch stores several [edges, width] tensors for this layer and its gradient.
The compiled step stores none: each message is computed inside the loop that sums it.
"""

import torch
import torch.nn.functional as F
from torch import nn

import opweld

NODES, EDGES, WIDTH = 2_000, 200_000, 64


class DistanceGatedLayer(nn.Module):
    """Each feature of a neighbour's message fades with the edge's length, at its own rate."""

    def __init__(self):
        super().__init__()
        self.message = nn.Linear(WIDTH, WIDTH)
        self.decay = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, edges, length, wanted):
        source, target = edges
        messages = self.message(x[source]) * torch.exp(-length[:, None] * self.decay)
        return F.mse_loss(torch.zeros_like(x).index_add(0, target, messages), wanted)


def main():
    torch.manual_seed(0)
    layer = DistanceGatedLayer()
    x, wanted = torch.randn(2, NODES, WIDTH)
    batch = x, torch.randint(NODES, (2, EDGES)), torch.rand(EDGES), wanted

    step = opweld.training_model(layer, torch.optim.Adam(layer.parameters(), lr=0.01))
    for number in range(3):
        with torch.no_grad():
            expected = layer(*batch)
        loss = step(*batch)
        print(f"step {number}: loss {loss:.4f}, in eager PyTorch {expected:.4f}")
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)

    report, one_message_tensor = step.report(), EDGES * WIDTH * x.element_size()
    print(report)
    print(f"all scratch memory: {report.scratch_bytes / 1e6:.1f} MB")
    print(f"one [edges, width] tensor: {one_message_tensor / 1e6:.1f} MB")
    assert report.scratch_bytes < one_message_tensor / 2


if __name__ == "__main__":
    main()
