"""Gives time and memory at ten times the edges, for messages that need a matmul.

The graph network keeps its nodes, and the crystal grows. Our memory is the report's scratch bytes.
Eager's is what one step adds to its process's peak, and reaches 5 GB.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import field_workloads
import race
import torch
from turns import Made, compare
from workloads import Workload, random_edges


def workload(name: str, is_large: bool) -> Workload:
    torch.manual_seed(0)
    made = race.WORKLOADS[name]()
    made.model.train(made.make_optimizer is not None)
    if is_large and name == "edge_mlp_train":
        x, edges, labels = made.inputs
        made.inputs = x, random_edges(len(x), 10 * edges.shape[1]), labels
    elif is_large:
        made.inputs = field_workloads.crystal(15)
    return made


def ours(name: str, is_large: bool) -> Made:
    made = workload(name, is_large)
    return race.opweld(made), made.inputs


def megabytes(name: str) -> tuple[float, float]:
    """Eager's, then ours."""
    made = workload(name, True)
    step, before = race.eager(made), race.peak_megabytes("cpu")
    step(*made.inputs)
    theirs, step = race.peak_megabytes("cpu") - before, race.opweld(made)
    step(*made.inputs)
    return theirs, step.report().scratch_bytes / 2**20


def main() -> None:
    for name in ("edge_mlp_train", "nequip_forces_infer"):
        (small, *_), (large, *_) = compare(*(partial(ours, name, x) for x in (False, True)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            theirs, own = pool.submit(megabytes, name).result()
        print(
            f"{name}: {small:.0f} ms, then {large:.0f} ms ({large / small:.1f}x). "
            f"Temporaries: {own:.0f} MB, eager {theirs:.0f} MB ({own / theirs:.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
