"""Two real gloo processes on the loopback interface. They run `ranks.py` once for all tests."""

import copy
import os
import signal
import subprocess
import sys

import pytest
import ranks
import torch
from eager import assert_same
from torch import nn

import opweld

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = ([sys.executable, ranks.__file__, str(folder), str(rank)] for rank in (0, 1))
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        # The group's own timeout is longer, so a rank that hangs fails here.
        assert [process.wait(400) for process in processes] == [0, -signal.SIGKILL]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def train_alone(find_loss, max_norm):
    torch.manual_seed(0)
    model = ranks.Network(nn.BatchNorm1d)
    model.table.sparse = False
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-2)
    for batch in ranks.batches():
        optimizer.zero_grad()
        (find_loss(model, batch) + 0.1 * model.head.weight.square().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        rows, table = batch.unique(), model.table.weight.data
        table[rows] = table[rows].renorm(2, 0, 1.5)
    return model


def test_two_ranks_get_the_weights_of_one_process_on_the_joined_batch(seen):
    alone = train_alone(lambda model, batch: model(batch), max_norm=5.0)
    assert_same(seen[0]["joined"], alone.state_dict())
    assert_same(seen[1]["joined"], seen[0]["joined"], 0)
    assert seen[0]["fallbacks"] == 0


def test_a_wrapped_model_accumulates_and_a_rank_may_lack_a_gradient(seen):
    def find_loss(model, batch):
        return sum(model(part, uses_extra=at >= 2) for at, part in enumerate(batch.chunk(4))) / 4

    wanted = dict(train_alone(find_loss, max_norm=torch.inf).named_parameters())
    assert_same({name: seen[0]["wrapped"][name] for name in wanted}, wanted)
    assert_same(seen[1]["wrapped"], seen[0]["wrapped"], 0)


def test_a_wrapped_model_predicts_and_compile_refuses_it(seen):
    assert_same(*seen[0]["predicted"])
    assert "use training_model" in seen[0]["compile"]


def test_a_bad_index_on_one_rank_is_an_error_on_all_and_changes_nothing(seen):
    assert seen[1]["bad index"].startswith("IndexOutOfRange: embedding needs")
    assert seen[0]["bad index"].startswith("RankFailed: rank 1 failed with IndexOutOfRange")
    for own in seen:
        assert_same(own["after the bad index"], own["before the bad index"], 0)


def test_other_failures_reach_every_rank(seen):
    for own in seen:
        assert "a multiple of 2" in own["odd batch"] and "ranks disagree" in own["other model"]
        assert "wieght" in own["typo"] and "learning rate" in own["other rate"]
        assert_same(own["after the odd batch"], own["wrapped"], 0)


def test_a_killed_rank_is_an_error_for_the_other_and_changes_nothing(seen):
    assert seen[0]["killed"].startswith("RankFailed: another rank has died")
    assert_same(seen[0]["after the kill"], seen[0]["wrapped"], 0)


def test_alone_a_sync_batch_norm_is_a_batch_norm():
    model = ranks.Network(nn.SyncBatchNorm)
    reference, batch = copy.deepcopy(model), ranks.batches()[0]
    assert_same(opweld.training_model(model)(batch), reference(batch).detach())
    assert_same(model.norm.running_var, reference.norm.running_var)
