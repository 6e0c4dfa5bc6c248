"""Times stock MACE beside eager PyTorch. It needs mace-torch, which pins an e3nn of its own.

The model has 128x0e+128x1o, correlation 3 and harmonics up to l = 3. The box has 512 atoms of two
elements, each with about 35 neighbours.
"""

import os

# e3nn 0.4 keeps its tables in a pickle.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

import copy
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from e3nn import o3
from mace import data, modules, tools

import opweld

ELEMENTS, CUTOFF, SIDE, SPACING = [1, 8], 5.0, 8, 2.3
STRICT = opweld.Options(strict=True)


def box() -> dict[str, torch.Tensor]:
    rng = np.random.default_rng(0)
    grid = np.indices((SIDE,) * 3).reshape(3, -1).T * SPACING
    atoms = data.Configuration(
        atomic_numbers=rng.choice(ELEMENTS, len(grid)),
        positions=grid + rng.normal(0, 0.1, grid.shape),
        cell=np.eye(3) * SIDE * SPACING,
        pbc=(True,) * 3,
        properties={"forces": rng.normal(size=grid.shape), "energy": 0.0},
        property_weights={},
    )
    graph = data.AtomicData.from_config(atoms, tools.AtomicNumberTable(ELEMENTS), CUTOFF)
    return tools.torch_geometric.Batch.from_data_list([graph]).to_dict()


def network() -> torch.nn.Module:
    return modules.MACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=len(ELEMENTS),
        hidden_irreps=o3.Irreps("128x0e+128x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        gate=F.silu,
        atomic_energies=np.zeros(len(ELEMENTS)),
        avg_num_neighbors=35.0,
        atomic_numbers=ELEMENTS,
        correlation=3,
    )


def training(model: torch.nn.Module) -> Callable[[dict[str, torch.Tensor]], torch.Tensor]:
    optimizer = torch.optim.Adam(model.parameters())

    def train(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch, training=True)["forces"], batch["forces"])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


def compare(name: str, *steps: Callable[[], torch.Tensor]) -> None:
    """Eager's step, then ours. They take turns."""

    def seconds(step: Callable[[], torch.Tensor]) -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    expected, result = (step().detach() for step in steps)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4 * expected.abs().max())
    rounds = [list(map(seconds, steps)) for _ in range(3)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: eager {theirs:.2f} s, opweld {ours:.2f} s, lead {theirs / ours:.1f}x", flush=True
    )


def main() -> None:
    torch.manual_seed(0)
    model, atoms = network(), box()

    def batch() -> dict[str, torch.Tensor]:
        return {name: x.detach() for name, x in atoms.items()}

    fast = opweld.inference_model(model, options=STRICT)
    compare("forces", lambda: model(batch())["forces"], lambda: fast(batch())["forces"])
    for kernel in sorted(fast.profile(batch()).kernels, key=lambda x: -x.seconds)[:3]:
        print(f"  {kernel.name}: {kernel.seconds * 1e3:.0f} ms, {kernel.peak_share:.0%} of peak")
    plain, compiled = (
        training(copy.deepcopy(model)),
        opweld.compile(training(model), options=STRICT),
    )
    compare("training", lambda: plain(batch()), lambda: compiled(batch()))


if __name__ == "__main__":
    main()
