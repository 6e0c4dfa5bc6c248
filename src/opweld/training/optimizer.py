"""The optimizers of a `Model`, which needs no PyTorch."""

import math
from typing import Any

from opweld.ir.graph import reject
from opweld.training import update_rules as rules
from opweld.training.records import describe_choices

_PLAIN = {"weight_decay": 0.0, "maximize": False}
_MOMENTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_ADAM = _MOMENTS | _PLAIN | {"amsgrad": False, "decoupled_weight_decay": False}
_ADAGRAD = _PLAIN | {"lr": 1e-2, "lr_decay": 0.0, "eps": 1e-10, "initial_accumulator_value": 0.0}
_LAMB = {"eps": 1e-6, "weight_decay": 0.0, "bias_correction": True, "max_weight_norm": math.inf}
_RMSPROP = {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False}
_KINDS: dict[str, tuple[type[rules.UpdateRule], dict[str, Any]]] = {
    "SGD": (rules.Sgd, _PLAIN | {"lr": 1e-2, "momentum": 0.0, "dampening": 0.0, "nesterov": False}),
    "Adam": (rules.Adam, _ADAM),
    "AdamW": (rules.Adam, _ADAM | {"weight_decay": 1e-2, "decoupled_weight_decay": True}),
    "SparseAdam": (rules.SparseAdam, _MOMENTS | {"maximize": False}),
    "LAMB": (rules.Lamb, _MOMENTS | _LAMB),
    "Adagrad": (rules.Adagrad, _ADAGRAD),
    "RowWiseAdagrad": (rules.RowWiseAdagrad, _ADAGRAD),
    "RMSprop": (rules.RmsProp, _PLAIN | _RMSPROP),
    "Adadelta": (rules.Adadelta, _PLAIN | {"lr": 1.0, "rho": 0.9, "eps": 1e-6}),
}


class Optimizer:
    """An optimizer for a `Model`, such as `Optimizer("Adam", lr=0.01)`.

    The kinds and settings are those that `training_model` fuses, by the same names.
    """

    def __init__(self, kind: str, **settings: Any) -> None:
        if not isinstance(kind, str) or kind not in _KINDS:
            reject("Optimizer", f"one of {', '.join(_KINDS)}", repr(kind))
        rule, defaults = _KINDS[kind]
        for name in settings.keys() - defaults.keys():
            reject(kind, f"settings among {describe_choices(name, defaults)}", repr(name))
        self.kind, self.settings = kind, defaults | settings
        validate_settings(kind, self.settings)
        self._rule = rule

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={given!r}" for name, given in self.settings.items())
        return f"Optimizer({self.kind!r}, {settings})"

    def read(self) -> tuple[rules.UpdateRule, dict[str, float]]:
        """The rule, and its hyperparameters by name."""
        rule, numbers = self._rule.read(self.settings)
        return rule, dict(zip(rule.hyperparameters, map(float, numbers), strict=True))


def validate_settings(kind: str, settings: rules.Group) -> None:
    for name, given in settings.items():
        try:
            fits = (
                len(given) == 2 and all(0 <= x < 1 for x in given)
                if name == "betas"
                else given >= 0
            )
        except TypeError:
            fits = False
        if not fits:
            needed = "two numbers in [0, 1)" if name == "betas" else "at least 0"
            reject(kind, f"{name} to be {needed}", repr(given))
