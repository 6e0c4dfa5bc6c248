"""Random gathers, scatters, searches and contractions against PyTorch, with their gradients.

Numbers come from a few small values, so that ties, zeros and NaN are common.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import opweld
from opweld import ops
from opweld.ops.indexing import runs, scatters, subscripts
from opweld.ops.indexing.lengths import with_length
from opweld.ops.math import scans
from opweld.transforms.indexing.rewrites import rewrite_indexing
from opweld.transforms.indexing.scatter_groups import group_scatters
from opweld.transforms.log import RewriteLog
from opweld.transforms.simplification import simplify

seeded = settings(max_examples=20, derandomize=True, database=None, deadline=None)
FINITE = [-2.0, -1.0, 0.0, 0.5, 1.0, 3.0]
WILD = [*FINITE, np.nan, np.inf, -np.inf]
TORCH_NAMES = {"max": "amax", "min": "amin"}


def numbers(shape, choices=FINITE, dtype=np.float64):
    return arrays.arrays(dtype, shape, elements=st.sampled_from(choices), fill=st.nothing())


def positions(shape, stop, start=0):
    return numbers(shape, range(start, stop), np.int64)


def shapes(least=1):
    return arrays.array_shapes(max_dims=3, min_side=least, max_side=4)


def axis_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


def optimized(graph):
    log = RewriteLog()
    return group_scatters(rewrite_indexing(simplify(opweld.to_prim(graph)), log), log)


def assert_agrees(ours, theirs, *inputs, gradients=True):
    """Compares the result as built and as optimized, then the gradient of each float input."""
    tensors = [torch.tensor(x, requires_grad=gradients and x.dtype.kind == "f") for x in inputs]
    expected = theirs(*tensors)
    graph = opweld.trace(ours, *inputs)
    for version in (graph, optimized(graph)):
        result = torch.tensor(opweld.interpret(version)(*inputs))
        torch.testing.assert_close(result, expected.detach(), equal_nan=True)
    if expected.requires_grad:
        seed = np.random.default_rng(0).uniform(1, 2, expected.shape)
        leaves = [x for x in tensors if x.requires_grad]
        wanted = torch.autograd.grad(expected, leaves, torch.tensor(seed), materialize_grads=True)

        def loss(*values):
            flat = with_length("loss", subscripts.flatten(ours(*values)), 0, seed.size)
            return ops.sum(flat * seed.ravel())

        backward = opweld.trace(loss, *inputs)
        found = opweld.interpret(optimized(opweld.vjp(backward)))(*inputs, np.array(1.0))
        found = found if isinstance(found, tuple) else (found,)
        torch.testing.assert_close(tuple(map(torch.tensor, found)), wanted, equal_nan=True)


@pytest.mark.parametrize("kind", ["sum", "prod", "mean", "max", "min"])
@seeded
@given(
    data=st.data(),
    include_self=st.booleans(),
    numbers_are=st.sampled_from(["finite", "wild", "whole"]),
)
def test_scatter_reduce(kind, data, include_self, numbers_are):
    shape = data.draw(shapes())
    axis = data.draw(axis_of(shape))
    covered = [data.draw(st.integers(1, size)) for size in shape]
    covered[axis] = data.draw(st.integers(0, 6))
    held = [data.draw(st.sampled_from([1, size])) for size in covered]
    index = data.draw(positions(tuple(held), shape[axis]))
    choices = {"finite": (FINITE,), "wild": (WILD,), "whole": (range(-5, 5), np.int32)}[numbers_are]
    base, source = (data.draw(numbers(tuple(s), *choices)) for s in (shape, covered))
    how = TORCH_NAMES.get(kind, kind)
    assert_agrees(
        lambda b, i, s: ops.scatter(
            b, ops.broadcast_to(i, covered), s, axis, kind=kind, include_self=include_self
        ),
        lambda b, i, s: b.scatter_reduce(
            axis, i.expand(covered), s, how, include_self=include_self
        ),
        *(base, index, source),
        gradients=numbers_are == "finite" and covered[axis] > 0,
    )


@seeded
@given(st.data(), st.sampled_from(["prod", "mean", "max", "min"]), st.booleans())
def test_index_reduce(data, kind, include_self):
    shape = data.draw(shapes())
    axis = data.draw(axis_of(shape))
    index = data.draw(positions(st.integers(1, 6), shape[axis]))
    base = data.draw(numbers(shape))
    source = data.draw(numbers(base.take(index, axis).shape))
    how = TORCH_NAMES.get(kind, kind)
    assert_agrees(
        lambda b, i, s: ops.scatter_slices(b, i, s, axis, kind=kind, include_self=include_self),
        lambda b, i, s: b.index_reduce(axis, i, s, how, include_self=include_self),
        *(base, index, source),
    )


@seeded
@given(st.data())
def test_gather(data):
    shape = data.draw(shapes())
    axis = data.draw(axis_of(shape))
    covered = [data.draw(st.integers(0, size)) for size in shape]
    covered[axis] = data.draw(st.integers(0, 6))
    held = tuple(data.draw(st.sampled_from([1, size])) for size in covered)
    assert_agrees(
        lambda x, i: ops.gather(x, ops.broadcast_to(i, covered), axis),
        lambda x, i: x.gather(axis, i.expand(covered)),
        *(data.draw(numbers(shape)), data.draw(positions(held, shape[axis]))),
    )


@st.composite
def subscript(draw, shape):
    """A key for an array of `shape` that mixes every kind of entry."""
    key, axis = [], 0
    while axis < len(shape):
        size, span = shape[axis], draw(st.integers(1, len(shape) - axis))
        entry = draw(
            st.one_of(
                st.integers(-size, size - 1),
                st.slices(size),
                positions(st.sampled_from([(), (1,), (2,), (3, 1)]), size, -size),
                numbers(shape[axis : axis + span], [False, True], np.bool_),
                st.none(),
            )
        )
        key.append(entry)
        axis += span if getattr(entry, "dtype", None) == np.bool_ else entry is not None
    start = draw(st.integers(0, len(key)))
    return tuple(key[:start] + [...] + key[start + 1 :] if draw(st.booleans()) else key)


def read_by_numpy(x, key):
    try:
        return x[key]
    except IndexError:
        assume(False)


@settings(seeded, max_examples=150)
@given(st.data())
def test_getitem_follows_numpy(data):
    shape = data.draw(arrays.array_shapes(max_dims=4, max_side=3))
    x, key = np.arange(np.prod(shape)).reshape(shape), data.draw(subscript(shape))
    expected = read_by_numpy(x, key)
    result = opweld.interpret(optimized(opweld.trace(lambda x: x[key], x)))(x)
    np.testing.assert_array_equal(result, expected, strict=True)


@settings(seeded, max_examples=50)
@given(st.data(), st.booleans())
def test_index_put(data, accumulate):
    x = data.draw(numbers(shapes()))
    key = [k for k in data.draw(subscript(x.shape)) if k is not None and k is not ...]
    key = tuple(k if isinstance(k, np.ndarray) else slice(None) for k in key)
    assume(any(isinstance(k, np.ndarray) for k in key))
    picked = read_by_numpy(x, key).shape
    values = data.draw(numbers(tuple(data.draw(st.sampled_from([1, n])) for n in picked)))

    def indices(convert):
        return [convert(k) if isinstance(k, np.ndarray) else None for k in key]

    assert_agrees(
        lambda x, v: ops.index_put(x, indices(ops.constant), v, accumulate=accumulate),
        lambda x, v: torch.ops.aten.index_put(x, indices(torch.tensor), v, accumulate),
        *(x, values),
    )


@seeded
@given(st.data())
def test_masks(data):
    x = data.draw(numbers(shapes(0)))
    mask = data.draw(numbers(x.shape[data.draw(st.integers(0, 1)) :], [False, True], np.bool_))
    source = data.draw(numbers(int(np.broadcast_to(mask, x.shape).sum())))
    assert_agrees(ops.nonzero, torch.nonzero, x)
    assert_agrees(subscripts.masked_select, torch.masked_select, x, mask)
    assert_agrees(subscripts.masked_scatter, torch.masked_scatter, x, mask, source)


@settings(seeded, max_examples=40)
@given(st.data(), st.booleans(), st.sampled_from([(), (2,)]))
def test_searchsorted_on_any_boundaries(data, right, rows):
    kinds = st.sampled_from([(WILD, np.float32), (WILD, np.float64), (range(-3, 4), np.int32)])
    boundaries = data.draw(numbers((*rows, data.draw(st.integers(0, 20))), *data.draw(kinds)))
    x = data.draw(numbers((*rows, 9), *data.draw(kinds)))
    assert_agrees(
        lambda b, x: ops.searchsorted(b, x, right=right),
        lambda b, x: torch.searchsorted(b, x, right=right),
        *(boundaries, x),
    )


@seeded
@given(st.data(), st.booleans())
def test_sorts_and_scans(data, descending):
    wild, x = (data.draw(numbers(shapes(), choices)) for choices in (WILD, FINITE))
    axis, kind = data.draw(axis_of(wild.shape)), "max" if descending else "min"
    for part in (0, 1):
        assert_agrees(
            lambda x, part=part: ops.sort(x, axis, descending=descending)[part],
            lambda x, part=part: x.sort(dim=axis, descending=descending, stable=True)[part],
            wild,
        )
        assert_agrees(
            lambda x, part=part: scans.running_extreme(kind, x, axis)[part],
            lambda x, part=part: getattr(x, f"cum{kind}")(axis)[part],
            wild,
        )
    axis = data.draw(axis_of(x.shape))
    assert_agrees(lambda x: ops.cumsum(x, axis), lambda x: x.cumsum(axis), x)
    assert_agrees(lambda x: ops.cumprod(x, axis), lambda x: x.cumprod(axis), x)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@seeded
@given(data=st.data(), has_end=st.booleans(), padding=st.sampled_from([None, 0, -1]))
def test_embedding_bag(mode, data, has_end, padding):
    lengths = data.draw(positions(st.integers(1, 4), 4))
    offsets = np.concatenate([[0], lengths.cumsum()])[: len(lengths) + has_end]
    weight = data.draw(numbers((4, 2), WILD if mode == "max" else FINITE))
    ids, scale = data.draw(positions(int(lengths.sum()), 4)), data.draw(numbers(int(lengths.sum())))

    def bags(function):
        options = {"mode": mode, "include_last_offset": has_end, "padding_idx": padding}
        return lambda w, i, o, s: function(
            weight=w, offsets=o, **options, per_sample_weights=s if mode == "sum" else None, ids=i
        )

    theirs = bags(lambda ids, **options: F.embedding_bag(ids, **options))
    assert_agrees(bags(ops.embedding_bag), theirs, weight, ids, offsets, scale)


@settings(seeded, max_examples=40)
@given(
    st.data(), st.sampled_from(["sum", "prod", "mean", "max", "min"]), st.sampled_from([None, 2])
)
def test_segment_reduce(data, kind, initial):
    lengths = data.draw(positions(st.integers(1, 4), 4))
    x = data.draw(numbers((int(lengths.sum()), 2)))
    name = data.draw(st.sampled_from(["lengths", "offsets"]))
    bounds = lengths if name == "lengths" else np.concatenate([[0], lengths.cumsum()])
    assume(len(x))
    assert_agrees(
        lambda x, b: ops.segment_reduce(x, kind, initial=initial, **{name: b}),
        lambda x, b: torch.segment_reduce(x, kind, initial=initial, unsafe=True, **{name: b}),
        *(x, bounds),
    )


@seeded
@given(st.data())
def test_repeats_and_counts(data):
    x = data.draw(numbers(shapes()))
    axis = data.draw(axis_of(x.shape))
    repeats = data.draw(positions(data.draw(st.sampled_from([1, x.shape[axis]])), 4))
    assert_agrees(
        lambda x, r: runs.repeat_interleave(x, r, axis),
        lambda x, r: x.repeat_interleave(r, axis),
        *(x, repeats),
    )
    assert_agrees(
        lambda r: scatters.bincount(r, minlength=2), lambda r: r.bincount(minlength=2), repeats
    )


@settings(seeded, max_examples=60)
@given(st.data())
def test_einsum(data):
    # The long axes are those that stay apart from their neighbours, as batch axes.
    extents = {label: data.draw(st.sampled_from([0, 1, 2, 2, 3, 3, 17])) for label in "abcD"}
    terms = data.draw(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=4))
    rng, operands = np.random.default_rng(0), []
    for position, term in enumerate(terms):
        own = {label: data.draw(st.sampled_from([n, n, n, 1])) for label, n in extents.items()}
        dots = data.draw(st.sampled_from([None, None, (), (2,), (3, 1)]))
        terms[position] = term if dots is None else f"{term[:1]}... {term[1:]}"
        shape = [own[label] for label in term]
        operands.append(rng.normal(size=(*shape[:1], *(dots or ()), *shape[1:])))
    labels = data.draw(st.permutations(sorted(set("".join(terms)) & set(extents))))
    output = "".join(labels[: data.draw(st.integers(0, len(labels)))])
    equation = ",".join(terms) + data.draw(st.sampled_from(["", f"->{output}", f"->...{output}"]))
    assert_agrees(
        lambda *xs: ops.einsum(equation, *xs), lambda *xs: torch.einsum(equation, *xs), *operands
    )
