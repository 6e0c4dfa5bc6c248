"""Trains one network on scikit-learn's handwritten digits, in plain PyTorch and with opweld."""

import copy
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from opweld.options import Options
from opweld.pytorch.steps.training import training_model

BATCH = 32
Step = Callable[[Tensor, Tensor], object]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(64, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU())
        self.second = nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU())
        self.head = nn.Linear(128, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.first(pixels)
        x = self.second(x)
        return self.head(x)


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def _eager_step(model: nn.Module) -> Step:
    optimizer = _optimizer(model)

    def step(pixels: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(pixels), labels).backward()
        optimizer.step()

    return step


def _train(name: str, step: Step, pixels: Tensor, labels: Tensor, epochs: int) -> list[float]:
    """The seconds that each step took. Every run sees the same batches."""
    generator, seconds = torch.Generator().manual_seed(0), []
    for _ in track(range(epochs), f"{name:8}"):
        order = torch.randperm(len(labels), generator=generator)
        for rows in order[: len(order) // BATCH * BATCH].view(-1, BATCH):
            batch = pixels[rows], labels[rows]
            start = time.perf_counter()
            step(*batch)
            seconds.append(time.perf_counter() - start)
    return seconds


def run_demo(epochs: int) -> None:
    images, digits = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, digits, random_state=0, stratify=digits)
    pixels, held_out_pixels, labels, held_out_labels = map(torch.from_numpy, parts)
    torch.manual_seed(0)
    plain = Classifier()
    fused = copy.deepcopy(plain)
    compiled = training_model(
        fused, _optimizer(fused), loss_fn=F.cross_entropy, options=Options(strict=True)
    )

    table = Table("", "Held-out accuracy", "First step", "Other steps", "Each step")
    table.title = f"{len(labels)} digits, {epochs} epochs, batches of {BATCH}"
    table.caption = "opweld compiles in its first step."
    runs: list[tuple[str, nn.Module, Step]] = [
        ("PyTorch", plain, _eager_step(plain)),
        ("opweld", fused, compiled),
    ]
    for name, model, step in runs:
        first, *others = _train(name, step, pixels, labels, epochs)
        correct = model.eval()(held_out_pixels).argmax(1) == held_out_labels
        times = (
            f"{first:.2f} s",
            f"{sum(others):.2f} s",
            f"{1e6 * sum(others) / len(others):.0f} µs",
        )
        table.add_row(name, f"{correct.float().mean():.1%}", *times)
    Console().print(compiled.report(), table)
