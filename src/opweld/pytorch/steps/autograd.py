"""The gradients of a step that go through PyTorch's autograd.

Those are the gradients of tensors outside the optimizer, of what made an argument, of parameters
with hooks, and all of them in a step that is not compiled whole.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opweld.pytorch.calls.micro_batches import join_results
from opweld.pytorch.capture.gradient_check import history_of
from opweld.pytorch.guards.seal import Seal
from opweld.pytorch.markers import marked_losses
from opweld.pytorch.private import ACCUMULATE_HOOKS_OF, BACKWARD_HOOKS_OF, GRADIENT_HOOKS
from opweld.pytorch.ranks.gradient_sums import Gradients, GradientSums, RowTensors
from opweld.pytorch.steps.losses import pick_loss, require_gradients
from opweld.pytorch.steps.settings import Settings
from opweld.pytorch.survey import Survey

Seeds = Sequence[tuple[Tensor, Tensor | RowTensors]]


def has_gradient_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(map(BACKWARD_HOOKS_OF, parameters)) or any(map(ACCUMULATE_HOOKS_OF, parameters))


def seal_gradient_hooks(seal: Seal, parameters: Sequence[Tensor]) -> None:
    """A tensor's own seal tells whether it has got a new table of them."""
    for parameter, name in itertools.product(parameters, GRADIENT_HOOKS):
        if (hooks := getattr(parameter, name)) is not None:
            seal.size(hooks)


def leads_to_members(tensor: Tensor, settings: Settings) -> bool:
    """Whether a gradient of the tensor would reach a parameter of the optimizer."""
    leaves = {id(tensor), *(id(getattr(x, "variable", None)) for x in history_of([tensor]))}
    return any(id(member.tensor) in leaves for member in settings.members)


def as_tensor(grad: Tensor | RowTensors, like: Tensor, is_coalesced: bool = False) -> Tensor:
    if isinstance(grad, Tensor):
        return grad.to(like.dtype)
    ids, values = grad.ids[None].clone(), grad.values.to(like.dtype)
    return torch.sparse_coo_tensor(
        ids, values, like.shape, check_invariants=False, is_coalesced=is_coalesced
    )


def pass_on(seeds: Seeds, factor: float) -> None:
    """Hands each tensor's gradient, times `factor`, to autograd."""
    grads = [_times(as_tensor(grad, x), factor) for x, grad in seeds]
    # Micro-batches may share what made their arguments.
    torch.autograd.backward([x for x, _ in seeds], grads, retain_graph=True)


def _times(grad: Tensor, factor: float) -> Tensor:
    return grad if factor == 1 else grad * factor


@contextlib.contextmanager
def gradients_set_aside(settings: Settings) -> Iterator[None]:
    """Inside, the optimizer's parameters start with no `.grad`."""
    weights = [member.tensor for member in settings.members]
    before = [weight.grad for weight in weights]
    try:
        for weight in weights:
            weight.grad = None
        yield
    finally:
        for weight, grad in zip(weights, before, strict=True):
            weight.grad = grad


def member_gradients(settings: Settings, factor: float = 1.0) -> Gradients:
    """What is in the parameters' `.grad`, times `factor`, as compiled updates take it."""
    found: Gradients = {}
    for number, member in enumerate(settings.members):
        if (grad := member.tensor.grad) is not None:
            grad = _times(grad.detach().to(torch.promote_types(grad.dtype, torch.float32)), factor)
            if grad.is_sparse and grad.sparse_dim() == 1:
                grad = grad.coalesce()
                found[number] = RowTensors(grad.indices()[0], grad.values().contiguous())
            else:
                found[number] = grad.to_dense().contiguous()
    return found


def through_autograd(settings: Settings, seeds: Seeds, is_scaled: bool) -> Gradients:
    """What reaches the optimizer's parameters, times the loss scale. Other leaves keep theirs."""
    scale = settings.loss_scale()
    with gradients_set_aside(settings):
        pass_on(seeds, settings.share / scale if is_scaled else settings.share)
        return member_gradients(settings, scale / settings.share)


def add_eager_gradients(
    settings: Settings, sums: GradientSums, model: Any, forward: Callable[[], Any]
) -> Any:
    """Does what a `GradientRunnable` does, for a forward that runs under autograd."""
    state = Survey(model)
    sums.remember(x for module in state.modules for x in module.buffers(recurse=False))
    marked: list[Tensor] = []
    token = marked_losses.set(marked)
    try:
        with contextlib.ExitStack() as stack:
            for module in state.modules:
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    stack.enter_context(module.no_sync())  # The update adds up the ranks itself.
            result = forward()
    finally:
        marked_losses.reset(token)
    loss = pick_loss(result, marked)
    seeds = [(loss, torch.ones_like(loss))] if loss.requires_grad else []
    require_gradients(grads := seeds and through_autograd(settings, seeds, is_scaled=False))
    sums.add(grads, loss.detach().sum())  # type: ignore[arg-type]
    has_history = any(x.grad_fn for x in Survey(result, data=True).tensors)
    return join_results([result], lambda parts: parts[0].detach()) if has_history else result
