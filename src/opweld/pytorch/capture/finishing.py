"""From the outputs of a run to what the model returns, and to its side effects."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch.capture.custom_functions import require_unchanged_until_backward
from opweld.pytorch.capture.fallback import unpack
from opweld.pytorch.capture.leftovers import OBJECT, OUTPUT
from opweld.pytorch.capture.recording import Recording


class Finisher:
    """A run's outputs are those of the `traced` results that are no views, in the `dtypes` given.

    `sparse` has the position of each sparse result's ids, and its shape. Those that are `fetched` are
    made on a GPU, though the model has moved them to the CPU.
    """

    def __init__(
        self,
        recording: Recording,
        traced: Sequence[Any],
        dtypes: Sequence[torch.dtype],
        sparse: Mapping[int, tuple[int, tuple[int, ...]]],
        fetched: Collection[int],
    ) -> None:
        leftovers, self._views = recording.leftovers, recording.views
        self._sparse, self._fetched = sparse, fetched
        self._build_result, self._effects = leftovers.build_result, leftovers.effects
        self._constants, self._read_late = leftovers.constants, leftovers.read_late
        self._keys = [(OUTPUT, at) for at in range(len(traced))]
        self._made = [at for at in range(len(traced)) if at not in self._views]
        kinds = {at: getattr(traced[at], "dtype", None) for at in self._made}
        # A number has no dtype.
        self._converted = {
            at: kinds[at]
            for at, dtype in zip(self._made, dtypes, strict=False)
            if kinds[at] != dtype or at in fetched
        }
        # A function of the outputs, if the result needs no more than to be put together.
        self.pick = self._picker(recording.result, traced)

    def finish(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        objects: Sequence[Any],
        effects: bool = True,
    ) -> Any:
        """What the model returns, after its side effects. `objects` are those that it refers to."""
        if self.pick:
            return self.pick(outputs)
        results: list[Any] = [None] * len(self._keys)
        for at, output in zip(self._made, outputs, strict=False):
            results[at] = output
        for at, dtype in self._converted.items():
            output = results[at].cpu() if at in self._fetched else results[at]
            results[at] = output.item() if dtype is None else unpack(output, dtype)
        for at, (ids, shape) in self._sparse.items():
            parts = results[ids][None], results[at]
            results[at] = torch.sparse_coo_tensor(*parts, shape, check_invariants=False)
        for at, view in self._views.items():
            base = inputs[view.position] if view.of_input else results[view.position]
            results[at] = view.make(base, results)
        values = self._constants.copy()
        values.update(zip(self._keys, results, strict=True))
        for at, x in enumerate(objects):
            values[OBJECT, at] = x
        for function, arguments in self._effects if effects else ():
            function(*arguments(values))
        if self._read_late:
            reads = [(place, values[key]) for place, key in self._read_late]
            require_unchanged_until_backward(outputs, reads)
        return self._build_result(values)

    def _picker(self, result: Any, traced: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
        if self._sparse or self._effects or self._read_late:
            return None
        made = enumerate(self._made)
        places = {id(traced[at]): place for place, at in made if at not in self._converted}
        parts = result if type(result) is tuple and len(result) > 1 else [result]
        chosen = [places[id(x)] for x in parts if id(x) in places]
        return operator.itemgetter(*chosen) if len(chosen) == len(parts) else None
