"""A trace with the guard that says which calls it stands for."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opweld.errors import Error
from opweld.ir.sizes import estimate, substitute
from opweld.pytorch.calls.form import CallForm
from opweld.pytorch.calls.runnable import Run, Runnable
from opweld.pytorch.capture.draws import SavedStates
from opweld.pytorch.capture.forward import Capture, describe
from opweld.pytorch.capture.operands import GREATEST_NUMBER, Variation
from opweld.pytorch.capture.recording import Recording
from opweld.pytorch.guards.places import Place, Test
from opweld.pytorch.layouts import layout_of
from opweld.pytorch.private import tensor_guard
from opweld.transforms.pipeline import size_choices

# What a guard fetches: the tensors, the integers and floats that vary, and other objects.
Found = tuple[list[Tensor], list[int], list[float], list[Any]]


@dataclass(frozen=True)
class Binding:
    """A runnable, made ready for tensors of exact sizes.

    At the positions `pinned`, it needs the very tensors in `originals`. The runnable gets `others`
    in the place of some. Those are our own, while open constants are tensors that a user can change.
    """

    version: "Version"
    runnable: Runnable
    run: Run
    fits: Callable[..., bool]
    integers: list[int]
    pinned: Sequence[int]
    originals: list[Tensor]
    others: dict[int, Tensor]
    has_open_constants: bool

    def given(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.others:
            tensors = tensors.copy()
            for position, other in self.others.items():
                tensors[position] = other
        return tensors

    def takes(self, tensors: list[Tensor], integers: list[int]) -> bool:
        if integers != self.integers or not self.fits(*tensors):
            return False
        if self.pinned and not all(
            map(operator.is_, map(tensors.__getitem__, self.pinned), self.originals)
        ):
            return False
        return not self.has_open_constants or self.runnable.constants_hold(self.given(tensors))


class Version:
    """`mode` holds PyTorch's settings at the trace. `runnables` has one for each way to use it."""

    def __init__(
        self, recording: Recording, capture: Capture, form: CallForm, mode: Hashable
    ) -> None:
        self.guard, self.capture, self.form, self.mode = recording.guard, capture, form, mode
        self.decisions, self.has_guessed = recording.shapes.decisions, recording.shapes.has_guessed
        self.draws = recording.lifted.draws
        self.runnables: dict[Hashable, Runnable] = {}
        self.bindings: dict[Hashable, Binding] = {}
        self.sized = recording.sized
        self.places = [x.place for x in recording.operands]
        self.integers = [(x.place, x.offset) for x in recording.integers]
        self.described = [describe(x.real) for x in recording.operands]
        self.layouts = [x.layout for x in recording.operands]
        self.latest_numbers: tuple[list[int], list[float]] = [], []
        self._choices = size_choices(capture.graph()) if capture.sizes.symbols else []
        self._fit_before: Callable[..., bool] | None = None
        self._variation = recording.request.variation

    def fetch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Found | None:
        """As the guard's, with each float among the tensors too."""
        found = self.guard.fetch(function, args, kwargs)
        if found and (found[1] or found[2]):
            self.latest_numbers = found[1], found[2]
            found[0].extend(torch.tensor(x, dtype=torch.float64, device="cpu") for x in found[2])
        if found and self.draws:
            found[0].extend(torch.zeros((), dtype=torch.float64, device="cpu") for _ in self.draws)
        return found

    def key_of(self, found: Found) -> Hashable:
        return *(describe(found[0][at]) for at in self.sized), *found[1]

    def known_binding(self, found: Found) -> Binding | None:
        binding = self.bindings.get(self.key_of(found))
        return binding if binding and binding.takes(found[0], found[1]) else None

    def draw(self, found: Found) -> SavedStates:
        """Fills in the random numbers of Python's generators, whose former states it gives."""
        states, (tensors, _, _, objects) = SavedStates(), found
        for position, draw in enumerate(self.draws, -len(self.draws)):
            states.keep(objects[position])
            tensors[position].fill_(draw.make(objects[position]))
        return states

    def symbol_values(self, tensors: list[Tensor], integers: list[int]) -> tuple[int, ...] | None:
        """The value of each symbol, or None unless the tensors and integers are as traced."""
        if not all(self._is_alike(at, tensors[at]) for at in self.sized):
            return None
        sizes = (size for position in self.sized for size in tensors[position].shape)
        values = self.values_for((*sizes, *integers))
        return values if values is not None and self._others_fit(tensors) else None

    def values_for(self, numbers: tuple[int, ...]) -> tuple[int, ...] | None:
        """The same for the sizes of the tensors that may vary, followed by the integers."""
        first = len(numbers) - len(self.integers)
        sizes, integers = numbers[:first], numbers[first:]
        if max(integers, default=0) >= GREATEST_NUMBER:
            return None
        shifted = (n + offset for n, (_, offset) in zip(integers, self.integers, strict=True))
        if (values := self.capture.sizes.symbol_values([*sizes, *shifted])) is None:
            return None
        known: dict[Any, Any] = dict(zip(self.capture.sizes.symbols, values, strict=True))
        if any((estimate(substitute(x, known)) < 0) != (estimate(x) < 0) for x in self._choices):
            return None
        return values

    def _others_fit(self, tensors: list[Tensor]) -> bool:
        """Whether the tensors whose sizes cannot vary are as traced."""
        others = {at: x for at, x in enumerate(tensors) if at not in self.sized}
        if self._fit_before and self._fit_before(*others.values()):
            return True
        for at, x in others.items():
            traced = self.described[at]
            if describe(x) != traced and not (x.shape == traced[0] and self._is_alike(at, x)):
                return False
        self._fit_before = tensor_guard(list(others.values()))
        return True

    def variation_for(self, function: Any, args: Any, kwargs: Any) -> Variation | None:
        """What must vary to cover this version's calls and another, which differs only in numbers."""
        values, changed = self.guard.compare(function, args, kwargs)
        if not all(_is_number(place, value) for place, value in changed):
            return None
        axes: set[tuple[int, int]] = set()
        likely = any(place.in_arguments and place.is_in_object() for place, _ in changed)
        for at, place in enumerate(self.places):
            if isinstance(tensor := values.get(place.number), Tensor):
                if not self._is_alike(at, tensor):
                    return None
                pairs = enumerate(zip(tensor.shape, self.described[at][0], strict=True))
                own = {(place.path, axis) for axis, (now, first) in pairs if now != first}
                axes, likely = axes | own, likely or bool(own) and place.in_arguments
        numbers = {place.path for place, _ in changed}
        return join([self._variation, Variation(axes, numbers, likely)])

    def _is_alike(self, position: int, tensor: Tensor) -> bool:
        """Whether a tensor differs from the traced one in no more than its sizes."""
        try:
            is_laid_out = layout_of(tensor) == self.layouts[position]
        except Error:
            return False
        return is_laid_out and describe(tensor)[2] == self.described[position][2]


def _is_number(place: Place, value: Any) -> bool:
    return place.test is Test.VALUE and type(value) is type(place.expected) in (int, float)


def join(variations: Iterable[Variation]) -> Variation:
    parts = list(variations)
    return Variation(
        set().union(*(x.axes for x in parts)),
        set().union(*(x.numbers for x in parts)),
        any(x.likely for x in parts),
        any(x.everything for x in parts),
    )


def with_less_varying(variation: Variation) -> Variation | None:
    """What to try after a trace has failed: fewer symbolic sizes, fixed numbers, and all fixed."""
    if variation.everything:
        return replace(variation, everything=False)
    if variation.numbers:
        return replace(variation, numbers=set(), foresees=False)
    return Variation(foresees=False) if variation.axes or variation.likely else None
