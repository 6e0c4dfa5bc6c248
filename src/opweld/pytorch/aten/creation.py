"""Ops that make tensors from numbers, at random or not, and numbers from tensors."""

import re
from collections.abc import Callable
from typing import Any

from opweld.ir import dtypes, sizes
from opweld.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64
from opweld.ir.graph import Value
from opweld.ir.sizes import Poly, Size
from opweld.ops.math import random
from opweld.ops.primitives.pointwise import cast, equal, log1p, stop_gradient, where
from opweld.ops.primitives.sources import iota
from opweld.ops.primitives.views import broadcast_to, expand_dims, reshape
from opweld.pytorch.aten.scalars import as_scalar, calculate
from opweld.pytorch.aten.table import Decline, Site, lowers


def _filled(value: Any, site: Site) -> Value:
    return broadcast_to(cast(value, site.dtype), site.shape)


@lowers("zeros", "zeros_like", "new_zeros", "zero")
@lowers("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def _zeros(*_: Any, site: Site, **__: Any) -> Value:
    return _filled(0, site)


@lowers("ones", "ones_like", "new_ones")
def _ones(*_: Any, site: Site, **__: Any) -> Value:
    return _filled(1, site)


@lowers("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(*args: Any, site: Site, **_: Any) -> Value:
    return _filled(args[-1], site)


def _sequence(start: Any, step: Any, site: Site) -> Value:
    exact = [as_scalar(x) for x in (start, step)]
    steps = cast(iota(site.shape[0]), FLOAT64 if site.dtype in FLOATS else INT64)
    steps = steps if step == 1 else steps * cast(exact[1], steps.dtype)
    return cast(steps if start == 0 else steps + cast(exact[0], steps.dtype), site.dtype)


@lowers("arange")
def _arange(*bounds: Any, site: Site, **_: Any) -> Value:
    return _sequence(bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1, site)


@lowers("prims::iota")
def _iota(length: Size, *, start: Size, step: Size, site: Site, **_: Any) -> Value:
    return _sequence(start, step, site)


@lowers("linspace")
def _linspace(start: Any, end: Any, count: Size, *, site: Site, **_: Any) -> Value:
    first, last = (cast(cast(x, site.dtype), FLOAT64) for x in (start, end))
    step, position = (last - first) / sizes.maximum(count - 1, 1), iota(count)
    # Counting from the nearer end makes both ends exact.
    from_start = position < sizes.maximum(count // 2, 1)
    points = where(from_start, first + step * position, last - step * (count - 1 - position))
    return cast(points, site.dtype)


@lowers("eye")
def _eye(*_: Any, site: Site, **__: Any) -> Value:
    rows, columns = map(iota, site.shape)
    return cast(equal(expand_dims(rows, 1), columns), site.dtype)


def _random(*names: str) -> Callable[[Callable[..., Value]], Any]:
    """Registers a function from a key, the site and the op's arguments to the draw."""

    def register(draw: Callable[..., Value]) -> Any:
        def lowering(*args: Any, site: Site, generator: Any = None, **_: Any) -> Value:
            if generator is not None:
                raise Decline
            return cast(draw(site.random_key(), site, *args), site.dtype)

        lowers(*names)(lowering)
        return draw

    return register


@_random("rand", "rand_like")
def _rand(key: Value, site: Site, *_: Any) -> Value:
    return random.uniform(key, site.shape, site.dtype)


@_random("uniform")
def _uniform(key: Value, site: Site, like: Value, low: Any, high: Any) -> Value:
    low, high = cast(low, site.dtype), cast(high, site.dtype)
    return _rand(key, site) * (high - low) + low


@_random("randn", "randn_like")
def _randn(key: Value, site: Site, *_: Any) -> Value:
    return random.normal(key, site.shape, site.dtype)


@_random("normal_functional")
def _normal(key: Value, site: Site, like: Value, mean: Any, std: Any) -> Value:
    return _randn(key, site) * std + mean


@_random("normal")
def _normal_around(key: Value, site: Site, mean: Any, std: Any, *_: Any) -> Value:
    mean, std = (stop_gradient(cast(x, site.dtype)) for x in (mean, std))
    site.require(std >= 0, "normal needs a standard deviation of at least 0")
    return _randn(key, site) * std + mean


@_random("exponential")
def _exponential(key: Value, site: Site, like: Value, rate: Any) -> Value:
    # Half a step keeps the draw above 0, where Gumbel noise takes its logarithm.
    drawn = random.uniform(key, site.shape, FLOAT64) + 2.0**-54
    return -log1p(-where(drawn < 1, drawn, 0.5)) / rate


@_random("randint")
def _randint(key: Value, site: Site, *args: Any) -> Value:
    return _integers(key, site, *args[:-1])


@_random("randint_like.default", "randint_like.low_dtype")
def _randint_like(key: Value, site: Site, like: Value, *bounds: Size) -> Value:
    return _integers(key, site, *bounds)


def _integers(key: Value, site: Site, *bounds: Size) -> Value:
    low, high = (0, *bounds)[-2:]
    if not isinstance(high - low, Poly) and high - low > 2**40:  # type: ignore[operator]
        raise Decline
    return random.randint(key, site.shape, low, high)


@_random("bernoulli")
def _bernoulli(key: Value, site: Site, x: Value, chance: Any = None) -> Value:
    if isinstance(chance, int | float):
        return random.bernoulli(key, site.shape, chance)
    chance = x if chance is None else chance
    site.require((chance >= 0) & (chance <= 1), "bernoulli needs probabilities in [0, 1]")
    return random.uniform(key, site.shape, dtypes.accumulator(chance.dtype)) < chance


@lowers("native_dropout")
def _native_dropout(x: Value, rate: Any, train: bool | None, *, site: Site) -> list[Value]:
    if not isinstance(rate, int | float):
        raise Decline
    if train is False or rate == 0:
        return [x, broadcast_to(cast(True, BOOL), x.shape)]
    kept = random.bernoulli(site.random_key(), x.shape, 1 - rate)
    return [random.drop(x, kept, rate), kept]


@lowers("_local_scalar_dense", "item")
def _item(x: Value) -> Value:
    return as_scalar(stop_gradient(reshape(x, ())))


@lowers("sym_size.int")
def _size(x: Value, axis: int) -> Size:
    return x.shape[axis]


@lowers("sym_numel")
def _numel(x: Value) -> Size:
    return sizes.product(x.shape)


@lowers("sym_stride.int")
def _stride(x: Value, axis: int, *, site: Site) -> Size:
    return site.strides()[0][axis]


@lowers("sym_storage_offset")
def _storage_offset(x: Value, *, site: Site) -> Size:
    return site.strides()[1]


@lowers("_assert_scalar", "_assert_async")
def _assert(condition: Any, message: str = "an assertion failed", *, site: Site) -> None:
    if found := re.match("Runtime assertion failed for expression (.*) on node", message):
        message = f"the code needs {found[1]} of a size or number that this line takes from data"
    site.require(condition, message)


@lowers("sym_constrain_range", "sym_constrain_range_for_size")
def _constrain(number: Any, *, site: Site, **bounds: int | None) -> None:
    for name, comparison, word in (("min", "ge", "least"), ("max", "le", "most")):
        if (bound := bounds.get(name)) is not None:
            site.require(
                calculate(comparison, (number, bound)), f"a size must be at {word} {bound}"
            )
