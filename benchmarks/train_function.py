"""Times a workload's step as a compiled `train` function, beside `training_model`."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from workloads import WORKLOADS

import opweld

STRICT = opweld.Options(strict=True)


def make_step(name: str, as_function: bool) -> Callable[[], object]:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    model = workload.model
    optimizer = workload.make_optimizer(model.parameters())

    def train(*inputs: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = model(*inputs)
        loss.backward()
        optimizer.step()
        return float(loss)

    if as_function:
        step = opweld.compile(train, options=STRICT)
    else:
        step = opweld.training_model(model, optimizer, options=STRICT)
    return lambda: step(*workload.inputs)


def milliseconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    for name in sys.argv[1:] or ["gcn_train", "recommender_train", "mlp_train"]:
        steps = [make_step(name, as_function) for as_function in (False, True)]
        rounds = [list(map(milliseconds, steps)) for _ in range(103)][3:]
        model, function = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name:20} training_model {model:.2f} ms, function {function:.2f} ms, {function / model:.2f}x"
        )


if __name__ == "__main__":
    main()
