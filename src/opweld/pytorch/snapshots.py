"""Undoes what a trace does to a model's attributes, and says what a call must repeat."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from opweld.pytorch.survey import Survey
from opweld.pytorch.watch import Watch

DELETED = object()


@dataclass(frozen=True)
class Assignment:
    """`forward` set `name` in a dict or object: the survey's container at `position`."""

    position: int
    name: Hashable
    value: Any


class Snapshot:
    """The contents of a survey's containers, for undoing what a trace does to them."""

    def __init__(self, survey: Survey) -> None:
        self._containers = survey.containers
        self._before = [dict(x) if isinstance(x, dict) else list(x) for x in survey.containers]
        self._bindings = Watch(survey.bindings)

    def undo(self) -> tuple[list[Assignment], list[str]]:
        """Restores all it can. Gives the changes that a call can repeat, and names the others."""
        assignments = []
        lost = [] if self._bindings.unchanged() else ["a global or nonlocal variable"]
        for position, (now, before) in enumerate(zip(self._containers, self._before, strict=True)):
            if isinstance(before, dict):
                for name in {**before, **now}:
                    old, new = before.get(name, DELETED), now.get(name, DELETED)
                    if new is not old:
                        assign(now, name, old)
                        # A number that keeps changing would compile anew at every call.
                        if type(old) in (int, float) and type(new) in (int, float) and old != new:
                            lost.append(f"the Python number `{name}`")
                        assignments.append(Assignment(position, name, new))
            elif len(now) != len(before) or not all(map(operator.is_, now, before)):
                lost.append(f"a Python {type(now).__name__}")
                now.clear()
                (now.extend if isinstance(now, list) else now.update)(before)
        return assignments, lost


def assign(container: dict[Any, Any], name: Hashable, value: Any) -> None:
    if value is DELETED:
        container.pop(name, None)
    else:
        container[name] = value
