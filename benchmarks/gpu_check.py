#!/usr/bin/env python3
"""Runs the tests that need an NVIDIA GPU, then races the workloads on it, in under ten minutes.

    python benchmarks/gpu_check.py                    the tests, then every workload
    python benchmarks/gpu_check.py tests              the tests alone
    python benchmarks/gpu_check.py index mlp_train    groups or workloads by name

It uses the opweld in this checkout, which need not be installed, and downloads nothing.

The engines, the checks of their results and the timing are those of `race.py --device cuda`. Here
all the engines of a group compile at once, and then take turns on an otherwise idle card.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import race
import torch
from race import GROUPS, WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
ENGINES = ("eager", "inductor", "opweld", "unrecorded")
TOTAL_SECONDS, TEST_SECONDS = 570, 180
# What timing one workload's engines takes, at most.
TIMING_SECONDS = 3
# The longest that a group may take, and what is kept for each of the groups after it.
GROUP_SECONDS, KEPT_SECONDS = 130, 50
DIED, LATE = "the process died", "out of time; name this workload to run it alone"


def run_tests() -> bool:
    files = sorted(map(str, ROOT.glob("tests/backends/gpu/test_*.py")))
    workers = str(min(os.cpu_count() or 1, 12))
    passed = run_pytest("-n", workers, *files)
    if torch.cuda.device_count() > 1:  # These share one pair of processes, so they take no workers.
        passed &= run_pytest(str(ROOT / "tests/pytorch/ranks/test_uneven_ranks.py"))
    return passed


def run_pytest(*arguments: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda"]
    with subprocess.Popen([*command, *arguments], cwd=ROOT) as tests:
        try:
            return tests.wait(TEST_SECONDS) == 0
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # pytest then reports what has failed so far
            print(f"the tests took more than {TEST_SECONDS} s")
            return False


def answer(engine: Connection, deadline: float) -> race.Row | float:
    try:
        if engine.poll(max(deadline - time.monotonic(), 0)):
            return engine.recv()
    except (EOFError, OSError):
        return {"error": DIED}
    return {"error": LATE}


def time_engines(
    name: str, rows: dict[str, race.Row], engines: dict[str, Connection], deadline: float
) -> None:
    """Gives a step time or an error to each of `rows`, which hold the first results."""
    for row in rows.values():
        if "error" in rows["eager"]:
            row.setdefault("error", "no result from eager to compare with")
        elif "error" not in row and (problem := race.disagreement(name, row, rows["eager"])):
            row["error"] = problem
    times: dict[str, list[float]] = {engine: [] for engine in rows}
    for goes_on in [True] * race.ROUNDS + [False]:
        for engine, row in rows.items():
            if "error" not in row:
                engines[engine].send(goes_on)
                found = answer(engines[engine], deadline)
                if isinstance(found, dict):
                    row.update(found)
                else:
                    times[engine].append(found)
    for engine, row in rows.items():
        if "error" not in row:
            row["step_ms"] = statistics.median(times[engine]) * 1e3


def race_together(names: list[str], deadline: float) -> dict[str, dict[str, race.Row]]:
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["race", "torch._dynamo"])  # Neither starts CUDA.
    lines: dict[str, dict[str, Connection]] = {name: {} for name in names}
    for name in names:
        for engine in ENGINES:
            lines[name][engine], theirs = context.Pipe()
            processes.append(
                context.Process(target=race.serve, args=(name, engine, "cuda", theirs))
            )
            processes[-1].start()
            theirs.close()
    try:
        ready, table = deadline - TIMING_SECONDS * len(names), {}
        for name in names:
            table[name] = {engine: answer(line, ready) for engine, line in lines[name].items()}
        # An engine that is still compiling would disturb the others' times.
        rows = (row for each in table.values() for row in each.values())
        for process, row in zip(processes, rows, strict=True):
            if "error" in row:
                process.kill()
        for name in names:
            time_engines(name, table[name], lines[name], deadline)
        return table
    finally:
        for process in processes:
            process.kill()
            process.join()


def report(group: str, table: dict[str, dict[str, race.Row]]) -> bool:
    """Whether opweld gave the right results wherever eager did not raise."""
    leads = {}
    for name, rows in table.items():
        # A peer that raises is out of the race. One that was only late might have won it.
        if "step_ms" in rows["opweld"] and all(x.get("error") != LATE for x in rows.values()):
            leads[name] = race.lead(rows)
        print(name, f"lead {leads[name]:.2f}x" if name in leads else "")
        for engine, row in rows.items():
            figures = row.get("error") or (
                f"{row['step_ms']:8.3f} ms {row['warm_up_s']:5.1f} s {row['peak_mb']:5.0f} MB"
            )
            print(f"  {engine:12} {figures}", flush=True)
    if leads:
        mean = statistics.geometric_mean(leads.values())
        print(f"{group}: lead {mean:.2f}x, the geometric mean of {len(leads)} of {len(table)}")
    compared = [
        x["opweld"] for x in table.values() if x["eager"].get("error") in (None, DIED, LATE)
    ]
    return bool(compared) and not any("error" in row for row in compared)


def main() -> None:
    end = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help='"tests", groups or workloads (default: all)')
    names = parser.parse_args().names or ["tests", *GROUPS]
    if unknown := set(names) - {"tests", *GROUPS, *WORKLOADS}:
        parser.error(f"no group or workload is called {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit(f"this check needs an NVIDIA GPU, and PyTorch {torch.__version__} sees none")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)

    chosen = {
        group: [make.__name__ for make in members if {group, make.__name__} & set(names)]
        for group, members in GROUPS.items()
    }
    chosen = {group: members for group, members in chosen.items() if members}
    sys.path.insert(0, str(ROOT / "src"))  # which the engines' processes inherit
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(
            race.ENVIRONMENT,
            PYTHONPATH=os.pathsep.join(sys.path),
            OPWELD_CACHE_DIR=f"{cache}/own",
            TRITON_CACHE_DIR=f"{cache}/triton",
            TORCHINDUCTOR_CACHE_DIR=f"{cache}/peer",
            TORCHINDUCTOR_COMPILE_THREADS="2",
            OMP_NUM_THREADS="2",
            HF_HUB_OFFLINE="1",
            PYTORCH_NVML_BASED_CUDA_CHECK="1",
        )
        passed = "tests" not in names or run_tests()
        for done, (group, members) in enumerate(chosen.items()):
            latest = end - KEPT_SECONDS * (len(chosen) - done - 1)
            deadline = min(time.monotonic() + GROUP_SECONDS, latest) if len(chosen) > 1 else end
            passed &= report(group, race_together(members, deadline))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
