"""Times one training step in each tier, beside plain PyTorch, and the guard of a whole step."""

import itertools
import statistics
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import opweld


class Network(nn.Module):
    """`tier` says how it is made to leave the first tier, if it is."""

    def __init__(self, tier: str) -> None:
        super().__init__()
        blocks = [(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()) for _ in range(3)]
        self.body, self.head = nn.Sequential(*itertools.chain(*blocks)), nn.Linear(128, 10)
        self.reads_clock = tier == "pieces"
        if tier == "eager":
            self.head.register_full_backward_hook(lambda *_: None)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden = self.body(x)
        if self.reads_clock:
            time.process_time()
        return F.cross_entropy(self.head(hidden), labels)


def make_step(tier: str):
    model = Network(tier)
    optimizer = torch.optim.AdamW(model.parameters())
    if tier != "PyTorch":
        return opweld.training_model(model, optimizer)

    def step(*batch):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()

    return step


def milliseconds(call, count: int = 50) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count * 1e3


def main() -> None:
    warnings.simplefilter("ignore")
    batch = torch.randn(256, 128), torch.randint(10, (256,))
    steps = {tier: make_step(tier) for tier in ("whole", "pieces", "eager", "PyTorch")}
    calls = {tier: lambda step=step: step(*batch) for tier, step in steps.items()}
    whole = steps["whole"]
    calls["the guard alone"] = lambda: whole._last.version.fetch(whole._function, batch, {})
    for call in calls.values():
        milliseconds(call, 3)
    rounds = [{name: milliseconds(call) for name, call in calls.items()} for _ in range(9)]
    for name in calls:
        print(f"{name:16} {statistics.median(x[name] for x in rounds):.3f} ms")


if __name__ == "__main__":
    main()
