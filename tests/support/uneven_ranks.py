"""What each process of test_uneven_ranks.py runs: `python uneven_ranks.py FOLDER RANK BACKEND`."""

import copy
import datetime
import functools
import gc
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opweld

PLAIN_NORM = functools.partial(nn.BatchNorm1d, affine=False)
# The batches of each rank in each epoch, and the arguments of `join`.
JOINS = {
    "each rank runs out in turn": ([(1, 3), (3, 1), (2, 2)], {}),
    "only active ranks share": ([(0, 2), (3, 1)], {"divide_by_initial_world_size": False}),
    "all stop with the first": ([(2, 2), (1, 3)], {"throw_on_early_termination": True}),
}


class Network(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d, sparse=False):
        super().__init__()
        self.table = nn.Embedding(12, 4, sparse=sparse)
        self.norm, self.head = norm(4), nn.Linear(4, 2)

    def forward(self, ids):
        return (self.head(self.norm(self.table(ids))).tanh() - 1).square().mean()


def eager_step(wrapper, optimizer):
    def step(ids):
        optimizer.zero_grad()
        wrapper(ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compiled_step(wrapper, optimizer):
    return opweld.training_model(wrapper, optimizer, options=opweld.Options(strict=True))


def mixed_step(wrapper, optimizer):
    """Each batch's first id says which kind of step takes it."""
    steps = compiled_step(wrapper, optimizer), eager_step(wrapper, optimizer)
    return lambda ids: steps[int(ids[0]) % 2](ids)


def batch(epoch, number, rank):
    seed = torch.Generator().manual_seed(100 * epoch + 10 * number + rank)
    return torch.cat([torch.tensor([number]), torch.randint(12, (5,), generator=seed)])


def attempt(call, *arguments):
    try:
        call(*arguments)
    except (RuntimeError, opweld.Error) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def start(make_step, device, **settings):
    torch.manual_seed(0)
    wrapper = DistributedDataParallel(Network(**settings).to(device))
    return wrapper, make_step(wrapper, torch.optim.SGD(wrapper.parameters(), 0.1, 0.5))


def train(make_step, rank, device, epochs, settings):
    (wrapper, step), states, outcomes = start(make_step, device), [], []

    def run(epoch, count):
        with wrapper.join(**settings):
            for number in range(count):
                step(batch(epoch, number, rank).to(device))

    for epoch, counts in enumerate(epochs):
        outcomes.append(attempt(run, epoch, counts[rank]))
        states.append(copy.deepcopy(wrapper.state_dict()))
    return outcomes, states


def alone_at_the_end(rank, device, seen):
    """Rank 1 goes on alone, with exchanges inside its step, sparse rows and a bad index."""
    wrapper, _ = start(eager_step, device, norm=PLAIN_NORM, sparse=device == "cpu")
    # PyTorch would refuse to wrap this module on a CPU.
    wrapper.module.norm = nn.SyncBatchNorm(4, affine=False).to(device)
    step = compiled_step(wrapper, torch.optim.SGD(wrapper.parameters(), 0.1))
    with wrapper.join(divide_by_initial_world_size=False):
        for number in range(2 * rank):
            seen["bad index"] = attempt(step, batch(0, number, 1).to(device) + 12)
            step(batch(0, number, 1).to(device))
    seen["alone"] = wrapper.module.state_dict()


def faults(rank, device, backend, folder, seen):
    def step_in_new_group(seconds):
        group = dist.new_group(timeout=datetime.timedelta(seconds=seconds), backend=backend)
        wrapper = DistributedDataParallel(Network().to(device), process_group=group)
        return compiled_step(wrapper, torch.optim.SGD(wrapper.parameters(), 0.1))

    ids, step = batch(0, 0, rank).to(device), step_in_new_group(300)
    with mock.patch.object(dist, "all_reduce", side_effect=torch.OutOfMemoryError("no room")):
        seen["own fault"] = attempt(step, ids)
    seen["after the fault"] = attempt(step, ids)

    dist.barrier()
    step, done = step_in_new_group(10), Path(folder, "done")
    if rank == 0:
        seen["timeout"] = attempt(step, ids)
        time.sleep(5 * (backend == "nccl"))  # past the time at which the watchdog would end it
        done.touch()
    while not done.exists():
        time.sleep(0.1)


def main(folder, rank, backend):
    device = f"cuda:{rank}" if backend == "nccl" else "cpu"
    if backend == "nccl":
        torch.cuda.set_device(device)
    patience = datetime.timedelta(minutes=3)
    dist.init_process_group(backend, f"file://{folder}/store", patience, world_size=2, rank=rank)
    seen = {}
    # Eager goes first, while PyTorch is as it was installed.
    for make_step in eager_step, compiled_step, mixed_step:
        for name, case in JOINS.items():
            seen[make_step.__name__, name] = train(make_step, rank, device, *case)
    alone_at_the_end(rank, device, seen)
    faults(rank, device, backend, folder, seen)
    torch.save(seen, f"{folder}/{rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    # Ends the groups' threads before Python exits, for the reason in ranks.py.
    gc.collect()
    dist.destroy_process_group()
