"""Sets opweld beside what an expert would use instead of plain PyTorch.

    python experts.py                 every peer that is installed
    python experts.py jax fbgemm      peers by name

"make_fx" traces the forces and hands that graph to torch.compile, as NequIP does. "jax" needs jax,
and "fbgemm" needs fbgemm-gpu-cpu. Each peer starts from our weights, and its third result must agree
with ours. Sizes stay fixed, which spares the peers any padding. graphs.py has PyG's cached CSR.
"""

import importlib.util
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import race
import torch
from field_workloads import CUTOFF
from torch.fx.experimental.proxy_tensor import make_fx
from turns import Made, compare
from workloads import Workload


def seeded(name: str) -> Workload:
    torch.manual_seed(0)
    workload = race.WORKLOADS[name]()
    workload.model.train(workload.make_optimizer is not None)
    return workload


def ours(name: str) -> Made:
    workload = seeded(name)
    return race.opweld(workload), workload.inputs


def traced(name: str) -> Made:
    workload = seeded(name)
    weights = dict(workload.model.named_parameters())
    call = partial(torch.func.functional_call, workload.model)
    module = make_fx(lambda weights, *inputs: call(weights, inputs))(weights, *workload.inputs)
    # Autograd's saved results are traced as detached, which would cut the second backward.
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    module.recompile()
    return race.pytorch_step(workload, partial(torch.compile(module), weights)), workload.inputs


def fused_bags(name: str) -> Made:
    """All tables are one op, whose backward also takes Adagrad's step."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as bags

    workload = seeded(name)
    network, (_, ids, _) = workload.model.network, workload.inputs
    where = bags.EmbeddingLocation.HOST, bags.ComputeDevice.CPU
    tables = bags.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.weight.shape, *where) for table in network.tables],
        optimizer=bags.OptimType.EXACT_ADAGRAD,
        learning_rate=0.01,
        eps=1e-10,
        pooling_mode=bags.PoolingMode.MEAN,
    )
    for own, table in zip(tables.split_embedding_weights(), network.tables, strict=True):
        own.copy_(table.weight.detach())
    del network.tables
    offsets = torch.arange(0, ids.numel() + 1, ids.shape[2])

    @torch.compile
    def loss_from(fields: torch.Tensor, dense: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        extra = network.buckets(torch.bucketize(dense, network.boundaries)).mean(1, keepdim=True)
        stacked = torch.cat([fields.unflatten(1, (len(ids), -1)), extra], 1)
        scores = network.top((stacked @ stacked.mT).flatten(1)).squeeze(1)
        return workload.model.loss(scores, labels)

    def model(dense: torch.Tensor, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return loss_from(tables(ids.flatten(), offsets), dense, labels)

    return race.pytorch_step(workload, model), workload.inputs


def _linear(weights: Any, path: str, x: Any) -> Any:
    return x @ weights[f"{path}.weight"].T + weights.get(f"{path}.bias", 0)


def _mlp(weights: Any, path: str, x: Any) -> Any:
    import jax

    return _linear(weights, f"{path}.2", jax.nn.silu(_linear(weights, f"{path}.0", x)))


def _schnet_loss(
    weights: Any, species: Any, positions: Any, pairs: Any, shifts: Any, target: Any
) -> Any:
    import jax
    import jax.numpy as jnp

    def energy(positions: Any) -> Any:
        vectors = positions[pairs[1]] - positions[pairs[0]] + shifts
        lengths, wave = jnp.linalg.norm(vectors, axis=1, keepdims=True), math.pi / CUTOFF
        basis = (
            jnp.sin(lengths * jnp.arange(1, 21) * wave)
            * (jnp.cos(lengths * wave) + 1)
            / (2 * lengths)
        )
        x = weights["energy.embed.weight"][species]
        for n in range(3):
            filters = _mlp(weights, f"energy.filters.{n}", basis)
            messages = _linear(weights, f"energy.before.{n}", x)[pairs[1]] * filters
            x += _mlp(
                weights, f"energy.after.{n}", jax.ops.segment_sum(messages, pairs[0], len(x)) / 6
            )
        return _mlp(weights, "energy.readout", x).sum()

    return jnp.mean((-jax.grad(energy)(positions) - target) ** 2)


def _edge_mlp_loss(weights: Any, x: Any, edges: Any, labels: Any) -> Any:
    import jax
    import jax.numpy as jnp

    degrees = jnp.maximum(jnp.bincount(edges[1], length=len(x)), 1)[:, None]
    for n in range(2):
        joined = jnp.concatenate([x[edges[1]], x[edges[0]] - x[edges[1]]], 1)
        messages = _mlp(weights, f"layers.{n}.nn", joined)
        x = jax.nn.relu(jax.ops.segment_sum(messages, edges[1], len(x)) / degrees)
    scores = jax.nn.log_softmax(_linear(weights, "head", x))
    return -jnp.take_along_axis(scores, labels[:, None], 1).mean()


def in_jax(name: str) -> Made:
    """The whole step with AdamW is one compiled function."""
    import jax
    import jax.numpy as jnp

    workload = seeded(name)
    loss_of = {"schnet_forces_train": _schnet_loss, "edge_mlp_train": _edge_mlp_loss}[name]
    named = workload.model.network.named_parameters()
    weights = {path: jnp.array(x.detach().numpy()) for path, x in named}
    state = [0, weights, *[jax.tree.map(jnp.zeros_like, weights)] * 2]

    @jax.jit
    def update(count: Any, weights: Any, means: Any, squares: Any, *inputs: Any) -> Any:
        count, (loss, grads) = count + 1, jax.value_and_grad(loss_of)(weights, *inputs)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, grads)

        def moved(w: Any, m: Any, s: Any) -> Any:
            step = m / (1 - 0.9**count) / (jnp.sqrt(s / (1 - 0.999**count)) + 1e-8)
            return w * (1 - 1e-5) - 1e-3 * step

        return loss, count, jax.tree.map(moved, weights, means, squares), means, squares

    def step(*inputs: Any) -> Any:
        loss, *state[:] = jax.block_until_ready(update(*state, *inputs))
        return loss

    return step, tuple(jnp.array(x.numpy()) for x in workload.inputs)


# For each peer: the module that it needs, its step, and the workloads.
PEERS: dict[str, tuple[str, Callable[[str], Made], list[str]]] = {
    "fbgemm": ("fbgemm_gpu", fused_bags, ["recommender_train"]),
    "jax": ("jax", in_jax, ["schnet_forces_train", "edge_mlp_train"]),
    "make_fx": ("torch", traced, ["schnet_forces_train", "nequip_forces_infer"]),
}


def main() -> None:
    os.environ.update(race.ENVIRONMENT)
    for peer in sys.argv[1:] or PEERS:
        module, make, names = PEERS[peer]
        if not importlib.util.find_spec(module):
            print(f"{peer} is left out: {module} is not installed")
            continue
        for name in names:
            (theirs, expected, _), (own, result, _) = compare(
                partial(make, name), partial(ours, name)
            )
            torch.testing.assert_close(result, expected, rtol=2e-3, atol=0)
            print(
                f"{name}: opweld {own:.1f} ms, {peer} {theirs:.1f} ms, lead {theirs / own:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
