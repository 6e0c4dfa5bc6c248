"""The cache of compiled code: what it is keyed on, and that no state of the disk does harm."""

import errno
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import opweld
from opweld import Spec
from opweld.ir import sizes
from opweld.ir.dtypes import FLOAT32
from opweld.ir.graph import Graph, Type, Value
from opweld.ops.control.opaque import Opaque
from opweld.runtime import cache, driver
from opweld.runtime.driver import Driver

X = np.arange(6, dtype="float32")


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """An empty cache, and the list of jobs that reach the compiler."""
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    jobs, compile_job = [], driver.compile_job
    monkeypatch.setattr(driver, "compile_job", lambda *x: jobs.append(x[0]) or compile_job(*x))
    return jobs


def scaled(factor):
    return opweld.build(opweld.trace(lambda x: x * factor, X))


def test_a_hit_has_the_same_results_errors_and_report(compiles):
    def build():
        table = np.linspace(0, 1, 6, dtype="float32")
        specs = Spec(("n",)), Spec(("k",), "int64")
        return opweld.build(opweld.trace(lambda x, i: (x[x > 2], x[i] + table[:2].sum()), *specs))

    reports = []
    for run in (build(), build()):
        kept, taken = run(X, np.array([5, 1]))
        np.testing.assert_array_equal(kept, [3, 4, 5])
        np.testing.assert_allclose(taken, [5.2, 1.2])
        reports.append(run.report())
        with pytest.raises(opweld.IndexOutOfRange, match=r"\[-6, 6\), got 9(.|\n)*test_cache.py"):
            run(X, np.array([9]))
    assert reports[0] == reports[1] and len(compiles) == 1


def test_constants_are_in_the_key(compiles):
    long = np.zeros(5000, "float32")
    for factor in (0.0, -0.0, 2.0, X, X + 1):
        assert scaled(factor)(X).tobytes() == (X * factor).tobytes()
    for middle in (1, 2):
        long[2500] = middle
        assert opweld.build(opweld.trace(lambda x: x + long, long))(long)[2500] == 2 * middle
    assert len(compiles) == 7


def test_every_setting_is_in_the_key(compiles, monkeypatch):
    def build(typical=64, **settings):
        n = sizes.symbol("n", typical, 1)
        x = Value(Type((n,), FLOAT32))
        Driver(Graph((x,), (x + 1,)), symbols=n.atoms, **settings)

    for _ in range(2):
        for settings in ({}, {"updates": {0: 0}}, {"constants": [0]}, {"scratch_limit": 9}):
            build(**settings)
        build(typical=9000)
        with monkeypatch.context() as patch:
            patch.setenv("OPWELD_VECTOR_BITS", "32")
            build()
        with monkeypatch.context() as patch:
            patch.setattr("opweld.runtime.cache._COMPILER", "another release")
            build()
        assert len(compiles) == 7


def test_an_error_gives_its_own_line():
    functions = [
        lambda x, i: x[i],  # first
        lambda x, i: x[i],  # second
    ]
    for function, name in zip(functions, ("first", "second"), strict=True):
        with pytest.raises(IndexError, match=f"# {name}"):
            opweld.build(opweld.trace(function, X, np.array([0])))(X, np.array([6]))


def test_code_from_a_file_with_another_name_is_found_and_names_that_file(compiles):
    for name in ("first.py", "second.py"):
        compiles.clear()
        gc.collect()  # A constant that is still alive would keep its first line.
        function = eval(compile("lambda x, i: x[i + 1]", name, "eval"))
        with pytest.raises(IndexError, match=name):
            opweld.build(opweld.trace(function, X, np.array([0])))(X, np.array([6]))
    assert len(cache.entries()) == 1


def test_users_code_is_keyed_by_what_it_does_or_not_cached(compiles):
    for amount in (1, 2, 2):

        @opweld.define_op
        def shift(x):
            return x + amount  # noqa: B023

        np.testing.assert_array_equal(opweld.build(opweld.trace(shift, X))(X), X + amount)
    assert len(compiles) == len(cache.entries()) == 2
    for amount in (1, 2):
        host = Opaque("shift", (Type((6,), FLOAT32),), lambda x, n=amount: [x + n])
        np.testing.assert_array_equal(opweld.build(opweld.trace(host, X))(X), X + amount)
    assert len(cache.entries()) == 2


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another entry"])
def test_a_damaged_entry_is_a_miss_and_is_repaired(damage, compiles):
    scaled(3.0)
    (other,) = cache.entries()
    scaled(2.0)
    (path,) = cache.entries().keys() - {other}
    good = path.read_bytes()
    flipped = good[:-99] + bytes([good[-99] ^ 1]) + good[-98:]
    path.write_bytes(
        {"empty": b"", "cut": good[:-1], "flipped": flipped}.get(damage, other.read_bytes())
    )
    for _ in range(2):
        np.testing.assert_array_equal(scaled(2.0)(X), 2 * X)
        assert len(compiles) == 3


@pytest.mark.parametrize(
    ("call", "code"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_does_no_harm(call, code, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(call, fail)
    np.testing.assert_array_equal(scaled(2.0)(X), 2 * X)
    assert not list(cache.folder().iterdir())


def test_a_file_in_place_of_the_folder_does_no_harm():
    cache.folder().write_text("mine")
    np.testing.assert_array_equal(scaled(2.0)(X), 2 * X)
    assert cache.folder().read_text() == "mine"


def test_the_least_recently_used_make_room_and_other_files_stay(monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        cache.write(key, bytes(300_000))
        os.utime(next(cache.folder().glob(f"{key}.*")), (age, age))
    (cache.folder() / "notes.txt").write_text("mine")
    cache.read("a")
    cache.write("d", bytes(300_000))
    cache.write("too large", bytes(10**6))
    assert sorted(path.stem for path in cache.entries()) == ["a", "c", "d"]
    cache.clear()
    assert [path.name for path in cache.folder().iterdir()] == ["notes.txt"]


def test_it_can_be_switched_off(compiles, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_MB", "0")
    scaled(2.0), scaled(2.0)
    assert len(compiles) == 2 and not cache.folder().exists()
    monkeypatch.setenv("OPWELD_CACHE_MB", "1GB")
    with pytest.raises(opweld.Error, match="OPWELD_CACHE_MB needs a whole number"):
        scaled(2.0)


def test_processes_share_it():
    script = """
import sys, numpy as np, opweld
if sys.argv[1] == "warm":
    import opweld.runtime.driver
    opweld.runtime.driver.compile_job = None
for n in range(4):
    graph = opweld.trace(lambda x: (x.shape[0] * x * n)[x > 0], opweld.Spec(("a", "b")))
    assert opweld.build(graph)(np.ones((2, 3), "float32")).tolist() == [2 * n] * 6
"""
    for stages in (["cold"] * 3, ["warm"]):
        children = [subprocess.Popen([sys.executable, "-c", script, stage]) for stage in stages]
        assert [child.wait() for child in children] == [0] * len(stages)
        assert len(list(cache.folder().iterdir())) == 4
