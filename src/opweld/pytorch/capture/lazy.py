"""Gives lazy modules their parameters, which a trace cannot do."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from opweld.pytorch.capture.geometric import has_empty_cache
from opweld.pytorch.rebuilding import copy_with
from opweld.pytorch.survey import Survey


def materialize(function: Callable[..., Any], call: Any, state: Survey) -> bool:
    """Runs the model once in PyTorch if parts of it are still unmade, and says whether it did.

    That run is in evaluation mode, on copies of the arguments, and its buffers are put back.
    """
    arguments = Survey(call, data=True)
    fills_cache = arguments.sparse and any(map(has_empty_cache, state.modules))
    if not fills_cache and not any(map(is_lazy, state.tensors)):
        return False
    modes = [module.training for module in state.modules]
    buffers = [x for x in state.tensors if not is_lazy(x) and not x.requires_grad]
    with torch.inference_mode(False), torch.no_grad():
        originals = [x.clone() for x in buffers]
        parts = {id(x): x.clone() for x in arguments.tensors}
        parts |= {id(x): x for x in (*arguments.opaque, *arguments.sparse)}
        args, kwargs = copy_with(call, parts)
        try:
            for module in state.modules:
                module.training = False
            function(*args, **kwargs)
        finally:
            for module, mode in zip(state.modules, modes, strict=True):
                module.training = mode
            for buffer, original in zip(buffers, originals, strict=True):
                if not torch.equal(buffer, original):
                    buffer.copy_(original)
    return True
