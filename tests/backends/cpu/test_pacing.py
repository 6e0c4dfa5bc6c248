"""A short run goes on one thread while that is quicker. The clock here is made up."""

import numpy as np
import pytest

import opweld
from opweld.backends.cpu import pacing, threads
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.frame import THREAD_COUNT


@pytest.fixture
def share_alone(monkeypatch):
    """Makes runs that take so many microseconds each way, and gives the share that went alone."""
    pace, now = pacing.Pace(), [0.0]
    monkeypatch.setattr(pacing, "perf_counter", lambda: now[0])

    def run(count, alone, together):
        ways = []

        def native(frame):
            ways.append(pace.is_alone)
            now[0] += (alone if pace.is_alone else together) * 1e-6

        for _ in range(count):
            pace.run(native, 0)
        return sum(ways) / count

    run.pace = pace
    return run


def test_it_follows_the_quicker_way_as_that_changes(share_alone):
    assert share_alone(5000, 120, 180) > 0.97
    assert share_alone(5000, 120, 100) < 0.1
    assert share_alone(5000, 120, 180) > 0.9


def test_trials_that_lose_much_are_rare(share_alone):
    assert share_alone(50_000, 8000, 250) * 8000 < 0.03 * 250


def test_a_long_run_is_never_tried_alone(share_alone):
    assert share_alone(10_000, 400, 500) == 0


def test_a_far_longer_run_stops_being_timed(share_alone):
    share_alone(30, 400, 500)
    assert not share_alone.pace.is_settled
    share_alone(5000, 4000, 5000)
    assert share_alone.pace.is_settled and not share_alone.pace.is_alone


def test_work_that_grows_gets_the_threads_back_at_once(share_alone):
    share_alone(100, 50, 80)
    assert share_alone(100, 50_000, 5000) == 0.01


def test_a_program_gives_the_same_bits_through_its_trials(monkeypatch):
    x, counts = np.random.default_rng(0).random((256, 256), "float32"), set()
    run = opweld.build(opweld.trace(lambda x: opweld.ops.sum(x @ x, 0), x))
    monkeypatch.setattr(pacing, "LONGEST", np.inf)
    started = CpuExecutable.run

    def watched(self, *arguments):
        found = started(self, *arguments)
        counts.add(self.latest_frame()[THREAD_COUNT])
        return found

    monkeypatch.setattr(CpuExecutable, "run", watched)
    assert len({run(x).tobytes() for _ in range(40)}) == 1
    assert counts == {1, threads.team().size()}


def test_few_runs_on_one_thread_go_untimed(share_alone):
    share_alone(100, 50, 80)
    assert share_alone.pace.is_alone and share_alone.pace.skip() == 15
    share_alone(1, 50_000, 5000)
    assert not share_alone.pace.is_alone
    assert share_alone.pace.skip() > 100 and share_alone.pace.skip() == 0
