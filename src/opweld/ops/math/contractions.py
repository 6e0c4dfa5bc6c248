"""Contractions as a series of matrix products over views, and grids of coordinates."""

import functools
import math
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import opt_einsum

from opweld.ir import dtypes, sizes
from opweld.ir.graph import Op, Type, Value, reject
from opweld.ir.sizes import Size, product
from opweld.ops.primitives.indexing import Take, along_axis
from opweld.ops.primitives.pointwise import cast
from opweld.ops.primitives.products import SHORTEST_MATRIX_AXIS, Matmul
from opweld.ops.primitives.reductions import normalize_axes, reduce
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import (
    broadcast_to,
    concat,
    narrow,
    normalize_axis,
    reshape,
    squeeze,
    transpose,
)


@dataclass(frozen=True)
class _Term:
    """A tensor with a distinct label on each axis, and no axis of size 1."""

    value: Value
    labels: str

    def extents(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def summed_to(self, needed: str) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(reduce(self.value, "sum", axes), _only(self.labels, needed))

    def arranged(self, labels: str) -> Value:
        """The value with its axes in the order of `labels`, and size 1 for those it lacks."""
        order = [self.labels.index(label) for label in _only(labels, self.labels)]
        extents = self.extents()
        return reshape(transpose(self.value, order), [extents.get(label, 1) for label in labels])


def _only(labels: str, kept: str) -> str:
    return "".join(label for label in labels if label in kept)


def _without(labels: str, dropped: str) -> str:
    return "".join(label for label in labels if label not in dropped)


def _term(x: Value, labels: str) -> _Term:
    """Drops the axes of size 1, which broadcast, and takes the diagonal of a repeated label."""
    units = [axis for axis, size in enumerate(x.shape) if size == 1]
    x, labels = squeeze(x, units), "".join(c for a, c in enumerate(labels) if a not in units)
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) != axis:
            x = squeeze(Take(axis)(x, along_axis(iota(x.shape[first]), first, x.ndim)), [axis])
            labels = labels[:axis] + labels[axis + 1 :]
    return _Term(x, labels)


def _matrix_axis(group: str, holders: Sequence[_Term], others: tuple[int, int]) -> str:
    """The labels of `group` to merge into one axis of a matrix. The rest become batch axes.

    Labels that are neighbours in every operand merge into an axis with one stride. That is
    worth more products, unless it leaves a short axis or makes the batch outgrow the operands.
    """
    extents = holders[0].extents()
    runs = [group[a:b] for a in range(len(group)) for b in range(a + 1, len(group) + 1)]
    runs = [run for run in runs if all(run in term.labels for term in holders)]
    best = max(runs, key=lambda run: _estimate(run, extents), default="")
    length = _estimate(best, extents)
    worthwhile = length >= SHORTEST_MATRIX_AXIS and length * sum(others) >= math.prod(others)
    return best if worthwhile else group


def _estimate(labels: str, extents: dict[str, Size]) -> int:
    return sizes.estimate(product(extents[label] for label in labels))


def _contract(a: _Term, b: _Term, needed: str) -> _Term:
    """The product of two terms, summed over all labels but the `needed` ones."""
    a, b = a.summed_to(needed + b.labels), b.summed_to(needed + a.labels)
    # The last label of the result belongs along the columns, which are contiguous.
    last = _only(needed, a.labels + b.labels)[-1:]
    if last and last not in b.labels:
        a, b = b, a
    extents, labels = a.extents() | b.extents(), a.labels + _without(b.labels, a.labels)
    inner = _without(a.labels, needed)
    if not inner:
        labels = _only("".join(dict.fromkeys(needed)), labels)
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    rows, columns = _without(a.labels, b.labels), _without(b.labels, a.labels)
    m, k, n = (_estimate(group, extents) for group in (rows, inner, columns))
    rows, columns = _matrix_axis(rows, [a], (k, n)), _matrix_axis(columns, [b], (m, k))
    inner = _matrix_axis(inner, [a, b], (m, n))
    batch = _without(labels, rows + inner + columns)

    def shape(labels: str) -> list[Size]:
        return [extents[label] for label in labels]

    def matrices(term: _Term, down: str, across: str) -> Value:
        whole = broadcast_to(term.arranged(batch + down + across), shape(batch + down + across))
        return reshape(whole, [*shape(batch), product(shape(down)), product(shape(across))])

    result = Matmul()(matrices(a, rows, inner), matrices(b, inner, columns))
    labels = batch + rows + columns
    return _Term(reshape(result, shape(labels)), labels).summed_to(needed)


def _order(terms: Sequence[_Term], output: str) -> Sequence[tuple[int, ...]]:
    """Which terms to contract at each step. Their result goes to the end of the list."""
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    held = "".join(term.labels for term in terms)
    equation = f"{','.join(term.labels for term in terms)}->{_only(output, held)}"
    shapes = [[max(sizes.estimate(size), 2) for size in term.value.shape] for term in terms]
    return opt_einsum.contract_path(equation, *map(tuple, shapes), shapes=True)[0]


@dataclass(frozen=True)
class Einsum(Op):
    """`equation` has an explicit output, and neither spaces nor an ellipsis."""

    equation: str
    name = "einsum"

    def _sides(self) -> tuple[list[str], str]:
        inputs, output = self.equation.split("->")
        return inputs.split(","), output

    def infer(self, *operands: Type) -> Type:
        inputs, output = self._sides()
        extents: dict[str, Size] = {}
        for labels, operand in zip(inputs, operands, strict=True):
            for label, size in zip(labels, operand.shape, strict=True):
                known = extents.get(label, 1)
                on_diagonal = size != operand.shape[labels.index(label)]
                if on_diagonal or (1 not in (size, known) and size != known):
                    got = " and ".join(str(operand.shape) for operand in operands)
                    reject("einsum", f"one size for {label} in {self.equation}", got)
                extents[label] = size if known == 1 else known
        return Type(tuple(extents[label] for label in output), operands[0].dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        wide = [x.astype(np.float64) if x.dtype in dtypes.FLOATS else x for x in arrays]
        return np.einsum(self.equation, *wide, optimize=len(arrays) > 2)

    def decompose(self, *operands: Value) -> Value:
        inputs, output = self._sides()
        terms = [_term(x, labels) for x, labels in zip(operands, inputs, strict=True)]
        for step in _order(terms, output):
            result, *chosen = (terms.pop(position) for position in sorted(step, reverse=True))
            while chosen:
                other = chosen.pop()
                needed = "".join(term.labels for term in (*terms, *chosen)) + output
                result = _contract(other, result, needed)
            terms.append(result)
        return terms[0].summed_to(output).arranged(output)


def _spelled_out(equation: str, operands: Sequence[Value]) -> str:
    """The equation with letters in place of each ellipsis, and with an explicit output."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if len(inputs) != len(operands):
        reject("einsum", f"{len(inputs)} operands for {equation!r}", len(operands))
    for labels in (*inputs, output):
        if set(labels.replace("...", "", 1)) - set(string.ascii_letters):
            reject("einsum", "letters and at most one ... in each term", repr(labels))
    spans = []
    for labels, x in zip(inputs, operands, strict=True):
        spans.append(x.ndim - len(labels.replace("...", "")))
        if spans[-1] < 0 or (spans[-1] and "..." not in labels):
            reject("einsum", f"an operand with the axes {labels!r}", x.type)
    unused = _without(string.ascii_letters, equation)
    if max(spans) > len(unused):
        reject("einsum", f"at most {len(string.ascii_letters)} distinct axes", repr(equation))
    dots = unused[: max(spans)]
    if not arrow:
        counts = Counter(_only(left, string.ascii_letters))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    pairs = zip(inputs, spans, strict=True)
    left = ",".join(labels.replace("...", dots[len(dots) - span :]) for labels, span in pairs)
    output = output.replace("...", dots)
    if len(set(output)) != len(output) or _without(output, left):
        reject("einsum", "distinct output labels that occur in an operand", repr(equation))
    return f"{left}->{output}"


def einsum(equation: str, *operands: Value) -> Value:
    """A sum of products in Einstein's notation. Axes of size 1 broadcast."""
    op = Einsum(_spelled_out(equation, operands))
    dtype = functools.reduce(dtypes.promote, (x.dtype for x in operands))
    if dtype == dtypes.BOOL:
        return op(*(cast(x, dtypes.INT64) for x in operands)) > 0
    return op(*(cast(x, dtype) for x in operands))


def tensordot(a: Value, b: Value, axes: int | Sequence[Sequence[int]] = 2) -> Value:
    """Sums products over the last `axes` of `a` and the first of `b`, or over two lists of axes."""
    if isinstance(axes, int):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            reject("tensordot", f"a number of axes in [0, {min(a.ndim, b.ndim)}]", axes)
        axes = range(a.ndim - axes, a.ndim), range(axes)
    of_a, of_b = axes
    if len(normalize_axes("tensordot", of_a, a.ndim)) != len(
        normalize_axes("tensordot", of_b, b.ndim)
    ):
        reject("tensordot", "equally many axes of both operands", axes)
    left, right = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for mine, theirs in zip(of_a, of_b, strict=True):
        right[normalize_axis("tensordot", theirs, b.ndim)] = left[mine]
    other = "".join(right)
    return einsum(f"{left},{other}->{_without(left, other)}{_without(other, left)}", a, b)


def cross(a: Value, b: Value, axis: int) -> Value:
    """By components. Rotated copies would be gathers, whose gradients are scatters."""
    x, y = ([narrow(vectors, axis, at, 1) for at in range(3)] for vectors in (a, b))
    return concat([x[i] * y[j] - x[j] * y[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def meshgrid(*lines: Value, indexing: str = "ij") -> tuple[Value, ...]:
    """Each line, repeated over the grid that all of them span. `xy` swaps the first two axes."""
    if indexing not in ("ij", "xy"):
        reject("meshgrid", "the indexing 'ij' or 'xy'", repr(indexing))
    if any(line.ndim > 1 for line in lines):
        reject("meshgrid", "scalars or flat tensors", ", ".join(str(x.type) for x in lines))
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [product(lines[axis].shape) for axis in axes]
    laid = (along_axis(line, axis, len(axes)) for line, axis in zip(lines, axes, strict=True))
    return tuple(broadcast_to(line, shape) for line in laid)


def cartesian_prod(*lines: Value) -> Value:
    """A row for each way to pick one element of every line. A single line is returned as it is."""
    if not lines or any(line.ndim != 1 for line in lines):
        reject("cartesian_prod", "flat tensors", ", ".join(str(x.type) for x in lines) or "none")
    columns = [along_axis(grid, 0, 2) for grid in meshgrid(*lines)]
    return concat(columns, 1) if len(lines) > 1 else lines[0]
