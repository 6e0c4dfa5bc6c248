"""Sets the results of race.py beside what the hardware allows, as a table and a chart.

    python race.py --json race.json
    python floors.py race.json chart.svg

A workload's floor is its fewest bytes over the measured bandwidth, or its FLOPs over the measured
peak, whichever is larger. The bytes are one read of each input and weight, one write of the result,
and for training one write of each weight and a read and write of its optimizer state; a table with
sparse gradients counts only the rows used. The FLOPs are those of products, convolutions and
attention in eager PyTorch. Exponentials, sorting and gathers are not counted, so the floor is low.
The field's workloads get none: opweld moves or skips many of eager's products there.
"""

import argparse
import json
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from field_workloads import FIELD_GROUPS
from race import GROUPS, Row, lead
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import Workload

import opweld

PEERS = {
    "eager": "eager",
    "inductor": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}


def best_seconds(function: Callable[..., object], *inputs: torch.Tensor) -> float:
    """The better of eager PyTorch and opweld."""
    engines = function, opweld.inference_model(function)
    return min(min(timeit.repeat(lambda f=f: f(*inputs), number=1, repeat=20)) for f in engines)


def machine_limits() -> tuple[float, float]:
    """Bytes and FLOPs for each second."""
    stream, tall, square = torch.ones(2**26), torch.ones(16384, 256), torch.ones(256, 256)
    bandwidth = stream.nbytes / best_seconds(torch.sum, stream)
    products = best_seconds(lambda x, w: (x @ w @ w @ w @ w).sum(1), tall, square)
    return bandwidth, 4 * 2 * 16384 * 256 * 256 / products


def least_work(workload: Workload) -> tuple[float, int]:
    """Bytes and FLOPs for one step."""
    model, trains = workload.model.train(bool(workload.make_optimizer)), workload.make_optimizer
    looked_up = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        result = model(*workload.inputs)
        if trains:
            result.backward()
    moved = result.nbytes + sum(x.nbytes for x in workload.inputs)
    if not trains:
        weights = (w for w in model.parameters() if w not in looked_up)
        return moved + sum(w.nbytes for w in weights), counter.get_total_flops()
    optimizer = trains(model.parameters())
    optimizer.step()
    for weight in model.parameters():
        used = weight.grad.coalesce().values() if weight.grad.is_sparse else weight
        states = sum(torch.is_tensor(x) and x.ndim > 0 for x in optimizer.state[weight].values())
        moved += 2 * used.nbytes * (1 + states)
    return moved, counter.get_total_flops()


def cell(row: Row, key: str, digits: int) -> str:
    return f"{row[key]:.{digits}f}" if "step_ms" in row else "fails" if row else ""


def print_tables(table: dict[str, dict[str, Row]]) -> None:
    bandwidth, peak = machine_limits()
    print(f"Measured: {bandwidth / 1e9:.0f} GB/s and {peak / 1e9:.0f} GFLOP/s.\n")
    print(f"| Workload | opweld | {' | '.join(PEERS.values())} | Lead | Floor | Share of floor |")
    print("|---" * 9 + "|")
    for group, members in GROUPS.items():
        raced = [make for make in members if make.__name__ in table]
        for make in raced:
            rows, floor = table[make.__name__], " |"
            if group not in FIELD_GROUPS:
                moved, flops = least_work(make())
                least = 1e3 * max(moved / bandwidth, flops / peak)
                floor = f"{least:.3g} | {least / rows['opweld']['step_ms']:.0%}"
            times = " | ".join(cell(rows.get(x, {}), "step_ms", 2) for x in ("opweld", *PEERS))
            print(f"| `{make.__name__}` | {times} | {lead(rows):.2f}x | {floor} |")
        if raced:
            mean = statistics.geometric_mean(lead(table[make.__name__]) for make in raced)
            print(f"| **{group}**, geometric mean | | | | | | **{mean:.2f}x** | | |")

    print("\n| Workload | opweld, s | torch.compile, s | opweld, MB | eager, MB |")
    print("|---" * 5 + "|")
    for name, rows in table.items():
        seconds = (cell(rows.get(x, {}), "warm_up_s", 1) for x in ("opweld", "inductor"))
        memory = (cell(rows[x], "peak_mb", 0) for x in ("opweld", "eager"))
        print(f"| `{name}` | {' | '.join([*seconds, *memory])} |")


def draw_chart(table: dict[str, dict[str, Row]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 7), layout="constrained")
    for group, members in GROUPS.items():
        names = [make.__name__ for make in members if make.__name__ in table]
        bars = axes.barh(names, [lead(table[name]) - 1 for name in names], left=1, label=group)
        axes.bar_label(bars, [f" {lead(table[name]):.1f}x" for name in names])
    axes.set(xscale="log", xlim=(0.9, 100), xlabel="Lead over the fastest peer")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="written by race.py --json")
    parser.add_argument("chart", type=Path, help="an .svg file to write")
    args = parser.parse_args()
    table = json.loads(args.results.read_text())
    print_tables(table)
    draw_chart(table, args.chart)


if __name__ == "__main__":
    main()
