"""`opweld export`."""

import os
import platform
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from c_library import STRICT, Library, run
from torch import nn
from typer.testing import CliRunner

import opweld
from opweld.runtime.archives.container import read_members, write_members
from opweld.tools.cli import app
from opweld.tools.export import weights
from opweld.tools.export.interface import Status
from opweld.tools.export.library import export

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="links with a C compiler on Linux"
)
EXAMPLES = Path(__file__).parents[2] / "examples"
OK = Status.OK, ""


def saved(function, path, *calls, **options):
    predict = opweld.inference_model(function, options=opweld.Options(**options))
    for arguments in calls:
        predict(*arguments)
    predict.save(path)
    return path


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 64)
        self.top = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 3))

    def forward(self, ids, x):
        return self.top(self.table(ids) + x)


def batch(n):
    return torch.randint(50, (n,)), torch.randn(n, 64)


def arguments(n):
    ids, x = (t.numpy() for t in batch(n))
    return {"size_ids_0": n, "in_ids": ids, "in_x": x, "out": np.zeros((n, 3), "float32")}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return saved(
        Ranker(), tmp_path_factory.mktemp("c") / "ranker.opweld", batch(1), batch(4), batch(6)
    )


@pytest.fixture(scope="module")
def ranker(archive):
    return Library(archive)


@pytest.mark.parametrize("n", [1, 2, 4, 77, 3000])
def test_it_gives_the_bits_that_python_gives(archive, ranker, n):
    given = arguments(n)
    assert ranker.run(**given) == OK
    np.testing.assert_array_equal(
        given["out"], opweld.load(archive)(given["in_ids"], given["in_x"])
    )


@pytest.mark.parametrize("n", [0, -1, 2**47, 2**63 - 1, -(2**63)])
def test_a_bad_size_gives_a_status(ranker, n):
    status, message = ranker.run(**arguments(4) | {"size_ids_0": n})
    assert status == Status.BAD_SIZE and f"size_ids_0 = {n}" in message
    assert ranker.scratch_bytes(size_ids_0=n) == 0


@pytest.mark.parametrize("index", [50, -1, 2**62])
def test_a_bad_index_gives_a_status_with_its_line(ranker, index):
    given = arguments(9)
    given["in_ids"][7] = index
    status, message = ranker.run(**given)
    assert status == Status.BAD_INDEX
    assert f"got {index} at position 7" in message and "test_c_library.py" in message
    assert ranker.run(**given, message=None)[0] == Status.BAD_INDEX


def test_bad_memory_gives_a_status(ranker):
    given = arguments(9)
    needed = ranker.scratch_bytes(size_ids_0=9)
    for change, status, text in [
        ({"in_x": None}, Status.BAD_POINTER, "in_x is null"),
        ({"scratch": None}, Status.BAD_POINTER, "scratch is null"),
        ({"in_ids": given["in_ids"].ctypes.data + 4}, Status.BAD_POINTER, "not aligned to 8"),
        ({"out": given["in_x"][8]}, Status.BAD_POINTER, "out overlaps"),
        ({"scratch_bytes": needed - 1}, Status.TOO_SMALL, f"at least {needed} bytes"),
        ({"scratch_bytes": 0}, Status.TOO_SMALL, f"at least {needed} bytes"),
    ]:
        found, message = ranker.run(**given | change)
        assert found == status and text in message


def test_conditions_on_sizes_hold_in_c(tmp_path):
    def pooled(x):
        assert len(x) % 3 != 1 and len(x) <= 30
        return x[: len(x) // 2 * 2].reshape(-1, 2).sum(1)

    library = Library(saved(pooled, tmp_path / "m.opweld", *([torch.ones(n)] for n in (8, 11))))
    step = opweld.load(tmp_path / "m.opweld")
    for n in range(40):
        x, out = np.arange(n, dtype="float32"), np.zeros(n // 2, "float32")
        status, _ = library.run(size_x_0=n, in_x=x, out=out)
        if status == Status.OK:
            np.testing.assert_array_equal(out, step(x))
        else:
            with pytest.raises(opweld.InvalidArgument):
                step(x)


def test_sizes_that_the_data_decides(tmp_path):
    def select(x, groups):
        kept = x[x[:, 0] > 0]
        return {"kept": kept.cumsum(0), "counts": groups.bincount().float().softmax(0)[:2].sum()}

    calls = ((torch.randn(n, 5), torch.arange(n)) for n in (8, 11))
    library = Library(saved(select, tmp_path / "m.opweld", *calls))
    x, groups = torch.rand(900, 5) - 0.01, torch.randint(7000, (900,))
    wanted = select(x, groups)
    given = {"size_x_0": 900, "size_groups_0": 900, "most": 7000, "in_x": x.numpy()}
    given |= {"in_groups": groups.numpy(), "out_counts": np.zeros((), "float32")}
    given |= {"out_kept": np.zeros((900, 5), "float32"), "shape_out_kept": np.zeros(2, "int64")}
    assert library.run(**given, room_out_kept=4500) == OK
    assert tuple(given["shape_out_kept"]) == wanted["kept"].shape
    np.testing.assert_allclose(given["out_kept"][: len(wanted["kept"])], wanted["kept"], rtol=1e-5)
    np.testing.assert_allclose(given["out_counts"], wanted["counts"], rtol=1e-5)
    status, message = library.run(**given, room_out_kept=10)
    assert status == Status.TOO_SMALL and f"room for {wanted['kept'].numel()} elements" in message
    groups[0] = 10**9
    assert library.run(**given, room_out_kept=4500)[0] == Status.TOO_SMALL


def test_a_seed_decides_the_draws(tmp_path):
    library = Library(saved(lambda x: F.dropout(x), tmp_path / "m.opweld", [torch.ones(200)]))
    outs = np.zeros((3, 200), "float32")
    for out, seed in zip(outs, (1, 1, 2**64 - 1), strict=True):
        assert library.run(in_x=np.ones(200, "float32"), out=out, seed=seed) == OK
    assert set(outs.flat) == {0, 2} and (outs[0] == outs[1]).all() and (outs[0] != outs[2]).any()


def test_a_recurrent_network_and_results_that_repeat(tmp_path):
    cell = nn.LSTM(4, 8).requires_grad_(False)

    def encode(x):
        states = cell(x)[0]
        return states, states, x

    x = torch.randn(5, 3, 4)
    library, wanted = Library(saved(encode, tmp_path / "m.opweld", [x])), encode(x)
    outs = {f"out_{at}": np.zeros(y.shape, "float32") for at, y in enumerate(wanted)}
    assert library.run(in_x=x.numpy(), **outs) == OK
    torch.testing.assert_close(list(map(torch.from_numpy, outs.values())), list(wanted))


PROGRAM = r"""
#include "one.h"
#include "two.h"
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    enum { N = 3000 };
    static int64_t ids[N];
    static float x[N * 64], first[N * 3], second[N * 3];
    size_t count = one_scratch_bytes(N) + two_scratch_bytes(N);
    void *scratch = malloc(count);
    char line[200];
    FILE *status;
    if (one_run(N, ids, x, first, scratch, count, NULL)) return 1;
    if (two_run(N, ids, x, second, scratch, count, NULL)) return 1;
    printf("%.9g %.9g\n", first[3 * N - 1], second[3 * N - 1]);
    for (status = fopen("/proc/self/status", "r"); fgets(line, 200, status);) fputs(line, stdout);
    return 0;
}
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_two_models_link_into_one_program_with_and_without_threads(archive, tmp_path):
    objects = [export(archive, tmp_path, *x)[1] for x in (["one"], ["two", "x86-64-v3"])]
    for path in objects:
        assert re.findall(r" T (\w+)", run("nm", path)) == [
            f"{path.stem}_run",
            f"{path.stem}_scratch_bytes",
        ]
        assert not re.search(r" [bBdDC] ", run("nm", path))
    (tmp_path / "main.c").write_text(PROGRAM)
    wanted = opweld.load(archive)(np.zeros(3000, "int64"), np.zeros((3000, 64), "float32"))[-1, -1]
    for flags, threads in ((["-nodefaultlibs", "-lc"], 1), (["-fopenmp"], 3)):
        run("cc", *STRICT, "main.c", *objects, "-lm", *flags, cwd=tmp_path)
        output = run(tmp_path / "a.out", env=os.environ | {"OMP_NUM_THREADS": "3"})
        assert list(map(np.float32, output.split()[:2])) == [wanted, wanted]
        assert f"Threads:\t{threads}\n" in output


def test_an_object_for_another_architecture(archive, tmp_path):
    code = export(archive, tmp_path, cpu="armv8-a")[1].read_bytes()
    assert code[:4] == b"\x7fELF" and code[18] == 183


def test_the_users_text_stays_text(tmp_path):
    key = '*/ #error "%n%s\\\né'

    def pick(given):
        torch._assert_async(given[key].sum() > 0, key)
        return {key: given[key] + given["int"], key + "?": given["int"] * 2}

    path = saved(pick, tmp_path / "my model-2.opweld", [{key: torch.ones(3), "int": torch.ones(3)}])
    members = read_members(path)
    members["step.json"] = members["step.json"].replace(b'"True"', b'"True # */ #error"')
    write_members(path, members)
    library = Library(path)
    assert library.name == "my_model_2" and "#error" not in library.header
    run("cc", *STRICT, "-fsyntax-only", library.object.with_suffix(".h"))
    arrays = {
        x: np.zeros(3, "float32") for x in library.parameters("run") if x[:3] in ("in_", "out")
    }
    status, message = library.run(**arrays)
    assert len(arrays) == 4 and status == Status.BAD_VALUE and key in message


def refusal(*arguments):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 1
    return result.output


@pytest.mark.parametrize("name", ["", "2x", "a-b", "int", "../x", "café", "a\n", "a" * 65])
def test_a_name_must_be_a_c_identifier(archive, tmp_path, name):
    assert "C identifier" in refusal(archive, "--out", tmp_path / "out", "--name", name)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_a_library_is_refused(archive, tmp_path, monkeypatch):
    training = Path(__file__).parents[1] / "recorded" / "step_version_1.opweld"
    assert "cannot train" in refusal(training, "--out", tmp_path)
    counting = saved(nn.BatchNorm1d(3), tmp_path / "m.opweld", [torch.randn(4, 3)])
    assert "changes num_batches_tracked" in refusal(counting, "--out", tmp_path)
    assert "x86-64-v3" in refusal(archive, "--out", tmp_path, "--cpu", "pentium")
    monkeypatch.setattr(weights, "MAX_BYTES", 1000)
    assert "at most 1,000 bytes" in refusal(archive, "--out", tmp_path)
    assert list(tmp_path.iterdir()) == [counting]


def test_the_example_has_eagers_forces(tmp_path):
    pytest.importorskip("e3nn")
    example = runpy.run_path(str(EXAMPLES / "molecular_dynamics.py"))
    example["save"](tmp_path / "potential.opweld")
    result = CliRunner().invoke(
        app, ["export", str(tmp_path / "potential.opweld"), "--out", str(tmp_path)]
    )
    assert result.exit_code == 0, result.output
    source = EXAMPLES / "molecular_dynamics.c"
    run("cc", *STRICT, "-O2", "-fopenmp", "-I.", source, "potential.o", "-lm", cwd=tmp_path)
    output = run(tmp_path / "a.out", 100, tmp_path / "atoms.txt")
    fewest, most = map(int, re.search(r"(\d+) to (\d+) pairs", output).groups())
    assert fewest < most and (tmp_path / "potential.o").stat().st_size < 2_000_000
    potential, _ = example["cluster"]()
    for atoms in torch.from_numpy(np.loadtxt(tmp_path / "atoms.txt", "float32")).view(100, -1, 6)[
        ::33
    ]:
        positions, forces = atoms.split(3, 1)
        wanted = potential(positions, example["neighbours"](positions))[1]
        torch.testing.assert_close(forces, wanted, rtol=1e-4, atol=1e-5 * wanted.abs().max())
