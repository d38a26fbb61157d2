"""Selection of the library and device that compute on an input array."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from xpcluster.arrays import cuda
from xpcluster.arrays.context import HOST, ArrayContext, BackendError, get_context
from xpcluster.arrays.out_of_memory import raise_if_out_of_memory
from xpcluster.arrays.settings import are_fused_kernels_enabled
from xpcluster.exceptions import ParameterValueError


def select_compute_context(input_context: ArrayContext, device: str | None = None) -> ArrayContext:
    """Return the context that computes on arrays of `input_context`.

    The device is `device`, or by default that of the input. If fused kernels are enabled, PyTorch
    and JAX CPU arrays use NumPy, and PyTorch CUDA tensors use CuPy, on the same memory.
    """
    if device is not None and not _is_on_device(input_context, device):
        return HOST if device == "cpu" else cuda.get_gpu_context(_parse_gpu_id(device))
    if input_context.library in ("torch", "jax") and are_fused_kernels_enabled():
        if input_context.on_cpu:
            return HOST
        if input_context.library == "torch" and input_context.gpu_id is not None:
            with suppress(BackendError):  # Without CuPy, PyTorch computes on the same GPU.
                return cuda.get_gpu_context(input_context.gpu_id)
    return input_context


@contextmanager
def use_compute_context(x: Any, device: str | None = None) -> Iterator[ArrayContext]:
    """Activate and yield the compute context of `x`. Every public function runs inside this."""
    input_context = get_context(x)
    context = select_compute_context(input_context, device)
    with use_context(context, input_context):
        yield context


@contextmanager
def use_context(context: ArrayContext, input_context: ArrayContext) -> Iterator[None]:
    """Activate `context`, and report a failed GPU allocation as `DeviceMemoryError`.

    Decorate the calling public function with `release_memory_on_error`.
    """
    try:
        with cuda.activate_device(context, input_context):
            yield
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error, context, input_context)
        raise


def _is_on_device(input_context: ArrayContext, device: str) -> bool:
    if device == "cpu":
        return input_context.on_cpu
    return (
        _parse_gpu_id(device) in (None, input_context.gpu_id) and input_context.gpu_id is not None
    )


def _parse_gpu_id(device: str) -> int | None:
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", str(device))):
        raise ParameterValueError("device", f"must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    return int(match[1]) if match[1] else None
