"""Moves a cluster of atoms under the forces of an equivariant network. It needs e3nn.

The network is untrained. Its forces are still the gradient of an energy, so the sum of that and the
kinetic energy stays as it was. Given a path, this saves the network for molecular_dynamics.c.
"""

import sys
import time

import torch
from e3nn import o3
from torch import Tensor, nn

import opweld

CUTOFF, TIME_STEP = 1.8, 0.02


class Potential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        directions, features = o3.Irreps.spherical_harmonics(2), o3.Irreps("8x0e + 8x1o + 8x2e")
        self.harmonics = o3.SphericalHarmonics(directions, True, "component")
        self.first = o3.FullyConnectedTensorProduct("8x0e", directions, features)
        self.second = o3.FullyConnectedTensorProduct(features, directions, "8x0e")
        self.readout = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, positions: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        vectors = positions[pairs[1]] - positions[pairs[0]]
        lengths = vectors.norm(dim=1, keepdim=True)
        envelope = 0.5 + 0.5 * torch.cos(lengths * torch.pi / CUTOFF)
        directions = self.harmonics(vectors) * envelope

        def to_atoms(messages: Tensor) -> Tensor:
            return messages.new_zeros(len(positions), messages.shape[1]).index_add(
                0, pairs[0], messages
            )

        radial = torch.sin(lengths * torch.arange(1, 9))
        features = to_atoms(self.first(radial, directions))
        energy = self.readout(to_atoms(self.second(features[pairs[1]], directions))).sum()
        return energy.detach(), -torch.autograd.grad(energy, positions)[0]


def neighbours(positions: Tensor) -> Tensor:
    is_near = torch.cdist(positions, positions) < CUTOFF
    return is_near.fill_diagonal_(False).nonzero().T.contiguous()


def cluster() -> tuple[Potential, Tensor]:
    torch.manual_seed(0)
    potential, axis = Potential(), torch.arange(6.0)
    return potential, torch.cartesian_prod(axis, axis, axis) + 0.1 * torch.randn(216, 3)


def save(path: str) -> None:
    potential, positions = cluster()
    compiled = opweld.inference_model(potential)
    # A second number of pairs makes that size symbolic.
    for scale in (1.0, 1.05):
        compiled(positions * scale, neighbours(positions * scale))
    compiled.save(path)


def simulate(compiled: bool, steps: int = 100) -> tuple[float, float]:
    """How far the total energy has drifted, and the seconds of a step in the second half."""
    potential, positions = cluster()

    if compiled:
        potential = opweld.inference_model(potential)  # the one line

    velocities = torch.zeros_like(positions)
    first, forces = potential(positions, neighbours(positions))
    for step in range(steps):
        if step == steps // 2:
            start = time.perf_counter()
        velocities += forces * TIME_STEP / 2
        positions += velocities * TIME_STEP
        energy, forces = potential(positions, neighbours(positions))
        velocities += forces * TIME_STEP / 2
    drift = energy + velocities.square().sum() / 2 - first
    return drift.item(), (time.perf_counter() - start) / (steps - steps // 2)


if __name__ == "__main__" and sys.argv[1:]:
    save(sys.argv[1])
elif __name__ == "__main__":
    for name in ("PyTorch", "opweld"):
        drift, seconds = simulate(name == "opweld")
        print(f"{name:8} drift {drift:.4f}, {seconds * 1e3:.1f} ms a step")
