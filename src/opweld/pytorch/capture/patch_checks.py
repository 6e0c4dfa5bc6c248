"""On a PyTorch newer than any tested, tries each patch once before anything relies on it."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opweld.pytorch import private
from opweld.pytorch.capture import patches
from opweld.pytorch.capture.recording import Recording, Request, record
from opweld.pytorch.guards.trust import watched
from opweld.runtime.compiler_settings import compiler_settings

logger = logging.getLogger("opweld")
# Raise it when `make test-versions` passes on a later release.
NEWEST_TESTED = 2, 16


@functools.cache
def fault_in_tracing() -> str | None:
    """Why no call can be traced, if so. Pieces are traced too, so only PyTorch is left."""
    return _first_fault(TRACING)


@functools.cache
def fault_in_cutting() -> str | None:
    """Why Dynamo cannot cut a call into pieces, if so."""
    return _first_fault(CUTTING)


def _first_fault(checks: Mapping[str, Callable[[], bool]]) -> str | None:
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release <= NEWEST_TESTED:
        return None
    for name, check in checks.items():
        if not _passes(check):
            tested = ".".join(map(str, NEWEST_TESTED))
            return (
                f"opweld's patch {name} does not work on PyTorch {torch.__version__}; "
                f"install PyTorch {tested}, or a newer opweld"
            )
    return None


def _passes(check: Callable[[], bool]) -> bool:
    """The answer holds for the process, so it must not depend on the modes of the first call."""
    with (
        compiler_settings(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        try:
            return check()
        except Exception:  # A release may break a patch in any way.
            logger.info("the check of a patch has raised", exc_info=True)
            return False


def _sample() -> Tensor:
    return torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)


def _traced(function: Callable[[Tensor], Any]) -> Recording:
    recording = record(function, ((_sample(),), {}), Request(gradients=True))
    if recording.error:
        raise recording.error
    return recording


def _composite_op_stays_whole() -> bool:
    recording = _traced(watched(lambda x: torch.einsum("ij,jk->ik", x, x)))
    ops = [str(x.target) for x in recording.module.graph.nodes if x.op == "call_function"]
    return "aten.einsum.default" in ops and recording.differentiable == [True]


def _pytorch_knows_of_a_trace() -> bool:
    with patches.compiling():
        return torch.compiler.is_compiling()


def _cudnn_is_off() -> bool:
    with patches.without_cudnn():
        return not torch.backends.cudnn.enabled


def _modules_are_plain() -> bool:
    return _traced(watched(lambda _: torch.nn.Module.__call__)).result is torch.nn.Module.__call__


def _dynamo_stays_out() -> bool:
    with private.validation_kept():
        ask = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
        with patches.without_dynamo():
            return bool(ask(_sample()).eq(1).all())


@functools.cache
def _custom_op() -> Any:
    @torch.library.custom_op("opweld::patch_probe", mutates_args=())
    def probe(x: Tensor) -> Tensor:
        return x.clone()

    probe.register_autograd(lambda _, grad: grad)
    return probe


def _custom_gradient_is_seen() -> bool:
    seen = []

    def apply(bound: Any, /, *args: Any, **kwargs: Any) -> Any:
        seen.append(result := bound(*args, **kwargs))
        return result

    with patches.functions_applied_by(apply):
        return _custom_op()(_sample()).requires_grad and len(seen) == 1


def _dynamo_sees_a_new_hook() -> bool:
    layer, x = torch.nn.Identity(), _sample()
    with private.validation_kept(), patches.dynamo_settings():
        run = torch.compile(lambda x: layer(x) + 1, backend="eager")
        run(x)
        layer.register_forward_hook(lambda _, __, y: y * 2)
        return bool(run(x).eq(3).all())


# By the name of the patch. A trace needs all patches, so those that are tried alone come first.
TRACING = {
    "compiling": _pytorch_knows_of_a_trace,
    "without_cudnn": _cudnn_is_off,
    "without_dynamo": _dynamo_stays_out,
    "functions_applied_by": _custom_gradient_is_seen,
    "composite_ops_kept": _composite_op_stays_whole,
    "plain_modules": _modules_are_plain,
}
CUTTING = {"dynamo_settings": _dynamo_sees_a_new_hook}
