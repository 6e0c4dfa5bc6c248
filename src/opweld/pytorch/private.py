"""Every use of PyTorch's private modules, so that a new release has one file to check."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import (
    _collect_all_valid_cia_ops_for_aten_namespace,
    _compiling_state_context,
    _special_op_to_preserve_cia,
)
from torch._subclasses.fake_impls import register_op_impl
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,  # noqa: F401
)
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,  # noqa: F401
)
from torch.autograd.function import _SingleLevelFunction
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn.modules import module as _module
from torch.optim import optimizer as _optimizer
from torch.utils import checkpoint as _checkpoint
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

FORWARD_HOOKS = (_module._global_forward_hooks, _module._global_forward_pre_hooks)
BACKWARD_HOOKS = (_module._global_backward_hooks, _module._global_backward_pre_hooks)
BACKWARD_HOOKS_OF = operator.attrgetter("_backward_hooks")
ACCUMULATE_HOOKS_OF = operator.attrgetter("_post_accumulate_grad_hooks")
NoTorchFunction = torch._C.DisableTorchFunction
set_grad_enabled = torch._C._set_grad_enabled
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
# It skips the dispatcher, which would take a third of a small call.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
any_autocast = torch._C._is_any_autocast_enabled
outside_trace = _disable_current_modes
FunctionBase: Any = _SingleLevelFunction


def is_bookkeeping(x: Any) -> bool:
    """Whether `x` is one of the tensors that PyTorch keeps inside a traced tensor."""
    return isinstance(x, FakeTensor) or type(x) is torch.Tensor and torch._is_functional_tensor(x)


def current_value(traced: Any) -> torch.Tensor:
    """The fake tensor that holds a traced tensor's value after all changes so far."""
    with NoTorchFunction():
        return traced.from_functional()


def graph_is_kept() -> bool:
    """Whether the backward pass that is running has `retain_graph` set."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextlib.contextmanager
def replaced(module: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread calls `function` in place of one of the module's."""
    thread, original = threading.get_ident(), getattr(module, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (function if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(module, name, either)
    try:
        yield
    finally:
        setattr(module, name, original)


def checkpoints_replaced(
    steps: Callable[..., Iterator[None]],
) -> contextlib.AbstractContextManager[None]:
    """Has this thread's checkpoints run between two `steps`, if they are not reentrant."""
    return replaced(_checkpoint, "_checkpoint_without_reentrant_generator", steps)


@contextlib.contextmanager
def truth_replaced(of_tensor: Callable[..., bool], of_size: Callable[..., bool]) -> Iterator[None]:
    """Has these answer this thread's `bool(tensor)` and `bool(size > 1)`, which no mode sees."""
    with (
        replaced(FunctionalTensor, "__bool__", of_tensor),
        replaced(torch.SymBool, "__bool__", of_size),
    ):
        yield


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that tensors have the type, dtype, device, sizes and strides of these."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return any((*BACKWARD_HOOKS, module._backward_hooks, module._backward_pre_hooks))


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks to call before and after a step, in order."""
    own: Any = optimizer
    before = (_optimizer._global_optimizer_pre_hooks, own._optimizer_step_pre_hooks)
    after = (own._optimizer_step_post_hooks, _optimizer._global_optimizer_post_hooks)
    if not any(before + after):
        return [], []
    return [*before[0].values(), *before[1].values()], [*after[0].values(), *after[1].values()]


def customizes_reduction(wrapper: Any) -> bool:
    """Whether a DistributedDataParallel does anything but average all gradients."""
    return bool(wrapper._comm_hooks or wrapper.parameters_to_ignore or wrapper.mixed_precision)


def note_step(optimizer: Any) -> None:
    """Tells learning-rate schedulers that the optimizer has stepped."""
    optimizer._opt_called = True


def size_symbol(shapes: ShapeEnv, name: str, size: int) -> Any:
    source = ConstantSource(name)
    symbol = shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size, source=source)


@contextlib.contextmanager
def export_context(decomposed: Container[Any], shape_rules: Mapping[Any, Any]) -> Iterator[None]:
    """Traces as `torch.export` does. A composite ATen op stays whole unless it is `decomposed`."""
    whole = [op for op in _collect_all_valid_cia_ops_for_aten_namespace() if op not in decomposed]
    for op in shape_rules.keys() & whole:
        register_op_impl(op)(shape_rules[op])
    with (
        _override_composite_implicit_decomp(dict.fromkeys(whole, _special_op_to_preserve_cia)),
        enable_python_dispatcher(),
        _compiling_state_context(),
        _without_cudnn(),
    ):
        # Export's own autograd kernel for these ops would put a `detach` into the trace.
        for op in whole:
            for key in (torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA):
                op.py_kernels[key] = functools.partial(_call_whole, op)
        yield


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """On a GPU, batch norms and recurrent layers would otherwise be traced as ops of cuDNN's."""
    before = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


class _Whole(torch.autograd.Function):
    """Gives an op's results a history, so that they require gradients. It never runs backward."""

    @staticmethod
    def forward(context: Any, run: Callable[[], Any], *inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return run()


def _call_whole(op: Any, *args: Any, **kwargs: Any) -> Any:
    structure = []

    def run() -> tuple[Any, ...]:
        leaves, found = pytree.tree_flatten(op(*args, **kwargs))
        structure.append(found)
        return tuple(leaves)

    results = super(FunctionBase, _Whole).apply(run, *tree_leaves((args, kwargs)))
    return pytree.tree_unflatten(results, structure[0])


def call_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite op as the ops that it is made of, though a trace keeps it whole."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def symbolic_python() -> Iterator[None]:
    """Lets indexing, `min` and `max` take symbolic sizes without fixing them."""
    with (
        _override_builtin_ops(),
        _NonStrictTorchFunctionHandler(),
        replaced(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
    ):
        yield


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """`nn.Transformer` reads its mask to find a shortcut. Applying the mask gives the same."""
    return is_causal is True


def default_decompositions() -> dict[Any, Callable[..., Any]]:
    """Export's rules for ATen. Its public table searches every other namespace too, slowly."""
    return torch.export.default_decompositions().decomp_table


# For the importer.
HigherOrderOperator = torch._ops.HigherOrderOperator
OpOverload = torch._ops.OpOverload
pytree = torch.utils._pytree
assert_all = torch._assert_async
check = torch._check
pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
is_all_true = torch._is_all_true
get_decompositions = torch._decomp.get_decompositions


profiler_is_on = torch.autograd._profiler_enabled
