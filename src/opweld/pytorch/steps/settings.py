"""What a training step reads from its optimizer and regularizers, and when that has changed."""

import contextlib
import dataclasses
import fnmatch
from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from opweld.errors import InvalidArgument
from opweld.ir.graph import reject
from opweld.options import Options
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.private import step_hook_tables
from opweld.pytorch.steps.contents import Contents
from opweld.pytorch.steps.optimizers import find_rule, state_or_like, tensor_kind
from opweld.pytorch.survey import Survey
from opweld.training.loss_scaling import FIRST_STATE, was_skipped
from opweld.training.records import describe_choices
from opweld.training.regularizers.base import Regularizer, as_regularizers, strengths_of
from opweld.training.update_rules import SparseAdam, Unchanged, UpdateRule

# These live in the first parameter group, so that the optimizer's `state_dict` carries them.
LOSS_SCALE, STEP_COUNT = "opweld_loss_scale", "opweld_step"


class Member(NamedTuple):
    """A parameter of the optimizer. `regularizers` are positions in the settings' list."""

    name: str
    tensor: Tensor
    group: int
    regularizers: tuple[int, ...]


class Settings:
    """`values` lists each group's hyperparameters, then each regularizer's strengths.

    `penalty` is what the last update added to the loss. `key` is all that shapes an update's graph,
    and `epoch` counts how often the tensors that it writes may have been replaced. Without a `rule`,
    the optimizer's `step` decides it.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        patterns: Mapping[str, Any] | None,
        options: Options,
        rule: type[UpdateRule] | None = None,
    ) -> None:
        if not isinstance(patterns, Mapping | None):
            reject("regularizers", "a dict from patterns to regularizers", repr(patterns))
        self.optimizer, self.options, self._model = optimizer, options, model
        self._fixed_rule = rule
        self._choose_rule()
        self._patterns = {
            pattern: as_regularizers(f"the pattern {pattern!r}", given)
            for pattern, given in (patterns or {}).items()
        }
        self.regularizers = list({id(x): x for xs in self._patterns.values() for x in xs}.values())
        self.rules: list[UpdateRule] = []
        self.values = array("d")
        self.members: list[Member] = []
        self.penalty: Tensor | None = None
        self.is_rehearsal = False
        # The weight of one micro-batch's gradients in an update.
        self.share = 1.0
        self.has_hooks = False
        # Whether the groups' entries, the rest of the optimizer, and its state are as last seen.
        self.groups_hold = self._rest_holds = self._state_holds = _never
        self._rest = self._state = Seal()
        self._was_read = False
        self._owners: Any = None
        self._flags: tuple[Hashable, Hashable] = None, None
        self._steps: Any = None
        self.key: Hashable = None
        self.epoch = 0
        self._read()

    def _choose_rule(self) -> None:
        self._rule = self._fixed_rule or find_rule(self.optimizer)
        self.is_fused = self._rule is not Unchanged
        # SparseAdam's step count is a Python integer.
        self.counts_in_python = self._rule is SparseAdam

    def counter(self, name: str) -> Tensor:
        return self.optimizer.param_groups[0][name]

    def loss_scale(self) -> float:
        return self.counter(LOSS_SCALE)[0].item() if self.scales_loss else 1.0

    @property
    def scales_loss(self) -> bool:
        return self.options.precision == "float16"

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Inside, a step counts as skipped, so that Python's part of it changes nothing."""
        penalty, self.is_rehearsal = self.penalty, True
        try:
            yield
        finally:
            self.penalty, self.is_rehearsal = penalty, False

    def step_was_skipped(self) -> bool:
        overflowed = self.scales_loss and was_skipped(self.counter(LOSS_SCALE).tolist())
        return overflowed or self.is_rehearsal

    def follow(self) -> bool:
        """Looks at the optimizer and its state. If True, `key` is new."""
        is_alike = self._rest_holds() and (self.groups_hold() or self._read_groups())
        if (is_alike or not self._read()) and self._state_holds():
            return False
        self.refresh()
        return True

    def seal_all_but_groups(self, seal: Seal) -> bool:
        """While the seal and `groups_hold` do, `follow` finds nothing new, nor has it since.

        False if more than the groups has changed since the last time, as it may at every step.
        """
        was_read, self._was_read = self._was_read, False
        if was_read or not self._rest_holds():
            return False
        for name in ("_rest_holds", "_state_holds"):
            seal.entry(vars(self), name)
        seal.include(self._rest)
        seal.include(self._state)
        return True

    def refresh(self) -> None:
        self.key, self._state = self._find_key(), self._seal_state()
        self._state_holds = self._state.checker()
        self.epoch += 1

    def _read(self) -> bool:
        """Brings the values up to date. True if more than values has changed."""
        self._rest_holds, self._was_read = _never, True
        if (patch := vars(self.optimizer).get("step"), type(self.optimizer).step) != self._steps:
            self._steps = patch, type(self.optimizer).step
            self._choose_rule()
        groups, counters = self.optimizer.param_groups, self._keep_counters()
        self._read_groups()
        fixed = Contents([_fixed_attributes(x) for x in self.regularizers])

        owners = [list(map(id, x)) for x in (*(group["params"] for group in groups), counters)]
        owners.append([id(self.optimizer.state)])
        if owners != self._owners:
            self.members = self._find_members()
        before = self._owners, self._flags
        self._owners, self._flags = owners, (tuple(self.rules), fixed.key)
        self._kept_alive = counters, self.optimizer.state, fixed
        attributes = (*map(vars, self.regularizers), *fixed.containers)
        watch = Seal()
        for container in (vars(self.optimizer), groups, *attributes):
            watch.contents(container)
        for group in groups:
            watch.contents(group["params"])
            for name in ("params", LOSS_SCALE, STEP_COUNT):
                watch.entry(group, name)
        watch.kind(self.optimizer)
        watch.result(getattr, type(self.optimizer), "step")
        for hooks in (tables := step_hook_tables(self.optimizer)):
            watch.size(hooks)
        self.has_hooks = any(tables)
        self._rest, self._rest_holds = watch, watch.checker()
        return before != (self._owners, self._flags)

    def _read_groups(self) -> bool:
        """True if the rules are those of the `key`."""
        groups, self.groups_hold = self.optimizer.param_groups, _never
        readings = [self._rule.read(group) for group in groups]
        numbers = [number for _, values in readings for number in values]
        for regularizer in self.regularizers:
            regularizer.validate()
            numbers += strengths_of(regularizer).values()
        self.rules, self.values = [rule for rule, _ in readings], array("d", map(float, numbers))
        # A hyperparameter that is a tensor changes in place, so it is read at every step.
        if not any(isinstance(x, Tensor) for x in numbers):
            self.groups_hold = self._seal_groups().checker()
        return tuple(self.rules) == self._flags[0]

    def _seal_groups(self) -> Seal:
        """Its check brings those `values` up to date that a scheduler is likely to change."""
        seal, names = Seal(), self._rule.hyperparameters
        free = set(names) - {field.name for field in dataclasses.fields(self._rule)}
        for number, group in enumerate(self.optimizer.param_groups):
            seal.size(group)
            for name, x in group.items():
                if name in free and type(x) in (float, np.float64):
                    seal.number(group, name, self.values, number * len(names) + names.index(name))
                    continue
                seal.entry(group, name)
                if isinstance(x, list) and name != "params":
                    seal.contents(x)
        return seal

    def _seal_state(self) -> Seal:
        """It breaks if another state tensor takes the place of one that kernels write."""
        seal = Seal()
        for member in self.members if self.regularizers else ():
            seal.attribute(member.tensor, "requires_grad")
        if self.is_fused:
            seal.contents(self.optimizer.state)
        for state in self.optimizer.state.values() if self.is_fused else ():
            seal.size(state)
            for name, x in state.items():
                if isinstance(x, Tensor) or not self.counts_in_python:
                    seal.entry(state, name)
        return seal

    def _find_key(self) -> Hashable:
        def describe(member: Member) -> Hashable:
            tensor, rule = member.tensor, self.rules[member.group]
            kinds = (tensor_kind(self.state_like(member, name)) for name in rule.state)
            return *member[2:], tensor.requires_grad, tensor_kind(tensor), *kinds

        return self._flags, tuple(None if is_lazy(x.tensor) else describe(x) for x in self.members)

    def state_like(self, member: Member, name: str) -> Tensor:
        rule, group = self.rules[member.group], self.optimizer.param_groups[member.group]
        return state_or_like(self.optimizer, member.tensor, name, rule, group)

    def _keep_counters(self) -> list[Tensor]:
        first: dict[str, Any] = {STEP_COUNT: 0.0} if self.regularizers else {}
        first |= {LOSS_SCALE: FIRST_STATE} if self.scales_loss else {}
        group = self.optimizer.param_groups[0]
        with torch.inference_mode(False):
            for name, start in first.items():
                held = torch.as_tensor(group.get(name, start), dtype=torch.float64, device="cpu")
                if held.shape != (shape := torch.tensor(start).shape):
                    message = f"the optimizer's {name} needs the shape {tuple(shape)}"
                    raise InvalidArgument(f"{message}, got {tuple(held.shape)}")
                group[name] = held.contiguous()
        return [group[name] for name in first]

    def _find_members(self) -> list[Member]:
        names = _parameter_names(self._model)
        places = {id(x): at for at, x in enumerate(self.regularizers)}
        chosen: dict[int, dict[int, None]] = {}
        for pattern, regularizers in self._patterns.items():
            matches = [x for x in names if fnmatch.fnmatchcase(x, str(pattern))]
            if not matches:
                known = describe_choices(pattern, names)
                reject("regularizers", f"patterns that match some of {known}", repr(pattern))
            for name in matches:
                own = chosen.setdefault(id(names[name]), {})
                own.update(dict.fromkeys(places[id(x)] for x in regularizers))
        name_of = {id(tensor): name for name, tensor in reversed(names.items())}
        members = [
            Member(name_of.get(id(x), "parameter"), x, number, tuple(chosen.get(id(x), ())))
            for number, group in enumerate(self.optimizer.param_groups)
            for x in group["params"]
        ]
        last = {id(member.tensor): member for member in members}
        for member in members:
            if last[id(member.tensor)] is not member:
                needed = "an optimizer that lists each parameter once"
                reject("training_model", needed, f"{member.name} twice")
        return members


_never: Callable[[], int] = bool


def _fixed_attributes(regularizer: Regularizer) -> tuple[Any, ...]:
    strengths = tuple(strengths_of(regularizer))
    return strengths, *(item for item in vars(regularizer).items() if item[0] not in strengths)


def _parameter_names(model: Callable[..., Any]) -> dict[str, Tensor]:
    """Every name of each parameter. A module in DistributedDataParallel keeps its own names too."""
    if isinstance(model, nn.Module):
        names: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        if isinstance(model, nn.parallel.DistributedDataParallel):
            names |= _parameter_names(model.module)
        return names
    survey = Survey(model)
    pairs = zip(survey.names, survey.tensors, strict=True)
    return {name: x for name, x in pairs if x.requires_grad or isinstance(x, nn.Parameter)}
