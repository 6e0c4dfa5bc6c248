"""Arithmetic on the words of a frame, as rows of a table that one native loop works through.

Batches of new sizes need every buffer's size and address at each step. Python would be slow at that,
and code of their own would take LLVM long.
"""

import functools
from array import array
from collections.abc import Iterable, Sequence

from opweld.backends.cpu.addresses import PAGE, STAGGER
from opweld.backends.cpu.calling import python_function
from opweld.backends.cpu.frame import FrameLayout, read_word
from opweld.backends.cpu.jit import helper_code
from opweld.ir import sizes
from opweld.ir.sizes import Atom, Binary, Size
from opweld.schedule.machine import ALIGNMENT

# A row holds an operation, the word for its result, and two operands.
_OPERATIONS = "end", "number", "load", "room", "add", "multiply", "floordiv", "min", "max"


class Formulas:
    """Writes `rows`. Each method gives the word that will hold its result."""

    def __init__(self, layout: FrameLayout) -> None:
        self.rows: list[int] = []
        self._layout = layout
        self._known: dict[tuple[str, int, int], int] = {}

    def size(self, size: Size) -> int:
        def term(atoms: sizes.Monomial, factor: int) -> int:
            scale = [] if atoms and factor == 1 else [self._number(factor)]
            return self._join("multiply", [*scale, *map(self._atom, atoms)])

        return self._join("add", [term(*x) for x in (sizes.terms(size) or {(): 0}).items()])

    def offsets(self, counts: Iterable[Size]) -> list[int]:
        """Where blocks of so many bytes start if they follow each other, and where the last ends.

        Each starts on a cache line, and the large ones at different places in a page.
        """
        found = [self._number(0)]
        for word in map(self.size, counts):
            found.append(self._operate("add", found[-1], self._operate("room", word, word)))
        return found

    def put(self, target: int, operation: str, a: int, b: int) -> None:
        self.rows += _OPERATIONS.index(operation), target, a, b

    def _operate(self, operation: str, a: int, b: int) -> int:
        if (key := (operation, a, b)) not in self._known:
            self._known[key] = self._layout.word(object())
            self.put(self._known[key], *key)
        return self._known[key]

    def _number(self, number: int) -> int:
        return self._operate("number", max(-(2**63), min(number, 2**63 - 1)), 0)

    def _join(self, operation: str, words: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._operate, operation), words)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Binary):
            return self._operate(atom.function, self.size(atom.left), self.size(atom.right))
        return self._layout.words[atom]


def packed(rows: Sequence[int]) -> "array[int]":
    return array("q", [*rows, 0, 0, 0, 0])


@functools.cache
def evaluator_address() -> int:
    """A function of `packed` rows and a frame, which works through them. It may set `MemoryError`."""
    return helper_code(_EVALUATE).address("evaluate")


_TOO_LARGE = "a buffer would need more than 2**63 bytes"
_CASES = " ".join(f"i64 {at}, label %{name}" for at, name in enumerate(_OPERATIONS))
_EVALUATE = f"""
@too_large = private constant [{len(_TOO_LARGE) + 1} x i8] c"{_TOO_LARGE}\\00"

define i32 @evaluate(ptr %table, ptr %frame) {{
entry:
  br label %each
each:
  %row = phi ptr [%table, %entry], [%next, %store]
  {read_word("operation", "i64", "row", 0)}
  {read_word("target", "i64", "row", 1)}
  {read_word("first", "i64", "row", 2)}
  {read_word("second", "i64", "row", 3)}
  %is_number = icmp eq i64 %operation, {_OPERATIONS.index("number")}
  %word = select i1 %is_number, i64 0, i64 %first
  %a.at = getelementptr i64, ptr %frame, i64 %word
  %b.at = getelementptr i64, ptr %frame, i64 %second
  %a = load i64, ptr %a.at
  %b = load i64, ptr %b.at
  switch i64 %operation, label %end [{_CASES}]
number:
  br label %store
load:
  %source = inttoptr i64 %a to ptr
  %loaded = load i64, ptr %source
  br label %store
room:
  %is_small = icmp slt i64 %a, {PAGE}
  %mask = select i1 %is_small, i64 {ALIGNMENT - 1}, i64 {PAGE - 1}
  %stagger = select i1 %is_small, i64 0, i64 {STAGGER}
  %negated = sub i64 0, %a
  %rest = and i64 %negated, %mask
  %padding = add i64 %rest, %stagger
  br label %add
add:
  %addend = phi i64 [%b, %each], [%padding, %room]
  %checked_sum = call {{i64, i1}} @llvm.sadd.with.overflow.i64(i64 %a, i64 %addend)
  br label %check
multiply:
  %checked_product = call {{i64, i1}} @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  br label %check
check:
  %checked = phi {{i64, i1}} [%checked_sum, %add], [%checked_product, %multiply]
  %exact = extractvalue {{i64, i1}} %checked, 0
  %has_wrapped = extractvalue {{i64, i1}} %checked, 1
  br i1 %has_wrapped, label %overflow, label %store
floordiv:
  %is_positive = icmp sgt i64 %b, 0
  br i1 %is_positive, label %divide, label %store
divide:
  %sign = ashr i64 %a, 63
  %flipped = xor i64 %a, %sign
  %unsigned = udiv i64 %flipped, %b
  %quotient = xor i64 %unsigned, %sign
  br label %store
min:
  %least = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  br label %store
max:
  %greatest = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  br label %store
store:
  %value = phi i64 [%first, %number], [%loaded, %load], [%exact, %check], [0, %floordiv],
    [%quotient, %divide], [%least, %min], [%greatest, %max]
  %result = getelementptr i64, ptr %frame, i64 %target
  store i64 %value, ptr %result
  %next = getelementptr i64, ptr %row, i64 4
  br label %each
overflow:
  %kind = inttoptr i64 {id(MemoryError)} to ptr
  call void {python_function("PyErr_SetString")}(ptr %kind, ptr @too_large)
  ret i32 0
end:
  ret i32 0
}}
declare {{i64, i1}} @llvm.sadd.with.overflow.i64(i64, i64)
declare {{i64, i1}} @llvm.smul.with.overflow.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
"""
