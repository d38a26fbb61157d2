"""Reporting exhausted GPU memory as one error that keeps no array of the failed call alive."""

import gc
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from xpcluster.arrays.context import ArrayContext
from xpcluster.arrays.transfers import OUT_OF_MEMORY_STATUS

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

#: Captures the requested size in a CuPy or PyTorch error message, and the usage and limit of
#: CuPy's pool if they follow it.
_SIZE_PATTERN = re.compile(r"(?:allocating|Tried to allocate) ([\d,.]+ \w+(?: \(allocated.*?\))?)")


class DeviceMemoryError(MemoryError):
    """The GPU `gpu_id` has too little memory for a call."""

    def __init__(self, message: str, gpu_id: int) -> None:
        super().__init__(message)
        self.gpu_id = gpu_id

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryError, self.args  # `gpu_id` is meaningless in another process.


def raise_if_out_of_memory(error: Exception, *contexts: ArrayContext) -> None:
    """Raise `DeviceMemoryError` if `error` is a failed allocation on a GPU of `contexts`."""
    gpu_id = next((context.gpu_id for context in contexts if context.gpu_id is not None), None)
    if gpu_id is None or not _is_allocation_error(error):
        return
    size = match[1] if (match := _SIZE_PATTERN.search(str(error))) else "memory for CUDA itself"
    raise DeviceMemoryError(
        f"GPU {gpu_id} is out of memory: cannot allocate {size}. Free device memory, process the "
        "input in blocks (a Dask array, or --stream), or use the CPU",
        gpu_id,
    ) from None


def release_memory_on_error(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function, so that a `DeviceMemoryError` frees what the call allocated.

    The traceback is discarded, because its frames refer to the arrays. This is a decorator because
    a context manager cannot release the frame that contains its ``with`` statement.
    """

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except DeviceMemoryError as error:
            error.__traceback__ = error.__context__ = None
            gc.collect()
            _free_cached_memory(error.gpu_id)
            raise

    return call_function


def _is_allocation_error(error: Exception) -> bool:
    if (cupy := sys.modules.get("cupy")) is not None:
        cuda = cupy.cuda
        if isinstance(error, cuda.runtime.CUDARuntimeError | cuda.driver.CUDADriverError):
            return bool(error.status == OUT_OF_MEMORY_STATUS)
        if isinstance(error, cuda.memory.OutOfMemoryError):
            return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(error, torch.cuda.OutOfMemoryError)


def _free_cached_memory(gpu_id: int) -> None:
    """Return cached blocks to the driver, because CuPy and PyTorch have separate memory pools."""
    if (cupy := sys.modules.get("cupy")) is not None:
        # CuPy may fail to initialize CUDA, or the GPU may lack the memory for a CUDA context.
        with suppress(cupy.cuda.runtime.CUDARuntimeError), cupy.cuda.Device(gpu_id):
            cupy.get_default_memory_pool().free_all_blocks()
    if (torch := sys.modules.get("torch")) is not None:
        torch.cuda.empty_cache()
