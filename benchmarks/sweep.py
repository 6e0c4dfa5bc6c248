"""Times opweld beside eager PyTorch over many shapes, to show that a lead is not tied to one.

    python sweep.py                   fixed sizes, all threads
    python sweep.py --symbolic        the version that is compiled once a size has changed
    python sweep.py --threads 1
    python sweep.py --avx2            both held to AVX2
    python sweep.py layer_norm mlp    some families only
    python sweep.py --seed 7          instead of the grid, layers drawn from real models

Both run in one process and take turns. A time is the median of seven rounds' medians. The exit
code is 1 if a result is wrong or a point is slower than eager.
"""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from race import ENVIRONMENT, Step, eager, opweld
from real_layers import drawn_points
from torch import Tensor, nn
from workloads import Calls, ResidualNorms, Scored, Workload, adamw, random_edges, sgd

AVX2 = {
    "OPWELD_VECTOR_BITS": "256",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
WIDTHS, BATCHES, DEGREES = (7, 100, 768, 5000), (1, 64, 4096, 100_000), (2, 20, 500)
MOST_ELEMENTS, MOST_PRODUCTS, ROUND_SECONDS = 21_000_000, 3_000_000_000, 0.05


def layer_norm(width: int, rows: int) -> Workload:
    inputs = torch.randn(rows, width), torch.randn(rows, width)
    return Workload(Scored(ResidualNorms(width), F.mse_loss), inputs, sgd)


def batch_norm(width: int, rows: int) -> Workload:
    network = nn.Sequential(nn.BatchNorm1d(width), nn.Tanh())
    inputs = torch.randn(max(rows, 2), width), torch.randn(max(rows, 2), width)
    return Workload(Scored(network, F.mse_loss), inputs, sgd)


def softmax(width: int, rows: int) -> Workload:
    return Workload(Calls(lambda x: (x * 0.5).softmax(-1)), (torch.randn(rows, width),))


def mlp(width: int, rows: int) -> Workload:
    network = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    inputs = torch.randn(rows, width), torch.randint(10, (rows,))
    return Workload(Scored(network, F.cross_entropy), inputs, adamw)


def linear(width: int, rows: int) -> Workload:
    return Workload(nn.Sequential(nn.Linear(width, width), nn.GELU()), (torch.randn(rows, width),))


def messages(width: int, degree: int, edges: int) -> Workload:
    def aggregate(x: Tensor, edges: Tensor, weight: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * weight[:, None])

    nodes = edges // degree
    inputs = torch.randn(nodes, width), random_edges(nodes, edges), torch.rand(edges)
    return Workload(Calls(aggregate), inputs)


def points() -> Iterator[tuple[str, Callable[[int], Workload], int]]:
    """Each point's name, its workload as a function of the size that varies, and that size."""
    for family in (layer_norm, batch_norm, softmax, mlp, linear):
        for width in WIDTHS:
            for rows in BATCHES:
                products = rows * width * width * (family in (mlp, linear))
                if rows * width <= MOST_ELEMENTS and products <= MOST_PRODUCTS:
                    yield (
                        f"{family.__name__} width {width} batch {rows}",
                        partial(family, width),
                        rows,
                    )
    for width in WIDTHS:
        for degree in DEGREES:
            edges = min(200_000, MOST_ELEMENTS // width)
            yield f"messages width {width} degree {degree}", partial(messages, width, degree), edges


def round_time(step: Step, inputs: tuple[Tensor, ...]) -> float:
    times: list[float] = []
    while sum(times) < ROUND_SECONDS or len(times) < 3:
        start = time.perf_counter()
        step(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(make: Callable[[int], Workload], size: int, symbolic: bool) -> tuple[float, float]:
    """Eager's step time, then ours."""
    torch.manual_seed(0)
    workload = make(size)
    workload.model.train(workload.make_optimizer is not None)
    steps = eager(copy.deepcopy(workload)), opweld(workload)
    for inputs in [make(size + min(1000, 2 * size + 1)).inputs] * symbolic + [workload.inputs]:
        expected, result = (step(*inputs) for step in steps)
        torch.testing.assert_close(result, expected, rtol=2e-3, atol=2e-3)
    rounds = [[round_time(step, workload.inputs) for step in steps] for _ in range(7)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    return theirs, ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*")
    parser.add_argument("--symbolic", action="store_true")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--draws", type=int, default=8, help="points of each family, with --seed")
    args = parser.parse_args()
    # The allocator and PyTorch read these when the process starts.
    wanted = {**os.environ, **ENVIRONMENT, **(AVX2 if args.avx2 else {})}
    if wanted != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.argv], wanted)
    torch.set_num_threads(args.threads)

    leads = {}
    for name, make, size in points() if args.seed is None else drawn_points(args.seed, args.draws):
        if not args.families or name.split()[0] in args.families:
            theirs, ours = measure(make, size, args.symbolic)
            leads[name] = theirs / ours
            print(
                f"{name:68} {theirs * 1e3:9.3f} ms {ours * 1e3:9.3f} ms {leads[name]:6.2f}x",
                flush=True,
            )
    lowest = min(leads, key=leads.__getitem__)
    mean = statistics.geometric_mean(leads.values())
    print(
        f"{len(leads)} points: lead {mean:.2f}x (geometric mean), lowest {leads[lowest]:.2f}x ({lowest})"
    )
    return int(leads[lowest] < 1)


if __name__ == "__main__":
    sys.exit(main())
