"""Native functions as built-in ones."""

import ctypes
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from opweld.backends.cpu import jit
from opweld.backends.cpu.calling import long_function, short_function
from opweld.backends.cpu.jit import helper_code

CODE = """
define i32 @digits(i64 %a, i64 %b, i64 %c) {
  %hundreds = mul i64 %a, -100
  %tens = mul i64 %b, 10
  %both = add i64 %hundreds, %tens
  %all = add i64 %both, %c
  %narrow = trunc i64 %all to i32
  ret i32 %narrow
}

define void @wait(ptr %flag) {
entry:
  store volatile i64 1, ptr %flag
  br label %each
each:
  %word = load volatile i64, ptr %flag
  %is_over = icmp eq i64 %word, 2
  br i1 %is_over, label %done, label %each
done:
  ret void
}
"""


@pytest.mark.parametrize("given", range(4))
def test_the_first_arguments_may_be_bound(given):
    arguments = 1, 2, 3
    function = short_function(helper_code(CODE).address("digits"), *arguments[:given])
    assert function(*arguments[given:]) == -77


def test_an_argument_must_be_an_integer():
    with pytest.raises(TypeError):
        short_function(helper_code(CODE).address("digits"))(1, "2", 3)


def test_a_function_keeps_its_table_and_no_longer():
    table = set()
    alive, function = weakref.ref(table), short_function(1, keeps=table)
    table.add(function)
    del table
    gc.collect()
    assert alive() == {function}
    del function
    gc.collect()
    assert alive() is None


def test_other_threads_run_during_a_long_function():
    flag, wait = ctypes.c_int64(), long_function(helper_code(CODE).address("wait"))
    (thread := threading.Thread(target=wait, args=[ctypes.addressof(flag)])).start()
    while not flag.value:
        pass
    flag.value = 2
    thread.join(10)
    assert not thread.is_alive()


def test_threads_that_ask_for_a_helper_at_once_get_the_one_that_lasts(monkeypatch):
    def generate_together(*arguments):
        both.wait()
        return generate(*arguments)

    both, generate, text = threading.Barrier(2), jit.generate_object, f"{CODE}; for two threads"
    monkeypatch.setattr(jit, "generate_object", generate_together)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(helper_code, [text] * 2)
    assert first is second is helper_code(text)
