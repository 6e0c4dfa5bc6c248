"""What a run does around its kernels, as a table that one native loop works through.

An action's words are a native function, their own count, and its operands. The function takes the
table and the operands, and gives -1 if it has raised an exception.
"""

import ctypes
import sys
from array import array

from opweld.backends.cpu import arena, frame
from opweld.backends.cpu.addresses import HUGE_PAGE
from opweld.backends.cpu.calling import ASKED, NONE, ask, prefetch_bytes
from opweld.backends.cpu.native import WORD, Word, native, python
from opweld.backends.cpu.pools import address_of

# The words that start a table. `SCRATCH` has the address of a word for the bytes that a run needed.
FRAME, FRAME_BYTES, ARENAS, SCRATCH, RESULT_COUNT, TABLE_BYTES = range(ASKED + 1, ASKED + 7)
# Whether sizes have changed, and a method to ask in place of calling a phase's function.
HAS_NEW_SIZES, INSTEAD = range(TABLE_BYTES + 1, TABLE_BYTES + 3)
# `loans.py` has these.
BORROWER, RUNS_LENT, IS_BORROWED = range(INSTEAD + 1, INSTEAD + 4)
_ARENA, _ALLOCATE, _RESULTS, _ERROR = range(IS_BORROWED + 1, IS_BORROWED + 5)
_ACTIONS = _ERROR + 3
# The operands of `allocate`. The word and the last value of each extent follow.
_PLACE, _WORD, _METHOD, _NUMBER, REQUEST, BYTES, _RANK, EXTENTS = range(8)

_MADVISE: Word = address_of(ctypes.CDLL(None), "madvise") if sys.platform == "linux" else 0
_MADV_HUGEPAGE = 14


class Table:
    def __init__(self) -> None:
        self._words = [0] * _ACTIONS

    def add(self, function: Word, *operands: int) -> int:
        """Gives the position of the first operand."""
        self._words += function.address, 2 + len(operands), *operands
        return len(self._words) - len(operands)

    def finish(self, header: dict[int, int]) -> "array[int]":
        words = array("q", [*self._words, 0])
        for word, value in {**header, TABLE_BYTES: WORD * len(words)}.items():
            words[word] = value
        return words


@native
def run(table: Word, allocator: Word) -> Word:
    """A new list of the results, or else the exception that ended the run.

    An exception that is raised comes from a signal's handler, and the run may have had its effects.
    """
    prefetch_bytes(table, table[TABLE_BYTES])
    prefetch_bytes(table[FRAME], table[FRAME_BYTES])
    if not (results := python.PyList_New(table[RESULT_COUNT])):
        return 0
    # Another thread may walk the heap meanwhile, so no place stays empty.
    at = table[RESULT_COUNT]
    while (at := at - 1) >= 0:
        python.Py_IncRef(NONE)
        python.PyList_SetItem(results, at, NONE)
    table[_ARENA], table[_ALLOCATE], table[_RESULTS] = 0, allocator, results
    action = table + WORD * _ACTIONS
    while action[0] and action[0](table, action + 2 * WORD) >= 0:
        action += WORD * action[1]
    table[HAS_NEW_SIZES] = 0
    if action[0]:
        error = _take_error(table + WORD * _ERROR)
        python.Py_DecRef(results)
        results = error
    if table[_ARENA]:
        if (count := arena.end_call(table[_ARENA])) < 0:
            python.Py_DecRef(results)
            return 0
        table[SCRATCH][0] = count
    return results


@native
def run_for_python(table: Word, arguments: Word) -> Word:
    return run(table, arguments[0])


@native
def measure(table: Word, operands: Word) -> Word:
    """The operands are the evaluator, its formulas, and whether those read sizes from data."""
    table[HAS_NEW_SIZES] |= operands[2]
    return table[HAS_NEW_SIZES] and _evaluate(table, operands)


@native
def take(table: Word, operands: Word) -> Word:
    """The evaluator, the formulas for a region's slots, its word, that of its bytes, and its part."""
    if not table[_ARENA]:
        if (found := arena.begin_call(table[ARENAS])) < 0:
            return -1
        table[_ARENA] = found
    words = table[FRAME]
    if (start := arena.take(table[_ARENA], operands + 4 * WORD, words[operands[3]])) < 0:
        return -1
    if start != words[operands[2]] or table[HAS_NEW_SIZES]:
        words[operands[2]] = start
        return _evaluate(table, operands)
    return 0


@native
def give_back(table: Word, operands: Word) -> Word:
    """The position of the operands that took it."""
    return arena.give_back(table[_ARENA], table + WORD * (operands[0] + 4))


@native
def allocate(table: Word, operands: Word) -> Word:
    """For another shape than last time, the method is asked to fill in the request and the bytes."""
    words, is_new, extent = table[FRAME], not operands[REQUEST], operands + WORD * EXTENTS
    while extent < operands + WORD * (EXTENTS + 2 * operands[_RANK]):
        is_new |= words[extent[0]] != extent[1]
        extent[1] = words[extent[0]]
        extent += 2 * WORD
    if is_new and ask(table, operands[_METHOD], operands[_NUMBER]) < 0:
        return -1
    if not (pair := python.PyObject_Call(table[_ALLOCATE], operands[REQUEST], 0)):
        return -1
    python.Py_IncRef(result := python.PyTuple_GetItem(pair, 0))
    python.PyList_SetItem(table[_RESULTS], operands[_PLACE], result)
    words[operands[_WORD]] = (start := python.PyLong_AsVoidPtr(python.PyTuple_GetItem(pair, 1)))
    python.Py_DecRef(pair)
    # Faulting in a large new result page by page takes longer than computing it.
    if _MADVISE and operands[BYTES] >= 2 * HUGE_PAGE:
        skipped = -start & (HUGE_PAGE - 1)
        _MADVISE(start + skipped, operands[BYTES] - skipped, _MADV_HUGEPAGE)
    return -1 if python.PyErr_Occurred() else 0


@native
def launch(table: Word, operands: Word) -> Word:
    """A phase's function, its number, and the method that raises for a failed check."""
    if table[INSTEAD]:
        if ask(table, table[INSTEAD], operands[1]) < 0:
            return -1
    else:
        thread = python.PyEval_SaveThread()
        operands[0](table[FRAME])
        python.PyEval_RestoreThread(thread)
    return table[FRAME][frame.FAILED] and ask(table, operands[2], 0)


@native
def call(table: Word, operands: Word) -> Word:
    """A method, and the number to ask it about."""
    return ask(table, operands[0], operands[1])


@native
def _evaluate(table: Word, operands: Word) -> Word:
    operands[0](operands[1], table[FRAME])
    return -1 if python.PyErr_Occurred() else 0


@native
def _take_error(words: Word) -> Word:
    """The exception that is set, as an object. Its kind, value and traceback pass through `words`."""
    python.PyErr_Fetch(words, words + WORD, words + 2 * WORD)
    python.PyErr_NormalizeException(words, words + WORD, words + 2 * WORD)
    if words[2]:
        python.PyException_SetTraceback(words[1], words[2])
    python.Py_DecRef(words[0])
    python.Py_DecRef(words[2])
    return words[1]
