"""Ranks that run out of inputs, stall or fail in an exchange: two processes on the loopback."""

import os
import subprocess
import sys

import pytest
import torch
import uneven_ranks
from eager import assert_same


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", id="nccl_on_cuda")])
def seen(request, tmp_path_factory):
    if request.param == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two NVIDIA GPUs; see `make gpu-check`")
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {f"{x}_SOCKET_IFNAME": loopback for x in ("GLOO", "NCCL")}
    command = [sys.executable, uneven_ranks.__file__, str(folder)]
    processes = [
        subprocess.Popen(
            [*command, rank, request.param], env=environment | {"OMP_NUM_THREADS": "1"}
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in (0, 1)]


@pytest.mark.parametrize("case", uneven_ranks.JOINS)
@pytest.mark.parametrize("step", ["compiled_step", "mixed_step"])
def test_join_gives_each_rank_what_eager_does(seen, step, case):
    for own in seen:
        (outcomes, states), (eager_outcomes, eager_states) = (
            own[step, case],
            own["eager_step", case],
        )
        assert outcomes == eager_outcomes
        assert ("exhausted" in outcomes[-1]) == (case == "all stop with the first")
        for state, wanted in zip(states, eager_states, strict=True):
            assert_same(state, wanted)


def test_a_rank_that_has_run_out_answers_sparse_rows_statistics_and_failures(seen):
    torch.manual_seed(0)
    model = uneven_ranks.Network(uneven_ranks.PLAIN_NORM)
    step = uneven_ranks.eager_step(model, torch.optim.SGD(model.parameters(), 0.1))
    for number in range(2):
        step(uneven_ranks.batch(0, number, 1))
    assert seen[1]["bad index"].startswith("IndexOutOfRange")
    for own in seen:
        assert_same(own["alone"], model.state_dict())


def test_a_fault_inside_an_exchange_is_not_blamed_on_another_rank(seen):
    for own in seen:
        assert own["own fault"] == "OutOfMemoryError: no room"
        assert own["after the fault"].startswith("RankFailed: an earlier exchange")


def test_a_rank_that_stalls_is_an_error_for_the_other(seen):
    assert seen[0]["timeout"].startswith("RankFailed: another rank has died or timed out")
