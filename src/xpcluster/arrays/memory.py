"""Checks that an array fits in memory before it is computed."""

import math
from importlib import import_module
from typing import Any

from xpcluster.arrays.context import ArrayContext, DType
from xpcluster.arrays.out_of_memory import DeviceMemoryError

#: Smaller allocations are assumed to fit.
_MIN_CHECKED_BYTES = 2**28


def check_memory(
    context: ArrayContext,
    shape: tuple[int, ...],
    dtype: DType,
    description: str,
    advice: str,
    *,
    n_copies: int = 1,
) -> None:
    """Raise MemoryError unless `n_copies` float arrays of `shape` fit in the available memory.

    An operating system that overcommits would allow the allocation and kill the process later. The
    message begins with `description`, which names the array, and ends with `advice`.
    """
    n_bytes = n_copies * math.prod(shape) * context.xp.finfo(dtype).bits // 8
    if n_bytes >= _MIN_CHECKED_BYTES and n_bytes > (n_available := get_available_memory(context)):
        message = (
            f"{description} of {' x '.join(f'{length:,}' for length in shape)} values needs "
            f"{n_bytes / 1e9:,.1f} GB, but only {n_available / 1e9:,.1f} GB is available: {advice}"
        )
        if context.gpu_id is None:
            raise MemoryError(message)
        raise DeviceMemoryError(f"GPU {context.gpu_id} is out of memory: {message}", context.gpu_id)


def get_available_memory(context: ArrayContext) -> int:
    """Return the number of bytes that `context` can allocate now."""
    if context.gpu_id is None:
        return int(import_module("psutil").virtual_memory().available)
    if context.library == "cupy":
        return _get_available_cupy_memory(context.gpu_id)
    return _get_available_torch_memory(context.gpu_id)


def _get_available_cupy_memory(gpu_id: int) -> int:
    """Return the free memory plus the pool's cached blocks, capped by the pool's limit."""
    cuda = import_module("cupy").cuda
    with cuda.Device(gpu_id):  # A pool has separate counters for each device.
        free_bytes, total_bytes = cuda.runtime.memGetInfo()
        pool: Any = getattr(cuda.get_allocator(), "__self__", None)
        if not hasattr(pool, "get_limit"):  # A custom allocator's cache size is unknown.
            return int(total_bytes)
        bytes_below_limit = (pool.get_limit() or total_bytes) - pool.used_bytes()
        return int(max(min(free_bytes + pool.free_bytes(), bytes_below_limit), 0))


def _get_available_torch_memory(gpu_id: int) -> int:
    """Return the free memory plus the allocator's cache, capped by PyTorch's per-process limit."""
    cuda = import_module("torch").cuda
    (free_bytes, total_bytes), used_bytes = cuda.mem_get_info(gpu_id), cuda.memory_allocated(gpu_id)
    # Older versions of PyTorch cannot report the limit, a fraction of the total.
    fraction = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1)(gpu_id)
    return int(
        max(min(free_bytes + cuda.memory_reserved(gpu_id), fraction * total_bytes) - used_bytes, 0)
    )
