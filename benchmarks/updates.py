"""What the update costs: a sparse step against the table's size, and regularizers against none.

    python updates.py

The steps that are compared take turns, so that a change in the machine's speed reaches them all.
Each figure is the median over the turns.

With ids from the same range, only the table's size differs. With ids from the whole table, the
larger one also misses more often in the caches and the TLB. THP_MEM_ALLOC_ENABLE=1 has PyTorch put
tables on huge pages, which avoids most misses in the TLB.
"""

import argparse
import itertools
import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opweld
from opweld.pytorch import RowWiseAdagrad
from opweld.regularizers import L1Norm, MaxNorm

Step = Callable[[], object]
MakeOptimizer = Callable[..., torch.optim.Optimizer]
STRICT = opweld.Options(strict=True)
FEW, MANY = 1_000_000, 10_000_000
WIDTH, BAGS, BAG_SIZE = 16, 2048, 10
STEPS_IN_A_TURN = 5


class Bags(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(rows, WIDTH, mode="mean", sparse=True)

    def forward(self, ids: Tensor) -> Tensor:
        return (self.table(ids) - 1).square().mean()


def sparse_step(model: Bags, make_optimizer: MakeOptimizer, ids_below: int) -> Step:
    """Each call looks up other ids, drawn evenly, so few of its rows are in cache."""
    optimizer, chosen = make_optimizer(model.parameters(), lr=0.01), {"table.weight": MaxNorm(4.0)}
    step = opweld.training_model(model, optimizer, regularizers=chosen, options=STRICT)
    batches = itertools.cycle(torch.randint(ids_below, (200, BAGS, BAG_SIZE)))
    return lambda: step(next(batches))


def dense_step(make_optimizer: MakeOptimizer, regularizers: Mapping[str, Any] | None) -> Step:
    """An MLP with 1.06 million weights, at batch 256."""
    torch.manual_seed(0)
    layers = nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)
    model, x, labels = nn.Sequential(*layers), torch.randn(256, 512), torch.randint(10, (256,))
    optimizer = make_optimizer(model.parameters(), lr=1e-4)
    step = opweld.training_model(
        model, optimizer, loss_fn=F.cross_entropy, regularizers=regularizers, options=STRICT
    )
    return lambda: step(x, labels)


def print_row(name: str, first: Step, second: Step, turns: int) -> None:
    def turn() -> list[float]:
        return [timeit.timeit(x, number=STEPS_IN_A_TURN) / STEPS_IN_A_TURN for x in (first, second)]

    turn()  # compiles
    seconds = [turn() for _ in range(turns)]
    before, after = (1e3 * statistics.median(own) for own in zip(*seconds, strict=True))
    ratio = statistics.median(b / a for a, b in seconds)
    print(f"| {name} | {before:.2f} | {after:.2f} | {ratio - 1:+.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=40)
    turns = parser.parse_args().turns

    print(f"Threads: {torch.get_num_threads()}.\n")
    print(f"A sparse step with MaxNorm, on {BAGS} bags of {BAG_SIZE} rows of {WIDTH} numbers:\n")
    print(f"| Optimizer | Ids | {FEW:,} rows, ms | {MANY:,} rows, ms | Change |")
    print("|---" * 5 + "|")
    small, large = Bags(FEW), Bags(MANY)
    for kind in (torch.optim.SGD, torch.optim.Adagrad, RowWiseAdagrad):
        for ids, below in (("the same range", FEW), ("the whole table", MANY)):
            pair = sparse_step(small, kind, FEW), sparse_step(large, kind, below)
            print_row(f"{kind.__name__} | {ids}", *pair, turns)

    print("\nA step of an MLP with a million weights, at batch 256:\n")
    print("| Optimizer | Plain, ms | With L1Norm and MaxNorm, ms | Change |")
    print("|---" * 4 + "|")
    # The rows start at a length of about 0.58, so this bound binds.
    chosen = {"*.weight": [L1Norm(1e-5), MaxNorm(0.5)]}
    for kind in (torch.optim.SGD, torch.optim.AdamW):
        print_row(kind.__name__, dense_step(kind, None), dense_step(kind, chosen), turns)


if __name__ == "__main__":
    main()
