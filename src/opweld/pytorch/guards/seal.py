"""Facts about objects, which one native loop checks.

A large step pushes the interpreter out of the caches, and then a guard in Python waits for memory at
each of its lines. A seal asks for all the memory that it will read at once, so the waits overlap.
"""

import itertools
import sys
import types
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from opweld.backends.cpu.calling import TYPE, prefetch_bytes, short_function, words_at
from opweld.backends.cpu.native import WORD, Word, int32, native, prefetch, python
from opweld.pytorch.guards.kinds import MISSING, container_base
from opweld.schedule.machine import ALIGNMENT

_SIZES = {list: "PyList_Size", set: "PySet_Size", frozenset: "PySet_Size", tuple: "PyTuple_Size"}
# A row holds a function, its two arguments, what it has to give, and a count of further words. Those
# follow, and their address is the function's third argument.
_FUNCTION, _FIRST, _SECOND, _EXPECTED, _FURTHER, _ROW = range(6)
# Every change gives a dict a new tag, in this word (PEP 509). Later Pythons change some dicts without.
_TAG = TYPE + 2 if sys.version_info < (3, 13) else None
# Few of the entries of a larger dict are looked up, as of a module's globals.
_MOST_FETCHED_ENTRIES = 40
# The attributes of these types' objects are plain words, and so is any object's dict. That one may
# lie so many words in front of its object.
_PLAIN_TYPES = types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.CellType
_WORDS_IN_FRONT = 3
_HAS_DICT_IN_FRONT, _EQUAL = 1 << 4, 2  # Py_TPFLAGS_MANAGED_DICT and Py_EQ


class Seal:
    """Each method notes something as it is now. The seal keeps alive all objects that it names."""

    def __init__(self) -> None:
        self._lines: set[int] = set()
        # Stretches of memory: an address, a count, and the words.
        self._words = array("q")
        self._rows = array("q")
        # Rows that hold for as long as a dict keeps its tag, by the tag's address.
        self._tagged: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._kept: list[Any] = []
        self._facts: set[tuple[Any, int, int]] = set()

    def checker(self) -> Callable[[], int]:
        """A built-in function that tells whether all that was noted so far still holds."""
        end = array("q", [0])
        rare = [rows + end for rows in self._tagged.values()]
        tags = ((tag, 0, x.buffer_info()[0]) for tag, x in zip(self._tagged, rare, strict=True))
        parts = sorted(self._lines), self._words, itertools.chain(*tags), self._rows
        table = sum((array("q", part) + end for part in parts), array("q"))
        keeps = table, rare, self._kept
        return short_function(_check.address, table.buffer_info()[0], len(table), keeps=keeps)

    def include(self, other: "Seal") -> None:
        """All that another seal has noted."""
        self._lines |= other._lines
        self._words += other._words
        self._rows += other._rows
        self._kept.append(other._kept)
        for tag, rows in other._tagged.items():
            self._tagged[tag] += rows

    def kind(self, x: Any) -> None:
        self._kept += x, type(x)
        self.memory(id(x) + WORD * TYPE, 1)

    def size(self, container: Any) -> None:
        """For a dict, a list, a tuple or a set."""
        base = dict if isinstance(container, dict) else container_base(container)
        function = getattr(python, _SIZES.get(base, "PyDict_Size"))
        self._add(function, container, None, base.__len__(container))

    def entry(self, mapping: dict[Any, Any], key: Any) -> None:
        self._kept.append(value := dict.get(mapping, key, MISSING))
        self._add(
            python.PyDict_GetItemWithError, mapping, key, 0 if value is MISSING else id(value)
        )
        self._fetch_entries(mapping)

    def number(self, mapping: dict[Any, Any], key: Any, numbers: "array[float]", at: int) -> None:
        """The entry may become any float of the same class. A check copies it into `numbers`."""
        self._kept += numbers, (kind := type(dict.__getitem__(mapping, key)))
        assert issubclass(kind, float)
        target = numbers.buffer_info()[0] + WORD * at
        self._add(_copy_number.address, mapping, key, 1, [id(kind), target])
        self._fetch_entries(mapping)

    def attribute(self, x: Any, name: str) -> None:
        """It must give the same object each time, and never a new one."""
        self._kept += x, (value := object.__getattribute__(x, name))
        if address := _word_of(x, name, value):
            self.memory(address, 1)
        else:
            self._add(_attribute.address, x, name, id(value), is_of_contents=False)
            self.fetch(id(value), WORD)

    def result(self, function: Callable[..., Any], *args: Any) -> None:
        """Later calls must give something equal."""
        self._kept.append(value := function(*args))
        self._add(_gives.address, function, args, 1, [id(value)], is_of_contents=False)

    def contents(self, container: Any) -> None:
        """Which objects a dict, a list, a tuple or a set holds. A dict's order counts too."""
        if not self._is_new("contents", id(container), 0):
            return
        self.size(container)
        if isinstance(container, dict) and container:
            self._kept.append(items := list(itertools.chain(*dict.items(container))))
            self._add(_has_items.address, container, None, 1, [0, 0, 0, *map(id, items)])
            self._fetch_entries(container)
        elif isinstance(container, list):
            self._kept.append(items := list.copy(container))
            for at, item in enumerate(items):
                self._rows.extend((python.PyList_GetItem, id(container), at, id(item), 0))
        elif isinstance(container, set):
            for item in container:
                self._add(_contains.address, container, item, 1)

    def memory(self, address: int, count: int) -> None:
        """Some words. Those noted earlier must imply that these can still be read."""
        if self._is_new("memory", address, count):
            self._words.extend((address, count, *words_at(address, count)))
            self.fetch(address, WORD * count)

    def fetch(self, address: int, count: int) -> None:
        """Some bytes that a check is likely to read. A wrong address only costs time."""
        if address >= ALIGNMENT:
            self._lines.update(range(address & -ALIGNMENT, address + count, ALIGNMENT))

    def _fetch_entries(self, mapping: dict[Any, Any]) -> None:
        """A dict ends with the addresses of its keys and, if it shares those, of its values."""
        if not _TAG:
            end, count = id(mapping) + dict.__basicsize__, dict.__len__(mapping)
            keys, values = words_at(end - 2 * WORD, 2)
            self.fetch(end - 2 * WORD, 2 * WORD)
            self.fetch(
                keys, ALIGNMENT + (3 * WORD * count if count <= _MOST_FETCHED_ENTRIES else 0)
            )
            self.fetch(values, WORD * count)

    def _add(
        self,
        function: int,
        x: Any,
        other: Any,
        expected: int,
        further: Sequence[int] = (),
        is_of_contents: bool = True,
    ) -> None:
        if not self._is_new(function, id(x), id(other)):
            return
        self._kept += x, other
        row = function, id(x), id(other), expected, len(further), *further
        if _TAG and is_of_contents and isinstance(x, dict):
            self._tagged[tag := id(x) + WORD * _TAG].extend(row)
            self.fetch(tag, WORD)
        else:
            self._rows.extend(row)
            self.fetch(id(x), 3 * WORD)
            self.fetch(id(other), 4 * WORD)

    def _is_new(self, *fact: Any) -> bool:
        is_new = fact not in self._facts
        self._facts.add(fact)
        return is_new


def _word_of(x: Any, name: str, value: Any) -> int | None:
    """The address of the word in which an object keeps an attribute, where that is certain."""
    kind = type(x)
    reader = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if type(reader) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return None
    if name == "__dict__" and kind.__flags__ & _HAS_DICT_IN_FRONT:
        start, count = id(x) - WORD * _WORDS_IN_FRONT, _WORDS_IN_FRONT
    elif value is not None and (name == "__dict__" or kind in _PLAIN_TYPES):
        start, count = id(x), kind.__basicsize__ // WORD
    else:
        return None
    words = list(words_at(start, count))
    return start + WORD * words.index(id(value)) if words.count(id(value)) == 1 else None


@native
def _check(table: Word, length: Word) -> Word:
    """The table has the lines to ask for, the words, the tags and the rows. A zero ends each part."""
    prefetch_bytes(table, WORD * length)
    while table[0]:
        prefetch(table[0])
        table += WORD
    table += WORD
    while address := table[0]:
        at = 0
        while at < table[1]:
            if address[at] != table[2 + at]:
                return 0
            at += 1
        table += WORD * (2 + at)
    table += WORD
    while tag := table[0]:
        if (now := tag[0]) != table[1]:
            if not _rows_hold(table[2]):
                return 0
            table[1] = now
        table += 3 * WORD
    return _rows_hold(table + WORD)


@native
def _rows_hold(row: Word) -> Word:
    holds = 1
    while holds and row[_FUNCTION]:
        holds = row[_FUNCTION](row[_FIRST], row[_SECOND], row + WORD * _ROW) == row[_EXPECTED]
        row += WORD * (_ROW + row[_FURTHER])
    if python.PyErr_Occurred():
        python.PyErr_Clear()
        return 0
    return holds


@native
def _attribute(x: Word, name: Word) -> Word:
    python.Py_DecRef(value := python.PyObject_GenericGetAttr(x, name))
    return value


@native
def _gives(function: Word, args: Word, old: Word) -> Word:
    new = python.PyObject_Call(function, args, 0)
    answer = int32(python.PyObject_RichCompareBool(new, old[0], _EQUAL))
    python.Py_DecRef(new)
    return answer


@native
def _copy_number(mapping: Word, key: Word, words: Word) -> Word:
    found = python.PyDict_GetItemWithError(mapping, key)
    if not found or found[TYPE] != words[0]:
        return 0
    words[1][0] = found[TYPE + 1]
    return 1


@native
def _contains(container: Word, item: Word) -> Word:
    return int32(python.PySet_Contains(container, item))


@native
def _has_items(mapping: Word, _: Word, words: Word) -> Word:
    """Three words for the walk come first, then each key and value. The size has been checked."""
    words[0], item = 0, words + 3 * WORD
    while int32(python.PyDict_Next(mapping, words, words + WORD, words + 2 * WORD)):
        if words[1] != item[0] or words[2] != item[1]:
            return 0
        item += 2 * WORD
    return 1
