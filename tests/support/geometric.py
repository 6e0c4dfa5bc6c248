"""Import this before PyTorch Geometric, whose 2.8 needs `torch.jit.script` to be imported at all.

The name is only lent, so the tests still fail if opweld itself comes to need it.
"""

from unittest import mock

import torch
from torchscript import script

with mock.patch.object(torch.jit, "script", script, create=True):
    import torch_geometric  # noqa: F401
