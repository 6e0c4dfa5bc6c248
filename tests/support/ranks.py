"""What each process of test_distributed.py runs: `python ranks.py FOLDER RANK`."""

import copy
import datetime
import gc
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import opweld
from opweld.pytorch.ranks import group
from opweld.regularizers import L2Norm, MaxNorm

REGULARIZERS = {"head.weight": L2Norm(0.1), "table.weight": MaxNorm(1.5)}


class Network(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.table = nn.Embedding(30, 4, sparse=True)
        self.norm, self.head = norm(3), nn.Linear(4, 2)
        self.extra = nn.Parameter(torch.ones(2))

    def forward(self, ids, scale=1.0, uses_extra=False):
        output = self.head(self.norm(self.table(ids))).tanh()
        return scale * ((output * self.extra if uses_extra else output) - 1).square().sum()


def batches():
    return torch.randint(30, (3, 8, 3), generator=torch.Generator().manual_seed(5))


def start(norm, seed, wrap=lambda model: model, **settings):
    torch.manual_seed(seed)
    model = Network(norm)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-2)
    options = opweld.Options(strict=True, **settings)
    step = opweld.training_model(wrap(model), optimizer, regularizers=REGULARIZERS, options=options)
    return model, step


def attempt(call):
    try:
        call()
    except opweld.Error as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def main(folder, rank):
    patience = datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=2, rank=rank)
    group.BUCKET_BYTES = 40
    seen = {}

    def note(name, model):
        seen[name] = copy.deepcopy(model.state_dict())
        torch.save(seen, f"{folder}/{rank}.pt")

    # The ranks start from other weights, and have batches of other sizes, one of them empty.
    model, step = start(nn.SyncBatchNorm, seed=rank, max_grad_norm=5.0)
    cuts = [5, 3], [8, 0], [5, 3]
    shares = [batch.split(cut)[rank] for batch, cut in zip(batches(), cuts, strict=True)]
    for share in shares[:2]:
        step(share, 2.0)
    note("before the bad index", model)
    seen["bad index"] = attempt(lambda: step(shares[2] + 30 * rank, 2.0))
    note("after the bad index", model)
    step(shares[2], 2.0)
    seen["fallbacks"] = len(step.report().fallbacks)
    note("joined", model)

    wrap = nn.parallel.DistributedDataParallel
    model, step = start(nn.BatchNorm1d, 0, wrap, gradient_accumulation=2)
    for batch in batches():
        step(batch.chunk(2)[rank], uses_extra=rank == 1)
    note("wrapped", model)
    predict = opweld.inference_model(wrapper := step.__wrapped__.eval())
    seen["predicted"] = predict(batch), model(batch).detach()
    seen["compile"] = attempt(
        lambda: opweld.compile(wrapper, options=opweld.Options(strict=True))(batch)
    )
    wrapper.train()
    seen["odd batch"] = attempt(lambda: step(batch[: 4 - rank], uses_extra=rank == 1))
    seen["other model"] = attempt(lambda: opweld.training_model(nn.Linear(2, 2 + rank)))
    chosen = {"weight" if rank == 0 else "wieght": MaxNorm()}
    seen["typo"] = attempt(lambda: opweld.training_model(nn.Linear(2, 2), regularizers=chosen))
    step.optimizer.param_groups[0]["lr"] += rank
    seen["other rate"] = attempt(lambda: step(batch[:4], uses_extra=rank == 1))
    note("after the odd batch", model)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    seen["killed"] = attempt(lambda: step(batch[:4], uses_extra=False))
    note("after the kill", model)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    # A thread of gloo that frees a tensor while Python exits aborts the process. The threads end
    # with the group, which the models' cycles of references still hold.
    gc.collect()
    dist.destroy_process_group()
