"""Repeats a shortcut's last run in native code, for other arguments of the same sizes."""

import functools
import itertools
from array import array
from collections.abc import Callable, Sequence

from torch import Tensor

from opweld.backends.cpu import actions, frame, loans
from opweld.backends.cpu.calling import NONE, TYPE, object_function
from opweld.backends.cpu.executable import CpuExecutable
from opweld.backends.cpu.native import WORD, Word, native, python
from opweld.pytorch.calls.launch import draw_seed
from opweld.pytorch.calls.overlaps import OverlapCheck
from opweld.pytorch.calls.runnable import Runnable

# The table starts with objects to call. It ends with the bytes of each argument, and then with the
# start and the end of each range that a run writes.
_FIT, _ADDRESS_OF, _BEGIN, _DRAW_SEED, _ALLOCATE, _RAISE_VERSIONS = range(6)
_LOAN, _SEED_WORD, _COUNT, _RANGE_COUNT, _SPANS = range(6, 11)
_TRUE, _LIST = id(True), id(list)


class Repeat:
    """`run` takes a list of the arguments' tensors, and gives the results, or the exception that
    ended the run. It gives None if it has run nothing; then Python has to, through `lending`."""

    def __init__(
        self,
        runnable: Runnable,
        code: CpuExecutable,
        fit: Callable[..., bool],
        spans: Sequence[int],
        overlaps: OverlapCheck,
        raise_versions: Callable[[], object],
    ) -> None:
        allocate, loan = runnable.launcher.allocate, loans.Loan()
        self.lending = functools.partial(code.run, allocate=allocate, loan=loan)
        self._called = fit, Tensor.data_ptr, runnable.begin, draw_seed, allocate, raise_versions
        seed_word = frame.HEADER + code.plan.input_count - 1 if runnable.random else 0
        starts, ends = overlaps.written_ranges()
        ranges = itertools.chain(*zip(starts, ends, strict=True))
        words = *map(id, self._called), loan.address, seed_word, len(spans), len(starts)
        self.run = object_function(_repeat.address, array("q", [*words, *spans, *ranges]))


@native
def _repeat(words: Word, arguments: Word) -> Word:
    table = loans.borrow(words[_LOAN])
    is_ready = table and _enter(words, arguments[0], table[actions.FRAME] + WORD * frame.HEADER)
    results = is_ready and _run(words, table)
    if table:
        loans.release(table, not is_ready or results and results[TYPE] == _LIST)
    if not results and not python.PyErr_Occurred():
        python.Py_IncRef(results := NONE)
    return results


@native
def _enter(words: Word, listed: Word, inputs: Word) -> Word:
    """Whether the arguments will do, whose addresses it puts into the frame."""
    if not (tensors := python.PyList_AsTuple(listed)):
        return 0
    python.Py_DecRef(answer := python.PyObject_Call(words[_FIT], tensors, 0))
    is_ready, at = answer == _TRUE, 0
    while is_ready and at < words[_COUNT]:
        inputs[at] = (start := _address(words, python.PyTuple_GetItem(tensors, at)))
        is_ready = start >= 0 and not _is_written(words, start, words[_SPANS + at])
        at += 1
    python.Py_DecRef(tensors)
    if is_ready:
        python.Py_DecRef(answer := python.PyObject_CallNoArgs(words[_BEGIN]))
    return is_ready and answer == _TRUE


@native
def _run(words: Word, table: Word) -> Word:
    if seed := words[_SEED_WORD] and python.PyObject_CallNoArgs(words[_DRAW_SEED]):
        table[actions.FRAME][words[_SEED_WORD]] = _address(words, seed)
    results = not python.PyErr_Occurred() and actions.run(table, words[_ALLOCATE])
    python.Py_DecRef(seed)
    if results and results[TYPE] == _LIST:
        if not (answer := python.PyObject_CallNoArgs(words[_RAISE_VERSIONS])):
            python.Py_DecRef(results)
            return 0
        python.Py_DecRef(answer)
    return results


@native
def _address(words: Word, tensor: Word) -> Word:
    """-1 if PyTorch has raised."""
    if not (number := python.PyObject_CallOneArg(words[_ADDRESS_OF], tensor)):
        return -1
    address = python.PyLong_AsSsize_t(number)
    python.Py_DecRef(number)
    return address


@native
def _is_written(words: Word, start: Word, span: Word) -> Word:
    """As `OverlapCheck.meets`."""
    ranges, low, high = words + WORD * (_SPANS + words[_COUNT]), 0, words[_RANGE_COUNT]
    while low < high:
        middle = (low + high) >> 1
        if ranges[2 * middle + 1] <= start:
            low = middle + 1
        else:
            high = middle
    return span > 0 and low < words[_RANGE_COUNT] and ranges[2 * low] < start + span
