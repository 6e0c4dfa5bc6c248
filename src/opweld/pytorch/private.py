"""Every use of PyTorch's private modules, so that a new release has one file to check."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher  # noqa: F401
from torch._dynamo import config as dynamo_config  # noqa: F401
from torch._dynamo.exc import TorchDynamoException  # noqa: F401
from torch._dynamo.source import ConstantSource
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._export.utils import (
    _collect_all_valid_cia_ops_for_aten_namespace,
    _compiling_state_context,
    _special_op_to_preserve_cia,
)
from torch._subclasses.fake_impls import _deregister_op_impl, register_op_impl  # noqa: F401
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,  # noqa: F401
)
from torch._subclasses.functional_tensor import (
    FunctionalTensor,  # noqa: F401
    FunctionalTensorMode,  # noqa: F401
)
from torch.autograd import forward_ad as _forward_ad
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.fx.experimental import _config as _shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.optim import optimizer as _optimizer
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves  # noqa: F401
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

GRADIENT_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
TENSOR_BYTES = torch._C.TensorBase.__basicsize__
# Dynamo writes the last for a list that holds symbols.
TENSOR_OF_LIST = torch.tensor, torch.as_tensor, torch._refs.tensor
ScriptedChildren = torch._C.ModuleDict
CALL_OF_MODULE = torch.nn.Module._call_impl.__code__
parse_schema = torch._C.parse_schema
BACKWARD_HOOKS_OF = operator.attrgetter("_backward_hooks")
ACCUMULATE_HOOKS_OF = operator.attrgetter("_post_accumulate_grad_hooks")
NoTorchFunction = torch._C.DisableTorchFunction
BelowAutograd = torch._C._AutoDispatchBelowAutograd
set_grad_enabled = torch._C._set_grad_enabled
set_cudnn_enabled = torch._C._set_cudnn_enabled
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
# It skips the dispatcher, which would take a third of a small call.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# They alter what a tensor's memory means, or who else may read it, and leave it where it is.
HIDDEN_CHANGES = (lambda x: torch._C._set_neg(x, True), torch._lazy_clone)
any_autocast = torch._C._is_any_autocast_enabled
outside_trace = _disable_current_modes
# It lets indexing and `torch.tensor` take symbolic sizes without fixing them.
SymbolicIndexing = _NonStrictTorchFunctionHandler
without_fx_patches = _maybe_revert_all_patches
deregister_op_impl = _deregister_op_impl
composite_ops = _collect_all_valid_cia_ops_for_aten_namespace
compiling = _compiling_state_context
detect_causal_mask = torch.nn.modules.transformer._detect_is_causal_mask
AUTOGRAD_KEYS = torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA
# The files whose wrappers only switch Dynamo on or off.
DYNAMO_WRAPPERS = (
    torch._compile.__file__,
    torch._dynamo.eval_frame.__file__,
    torch._dynamo.external_utils.__file__,
)
TRANSFORMS = torch._functorch.vmap.__file__, torch._functorch.eager_transforms.__file__
_function_modes = torch._C._len_torch_function_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforms = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def onlooker() -> str | None:
    """What must see each op that this thread runs, if anything does."""
    if _is_jit_tracing():
        return "torch.jit.trace"
    if _transforms():
        return "a transform of torch.func"
    if _forward_ad._current_level >= 0:
        return "forward-mode autograd"
    if _dispatch_modes():
        return "a TorchDispatchMode"
    if _function_modes() and not all(type(x) is DeviceContext for x in _active_function_modes()):
        return "a TorchFunctionMode"
    return None


def thread_settings() -> list[tuple[Any, ...]] | None:
    """Built-in functions with their arguments, whose results decide `onlooker`, autocast, the
    gradient mode and the defaults. None under a function mode, which has settings of its own."""
    if _function_modes():
        return None
    tests = _is_jit_tracing, _transforms, _dispatch_modes, _function_modes, any_autocast
    calls: list[tuple[Any, ...]] = [(x,) for x in (*tests, torch.is_grad_enabled)]
    calls += (torch.get_default_dtype,), (vars(_forward_ad).get, "_current_level")
    for device in ("cpu", "cuda") if any_autocast() else ():
        calls += (torch.is_autocast_enabled, device), (torch.get_autocast_dtype, device)
    return calls


def _active_function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def default_device() -> Any:
    return _function_modes() and torch.get_default_device()


def overrides_functions(kind: Any) -> bool:
    """Whether ops on a tensor of this class run its code, or give tensors of the class."""
    is_off = kind.__torch_function__ is torch._C._disabled_torch_function_impl
    return kind is not torch.Tensor and not is_off


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Inside a trace, ops run as they do outside."""
    with outside_trace(), NoTorchFunction(), no_python_dispatcher():
        yield


@contextlib.contextmanager
def validation_kept() -> Iterator[None]:
    """Dynamo's first use switches off the checks in `torch.distributions`, for the whole process."""
    before = torch.distributions.Distribution._validate_args
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(before)


def keeping_whole(ops: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    return _override_composite_implicit_decomp(dict.fromkeys(ops, _special_op_to_preserve_cia))


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo compiles neither the function nor what it calls. Unlike `disable`, it costs nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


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


def tensor_guard(
    tensors: Sequence[torch.Tensor], varying: Collection[int] = ()
) -> Callable[..., bool]:
    """A quick test that tensors have the type, dtype, device, sizes and strides of these.

    At the positions `varying`, any sizes and strides will do.
    """
    sizes: Any = None
    strides: Any = None
    if varying:
        sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
        for at in varying:
            sizes[at] = strides[at] = [None] * tensors[at].ndim
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def records_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of the objects in C++ for a tensor and for its storage."""
    return tensor._cdata, torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def key_bits(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks, module._forward_pre_hooks
    backward = module._backward_hooks, module._backward_pre_hooks
    return any((*forward, *backward)) or bool(torch.nn.modules.module._has_any_global_hook())


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks to call before and after a step, in order."""
    first, second, third, fourth = (list(x.values()) for x in step_hook_tables(optimizer))
    return first + second, third + fourth


def step_hook_tables(optimizer: Any) -> tuple[dict[int, Any], ...]:
    before = _optimizer._global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks
    return *before, optimizer._optimizer_step_post_hooks, _optimizer._global_optimizer_post_hooks


def customizes_reduction(wrapper: Any) -> bool:
    """Whether a DistributedDataParallel does anything but average all gradients."""
    return bool(wrapper._comm_hooks or wrapper.parameters_to_ignore or wrapper.mixed_precision)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(backend: Any) -> Any:
    return backend.options._timeout


def in_join(wrappers: Sequence[Any]) -> list[Any]:
    """Those that `join` has been entered for, the one that counts the ranks first."""
    found = (x for x in wrappers if x._join_config.enable)
    return sorted(found, key=lambda x: not x._join_config.is_first_joinable)


def join_counts_all_ranks(wrapper: Any) -> bool:
    return bool(wrapper._divide_by_initial_world_size)


def start_round_of_join(wrapper: Any) -> None:
    """Matches what a rank that has run out does before it asks, and after any answer but yes."""
    wrapper.reducer._rebuild_buckets()
    if wrapper._check_sync_bufs_pre_fwd():
        wrapper._sync_buffers()
    wrapper.require_forward_param_sync = False


def replace_question_of_join(ask: Callable[[Any], bool]) -> None:
    """`ask` becomes how a rank that has run out learns whether the others will sum gradients."""
    kind: Any = torch.nn.parallel.DistributedDataParallel
    original = kind._check_global_requires_backward_grad_sync

    def check(wrapper: Any, is_joined_rank: bool) -> Any:
        return ask(wrapper) if is_joined_rank else original(wrapper, is_joined_rank)

    kind._check_global_requires_backward_grad_sync = check


def note_step(optimizer: Any) -> None:
    """Tells learning-rate schedulers that the optimizer has stepped."""
    optimizer._opt_called = True


def size_symbol(shapes: ShapeEnv, name: str, size: int, least: int) -> Any:
    source = ConstantSource(name)
    symbol = shapes.create_symbol(
        size, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=least < 2
    )
    shapes._update_var_to_range(symbol, ValueRanges(least, int_oo))
    return shapes.create_symintnode(symbol, hint=size, source=source)


def sizes_taken_as_general(on: bool) -> contextlib.AbstractContextManager[Any]:
    """Inside, PyTorch's shape rules do not ask whether a size is 1 only to find a shortcut."""
    settings: Any = _shape_config
    return settings.patch(backed_size_oblivious=True) if on else contextlib.nullcontext()


def hint_of(shapes: Any, symbol: Any) -> Any:
    """The value that a symbol for an argument's size has in the call that is traced."""
    known = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    return known.get(symbol)


def call_parts(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite op as the ops that it is made of, though a trace keeps it whole."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def default_decompositions() -> dict[Any, Callable[..., Any]]:
    """Export's rules for ATen. Its public table searches every other namespace too, slowly."""
    return torch.export.default_decompositions().decomp_table


# For the importer.
HigherOrderOperator = torch._ops.HigherOrderOperator
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
pytree = torch.utils._pytree
assert_all = torch._assert_async
check = torch._check
pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
is_all_true = torch._is_all_true
get_decompositions = torch._decomp.get_decompositions


PROFILER_RANGES = (
    torch.ops.profiler._record_function_enter_new,
    torch.ops.profiler._record_function_exit._RecordFunction,
)
profiler_is_on = torch.autograd._profiler_enabled
