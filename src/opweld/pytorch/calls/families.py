"""Groups a model's versions, and chooses which sizes the next one leaves symbolic."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from opweld.pytorch.calls.form import CallForm
from opweld.pytorch.calls.program import Program
from opweld.pytorch.capture.recording import sizes_of
from opweld.pytorch.layouts import Layout
from opweld.pytorch.survey import Survey


@dataclass
class Family:
    """The versions for calls that differ only in their sizes."""

    first_sizes: tuple[int, ...]
    form: CallForm
    state_names: list[str]
    state_key: Hashable
    key_but_layouts: Hashable
    layouts: tuple[Layout, ...]
    varying: set[int] = field(default_factory=set)
    programs: list[Program] = field(default_factory=list)

    def sizes_to_vary(self, arguments: Survey) -> set[int]:
        """No positions for the first call's sizes. Otherwise those that change or may."""
        pairs = enumerate(zip(sizes_of(arguments), self.first_sizes, strict=True))
        if changed := {position for position, (now, first) in pairs if now != first}:
            self.varying |= changed | _likely_to_vary(arguments)
        return self.varying if changed else set()

    def stands_in_for(self, other: "Family") -> bool:
        """Whether it is another family that computes the same from a copy of the arguments."""
        is_alike = self is not other and self.key_but_layouts == other.key_but_layouts
        return is_alike and not any(layout.repeated for layout in self.layouts)


def _likely_to_vary(arguments: Survey) -> set[int]:
    """The first axis of each tensor, every axis of an index or mask, and integers in objects."""
    flags = [
        axis == 0 or not tensor.is_floating_point()
        for tensor in arguments.tensors
        for axis in range(tensor.ndim)
    ]
    return {i for i, flag in enumerate([*flags, *[True] * len(arguments.numbers)]) if flag}
