"""Shares a call's replicas among the ranks of torch.distributed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from opweld.compat.poptorch.options import Options
from opweld.ir.graph import reject
from opweld.pytorch.calls.micro_batches import join_results, split_call
from opweld.pytorch.survey import Call, Survey


def sharing_ranks(options: Options) -> int:
    """How many ranks split each call between them. With 1, each rank has a batch of its own."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    replicas, processes = options.replication_factor, options.Distributed.numProcesses
    if processes > 1 and processes != ranks:
        reject("configureProcessId", f"a torch.distributed group of {processes} ranks", ranks)
    if processes > 1 or replicas == 1:
        return 1
    if replicas % ranks:
        reject("replicationFactor", f"a multiple of the {ranks} ranks", replicas)
    return ranks


@contextlib.contextmanager
def own_share(call: Call, count: int, ranks: int) -> Iterator[Call]:
    """Every `ranks`-th of the call's `count` micro-batches, as one call."""
    if ranks == 1:
        yield call
        return
    own = split_call(call, count)[dist.get_rank() :: ranks]
    joined = join_results(own, lambda parts: torch.cat(list(parts)) if parts[0].ndim else parts[0])
    yield joined
    places = zip(*(Survey(x, data=True).tensors for x in own), strict=True)
    for whole, parts in zip(Survey(joined, data=True).tensors, places, strict=True):
        if whole.ndim and not whole.is_inference() and whole._version:
            for part, changed in zip(parts, whole.tensor_split(len(parts)), strict=True):
                part.copy_(changed)


def all_results(results: Sequence[Any], ranks: int) -> Sequence[Any]:
    """The results of every rank's micro-batches, in the order of the call."""
    if ranks == 1:
        return results
    gathered: list[Any] = [None] * ranks
    dist.all_gather_object(gathered, results)
    return [result for alike in zip(*gathered, strict=True) for result in alike]
