"""Sets the cost model's time for each kernel beside the measured one.

    python predictions.py               every workload
    python predictions.py gcn_train     workloads by name

Only kernels that take over 0.1 ms count. A prediction is close if it is within a factor of two.
"""

import statistics
import sys

import race
import torch


def ratios(name: str) -> list[float]:
    """Predicted over measured time."""
    torch.manual_seed(0)
    workload = race.WORKLOADS[name]()
    workload.model.train(workload.make_optimizer is not None)
    kernels = race.opweld(workload).profile(*workload.inputs).kernels
    return [x.predicted_seconds / x.seconds for x in kernels if x.seconds > 1e-4]


def describe(name: str, found: list[float]) -> None:
    close, median = sum(0.5 <= x <= 2 for x in found), statistics.median(found)
    print(f"{name:24} {close:3} of {len(found):3} close, median {median:.2f}", flush=True)


def main() -> None:
    everything: list[float] = []
    for name in sys.argv[1:] or race.WORKLOADS:
        if found := ratios(name):
            describe(name, found)
        everything += found
    describe("all", everything)


if __name__ == "__main__":
    main()
