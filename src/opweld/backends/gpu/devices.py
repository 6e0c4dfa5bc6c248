"""Where Triton kernels run: on a CUDA device, or in Triton's interpreter on the CPU's memory."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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

# No memory lies below this, and no tensor's alignment depends on it.
_LOWEST_ADDRESS = 4096
_AS_IT_IS = contextlib.nullcontext()


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


@functools.cache
def our_dtype(dtype: torch.dtype) -> DType:
    return BY_NAME[str(dtype).removeprefix("torch.")]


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
        self._memories: dict[DType, Tensor] = {}
        self._loaded: dict[KernelText, Launcher] = {}

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.place)

    def upload(self, array: np.ndarray) -> Tensor:
        """A flat copy."""
        flat = np.array(array, order="C").reshape(-1).view(np.uint8)
        raw = torch.from_numpy(flat).to(self.place)
        return raw.view(torch_dtype(array.dtype)) if array.size else self.empty(0, array.dtype)

    def download(self, tensor: Tensor) -> np.ndarray:
        dtype = our_dtype(tensor.dtype)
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

    def view(
        self, address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        """A tensor that owns no memory, and can be written to in any mode."""
        if (memory := self._memories.get(dtype)) is None:
            memory = self._memories[dtype] = self._all_memory(dtype)
        return memory.as_strided(shape, strides, (address - _LOWEST_ADDRESS) // dtype.itemsize)

    def _all_memory(self, dtype: DType) -> Tensor:
        """Every address is a view of this, so none has to be wrapped in a storage of its own."""
        storage = torch._C._construct_storage_from_data_pointer(_LOWEST_ADDRESS, self.place, 2**57)
        with torch.inference_mode(False):
            return torch.empty(0, dtype=torch_dtype(dtype), device=self.place).set_(storage)

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, PyTorch's kernels run here, in the dtypes that they are given."""
        is_ready = self._is_current() and not torch.is_autocast_enabled(self.place.type)
        return _AS_IT_IS if is_ready else self._selecting()

    @contextlib.contextmanager
    def _selecting(self) -> Iterator[None]:
        kind = self.place.type
        casts = torch.is_autocast_enabled(kind)
        torch.set_autocast_enabled(kind, False)
        try:
            with self._current():
                yield
        finally:
            torch.set_autocast_enabled(kind, casts)

    def _is_current(self) -> bool:
        return True

    def _current(self) -> contextlib.AbstractContextManager[Any]:
        return _AS_IT_IS

    def load(self, sources: Sequence[KernelText]) -> list[Launcher]:
        if new := [x for x in dict.fromkeys(sources) if x not in self._loaded]:
            self._loaded.update(zip(new, self._compile(new), strict=True))
        return [self._loaded[x] for x in sources]

    def launch(self, source: KernelText, tasks: int, *parameters: Tensor | int) -> None:
        """Starts a kernel that a routine brings with it, on the current stream."""
        words = [x.data_ptr() if isinstance(x, Tensor) else x for x in parameters]
        self.load([source])[0](self.stream(), tasks, words)

    def _compile(self, sources: Sequence[KernelText]) -> Iterable[Launcher]:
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
        self._card, self._threads = self.place.index, threading.local()

    def _is_current(self) -> bool:
        return hasattr(self._threads, "has_context") and torch._C._cuda_getDevice() == self._card

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with torch.cuda.device(self._card):
            cuda_driver.ensure_context(self._card)
            self._threads.has_context = True
            yield

    def _compile(self, sources: Sequence[KernelText]) -> Iterator[Launcher]:
        major, minor = torch.cuda.get_device_capability(self.place)
        kernels = toolchain.compile_for(sources, 10 * major + minor)
        for source, kernel in zip(sources, kernels, strict=True):
            made, words = kernel.metadata, len(source.pointers) + source.numbers
            yield cuda_driver.load(
                kernel.asm["cubin"], made.name, made.num_warps, made.shared, words
            )

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._card)

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def record(
        self, work: Callable[[Lanes], None], library_lanes: Collection[int]
    ) -> Callable[[], None]:
        return self._recorder.record(work, library_lanes)

    @functools.cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.place, self.follow)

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

    def _compile(self, sources: Sequence[KernelText]) -> Iterable[Launcher]:
        return map(toolchain.interpreted, sources)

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
