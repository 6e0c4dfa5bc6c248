"""Where Triton kernels run: on a CUDA device, or in Triton's interpreter on the CPU's memory."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opweld.backends.gpu import cuda_driver, toolchain
from opweld.backends.gpu.cuda_driver import Launcher
from opweld.backends.gpu.cuda_graphs import Lanes, Recorder
from opweld.backends.gpu.kernels import KernelText
from opweld.errors import Unsupported
from opweld.ir.dtypes import BY_NAME, DType
from opweld.ir.graph import reject
from opweld.ir.source import current_source


def allows_tf32() -> bool:
    """For products. This also follows `allow_tf32` and `set_float32_matmul_precision`."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def find_card(name: str) -> str:
    """The name with its number."""
    count = torch.cuda.device_count() if torch.version.cuda else 0
    # `torch.device` would keep only 8 bits of the number.
    number = name.partition(":")[2]
    if int(number or 0) >= count:
        message = f"running on {name} needs that NVIDIA GPU, and PyTorch sees {count}"
        raise Unsupported(message, current_source())
    return f"cuda:{int(number or torch.cuda.current_device())}"


class Device:
    def __init__(self, place: str) -> None:
        self.place = torch.device(place)
        # These own no memory, so each is good whenever a caller gives its address again.
        self.borrow = functools.lru_cache(maxsize=2**14)(self._borrow)

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.place)

    def upload(self, array: np.ndarray) -> Tensor:
        """A flat copy."""
        flat = np.array(array, order="C").reshape(-1).view(np.uint8)
        raw = torch.from_numpy(flat).to(self.place)
        return raw.view(torch_dtype(array.dtype)) if array.size else self.empty(0, array.dtype)

    def download(self, tensor: Tensor) -> np.ndarray:
        dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        return raw.cpu().numpy().view(dtype).reshape(tensor.shape)

    def share(self, array: Any, role: str) -> Tensor:
        """A tensor on the memory of any library's array. The current stream waits for its work."""
        if not hasattr(array, "__dlpack__"):
            reject(role, f"an array on {self.place} that supports DLPack", type(array).__name__)
        tensor = array.detach() if isinstance(array, Tensor) else torch.from_dlpack(array)
        if tensor.device != self.place:
            reject(role, f"an array on {self.place}", f"one on {tensor.device}")
        return tensor.resolve_neg()

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Inside, PyTorch's kernels run here, in the dtypes that they are given."""
        kind = self.place.type
        casts = torch.is_autocast_enabled(kind)
        torch.set_autocast_enabled(kind, False)
        try:
            with self._current():
                yield
        finally:
            torch.set_autocast_enabled(kind, casts)

    def _current(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def _borrow(self, address: int, count: int, dtype: DType) -> Tensor:
        """A flat tensor, which can be written to in any mode."""
        with torch.inference_mode(False):
            return self._bytes_at(address, count * dtype.itemsize).view(torch_dtype(dtype))

    def _bytes_at(self, address: int, count: int) -> Tensor:
        raise NotImplementedError

    def load(self, sources: Sequence[KernelText]) -> list[Launcher]:
        raise NotImplementedError

    def stream(self) -> int:
        """The handle of the current stream."""
        raise NotImplementedError

    def is_recording(self) -> bool:
        raise NotImplementedError

    def record(
        self, work: Callable[[Lanes], None], library_lanes: Collection[int]
    ) -> Callable[[], None]:
        """Does not do `work`, but gives a function that does it, on the same memory each time.

        PyTorch's own kernels may run only on `library_lanes`.
        """
        raise NotImplementedError

    def copy(self, target: int, source: int, count: int) -> None:
        """Copies so many bytes on the current stream. One of the addresses may be the host's."""
        raise NotImplementedError

    def wait(self) -> None:
        """Returns once the current stream has done its work."""
        raise NotImplementedError

    def follow(self, stream: Any, tensors: Iterable[Tensor] = ()) -> Any:
        """Makes the current stream wait for `stream`, if that is another. Gives the current one.

        If `tensors` are freed, their memory is then kept until the current stream has done its work.
        """
        raise NotImplementedError


class Cuda(Device):
    def __init__(self, place: str) -> None:
        super().__init__(place)
        self._loaded: dict[KernelText, Launcher] = {}

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with torch.cuda.device(self.place.index):
            cuda_driver.ensure_context(self.place.index)
            yield

    def _bytes_at(self, address: int, count: int) -> Tensor:
        interface = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self.place)

    def load(self, sources: Sequence[KernelText]) -> list[Launcher]:
        major, minor = torch.cuda.get_device_capability(self.place)
        new = [x for x in sources if x not in self._loaded]
        for source, kernel in zip(new, toolchain.compile_for(new, 10 * major + minor), strict=True):
            made, words = kernel.metadata, len(source.pointers) + source.numbers
            self._loaded[source] = cuda_driver.load(
                kernel.asm["cubin"], made.name, made.num_warps, made.shared, words
            )
        return [self._loaded[x] for x in sources]

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.place.index)

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def record(
        self, work: Callable[[Lanes], None], library_lanes: Collection[int]
    ) -> Callable[[], None]:
        return self._recorder.record(work, library_lanes)

    @functools.cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.place)

    def copy(self, target: int, source: int, count: int) -> None:
        cuda_driver.copy(target, source, count, self.stream())

    def wait(self) -> None:
        cuda_driver.wait(self.stream())

    def follow(self, stream: Any, tensors: Iterable[Tensor] = ()) -> Any:
        if stream is not None and stream.cuda_stream == self.stream():
            return stream
        current = torch.cuda.current_stream(self.place)
        if stream is not None:
            current.wait_stream(stream)
            for tensor in tensors:
                tensor.record_stream(current)
        return current


class Interpreter(Device):
    """Far too slow for real work. It proves the kernels and the runner where there is no GPU."""

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Tensor:
        """Filled with NaN or -1, so that reading what nothing wrote shows."""
        tensor = super().empty(shape, dtype)
        tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    def _current(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _bytes_at(self, address: int, count: int) -> Tensor:
        return torch.frombuffer((ctypes.c_char * count).from_address(address), dtype=torch.uint8)

    def load(self, sources: Sequence[KernelText]) -> list[Launcher]:
        return list(map(toolchain.interpreted, sources))

    def stream(self) -> int:
        return 0

    def is_recording(self) -> bool:
        return False

    def record(
        self, work: Callable[[Lanes], None], library_lanes: Collection[int]
    ) -> Callable[[], None]:
        return lambda: work(Lanes())

    def copy(self, target: int, source: int, count: int) -> None:
        ctypes.memmove(target, source, count)

    def wait(self) -> None:
        pass

    def follow(self, stream: Any, tensors: Iterable[Tensor] = ()) -> Any:
        return None
