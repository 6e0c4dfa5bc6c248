"""Graph networks beyond the yardstick: a graph that stays the same, and ten times the edges.

    python graphs.py

Each step runs in a process of its own, and the steps that are compared take turns. A time is the
median of five rounds' medians. Memory is what the first steps add to the process's peak.
"""

import os
from functools import partial

import race
import torch
import torch.nn.functional as F
from torch_geometric.nn import models
from torch_geometric.utils import to_torch_csr_tensor
from turns import Made, compare
from workloads import Scored, Workload, adamw, random_edges

import opweld

NODES, EDGES = 20_000, 300_000
NETWORKS = {"GCN": {}, "GraphSAGE": {}, "GAT": {"heads": 4}}


def network(name: str, nodes: int = NODES, edges: int = EDGES, **options: object) -> Workload:
    torch.manual_seed(0)
    layers = getattr(models, name)(64, 64, 3, 16, **NETWORKS[name], **options)
    inputs = torch.randn(nodes, 64), random_edges(nodes, edges), torch.randint(16, (nodes,))
    return Workload(Scored(layers, F.cross_entropy), inputs, adamw)


def scaled(name: str, nodes: int, edges: int) -> Made:
    workload = network(name, nodes, edges)
    return race.opweld(workload), workload.inputs


def cached_csr() -> Made:
    """PyG's quickest way with a fixed graph. Repeated edges become weights, so nothing is lost."""
    workload = network("GCN", cached=True)
    x, edges, labels = workload.inputs
    edges = edges[:, edges[0] != edges[1]]
    adjacency = to_torch_csr_tensor(edges.flip(0), torch.ones(edges.shape[1]), NODES)
    return race.eager(workload), (x, adjacency, labels)


def constant_edges() -> Made:
    workload = network("GCN")
    opweld.declare_constant(workload.inputs[1])
    return race.opweld(workload), workload.inputs


def main() -> None:
    os.environ.update(race.ENVIRONMENT)
    (theirs, expected, _), (ours, loss, _) = compare(cached_csr, constant_edges)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    print(f"GCN on a constant graph: {ours:.1f} ms. PyG with CSR and cached=True: {theirs:.1f} ms.")
    print(f"Lead: {theirs / ours:.2f}x.\n")

    graphs = (NODES, EDGES), (NODES, 10 * EDGES), (10 * NODES, 10 * EDGES)
    print(f"| Network | {' | '.join(f'{n:,} nodes, {e:,} edges' for n, e in graphs)} |")
    print("|---" * 4 + "|")
    for name in NETWORKS:
        (time_of_first, _, memory), *larger = compare(*(partial(scaled, name, *x) for x in graphs))
        cells = " | ".join(
            f"{ms:.0f} ms ({ms / time_of_first:.1f}x), {megabytes:.0f} MB ({megabytes / memory:.1f}x)"
            for ms, _, megabytes in larger
        )
        print(f"| {name} | {time_of_first:.1f} ms, {memory:.0f} MB | {cells} |", flush=True)


if __name__ == "__main__":
    main()
