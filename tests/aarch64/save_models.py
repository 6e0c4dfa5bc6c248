"""Writes three archives into a folder, with their inputs and eager's results. It runs on the host."""

import sys
from pathlib import Path

import numpy as np
import torch

import opweld

sys.path.append(str(Path(__file__).parents[1] / "support"))
import small_workloads

STEPS = 3


def save(name, folder):
    torch.manual_seed(0)
    model, inputs, make_optimizer = getattr(small_workloads, name)()
    optimizer, options = make_optimizer(model.parameters()), opweld.Options(strict=True)
    step = opweld.training_model(model, optimizer, options=options)
    step(*inputs)
    step.save(folder / f"{name}.opweld")
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := model(*inputs)).backward()
        optimizer.step()
        losses.append(loss.item())
    np.savez(folder / f"{name}.inputs.npz", *(x.numpy() for x in inputs))
    np.savez(folder / f"{name}.state.npz", **{k: x.numpy() for k, x in model.state_dict().items()})
    np.save(folder / f"{name}.losses.npy", np.float32(losses))


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in ("gcn_train", "resnet_train", "transformer_train"):
        save(name, folder)
