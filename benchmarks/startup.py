"""Times the start of a process, with an empty and with a warm cache of compiled code.

    python startup.py                   every workload (about 5 minutes)
    python startup.py minilm_infer      workloads by name
    python startup.py --depth           stacks of 12 and of 120 layers, from an empty cache
    python startup.py --cpu-time        on a busy machine: CPU time, and not the clock's

Method. One process fills an empty cache, and a second one is timed from wrapping the model to its
first result. "Tracing" is PyTorch running the model's Python code on tensors without data, with
the imports that this sets off; no cache can skip it. "Kernels" is the compiled code. "Compiler" is
all the rest: importing the trace, autodiff, the optimizer, the cache key and loading the code.

The first process also saves an archive. "Archive" is the whole life of a process that starts
Python, loads it without PyTorch and gets one result: the median of three, with a warm cache, and
once with an empty one.

A layer of a stack is a residual block: a layer norm and an MLP. The time is that of the first
training step with AdamW, tracing included, after a stack of one layer has set off all imports.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

LOAD = """
import os, sys, numpy, opweld
opweld.load("step.opweld")(*numpy.load("inputs.npz").values())
os._exit("torch" in sys.modules)
"""
COLUMNS = "cold compiler", "compiler", "tracing", "kernels", "archive", "cold archive"


def first_call(name: str, cpu_time: bool) -> dict[str, float]:
    """The seconds in each part of this process's first call. It saves the step if nobody has."""
    import numpy as np
    import race
    import torch

    from opweld.backends.cpu.executable import CpuExecutable
    from opweld.pytorch.calls import catalogue, models  # noqa: F401  (imports are not timed)
    from opweld.pytorch.dtypes import to_numpy
    from opweld.pytorch.steps import training  # noqa: F401
    from opweld.runtime import driver

    clock, spent = time.thread_time if cpu_time else time.perf_counter, Counter()

    def timed(part, function):
        def wrapper(*args):
            start = clock()
            result = function(*args)
            spent[part] += clock() - start
            return result

        return wrapper

    catalogue.record = timed("tracing", catalogue.record)
    CpuExecutable.run = timed("kernels", CpuExecutable.run)
    driver.compile_job = timed("passes", driver.compile_job)

    torch.manual_seed(0)
    workload = race.WORKLOADS[name]()
    if workload.make_optimizer:  # Making one is PyTorch's work: imports, and tables of state.
        optimizer = workload.make_optimizer(workload.model.parameters())
        workload.make_optimizer = lambda _: optimizer
    workload.model.train(workload.make_optimizer is not None)
    start = clock()
    step = race.opweld(workload)
    step(*workload.inputs)
    spent["compiler"] = clock() - start - spent["tracing"] - spent["kernels"]

    # NumPy's files cannot hold bfloat16.
    if not Path("step.opweld").exists() and workload.inputs[0].dtype != torch.bfloat16:
        step.save("step.opweld")
        np.savez("inputs.npz", *map(to_numpy, workload.inputs))
    return spent


def measure(name: str, cpu_time: bool, folder: Path) -> dict[str, float]:
    def clock() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) if cpu_time else time.time()

    def python(*arguments: str, cache: str) -> str:
        settings = {"OPWELD_CACHE_DIR": str(folder / cache), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        settings["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
        command = [sys.executable, "-W", "ignore", *arguments]
        return subprocess.check_output(command, cwd=folder, env=os.environ | settings, text=True)

    def life_with_archive() -> float:
        start = clock()
        python("-c", LOAD, cache="for archives")
        return clock() - start

    child = __file__, "--child", name, *["--cpu-time"] * cpu_time
    cold, row = (json.loads(python(*child, cache="for models")) for _ in range(2))
    if "passes" in row:
        raise SystemExit(f"{name} was compiled again, though the cache was warm")
    row["cold compiler"] = cold["compiler"]
    if (folder / "step.opweld").exists():
        row["cold archive"] = life_with_archive()
        row["archive"] = statistics.median(life_with_archive() for _ in range(3))
    return row


def first_step_of_stack(layers: int) -> float:
    import torch
    from torch import nn

    import opweld

    class Block(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + super().forward(x)

    def block() -> Block:
        return Block(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    model, x = nn.Sequential(*(block() for _ in range(layers))), torch.randn(256, 64)
    optimizer, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
    opweld.training_model(model, optimizer, loss_fn=nn.functional.mse_loss)(x, x)
    return time.perf_counter() - start


def compare_depths() -> None:
    os.environ["OPWELD_CACHE_MB"] = "0"
    _, shallow, deep = map(first_step_of_stack, (1, 12, 120))
    print(f"12 layers {shallow:.1f} s, 120 layers {deep:.1f} s: {deep / shallow:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="workloads (default: all)")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--depth", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.depth:
        compare_depths()
        return
    if args.child:
        print(json.dumps(first_call(args.child, args.cpu_time)))
        return
    if not args.names:
        from workloads import WORKLOADS

        args.names = list(WORKLOADS)
    print(f"{'CPU seconds' if args.cpu_time else 'seconds':22}", *(f"{x:>13}" for x in COLUMNS))
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            row = measure(name, args.cpu_time, Path(folder))
        cells = (f"{row[x]:13.2f}" if x in row else f"{'-':>13}" for x in COLUMNS)
        print(f"{name:22}", *cells, flush=True)


if __name__ == "__main__":
    main()
