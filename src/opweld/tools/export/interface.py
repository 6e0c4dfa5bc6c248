"""What the exported functions take, worked out from an archive's versions."""

import ast
import enum
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opweld.ir import sizes
from opweld.ir.dtypes import DType
from opweld.ir.graph import Value
from opweld.ir.sizes import Atom, Shape, Size
from opweld.runtime.archives.arguments import paths_in
from opweld.runtime.archives.contents import Contents, Version

MESSAGE_BYTES = 512
SCRATCH, SCRATCH_BYTES, MESSAGE, SEED, MOST = "scratch", "scratch_bytes", "message", "seed", "most"


class Status(enum.IntEnum):
    OK, BAD_SIZE, BAD_INDEX, BAD_VALUE, BAD_POINTER, TOO_SMALL = range(6)


@dataclass(frozen=True)
class Array:
    """`name` is that of the C parameter, and `shape` is in the names of sizes.

    A result whose shape does not follow from the sizes has None on every axis.
    """

    name: str
    dtype: DType
    shape: Sequence[Size | None]

    @property
    def is_open(self) -> bool:
        return None in self.shape

    @property
    def room(self) -> str:
        return f"room_{self.name}"

    @property
    def found(self) -> str:
        return f"shape_{self.name}"


class Interface:
    """The axes of the arguments that differ between calls become `sizes`, each named for its first."""

    def __init__(self, contents: Contents) -> None:
        last = contents.versions[-1]
        # One C function has one type, so a version with other ranks or dtypes cannot be reached.
        self.versions = [x for x in contents.versions if _kinds(x) == _kinds(last)]
        self.is_random = any(x.random for x in self.versions)
        self.sizes: list[str] = []
        self._taken: set[str] = set()
        self._by_extents: dict[Shape, Size] = {}
        self.inputs = [self._input(at, path) for at, path in enumerate(contents.arguments)]
        self.outputs = [self._output(path) for path in results_of(last)]

    @property
    def run_parameters(self) -> dict[str, str]:
        """The type of each in LLVM IR, by name."""
        types = dict.fromkeys(self.sizes, "i64")
        for x in (*self.inputs, *self.outputs):
            types |= {x.name: "ptr"} | ({x.room: "i64", x.found: "ptr"} if x.is_open else {})
        types |= {SEED: "i64"} if self.is_random else {}
        return types | {SCRATCH: "ptr", SCRATCH_BYTES: "i64", MESSAGE: "ptr"}

    def conditions(self, version: Version) -> list[str]:
        """What the version needs of `sizes`, in their names and with no other words of the file's."""
        named = self.named_sizes(version)
        names = {str(atom): str(size) for atom, size in named.items()}
        tree = ast.parse(version.condition, mode="eval").body
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = names.get(node.id, node.id)
        is_joined = isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And)
        axes = ((sizes.substitute(extent, named), size) for extent, size in self.axes(version))
        found = [f"{size} == {extent}" for extent, size in axes if extent != size]
        found += [f"{x.least} <= {named[x]}" for x in version.signature.symbols]
        found += map(ast.unparse, tree.values if is_joined else [tree])  # type: ignore[attr-defined]
        return [text for text in dict.fromkeys(found) if text != "True"]

    def named_sizes(self, version: Version) -> dict[Atom, Size]:
        """Each symbol of a version, as one of `sizes`."""
        found: dict[Atom, Size] = {}
        for extent, size in self.axes(version):
            if atom := sizes.as_atom(extent):
                found.setdefault(atom, size)
        return found

    def axes(self, version: Version) -> list[tuple[Size, Size]]:
        """What the version needs on an axis that varies, and the size that the caller gives it."""
        at = self.versions.index(version)
        return [(extents[at], size) for extents, size in self._by_extents.items()]

    def _input(self, position: int, path: str) -> Array:
        values = [version.arguments[position] for version in self.versions]
        shape = []
        for axis, extents in enumerate(zip(*(x.shape for x in values), strict=True)):
            is_fixed = isinstance(extents[0], int) and len(set(extents)) == 1
            if not is_fixed and extents not in self._by_extents:
                self.sizes.append(self._new_name(f"size_{path}_{axis}"))
                self._by_extents[extents] = sizes.symbol(self.sizes[-1])
            shape.append(extents[0] if is_fixed else self._by_extents[extents])
        return Array(self._new_name(f"in_{path}"), values[0].dtype, shape)

    def _output(self, path: str) -> Array:
        last = self.versions[-1]
        y, named = results_of(last)[path], self.named_sizes(last)
        shape = _substituted(y.shape, named)

        def agrees(version: Version) -> bool:
            given = {sizes.as_atom(size): extent for extent, size in self.axes(version)}
            return _substituted(shape, given) == results_of(version)[path].shape  # type: ignore[arg-type]

        is_known = y.type.leaves <= named.keys() and all(map(agrees, self.versions))
        name = self._new_name(f"out_{path}".replace("out_.", "out_").rstrip("_"))
        return Array(name, y.dtype, shape if is_known else [None] * y.ndim)

    def _new_name(self, text: str) -> str:
        """Each starts with a word of ours, so none is a keyword or a macro."""
        plain = re.sub(r"[^A-Za-z0-9]+", "_", text)[:48]
        tries = itertools.chain([plain], (f"{plain}_{n}" for n in itertools.count(2)))
        self._taken.add(name := next(x for x in tries if x not in self._taken))
        return name


def results_of(version: Version) -> dict[str, Value]:
    nested = version.result if isinstance(version.result, dict) else {"": version.result}
    return {
        path: version.graph.outputs[at] for path, at in paths_in(nested).items() if at is not None
    }


def _kinds(version: Version) -> object:
    results = results_of(version)
    return list(results), [(x.dtype, x.ndim) for x in (*version.arguments, *results.values())]


def _substituted(shape: Shape, values: Mapping[Atom, Size]) -> Shape:
    return tuple(sizes.substitute(size, values) for size in shape)
