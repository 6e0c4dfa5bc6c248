"""Names what is inside a call's arguments, in the same way when saving and when loaded."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any


def paths_in(given: Mapping[str, Any], whole: Container[str] = ()) -> dict[str, Any]:
    """The things in nested tuples, lists and dicts, by paths such as `batch.0`.

    One whose path is in `whole` is not entered.
    """

    def walk(path: str, x: Any) -> Iterator[tuple[str, Any]]:
        if path in whole or not isinstance(x, Mapping | tuple | list):
            yield path, x
            return
        for key, item in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from walk(f"{path}.{key}", item)

    return dict(pair for name, x in given.items() for pair in walk(name, x))


def describe_call(names: Sequence[str], types: Sequence[object]) -> str:
    return ", ".join(f"{name}: {type}" for name, type in zip(names, types, strict=True))
