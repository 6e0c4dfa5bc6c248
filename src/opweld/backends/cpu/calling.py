"""Calls between Python and native code. Native functions become built-in functions.

A call through ctypes takes ten times as long, and far longer once a step has pushed it out of the
caches.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any

from opweld.backends.cpu.frame import read_word
from opweld.backends.cpu.jit import helper_code
from opweld.backends.cpu.native import WORD, Word, native, prefetch, python
from opweld.schedule.machine import ALIGNMENT

# The first words of a table that native code can `ask` about: its owner, and what is asked.
OBJECT, ASKED = range(2)
NONE = id(None)
# The word of an object that has its class. Its own words follow.
TYPE = object.__basicsize__ // WORD - 1
_MOST_ARGUMENTS, _METH_FASTCALL = 3, 0x80
_make_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def short_function(address: int, *first: int, keeps: Any = None) -> Callable[..., int]:
    """A function from up to three words to an `i32`, with its `first` ones given.

    A call holds the GIL, and may set an exception. `keeps` lives as long as the result does.
    """
    return _builtin("call_short", address, first, keeps)


def long_function(address: int) -> Callable[[int], object]:
    """A function of one word that gives nothing. A call releases the GIL."""
    return _builtin("call_long", address, (), None)


def object_function(address: int, table: "array[int]") -> Callable[..., Any]:
    """A function of the table and of the address of a call's arguments, which are objects.

    It gives a new reference, or 0 with an exception set. A call holds the GIL.
    """
    return _builtin("call_objects", address, table.buffer_info()[:1], table)


@native
def ask(table: Word, method: Word, about: Word) -> Word:
    """Calls a method of the table's owner. Gives its number, 0 for None, or -1 if it has raised."""
    table[ASKED] = about
    if not (answer := python.PyObject_CallOneArg(method, table[OBJECT])):
        return -1
    number = answer != NONE and python.PyLong_AsSsize_t(answer)
    python.Py_DecRef(answer)
    return number


@native
def prefetch_bytes(start: Word, count: Word) -> None:
    end = start + count
    while start < end:
        prefetch(start)
        start += ALIGNMENT


def words_at(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def python_function(name: str) -> str:
    """LLVM's text for a function of Python's C API."""
    return f"inttoptr (i64 {getattr(python, name)} to ptr)"


def _builtin(entry: str, address: int, first: tuple[int, ...], keeps: Any) -> Any:
    """Its `__self__` holds the words that `entry` reads, and its `__module__` is what it keeps."""
    words = address, len(first), *first, *[0] * (_MOST_ARGUMENTS - len(first))
    return _make_builtin(_definition(entry).buffer_info()[0], array("q", words).tobytes(), keeps)


@functools.cache
def _definition(entry: str) -> "array[int]":
    """A `PyMethodDef`. Builtins may outlive this module, so it is never freed."""
    code = helper_code(_CALLING)
    definition = array("q", [code.address("name"), code.address(entry), _METH_FASTCALL, 0])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, code)))
    return definition


_START = f"""
  %words = getelementptr i8, ptr %self, i64 {bytes.__basicsize__ - 1}
  {read_word("function", "ptr", "words", 0)}
  {" ".join(f"%x{at} = call ptr @argument(ptr %words, ptr %given, i64 %count, i64 {at})" for at in range(_MOST_ARGUMENTS))}
  %error = call ptr {python_function("PyErr_Occurred")}()
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %fail, label %run
fail:
  ret ptr null
run:
"""
_CALLING = f"""
@name = constant [7 x i8] c"native\\00"

define internal ptr @argument(ptr %words, ptr %given, i64 %count, i64 %at) {{
  {read_word("known", "i64", "words", 1)}
  %position = sub i64 %at, %known
  %is_given = icmp ult i64 %position, %count
  br i1 %is_given, label %convert, label %stored
convert:
  %object.at = getelementptr ptr, ptr %given, i64 %position
  %object = load ptr, ptr %object.at
  %number = call ptr {python_function("PyLong_AsVoidPtr")}(ptr %object)
  ret ptr %number
stored:
  %word.at = getelementptr [2 x ptr], ptr %words, i64 1, i64 %at
  %word = load ptr, ptr %word.at
  ret ptr %word
}}

define ptr @call_short(ptr %self, ptr %given, i64 %count) {{{_START}
  %answer = call i32 %function(ptr %x0, ptr %x1, ptr %x2)
  %raised = call ptr {python_function("PyErr_Occurred")}()
  %has_raised = icmp ne ptr %raised, null
  br i1 %has_raised, label %fail, label %answered
answered:
  %wide = sext i32 %answer to i64
  %result = call ptr {python_function("PyLong_FromSsize_t")}(i64 %wide)
  ret ptr %result
}}

define ptr @call_objects(ptr %self, ptr %given, i64 %count) {{
  %words = getelementptr i8, ptr %self, i64 {bytes.__basicsize__ - 1}
  {read_word("function", "ptr", "words", 0)}
  {read_word("table", "ptr", "words", 2)}
  %result = call ptr %function(ptr %table, ptr %given)
  ret ptr %result
}}

define ptr @call_long(ptr %self, ptr %given, i64 %count) {{{_START}
  %thread = call ptr {python_function("PyEval_SaveThread")}()
  call void %function(ptr %x0)
  call void {python_function("PyEval_RestoreThread")}(ptr %thread)
  %result = call ptr {python_function("PyLong_FromSsize_t")}(i64 0)
  ret ptr %result
}}
"""
