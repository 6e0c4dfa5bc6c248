"""Compiles a model's inference or whole training step into fused native kernels."""

import importlib.util
from typing import TYPE_CHECKING, Any

from opweld import ops, regularizers
from opweld.errors import (
    DivisionByZero,
    Error,
    IndexOutOfRange,
    InvalidArgument,
    RankFailed,
    Unsupported,
)
from opweld.ir.graph import Graph, Value
from opweld.ir.spec import Spec
from opweld.ops.control.custom import define_op
from opweld.options import Options
from opweld.runtime.archives.loaded import load
from opweld.runtime.building import build, interpret
from opweld.runtime.compiler_settings import compiler_settings
from opweld.training import initializers
from opweld.training.model import Model
from opweld.training.optimizer import Optimizer
from opweld.training.workspace import Workspace
from opweld.transforms.serialization import from_json, to_json
from opweld.transforms.tracing import grad, to_prim, trace, vjp

if TYPE_CHECKING:
    from opweld.pytorch.aten.memory_hint import set_available_memory
    from opweld.pytorch.calls.models import inference_model
    from opweld.pytorch.markers import declare_constant, identity_loss
    from opweld.pytorch.steps.functions import compile
    from opweld.pytorch.steps.training import training_model
    from opweld.tools.verification import verify

# These need PyTorch, so their modules load on first use.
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
    if name not in _PYTORCH_MODULES:
        raise AttributeError(f"module 'opweld' has no attribute {name!r}")
    if not importlib.util.find_spec("torch"):
        message = f"opweld.{name} needs PyTorch: pip install 'opweld[torch]'"
        raise ModuleNotFoundError(message, name="torch")
    with compiler_settings():
        module = importlib.import_module(f"opweld.{_PYTORCH_MODULES[name]}")
    return globals().setdefault(name, getattr(module, name))
