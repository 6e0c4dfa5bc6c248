#!/usr/bin/env python3
"""Each race workload's serial share and longest chain of tasks, and a MODEL of many cores.

    python serial_share.py                    every workload
    python serial_share.py gcn_train norm     workloads or groups by name

Method. A step is scheduled for each number of cores, and its kernels are then timed on one thread
of this machine. Each time is the least of several runs. Serial time is that of the call around the
phases, in Python or not, that of the native code between kernels, and that of each wave of kernels
that would start no threads; a branch or a loop counts as serial too. The chain adds up the serial
time and the longest task of every other wave, so no number of cores makes a step shorter. Both are
shares of the step on one thread, as scheduled for the most cores, and so is the call's part of the
serial time. The allocator is set as in the race.

The speed-ups are modelled and not measured. A kernel's tasks are taken as equal, the threads claim
them in order, and each start of the threads costs START_SECONDS. Shared bandwidth, shared caches
and clock rates are left out, so a step that waits for memory gains less than this says.
"""

import argparse
import heapq
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import race
import torch
from stopwatch import Stopwatch

from opweld.backends.cpu.backend import CpuBackend
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.planning import Planner
from opweld.ir import sizes
from opweld.ir.loops import Call, Kernel, ReadSize, waves_of
from opweld.runtime.compiler_settings import compiler_settings
from opweld.runtime.driver import Driver, compile_job, runs_replaced_by

CORES, RUNS = (16, 64), 15
# Enough for the calls to take their shortcut, and for Python to have tuned its code.
WARM_STEPS = 24
# An assumption, for waking a team of threads that spin and waiting for its last one.
START_SECONDS = 5e-6


@dataclass(frozen=True)
class Wave:
    """`kernels` has the seconds and the number of tasks of each. They may run side by side."""

    kernels: Sequence[tuple[float, int]]
    is_serial: bool

    @property
    def seconds(self) -> float:
        return sum(seconds for seconds, _ in self.kernels)

    @property
    def chain(self) -> float:
        return self.seconds if self.is_serial else max(x / tasks for x, tasks in self.kernels)

    def modelled(self, cores: int) -> float:
        if self.is_serial:
            return self.seconds
        busy_until = [0.0] * cores
        for seconds, tasks in self.kernels:
            for _ in range(tasks):
                heapq.heapreplace(busy_until, busy_until[0] + seconds / tasks)
        return max(busy_until) + START_SECONDS


def timed_waves(watch: Stopwatch, driver: Driver, request: Sequence[Any], cores: int) -> list[Wave]:
    """Runs the driver's job as scheduled for `cores`. What is in no lap is one more serial wave."""
    target = driver.require_cpu().target
    larger = replace(target, machine=replace(target.machine, cores=cores))
    compilation = compile_job(driver.job, CpuBackend(larger))
    with compiler_settings(), watch.lapping():
        planner = Planner(driver.job, compilation, target)
        code = CpuExecutable(planner.plan(), target)
    code.run(*request)
    runs = [watch.laps(lambda: code.run(*request)) for _ in range(RUNS)]
    *laps, rest = map(min, zip(*runs, strict=True))

    filled, words = code.latest_frame(), planner.layout.words
    known = {size: filled[word] for size, word in words.items() if isinstance(size, sizes.Atom)}
    steps = [x for x in compilation.program.steps if not isinstance(x, ReadSize | Call)]
    waves = [Wave([(rest, 1)], True)]
    timed = dict(zip(steps, laps, strict=True))
    for members in waves_of(steps):
        kernels, cycles = [], 0
        for step in members:
            grid = step.grid if isinstance(step, Kernel) else ()
            tasks = sizes.evaluate(sizes.product(loop.count for loop in grid), known)
            kernels.append((timed[step], max(1, tasks)))
            cycles += sizes.evaluate(step.cycles, known) if isinstance(step, Kernel) else 0
        # This is the test that compiled code makes before it starts the threads.
        is_shared = sum(tasks for _, tasks in kernels) > 1 and cycles >= 2 * target.machine.grain
        waves.append(Wave(kernels, not is_shared))
    return waves


def waves_of_step(watch: Stopwatch, step: Callable[[], object], cores: int) -> list[Wave]:
    waves = []

    def measured(driver: Driver, *request: Any) -> list[Any]:
        with runs_replaced_by(None):
            waves.extend(timed_waves(watch, driver, request, cores))
            return driver.executable.run(*request)

    with runs_replaced_by(measured):
        step()
    return waves


def describe(watch: Stopwatch, name: str) -> str:
    torch.manual_seed(0)
    workload = race.WORKLOADS[name]()
    workload.model.train(workload.make_optimizer is not None)
    compiled = race.opweld(workload)

    def step() -> None:
        compiled(*workload.inputs)

    for _ in range(WARM_STEPS):
        step()
    alone, call = map(min, zip(*(watch.outside(step) for _ in range(RUNS)), strict=True))
    gains = []
    for cores in CORES:
        waves = [Wave([(call, 1)], True), *waves_of_step(watch, step, cores)]
        gains.append(f"{alone / sum(wave.modelled(cores) for wave in waves):11.1f}x")
    whole = sum(wave.seconds for wave in waves)
    serial = sum(wave.seconds for wave in waves if wave.is_serial) / whole
    chain, starts = sum(wave.chain for wave in waves) / whole, sum(not x.is_serial for x in waves)
    shares = "".join(f"{x:9.1%}" for x in (serial, call / whole, chain))
    return f"{name:28}{alone * 1e3:10.2f}{shares}{starts:8}{''.join(gains)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    names = parser.parse_args().names or race.GROUPS
    if unknown := [x for x in names if x not in race.GROUPS and x not in race.WORKLOADS]:
        parser.error(f"no workload or group is called {unknown[0]}")
    # The allocator reads these when the process starts.
    if (wanted := {**os.environ, **race.ENVIRONMENT}) != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.argv], wanted)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("measured on one thread; the speed-ups over one thread are a MODEL, not a measurement")
    models = "".join(f"{f'model, {cores}':>12}" for cores in CORES)
    print(
        f"{'workload':28}{'step, ms':>10}{'serial':>9}{'call':>9}{'chain':>9}{'starts':>8}{models}"
    )
    with (watch := Stopwatch()).installed():
        for name in names:
            for make in race.GROUPS.get(name) or [race.WORKLOADS[name]]:
                print(describe(watch, make.__name__), flush=True)


if __name__ == "__main__":
    main()
