"""Compiles a model's inference or whole training step into fused native kernels."""

import importlib.util
from typing import TYPE_CHECKING, Any

from opweld.errors import (
    DivisionByZero,
    Error,
    IndexOutOfRange,
    InvalidArgument,
    RankFailed,
    Unsupported,
)

if TYPE_CHECKING:
    from opweld import ops, regularizers
    from opweld.ir.graph import Graph, Value
    from opweld.ir.spec import Spec
    from opweld.ops.control.custom import define_op
    from opweld.options import Options
    from opweld.pytorch.aten.memory_hint import set_available_memory
    from opweld.pytorch.calls.models import inference_model
    from opweld.pytorch.markers import declare_constant, identity_loss
    from opweld.pytorch.steps.functions import compile
    from opweld.pytorch.steps.training import training_model
    from opweld.runtime.archives.loaded import load
    from opweld.runtime.building import build, interpret
    from opweld.tools.verification import verify
    from opweld.training import initializers
    from opweld.training.model import Model
    from opweld.training.optimizer import Optimizer
    from opweld.training.workspace import Workspace
    from opweld.transforms.serialization import from_json, to_json
    from opweld.transforms.tracing import grad, to_prim, trace, vjp

# Each name's module loads on first use, so a program that only runs an archive starts quickly.
_PACKAGES = {"initializers": "training.initializers", "ops": "ops", "regularizers": "regularizers"}
_MODULES = {
    "Graph": "ir.graph",
    "Model": "training.model",
    "Optimizer": "training.optimizer",
    "Options": "options",
    "Spec": "ir.spec",
    "Value": "ir.graph",
    "Workspace": "training.workspace",
    "build": "runtime.building",
    "define_op": "ops.control.custom",
    "from_json": "transforms.serialization",
    "grad": "transforms.tracing",
    "interpret": "runtime.building",
    "load": "runtime.archives.loaded",
    "to_json": "transforms.serialization",
    "to_prim": "transforms.tracing",
    "trace": "transforms.tracing",
    "vjp": "transforms.tracing",
}
_PYTORCH_MODULES = {
    "compile": "pytorch.steps.functions",
    "declare_constant": "pytorch.markers",
    "identity_loss": "pytorch.markers",
    "inference_model": "pytorch.calls.models",
    "set_available_memory": "pytorch.aten.memory_hint",
    "training_model": "pytorch.steps.training",
    "verify": "tools.verification",
}

__all__ = [
    "DivisionByZero",
    "Error",
    "Graph",
    "IndexOutOfRange",
    "InvalidArgument",
    "Model",
    "Optimizer",
    "Options",
    "RankFailed",
    "Spec",
    "Unsupported",
    "Value",
    "Workspace",
    "build",
    "compile",
    "declare_constant",
    "define_op",
    "from_json",
    "grad",
    "identity_loss",
    "inference_model",
    "initializers",
    "interpret",
    "load",
    "ops",
    "regularizers",
    "set_available_memory",
    "to_json",
    "to_prim",
    "trace",
    "training_model",
    "verify",
    "vjp",
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        found = importlib.import_module(f"opweld.{_PACKAGES[name]}")
    elif name in _MODULES:
        found = getattr(importlib.import_module(f"opweld.{_MODULES[name]}"), name)
    elif name not in _PYTORCH_MODULES:
        raise AttributeError(f"module 'opweld' has no attribute {name!r}")
    elif not importlib.util.find_spec("torch"):
        message = f"opweld.{name} needs PyTorch: pip install 'opweld[torch]'"
        raise ModuleNotFoundError(message, name="torch")
    else:
        from opweld.runtime.compiler_settings import compiler_settings

        with compiler_settings():
            found = getattr(importlib.import_module(f"opweld.{_PYTORCH_MODULES[name]}"), name)
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return sorted({*globals(), *_PACKAGES, *_MODULES})
