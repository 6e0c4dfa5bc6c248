"""The force field of examples/molecular_dynamics.c, from C and from Python. It needs `cc` and `size`.

Both sides make the calls of one trajectory, with its changing number of pairs, in turns.
"""

import re
import runpy
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import opweld
from opweld.tools.export.library import export

EXAMPLES, ROUNDS = Path(__file__).parents[1] / "examples", 9


def main(folder: Path) -> None:
    def run(*command: object) -> str:
        return subprocess.check_output(list(map(str, command)), cwd=folder, text=True)

    example = runpy.run_path(str(EXAMPLES / "molecular_dynamics.py"))
    example["save"](folder / "potential.opweld")
    export(folder / "potential.opweld", folder)
    run("cc", "-O2", "-fopenmp", "-I.", EXAMPLES / "molecular_dynamics.c", "potential.o", "-lm")
    run("./a.out", 100, "atoms.txt")
    atoms = torch.from_numpy(np.loadtxt(folder / "atoms.txt", "float32")).view(100, -1, 6)
    calls = [(x.contiguous(), example["neighbours"](x)) for x in atoms[..., :3]]
    potential = opweld.inference_model(example["cluster"]()[0])

    def from_python() -> float:
        start = time.perf_counter()
        for positions, pairs in calls:
            potential(positions, pairs)
        return (time.perf_counter() - start) * 1e3 / len(calls)

    def life() -> float:
        start = time.perf_counter()
        run("./a.out", 0)
        return (time.perf_counter() - start) * 1e3

    from_python()
    rounds = [
        (float(re.findall(r"([\d.]+) ms", run("./a.out"))[0]), life(), from_python())
        for _ in range(ROUNDS)
    ]
    in_c, started, in_python = map(statistics.median, zip(*rounds, strict=True))
    code = sum(
        map(int, re.findall(r"^\.text\S*\s+(\d+)", run("size", "-A", "potential.o"), re.MULTILINE))
    )
    print(f"A call takes {in_c:.2f} ms from C, and {in_python:.2f} ms from Python.")
    print(f"The C program starts, makes one call and ends in {started:.1f} ms.")
    print(f"The object has {code / 1e3:.0f} kB of code.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
