"""Times steps that take turns, each in a process of its own. A time is the median of rounds' medians."""

import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import race
import torch
from sweep import round_time

Made = tuple[race.Step, tuple[torch.Tensor, ...]]
Make = Callable[[], Made]
_running: list[Made] = []


def start(make: Make) -> tuple[float, float]:
    """The size of the third result, and the megabytes that it took to get there."""
    warnings.simplefilter("ignore")
    step, inputs = make()
    _running.append((step, inputs))
    before = race.peak_megabytes("cpu")
    results = [float(abs(step(*inputs)).sum()) for _ in range(3)]
    return results[-1], race.peak_megabytes("cpu") - before


def one_round() -> float:
    seconds = round_time(*_running[0])
    time.sleep(0.2)  # lets the idle threads stop spinning
    return seconds


def compare(*makers: Make) -> list[tuple[float, float, float]]:
    """Each step's milliseconds, result and megabytes."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in makers]
        firsts = [x.submit(start, make).result() for x, make in zip(pools, makers, strict=True)]
        rounds = [[x.submit(one_round).result() for x in pools] for _ in range(race.ROUNDS)]
    times = (1e3 * statistics.median(own) for own in zip(*rounds, strict=True))
    return [(ms, *first) for ms, first in zip(times, firsts, strict=True)]
