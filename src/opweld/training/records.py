"""Records are nested dicts. Inside a graph or a workspace, each leaf goes by its dotted path."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from opweld.ir.graph import reject


def flatten_record(record: Any, path: str = "") -> dict[str, Any]:
    """The leaves of `record` by their paths, which start with `path`."""
    if not isinstance(record, Mapping):
        return {path: record}
    leaves: dict[str, Any] = {}
    for key, item in record.items():
        if not isinstance(key, str) or not key:
            reject("a record", "names that are strings, and not empty", repr(key))
        inner = flatten_record(item, f"{path}.{key}" if path else key)
        if repeated := sorted(inner.keys() & leaves.keys()):
            reject("a record", "each name once", f"{repeated[0]!r} twice")
        leaves |= inner
    return leaves


def describe_choices(name: object, known: Iterable[str]) -> str:
    """A few of the known names, for an error about `name`: the closest come first."""
    known = list(known)
    closest = difflib.get_close_matches(str(name), known, n=8, cutoff=0)
    return ", ".join([*map(repr, closest), *["..."] * (len(known) > len(closest))]) or "(none yet)"
