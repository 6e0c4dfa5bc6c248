"""Facts about objects, which one native loop checks.

A large step pushes the interpreter out of the caches, and then a guard in Python waits for memory at
each of its lines. A seal asks for all the memory that it will read at once, so the waits overlap.
"""

import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from opweld.backends.cpu.calling import python_function, short_function
from opweld.backends.cpu.frame import read_word
from opweld.backends.cpu.jit import helper_code
from opweld.backends.cpu.pools import address_of
from opweld.pytorch.guards.kinds import MISSING, container_base
from opweld.schedule.machine import ALIGNMENT

WORD = ctypes.sizeof(ctypes.c_size_t)
_SIZES = {list: "PyList_Size", set: "PySet_Size", frozenset: "PySet_Size", tuple: "PyTuple_Size"}
_ROW = 5
# Few of the entries of a larger dict are looked up, as of a module's globals.
_MOST_FETCHED_ENTRIES = 40


class Seal:
    """Each method notes something as it is now. The seal keeps alive all objects that it names.

    A row of the table holds a function, its two arguments, what it has to give, and a count of
    further words. Those follow, and their address is the function's third argument.
    """

    def __init__(self) -> None:
        self._rows = array("q")
        self._lines: set[int] = set()
        self._kept: list[Any] = []
        self._facts: set[tuple[str, int, int]] = set()

    def checker(self) -> Callable[[], int]:
        """A built-in function that tells whether all that was noted so far still holds."""
        table = array("q", [*sorted(self._lines), 0]) + self._rows + array("q", [0])
        return short_function(_address("check"), table.buffer_info()[0], keeps=(table, self._kept))

    def kind(self, x: Any) -> None:
        self._kept += x, type(x)
        self.memory(id(x) + object.__basicsize__ - WORD, 1)

    def size(self, container: Any) -> None:
        """For a dict, a list, a tuple or a set."""
        base = dict if isinstance(container, dict) else container_base(container)
        self._add(_SIZES.get(base, "PyDict_Size"), container, None, base.__len__(container))

    def entry(self, mapping: dict[Any, Any], key: Any) -> None:
        self._kept.append(value := dict.get(mapping, key, MISSING))
        self._add("PyDict_GetItemWithError", mapping, key, 0 if value is MISSING else id(value))
        self._fetch_entries(mapping)

    def attribute(self, x: Any, name: str) -> None:
        """It must give the same object each time, and never a new one."""
        self._kept.append(value := object.__getattribute__(x, name))
        self._add("attribute", x, name, id(value))
        self.fetch(id(value), WORD)

    def result(self, function: Callable[..., Any], *args: Any) -> None:
        """Later calls must give something equal."""
        self._kept.append(value := function(*args))
        self._add("gives", function, args, 1, [id(value)])

    def contents(self, container: Any) -> None:
        """Which objects a dict, a list, a tuple or a set holds. A dict's order counts too."""
        if (fact := ("contents", id(container), 0)) in self._facts:
            return
        self._facts.add(fact)
        self.size(container)
        if isinstance(container, dict) and container:
            self._kept.append(items := list(itertools.chain(*dict.items(container))))
            self._add("has_items", container, None, 1, list(map(id, items)))
            self._fetch_entries(container)
        elif isinstance(container, list):
            self._kept.append(items := list.copy(container))
            for at, item in enumerate(items):
                self._rows.extend((_address("PyList_GetItem"), id(container), at, id(item), 0))
        elif isinstance(container, set):
            for item in container:
                self._add("contains", container, item, 1)

    def memory(self, address: int, count: int) -> None:
        """Some words. Earlier facts must imply that they can still be read."""
        words = (ctypes.c_int64 * count).from_address(address)
        self._rows.extend((_address("has_words"), address, count, 1, count, *words))
        self.fetch(address, WORD * count)

    def fetch(self, address: int, count: int) -> None:
        """Some bytes that a check is likely to read. A wrong address only costs time."""
        if address >= ALIGNMENT:
            self._lines.update(range(address & -ALIGNMENT, address + count, ALIGNMENT))

    def _fetch_entries(self, mapping: dict[Any, Any]) -> None:
        """A dict ends with the addresses of its keys and, if it shares those, of its values."""
        end, count = id(mapping) + dict.__basicsize__, dict.__len__(mapping)
        keys, values = (ctypes.c_int64 * 2).from_address(end - 2 * WORD)
        self.fetch(end - 2 * WORD, 2 * WORD)
        self.fetch(keys, ALIGNMENT + (3 * WORD * count if count <= _MOST_FETCHED_ENTRIES else 0))
        self.fetch(values, WORD * count)

    def _add(
        self, function: str, x: Any, other: Any, expected: int, further: Sequence[int] = ()
    ) -> None:
        if (fact := (function, id(x), id(other))) in self._facts:
            return
        self._facts.add(fact)
        self._kept += x, other
        self._rows.extend((_address(function), id(x), id(other), expected, len(further), *further))
        self.fetch(id(x), 3 * WORD)
        self.fetch(id(other), 4 * WORD)


@functools.cache
def _address(function: str) -> int:
    if function.startswith("Py"):
        return address_of(ctypes.pythonapi, function)
    return helper_code(_CHECKING).address(function)


# The table starts with the cache lines to ask for. A zero ends those, and another the rows.
_CHECKING = f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define i32 @check(ptr %table) {{
entry:
  br label %scan
scan:
  %early = phi ptr [%table, %entry], [%later, %fetch]
  %line = load ptr, ptr %early
  %later = getelementptr i64, ptr %early, i64 1
  %is_fetched = icmp eq ptr %line, null
  br i1 %is_fetched, label %each, label %fetch
fetch:
  call void @llvm.prefetch.p0(ptr %line, i32 0, i32 2, i32 1)
  br label %scan
each:
  %row = phi ptr [%later, %scan], [%next, %test]
  {read_word("function", "ptr", "row", 0)}
  %is_over = icmp eq ptr %function, null
  br i1 %is_over, label %done, label %test
test:
  {read_word("a", "ptr", "row", 1)}
  {read_word("b", "ptr", "row", 2)}
  {read_word("expected", "i64", "row", 3)}
  {read_word("count", "i64", "row", 4)}
  %further = getelementptr i64, ptr %row, i64 {_ROW}
  %next = getelementptr i64, ptr %further, i64 %count
  %found = call i64 %function(ptr %a, ptr %b, ptr %further)
  %is_same = icmp eq i64 %found, %expected
  br i1 %is_same, label %each, label %done
done:
  %holds = phi i32 [1, %each], [0, %test]
  %error = call ptr {python_function("PyErr_Occurred")}()
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %clear, label %answer
clear:
  call void {python_function("PyErr_Clear")}()
  ret i32 0
answer:
  ret i32 %holds
}}

define i64 @has_words(ptr %at, i64 %count, ptr %copy) {{
entry:
  br label %each
each:
  %done = phi i64 [0, %entry], [%next, %each]
  %before = phi i64 [0, %entry], [%bits, %each]
  %new.at = getelementptr i64, ptr %at, i64 %done
  %old.at = getelementptr i64, ptr %copy, i64 %done
  %new = load i64, ptr %new.at
  %old = load i64, ptr %old.at
  %changed = xor i64 %new, %old
  %bits = or i64 %before, %changed
  %next = add i64 %done, 1
  %has_more = icmp ne i64 %next, %count
  br i1 %has_more, label %each, label %end
end:
  %is_same = icmp eq i64 %bits, 0
  %wide = zext i1 %is_same to i64
  ret i64 %wide
}}

define ptr @attribute(ptr %object, ptr %name) {{
  %value = call ptr {python_function("PyObject_GenericGetAttr")}(ptr %object, ptr %name)
  call void {python_function("Py_DecRef")}(ptr %value)
  ret ptr %value
}}

define i64 @gives(ptr %function, ptr %args, ptr %copy) {{
  %old = load ptr, ptr %copy
  %new = call ptr {python_function("PyObject_Call")}(ptr %function, ptr %args, ptr null)
  %answer = call i32 {python_function("PyObject_RichCompareBool")}(ptr %new, ptr %old, i32 2)
  call void {python_function("Py_DecRef")}(ptr %new)
  %wide = sext i32 %answer to i64
  ret i64 %wide
}}

define i64 @contains(ptr %set, ptr %item) {{
  %answer = call i32 {python_function("PySet_Contains")}(ptr %set, ptr %item)
  %wide = sext i32 %answer to i64
  ret i64 %wide
}}

define i64 @has_items(ptr %dict, ptr %unused, ptr %items) {{
entry:
  %position = alloca i64
  %key = alloca <2 x ptr>
  %value = getelementptr ptr, ptr %key, i64 1
  store i64 0, ptr %position
  br label %each
each:
  %item = phi ptr [%items, %entry], [%next, %test]
  %more = call i32 {python_function("PyDict_Next")}(ptr %dict, ptr %position, ptr %key, ptr %value)
  %is_over = icmp eq i32 %more, 0
  br i1 %is_over, label %done, label %test
test:
  %new = load i128, ptr %key, align 8
  %old = load i128, ptr %item, align 8
  %next = getelementptr ptr, ptr %item, i64 2
  %is_same = icmp eq i128 %new, %old
  br i1 %is_same, label %each, label %done
done:
  %holds = phi i64 [1, %each], [0, %test]
  ret i64 %holds
}}
"""
