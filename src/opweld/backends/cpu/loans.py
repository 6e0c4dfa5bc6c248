"""Lends a finished run to native code, for more runs that differ only in some inputs' addresses."""

from array import array
from typing import Any

from opweld.backends.cpu import actions
from opweld.backends.cpu.calling import OBJECT
from opweld.backends.cpu.native import Word, native, python
from opweld.backends.cpu.runs import Run
from opweld.backends.cpu.threads import Team, team

_TABLE, _TEAM, _COUNTER, _THREADS = range(4)
_FIND_TEAM, _SPOILT = id(team), -1


class Loan:
    """It is empty until an executable's run is given it, and ends with the next run that is not."""

    def __init__(self) -> None:
        self._words, self._kept = array("q", [0] * 4), tuple[Any, ...]()
        self.address = self._words.buffer_info()[0]

    def grant(self, run: Run, count: int, threads: Team, size: int) -> None:
        """For `count` runs, while the threads are as they were."""
        kept = run, threads, threads.size
        words = array("q", [run.table.buffer_info()[0], id(threads), id(threads.size), size])
        # One statement without a call, so that no other thread gets a turn inside it.
        self._words[:], self._kept, _ = words, kept, self._kept
        run.table[actions.BORROWER], run.table[actions.RUNS_LENT] = self.address, count


def take_idle(runs: list[Run]) -> Run | None:
    """Takes the latest run that no borrower is using out of the list, and ends its loan."""
    try:
        run = runs.pop()
    except IndexError:
        return None
    run.table[actions.RUNS_LENT] = 0
    if not (state := run.table[actions.IS_BORROWED]):
        return run
    other = take_idle(runs)
    if state != _SPOILT:
        runs.append(run)
    return other


@native
def borrow(loan: Word) -> Word:
    """The run's table, or 0. It must be given to `release`."""
    if not (loan[_TABLE] and _has_same_threads(loan)):
        return 0
    table = loan[_TABLE]
    if (
        table[actions.BORROWER] != loan
        or not table[actions.RUNS_LENT]
        or table[actions.IS_BORROWED]
    ):
        return 0
    table[actions.RUNS_LENT] -= 1
    table[actions.IS_BORROWED] = 1
    python.Py_IncRef(table[OBJECT])
    return table


@native
def release(table: Word, is_sound: Word) -> None:
    """An exception can leave a frame in any state, so then it is not used again."""
    table[actions.IS_BORROWED] = 0 if is_sound else _SPOILT
    python.Py_DecRef(table[OBJECT])


@native
def _has_same_threads(loan: Word) -> Word:
    """It may leave an exception set."""
    python.Py_DecRef(found := python.PyObject_CallNoArgs(_FIND_TEAM))
    if found != loan[_TEAM] or not (size := python.PyObject_CallNoArgs(loan[_COUNTER])):
        return 0
    is_same = python.PyLong_AsSsize_t(size) == loan[_THREADS]
    python.Py_DecRef(size)
    return is_same
