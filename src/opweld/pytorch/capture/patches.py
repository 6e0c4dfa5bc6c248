"""Every change that a trace makes to PyTorch itself. Each lasts only for its block.

A release of PyTorch may stop looking where a patch is. `gradient_check` then notices the gradient
that would be lost, and `patch_checks` tries each patch on a release that is not tested. Calls that
the model makes need no patch: the watcher hands them to `interception`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch

from opweld.pytorch import private
from opweld.pytorch.private import pytree, tree_leaves


@contextlib.contextmanager
def composite_ops_kept(
    decomposed: Container[Any], shape_rules: Mapping[Any, Any]
) -> Iterator[None]:
    """As in `torch.export`, a composite ATen op stays whole unless it is `decomposed`."""
    whole = [op for op in private.composite_ops() if op not in decomposed]
    with contextlib.ExitStack() as stack:
        for op in shape_rules.keys() & whole:
            private.register_op_impl(op)(shape_rules[op])
            stack.callback(private.deregister_op_impl, op)
        stack.enter_context(private.keeping_whole(whole))
        stack.enter_context(private.enable_python_dispatcher())
        # Export's own autograd kernel for these ops would put a `detach` into the trace.
        for op in whole:
            for key in private.AUTOGRAD_KEYS:
                op.py_kernels[key] = functools.partial(_call_whole, op)
        yield


def compiling() -> contextlib.AbstractContextManager[None]:
    """PyTorch's own functions ask `is_compiling()`, and then leave out checks that read values."""
    return private.compiling()


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """On a GPU, batch norms and recurrent layers would otherwise be traced as ops of cuDNN's."""
    before = torch.backends.cudnn.enabled
    private.set_cudnn_enabled(False)
    try:
        yield
    finally:
        private.set_cudnn_enabled(before)


def plain_modules() -> contextlib.AbstractContextManager[None]:
    """`make_fx` replaces the call and the attribute lookup of all modules, for every thread."""
    return private.without_fx_patches()


def without_dynamo() -> Any:
    """`torch.cond` would hand its branches to Dynamo."""
    return torch.compiler.set_stance("force_eager")


def dynamo_settings() -> contextlib.AbstractContextManager[Any]:
    """For a call in pieces, which must do as eager does, and raise nothing that eager does not."""
    return private.dynamo_config.patch(
        skip_nnmodule_hook_guards=False,
        suppress_errors=True,
        # Otherwise a counter in a module has its pieces compiled at each call.
        allow_unspec_int_on_nn_module=True,
    )


@contextlib.contextmanager
def functions_applied_by(apply: Callable[..., Any]) -> Iterator[None]:
    """A custom op's gradient is an `autograd.Function`, which the dispatcher applies out of sight.

    This thread calls `apply(the bound method, *args)` instead.
    """
    kind: Any = torch.autograd.Function
    thread, original = threading.get_ident(), vars(kind)["apply"]

    def either(function: type, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(None, function)
        if threading.get_ident() != thread:
            return bound(*args, **kwargs)
        kind.apply = original  # The backward's own calls are the watcher's.
        try:
            return apply(bound, *args, **kwargs)
        finally:
            kind.apply = patch

    kind.apply = patch = classmethod(either)  # type: ignore[arg-type, var-annotated]
    try:
        yield
    finally:
        kind.apply = original


class _Whole(torch.autograd.Function):
    """Gives an op's results a history, so that they require gradients. It never runs backward."""

    @staticmethod
    def forward(context: Any, run: Callable[[], Any], *inputs: Any) -> Any:
        context.is_accounted_for = True
        with private.BelowAutograd():
            return run()


_apply_whole = _Whole.apply


def _call_whole(op: Any, *args: Any, **kwargs: Any) -> Any:
    structure = []

    def run() -> tuple[Any, ...]:
        leaves, found = pytree.tree_flatten(op(*args, **kwargs))
        structure.append(found)
        return tuple(leaves)

    return pytree.tree_unflatten(_apply_whole(run, *tree_leaves((args, kwargs))), structure[0])
