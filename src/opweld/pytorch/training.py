"""`training_model`: forward, backward and optimizer in one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from opweld.errors import InvalidArgument, Unsupported
from opweld.options import Options
from opweld.pytorch import private
from opweld.pytorch.capture import Capture
from opweld.pytorch.compiled import CompiledModel
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.optimizers import find_reader, state_kind
from opweld.pytorch.program import Program
from opweld.pytorch.step_program import Settings, StateMoved, StepProgram
from opweld.pytorch.survey import Survey, Watch
from opweld.training.loss_scaling import FIRST_STATE


class TrainingModel(CompiledModel):
    """One call is one step of `optimizer`."""

    def __init__(
        self,
        model: Callable[..., Any],
        optimizer: torch.optim.Optimizer | None,
        loss_fn: Callable[..., Tensor] | None,
        options: Options | None,
    ) -> None:
        super().__init__(model, options)
        if self._options.freeze:
            raise InvalidArgument(
                "Options.freeze needs inference_model: frozen weights cannot train"
            )
        if loss_fn is not None:
            self._function = _with_loss(model, loss_fn)
        if optimizer is None:
            parameters = [x for x in Survey(self._function).tensors if isinstance(x, nn.Parameter)]
            if not parameters:
                raise InvalidArgument("training_model needs a model with parameters, got none")
            optimizer = torch.optim.SGD(parameters, lr=0.01)
        self.optimizer = optimizer
        self._read = find_reader(optimizer)
        self._settings = Settings(optimizer, [], [])
        if self._options.precision == "float16":
            self._settings.loss_scale = torch.tensor(FIRST_STATE, dtype=torch.float64, device="cpu")
        self._groups_watch: Watch | None = None

    @property
    def loss_scale(self) -> float:
        """What the next step multiplies the loss by. It is 1 unless the precision is float16."""
        state = self._settings.loss_scale
        return 1.0 if state is None else state[0].item()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if marked_losses.get() is not None:
            raise Unsupported("a training step cannot be called inside compiled code")
        optimizer: Any = self._settings.optimizer
        before, after = private.step_hooks(optimizer)
        for hook in before:
            hook(optimizer, (optimizer,), {})
        if self._groups_watch is None or not self._groups_watch.unchanged():
            self._read_groups()
        try:
            result = self._run(args, kwargs)
        except StateMoved:
            self._watch = None
            result = self._run(args, kwargs)
        private.note_step(optimizer)
        for hook in after:
            hook(optimizer, (optimizer,), {})
        return result

    def _read_groups(self) -> None:
        settings = self._settings
        groups = settings.optimizer.param_groups
        readings = [self._read(group) for group in groups]
        numbers = [number for _, values in readings for number in values]
        settings.values = list(map(float, numbers))
        if (rules := [rule for rule, _ in readings]) != settings.rules:
            settings.rules, self._watch = rules, None
        # A hyperparameter that is a tensor changes in place, so it is read at every step.
        lists = (x for group in groups for x in group.values() if isinstance(x, list))
        watch = Watch((vars(settings.optimizer), groups, *groups, *lists))
        self._groups_watch = None if any(isinstance(x, Tensor) for x in numbers) else watch
        members = [list(map(id, group["params"])) for group in groups]
        if (members, id(settings.optimizer.state)) != vars(self).get("_members"):
            self._members, self._watch = (members, id(settings.optimizer.state)), None

    def _refresh(self, *also_watched: Any) -> None:
        optimizer, rules = self._settings.optimizer, self._settings.rules
        super()._refresh(optimizer.state, *optimizer.state.values())
        positions = {id(tensor): i for i, tensor in enumerate(self._state.tensors)}
        members = tuple(
            (
                number,
                positions.get(id(p), id(p)),
                *(state_kind(optimizer, p, x) for x in rule.state),
            )
            for number, (group, rule) in enumerate(zip(optimizer.param_groups, rules, strict=True))
            for p in group["params"]
            if not is_lazy(p)
        )
        self._state_key = self._state_key, tuple(rules), members

    def _differentiates(self) -> bool:
        return True

    def _build(self, capture: Capture, tensors: list[Tensor], count: int) -> Program:
        if any(x.requires_grad for x in tensors[:count]):
            groups = self._settings.optimizer.param_groups
            if any(x is p for x in tensors[:count] for group in groups for p in group["params"]):
                raise Unsupported("a trained parameter cannot be an argument; keep it in the model")
        return StepProgram(capture, self._options, tensors, self._settings)


def _with_loss(model: Callable[..., Any], loss_fn: Callable[..., Tensor]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        if not args:
            raise InvalidArgument("a step with loss_fn needs the target as its last argument")
        output = model(*args[:-1], **kwargs)
        return output, loss_fn(output, args[-1])

    return forward


def training_model(
    model: Callable[..., Any],
    optimizer: torch.optim.Optimizer | None = None,
    *,
    loss_fn: Callable[..., Tensor] | None = None,
    options: Options | None = None,
) -> TrainingModel:
    """Compiles a whole training step. A call returns what `model` does, and updates its weights.

    The default optimizer is SGD at 0.01. With `loss_fn`, the last argument of a call is the
    target, and the call returns `(output, loss)`.
    """
    return TrainingModel(model, optimizer, loss_fn, options)
