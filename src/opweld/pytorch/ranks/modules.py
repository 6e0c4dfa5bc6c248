"""What SyncBatchNorm and DistributedDataParallel compute inside a compiled training step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from opweld.errors import InvalidArgument, Unsupported
from opweld.ir.graph import Form, Graph, Node, Op, Type, Value
from opweld.pytorch.aten.table import lowers
from opweld.pytorch.dtypes import to_numpy, to_tensor
from opweld.pytorch.guards.trust import watched
from opweld.pytorch.ranks.group import Ranks, active_ranks
from opweld.transforms.rewriting import rewrite_nodes


@dataclass(frozen=True)
class SumOverRanks(Op):
    """Each rank gets the sum of all their values. They must agree on the `purpose`.

    Further operands are only waited for.
    """

    purpose: str
    name = "sum_over_ranks"
    form = Form.HOST
    collective = True

    def infer(self, x: Type, *earlier: Type) -> Type:
        return x

    def reference(self, x: np.ndarray, *earlier: np.ndarray) -> np.ndarray:
        return to_numpy(active_ranks.get().add_up(to_tensor(x), self.purpose))

    def gradient(self, node: Node, grad: Value) -> list[Value]:
        return [SumOverRanks(f"the gradient of {self.purpose}")(grad)]


@torch.library.custom_op("opweld::sum_over_ranks", mutates_args=())
def _sum_over_ranks(x: Tensor, purpose: str) -> Tensor:
    return active_ranks.get().add_up(x, purpose)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.purpose, ctx.has_native_gradient = f"the gradient of {inputs[1]}", True


_sum_over_ranks.register_fake(lambda x, purpose: torch.empty_like(x))
_sum_over_ranks.register_autograd(
    lambda ctx, grad: (_sum_over_ranks(grad, ctx.purpose), None), setup_context=_remember
)
lowers("opweld::sum_over_ranks")(lambda x, purpose: SumOverRanks(purpose)(x))


def in_lockstep(values: Sequence[Value]) -> tuple[tuple[Value, ...], list[Value]]:
    """`values` with each exchange waiting for the one before, and the last exchange, if any.

    Each rank compiles for its own sizes. While the last exchange is a result, none can reorder
    them, or drop one that its own empty batch does not need.
    """
    graph = Graph((), tuple(values))
    last: list[Value] = []

    def chained(node: Node) -> Value:
        last[:] = [node.op(*node.inputs, *last)]
        return last[0]

    exchanges = {node for node in graph.nodes if isinstance(node.op, SumOverRanks)}
    return rewrite_nodes(graph, exchanges, chained).outputs, last


def substitutes(modules: Sequence[nn.Module], ranks: Ranks | None) -> dict[Any, Any]:
    """The forwards of both kinds of module, each with a form that can be traced."""
    numbers = {id(module): number for number, module in enumerate(modules)}

    def purpose(norm: Any) -> str:
        return f"the statistics of module {numbers.get(id(norm))}"

    def synced_norm(norm: Any, x: Tensor) -> Tensor:
        return _any_norm(norm, x, ranks, purpose(norm))

    return {**UNWRAPPED, nn.SyncBatchNorm.forward: synced_norm}


@watched
def _only_module(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


UNWRAPPED = {nn.parallel.DistributedDataParallel.forward: _only_module}


@watched
def _any_norm(norm: Any, x: Tensor, ranks: Ranks | None, purpose: str) -> Tensor:
    if ranks is None or not norm.training:
        return nn.BatchNorm1d.forward(norm, x)
    return _synced_norm(norm, x, ranks, purpose)


@watched
def _synced_norm(norm: Any, x: Tensor, ranks: Ranks, purpose: str) -> Tensor:
    if x.ndim < 2 or x.shape[1] != norm.num_features:
        raise InvalidArgument(f"SyncBatchNorm needs {norm.num_features} channels, got {x.shape}")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    count, mean, deviation = _joint_statistics(wide, _peers(norm, ranks), ranks, purpose)
    if norm.track_running_stats:
        with torch.no_grad():
            seen = norm.num_batches_tracked.add_(1)
            share = 1 / seen.to(mean.dtype) if norm.momentum is None else norm.momentum
            unbiased = deviation / (count - 1).clamp(min=1)
            for running, batch in ((norm.running_mean, mean), (norm.running_var, unbiased)):
                running.copy_(
                    torch.where(count > 0, (1 - share) * running + share * batch, running)
                )
    scale, lined_up = torch.rsqrt(deviation / count.clamp(min=1) + norm.eps), _lined_up(x)
    scale = scale if norm.weight is None else scale * norm.weight
    output = (wide - mean.view(lined_up)) * scale.view(lined_up)
    return (output if norm.bias is None else output + norm.bias.view(lined_up)).to(x.dtype)


def _joint_statistics(
    x: Tensor, peers: list[int], ranks: Ranks, purpose: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean, and sum of squared distances from it, over all the peers."""
    axes, channels = [0, *range(2, x.ndim)], x.shape[1]
    count = x.new_full((channels,), x.numel() // channels)
    # Distances from one element stay small where the mean dwarfs the spread.
    first = x[tuple(slice(None if axis == 1 else 1) for axis in range(x.ndim))].sum(axes).detach()
    mean = first + (x - first.view(_lined_up(x))).sum(axes) / count.clamp(min=1)
    own = torch.stack([count, mean, (x - mean.view(_lined_up(x))).square().sum(axes)])
    is_mine = torch.arange(ranks.size, device=x.device).view(-1, 1, 1) == ranks.rank
    everyone = _sum_over_ranks(torch.where(is_mine, own, 0), purpose)
    if len(peers) < ranks.size:
        everyone = torch.stack([everyone[peer] for peer in peers])
    counts, means, deviations = everyone.unbind(1)
    counts, first = counts.detach(), means[0].detach()
    mean = first + (counts * (means - first)).sum(0) / counts.sum(0).clamp(min=1)
    return counts.sum(0), mean, (deviations + counts * (means - mean).square()).sum(0)


def _peers(norm: Any, ranks: Ranks) -> list[int]:
    """The places among `ranks` of those that share this module's statistics."""
    wanted = dist.get_process_group_ranks(norm.process_group or dist.group.WORLD)
    if not set(wanted) <= set(ranks.members):
        message = f"SyncBatchNorm needs a process group within the ranks {ranks.members}"
        raise Unsupported(f"{message}, got {wanted}")
    return [ranks.members.index(rank) for rank in wanted]


def _lined_up(x: Tensor) -> tuple[int, ...]:
    return (-1,) + (1,) * (x.ndim - 2)
