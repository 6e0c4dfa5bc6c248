"""What an archive holds, and its members. docs/saving.md describes the format."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors

from opweld.errors import Error, InvalidArgument, Refused, require
from opweld.ir import dtypes
from opweld.ir.graph import Graph, Type, Value
from opweld.ir.interning import cached
from opweld.ir.source import current_source
from opweld.runtime import cache
from opweld.runtime.archives import outlines
from opweld.runtime.archives.conditions import parse_condition
from opweld.runtime.archives.container import TENSORS, read_members, write_members
from opweld.runtime.array_files import from_safetensors, to_safetensors

STEP = "step.json"
KINDS = ("inference", "training")
Plain = bool | int | float | str | None
_MALFORMED = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, NotImplementedError),
    *(RecursionError, TypeError, ValueError),
)


class Version:
    """The step for the arguments that fit one graph and a `condition` on its named sizes.

    The graph's inputs are `count` arguments, then named state, then a seed if it is `random`. It
    returns {"result": what the call returns, "state": the new value of some state, by name}.
    """

    def __init__(self, text: str, count: int, condition: str, random: bool) -> None:
        self.text, self.condition, self.random = text, condition, random
        self.key = cache.key_of(text, str(count))
        outline = self._outline(count)
        self.signature, self.output_count = outline.signature, outline.output_count
        self.arguments, others = self.signature.inputs, outline.others
        require(
            len(self.arguments) == count and len(others) >= random, "a graph has too few inputs"
        )
        self.state = others[: len(others) - random]
        require(not random or others[-1].type == Type((), dtypes.INT64), "a seed is no int64")
        symbols = self.signature.symbols
        require(all(symbol.least > 0 for symbol in symbols), "a named size may be 0")
        self.holds = parse_condition(condition, [symbol.name for symbol in symbols])

        places = {x.name: position for position, x in enumerate(self.state, count)}
        require(len(places) == len(self.state), "a graph takes some state twice")
        self.result, written = outline.structure["result"], outline.structure["state"]
        self.written = set(written)
        self.updates = {at: places[name] for name, at in written.items()}

    @cached
    def graph(self) -> Graph:
        from opweld.ops.control.custom import Custom
        from opweld.transforms.serialization import from_json

        graph = from_json(self.text)
        # So the text alone decides the graph, whatever ops this program has defined.
        require(not any(isinstance(x.op, Custom) for x in graph.nodes), "a graph has a user's op")
        return graph

    def _outline(self, count: int) -> outlines.Outline:
        if content := cache.read(self.key):
            return outlines.from_bytes(content)
        outline = outlines.outline_of(self.graph, count)
        cache.write(self.key, outlines.to_bytes(outline))
        return outline


@dataclass(frozen=True)
class Contents:
    """`parameters` names the positional arguments of a call.

    `arguments` are the arrays within a call's arguments, and `fixed` the Python values that the
    step was compiled for, each by its path. `aliases` gives further names for tied state.
    """

    kind: str
    parameters: Sequence[str]
    arguments: Sequence[str]
    fixed: Mapping[str, Plain]
    versions: Sequence[Version]
    state: Mapping[str, np.ndarray]
    aliases: Mapping[str, str]


def write_archive(path: str | os.PathLike[str], contents: Contents) -> None:
    graphs = {f"graph{number}.json": x for number, x in enumerate(contents.versions)}
    step = {name: getattr(contents, name) for name in ("kind", "parameters", "arguments", "fixed")}
    step["versions"] = [
        {"graph": name, "condition": x.condition, "random": x.random} for name, x in graphs.items()
    ]
    step |= {"aliases": contents.aliases} if contents.aliases else {}
    members = {STEP: json.dumps(step, indent=1).encode()}
    members |= {name: version.text.encode() for name, version in graphs.items()}
    write_members(path, members | {TENSORS: to_safetensors(contents.state)})


def read_archive(path: str | os.PathLike[str]) -> Contents:
    try:
        return _contents(read_members(path))
    except Refused as error:
        problem = str(error)
    except Error as error:
        problem = error.message
    except OSError as error:
        problem = error.strerror or str(error)
    except (zipfile.BadZipFile, safetensors.SafetensorError) as error:
        problem = f"it is damaged ({error})"
    except _MALFORMED as error:
        problem = f"it is malformed ({type(error).__name__}: {error})"
    raise InvalidArgument(f"cannot load {os.fspath(path)}: {problem[:600]}", current_source())


def _contents(members: dict[str, bytes]) -> Contents:
    step = json.loads(members.pop(STEP))
    require(step["kind"] in KINDS, f"its kind is not one of {', '.join(KINDS)}")
    parameters, arguments = (_names(step[key]) for key in ("parameters", "arguments"))
    require(all(isinstance(x, Plain) for x in step["fixed"].values()), "a fixed value is nested")
    state = from_safetensors(members.pop(TENSORS))
    versions = [
        Version(members.pop(x["graph"]).decode(), len(arguments), x["condition"], bool(x["random"]))
        for x in step["versions"]
    ]
    require(versions, "it has no graph")
    require(not members, f"it has members that a step does not use: {', '.join(members)}")
    for version in versions:
        for x in version.state:
            _check_state(x, state)
    aliases = step.get("aliases", {})
    is_sound = all(name not in state and first in state for name, first in aliases.items())
    require(is_sound, "an alias does not name a tensor anew")
    return Contents(step["kind"], parameters, arguments, step["fixed"], versions, state, aliases)


def _names(given: Any) -> list[str]:
    are_names = isinstance(given, list) and all(isinstance(name, str) for name in given)
    require(are_names and len(set(given)) == len(given), "its arguments need distinct names")
    return given


def _check_state(x: Value, state: Mapping[str, np.ndarray]) -> None:
    require(x.name in state, f"it lacks the tensor {x.name}")
    array = state[x.name]
    found = Type(array.shape, array.dtype)
    require(found == x.type, f"the tensor {x.name} is {found}, and the graph needs {x.type}")
    if array.dtype == dtypes.BOOL:
        require(array.view(np.uint8).max(initial=0) <= 1, f"a bool in {x.name} is neither 0 nor 1")
