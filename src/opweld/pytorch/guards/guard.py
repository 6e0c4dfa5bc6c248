"""Tells whether a call would read what a trace has read, and fetches what the call needs."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opweld.process.interrupts import pass_on_signal
from opweld.pytorch.guards import places
from opweld.pytorch.guards.kinds import CONTAINERS, MISSING, is_same
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.guards.places import Place, Test
from opweld.pytorch.guards.seal import Seal

ROOTS = 3  # the function, its positional arguments and its keywords


class Guard:
    """`fetch(function, args, kwargs)` gives a list of values for each group of `wanted` places, or
    None if some place has changed.

    It keeps alive only what it compares by identity.
    """

    def __init__(self, ledger: Ledger, wanted: Sequence[Sequence[Place]] = ()) -> None:
        self._places, self.wanted = list(ledger.places), wanted
        self._kinds = [type(ledger.value_in(place)) for place in ledger.places]
        self._distinct = _distinct_groups(ledger)
        self.fetch = self._write(wanted, {})

    def sealed(
        self,
        seal: Seal,
        call: Sequence[Any],
        wanted: Sequence[Sequence[Place]],
        fixed: Iterable[Place],
    ) -> Callable[..., Any] | None:
        """Puts into the seal what it can of the model, and gives a `fetch` for the rest.

        None unless the guard passes for the call, and the seal covers the places that are `fixed`.
        """
        function, args, kwargs = call
        values, changed = self.compare(function, list(args), kwargs)
        if changed:
            return None
        known: dict[Place, Any] = {}
        for place in self._places:
            is_number = place.test is Test.TYPE and place.expected in (int, float)
            may_vary = place.in_arguments or is_number or not known.keys() >= set(place.needs())
            if not may_vary and places.seal(seal, place, values):
                known[place] = values[place.number]
        return self._write(wanted, known) if known.keys() >= set(fixed) else None

    def _write(
        self, wanted: Sequence[Sequence[Place]], known: Mapping[Place, Any]
    ) -> Callable[..., Any]:
        checked = [place for place in self._places if place not in known]
        writer = _Writer(checked, self._kinds, known)
        for place in checked:
            writer.check(place)
        for group in self._distinct:
            writer.check_distinct(group)
        return writer.finish(wanted)

    def compare(self, *call: Any) -> tuple[dict[int, Any], list[tuple[Place, Any]]]:
        """The present values by the numbers of their places, and the places that have changed.

        Given the function alone, it leaves out the arguments.
        """
        values, changed = dict(enumerate(call)), []
        for place in self._places:
            if place.number in (1, 2):
                continue
            if place.owner is None:
                found = values.get(place.number, place.expected)
            elif place.owner.number in values and place.fetch:
                found = MISSING
                with contextlib.suppress(Exception):  # as when a list has become shorter
                    found = place.fetch(values[place.owner.number], *place.key)
            else:
                continue
            if place.accepts(found, values):
                values[place.number] = found
            else:
                changed.append((place, found))
        return values, changed


def _distinct_groups(ledger: Ledger) -> list[list[Place]]:
    """Objects that were two must not be one now, where the trace could have told."""
    written = {type(x) for x in ledger.journal.owners()}

    def matters(place: Place) -> bool:
        value = ledger.value_in(place)
        if ledger.place_of(value) is not place or place.number in (1, 2):
            return False
        if place.test is Test.IDENTITY:
            return type(value) in written
        if type(value) in CONTAINERS:
            return type(value) in written or ledger.compares_containers
        return type(value).__module__ != "builtins" or type(value) in written

    # The types are checked, so objects of two types are two.
    by_type: dict[type, list[Place]] = defaultdict(list)
    for place in filter(matters, ledger.places):
        by_type[type(ledger.value_in(place))].append(place)
    return list(by_type.values())


class _Writer:
    """Writes a guard as one Python function. Keys and values are constants, and never its text."""

    def __init__(
        self, checked: Sequence[Place], kinds: Sequence[type], known: Mapping[Place, Any]
    ) -> None:
        self._kinds, self._known = kinds, known
        self._scope: dict[str, Any] = {"MISSING": MISSING, "is_same": is_same}
        self._constants: dict[int, str] = {}
        self._lines: list[str] = []
        self._looked_up = {
            (x.owner, x.key)
            for x in checked
            if x.fetch is places.entry and x.expected is not MISSING and x.test is not Test.ALIAS
        }

    def check(self, place: Place) -> None:
        name = found = f"v{place.number}"
        if place.fetch is places.has_entry and (place.owner, place.key) in self._looked_up:
            return  # The test of its value would fail without it.
        if place.owner is not None:
            found = self._fetch(place, place.owner)
        elif place.number >= ROOTS:
            return
        if place.test is Test.ALIAS:
            failure = f"{found} is not {self._name(place.expected)}"
        elif place.test is Test.TYPE and place.number in (1, 2):
            return
        elif place.test is Test.TYPE:
            failure = f"type({name} := {found}) is not {self._constant(place.expected)}"
        elif place.expected is MISSING and place.fetch is places.entry and ".get(" in found:
            failure = f"{self._constant(place.key[0])} in {self._name(place.owner)}"  # type: ignore[arg-type]
        elif place.fetch is places.has_entry and found.startswith("("):
            failure = f"not {found}" if place.expected else found
        elif found.startswith(("len(", "tuple(")) and not place.expected:
            failure = self._name(place.owner)  # type: ignore[arg-type]
        elif place.test is Test.IDENTITY:
            failure = f"{found} is not {self._constant(place.expected)}"
        elif place.fetch is places.length:
            failure = f"{found} != {place.expected:d}"
        elif type(place.expected) is str:
            failure = f"type(x := {found}) is not str or x != {self._constant(place.expected)}"
        else:
            expected = self._constant(place.expected)
            failure = f"(x := {found}) is not {expected} and not is_same(x, {expected})"
        self._lines.append(f"if {failure}: return None")

    def check_distinct(self, group: Sequence[Place]) -> None:
        names = list(map(self._name, group))
        fixed = frozenset(id(self._scope[x]) for x in names if x in self._scope)
        found = [f"id({x})" for x in names if x not in self._scope]
        if len(found) > 1:
            self._lines.append(f"if len(x := {{{', '.join(found)}}}) != {len(found)}: return None")
        if found and fixed:
            known = self._constant(fixed)
            is_met = f"not x.isdisjoint({known})" if found[1:] else f"{found[0]} in {known}"
            self._lines.append(f"if {is_met}: return None")

    def finish(self, wanted: Sequence[Sequence[Place]]) -> Callable[..., Any]:
        groups = "".join(f"[{', '.join(map(self._name, group))}], " for group in wanted)
        body = "".join(f"        {line}\n" for line in (*self._lines, f"return ({groups})"))
        failing = f"except Exception as error:\n        {self._constant(pass_on_signal)}(error)"
        text = f"def fetch(v0, v1, v2):\n    try:\n{body}    {failing}"
        exec(compile(text, "<opweld guard>", "exec"), self._scope)  # noqa: S102
        return self._scope.pop("fetch")

    def _fetch(self, place: Place, owner: Place) -> str:
        # The arguments are a list in a trace, so that a symbol can take a number's place.
        kind = self._kinds[owner.number]
        name, keys = self._name(owner), list(map(self._constant, place.key))
        usual = f"{self._constant(place.fetch)}({', '.join([name, *keys])})"
        return places.expression(place, name, kind, keys) or usual

    def _name(self, place: Place) -> str:
        if place in self._known:
            return self._constant(self._known[place])
        if place.test is Test.TYPE or place.number < ROOTS:
            return f"v{place.number}"
        return self._constant(place.expected)

    def _constant(self, value: Any) -> str:
        if value is None or value is True or value is False:
            return repr(value)
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._scope[name] = value
        return name
