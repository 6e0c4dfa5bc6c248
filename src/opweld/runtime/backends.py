"""Devices by name, and the back end that each one takes."""

import functools
import importlib.util
import re
from typing import TYPE_CHECKING, Any

from opweld.backends.contract import Backend
from opweld.backends.cpu.backend import CpuBackend
from opweld.backends.cpu.host import host_target
from opweld.errors import Unsupported
from opweld.ir.graph import reject
from opweld.ir.source import current_source

if TYPE_CHECKING:
    from opweld.backends.gpu.devices import Device

CPU = "cpu"
# The GPU's kernels, run by Triton's interpreter on the CPU's memory.
INTERPRETER = "triton-interpreter"


def device_name(given: Any) -> str:
    """Takes a name or a `torch.device`. A plain "cuda" is the current card."""
    name = str(given)
    if name in (CPU, INTERPRETER):
        return name
    if not re.fullmatch(r"cuda(:[0-9]{1,4})?", name):
        reject("the device", f'"cpu", "cuda", "cuda:N" or "{INTERPRETER}"', repr(name))
    _require_packages(name)
    from opweld.backends.gpu.devices import find_card

    return find_card(name)


def has_gpu() -> bool:
    try:
        return bool(device_name("cuda"))
    except Unsupported:
        return False


@functools.cache
def open_device(name: str) -> "Device":
    _require_packages(name)
    from opweld.backends.gpu.devices import Cuda, Interpreter

    return Interpreter(CPU) if name == INTERPRETER else Cuda(name)


def backend_for(device: str) -> Backend:
    if device == CPU:
        return CpuBackend(host_target())
    opened = open_device(device)
    from opweld.backends.gpu.backend import GpuBackend

    return GpuBackend(opened)


def _require_packages(name: str) -> None:
    for package in ("torch", "triton"):
        if importlib.util.find_spec(package) is None:
            message = f"running on {name} needs {package}, which is not installed"
            raise Unsupported(f"{message}; run `pip install 'opweld[gpu]'`", current_source())
