"""Facts about objects, which one native loop checks.

A large step pushes the interpreter out of the caches, and then a guard in Python waits for memory at
each of its lines. A seal names every object by its address, so the waits overlap.
"""

import ctypes
import functools
import itertools
from array import array
from collections.abc import Iterable
from typing import Any

from opweld.backends.cpu.frame import read_word
from opweld.backends.cpu.jit import helper_code, helper_function
from opweld.backends.cpu.pools import address_of
from opweld.pytorch.guards.kinds import MISSING, container_base

WORD = ctypes.sizeof(ctypes.c_size_t)
_SIZES = {list: "PyList_Size", set: "PySet_Size", frozenset: "PySet_Size", tuple: "PyTuple_Size"}


class Seal:
    """Each method notes something as it is now. The seal keeps alive all objects that it names.

    A row of the table holds a function, its two arguments, and what it has to give.
    """

    def __init__(self) -> None:
        self._rows = array("q")
        self._kept: list[Any] = []
        self._whole: set[int] = set()
        self._check = _checker()

    def holds(self) -> bool:
        return bool(self._check(*self._rows.buffer_info()))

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

    def attribute(self, x: Any, name: str) -> None:
        """It must give the same object each time, and never a new one."""
        self._kept.append(value := object.__getattribute__(x, name))
        self._add("attribute", x, name, id(value))

    def contents(self, container: Any) -> None:
        """Which objects a dict, a list, a tuple or a set holds. A dict's order counts too."""
        if id(container) in self._whole:
            return
        self._whole.add(id(container))
        self.size(container)
        if isinstance(container, dict) and container:
            self._kept.append(items := list(itertools.chain(*dict.items(container))))
            self._rows.extend((_address("has_items"), id(container), self._copy(map(id, items)), 1))
        elif isinstance(container, list):
            self._kept.append(items := list.copy(container))
            for at, item in enumerate(items):
                self._rows.extend((_address("PyList_GetItem"), id(container), at, id(item)))
        elif isinstance(container, set):
            for item in container:
                self._add("contains", container, item, 1)

    def memory(self, address: int, count: int) -> None:
        """Some words. Earlier facts must imply that they can still be read."""
        words = (ctypes.c_int64 * count).from_address(address)
        if count == 1:
            self._rows.extend((_address("word"), address, 0, words[0]))
        else:
            self._rows.extend((_address("has_words"), address, self._copy((count, *words)), 1))

    def _add(self, function: str, x: Any, other: Any, expected: int) -> None:
        self._kept += x, other
        self._rows.extend((_address(function), id(x), id(other), expected))

    def _copy(self, words: Iterable[int]) -> int:
        self._kept.append(copy := array("q", words))
        return copy.buffer_info()[0]


def _python(name: str) -> str:
    return f"inttoptr (i64 {address_of(ctypes.pythonapi, name)} to ptr)"


@functools.cache
def _checker() -> Any:
    return helper_function(_CHECKING, "check", 2)


@functools.cache
def _address(function: str) -> int:
    if function.startswith("Py"):
        return address_of(ctypes.pythonapi, function)
    return helper_code(_CHECKING).address(function)


_FETCHED = "first", "middle", "last", "second"
# The first loop only asks for the cache lines around each row's arguments.
_CHECKING = f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define i64 @check(ptr %rows, i64 %length) {{
entry:
  %end = getelementptr i64, ptr %rows, i64 %length
  br label %scan
scan:
  %early = phi ptr [%rows, %entry], [%later, %fetch]
  %is_fetched = icmp eq ptr %early, %end
  br i1 %is_fetched, label %each, label %fetch
fetch:
  {read_word("first", "ptr", "early", 1)}
  {read_word("second", "ptr", "early", 2)}
  %middle = getelementptr i8, ptr %first, i64 64
  %last = getelementptr i8, ptr %first, i64 128
  {" ".join(f"call void @llvm.prefetch.p0(ptr %{x}, i32 0, i32 2, i32 1)" for x in _FETCHED)}
  %later = getelementptr i64, ptr %early, i64 4
  br label %scan
each:
  %row = phi ptr [%rows, %scan], [%next, %test]
  %is_over = icmp eq ptr %row, %end
  br i1 %is_over, label %done, label %test
test:
  {read_word("function", "ptr", "row", 0)}
  {read_word("a", "ptr", "row", 1)}
  {read_word("b", "ptr", "row", 2)}
  {read_word("expected", "i64", "row", 3)}
  %found = call i64 %function(ptr %a, ptr %b)
  %next = getelementptr i64, ptr %row, i64 4
  %is_same = icmp eq i64 %found, %expected
  br i1 %is_same, label %each, label %done
done:
  %holds = phi i1 [true, %each], [false, %test]
  %error = call ptr {_python("PyErr_Occurred")}()
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %clear, label %answer
clear:
  call void {_python("PyErr_Clear")}()
  ret i64 0
answer:
  %wide = zext i1 %holds to i64
  ret i64 %wide
}}

define i64 @word(ptr %at, ptr %unused) {{
  %word = load i64, ptr %at
  ret i64 %word
}}

define i64 @has_words(ptr %at, ptr %copy) {{
entry:
  %count = load i64, ptr %copy
  br label %each
each:
  %done = phi i64 [0, %entry], [%next, %each]
  %before = phi i64 [0, %entry], [%bits, %each]
  %next = add i64 %done, 1
  %new.at = getelementptr i64, ptr %at, i64 %done
  %old.at = getelementptr i64, ptr %copy, i64 %next
  %new = load i64, ptr %new.at
  %old = load i64, ptr %old.at
  %changed = xor i64 %new, %old
  %bits = or i64 %before, %changed
  %has_more = icmp ne i64 %next, %count
  br i1 %has_more, label %each, label %end
end:
  %is_same = icmp eq i64 %bits, 0
  %wide = zext i1 %is_same to i64
  ret i64 %wide
}}

define ptr @attribute(ptr %object, ptr %name) {{
  %value = call ptr {_python("PyObject_GenericGetAttr")}(ptr %object, ptr %name)
  call void {_python("Py_DecRef")}(ptr %value)
  ret ptr %value
}}

define i64 @contains(ptr %set, ptr %item) {{
  %answer = call i32 {_python("PySet_Contains")}(ptr %set, ptr %item)
  %wide = sext i32 %answer to i64
  ret i64 %wide
}}

define i64 @has_items(ptr %dict, ptr %items) {{
entry:
  %position = alloca i64
  %key = alloca <2 x ptr>
  %value = getelementptr ptr, ptr %key, i64 1
  store i64 0, ptr %position
  br label %each
each:
  %item = phi ptr [%items, %entry], [%next, %test]
  %more = call i32 {_python("PyDict_Next")}(ptr %dict, ptr %position, ptr %key, ptr %value)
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
