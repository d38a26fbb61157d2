"""Access to NVIDIA GPUs through CuPy, with errors that explain why a GPU is unavailable."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

from xpcluster.arrays.context import ArrayContext, BackendError, get_cupy_context

#: Values of `cudaError_t`.
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100


def get_gpu_context(gpu_id: int | None = None) -> ArrayContext:
    """Return the CuPy context of the GPU `gpu_id`, or of the current GPU."""
    cupy = _import_cupy()
    n_gpus = _count_gpus(cupy.cuda.runtime)
    if gpu_id is not None and gpu_id >= n_gpus:
        raise BackendError(f"there is no GPU {gpu_id}: this machine has {n_gpus}, indexed from 0")
    return get_cupy_context(cupy.cuda.get_device_id() if gpu_id is None else gpu_id)


def describe_gpus() -> list[str]:
    """Return the name and memory size of each GPU."""
    runtime = _import_cupy().cuda.runtime
    gpu_properties = (runtime.getDeviceProperties(gpu_id) for gpu_id in range(_count_gpus(runtime)))
    return [
        f"{gpu['name'].decode()} ({gpu['totalGlobalMem'] / 2**30:.0f} GiB)"
        for gpu in gpu_properties
    ]


@contextmanager
def activate_device(context: ArrayContext, input_context: ArrayContext) -> Iterator[None]:
    """Make the GPU of `context` current, because CuPy ignores ``device=`` when it allocates.

    If the input is a PyTorch tensor on that GPU, also make CuPy use PyTorch's current stream, so
    that neither library's allocator reuses a buffer that the other library still accesses.
    """
    if context.library != "cupy":
        yield
        return
    cupy = _import_cupy()
    with (
        cupy.cuda.Device(context.gpu_id),
        _wrap_torch_stream(cupy, input_context)
        if input_context.shares_gpu(context)
        else nullcontext(),
    ):
        yield


def _wrap_torch_stream(cupy: Any, input_context: ArrayContext) -> Any:
    torch_stream = import_module("torch").cuda.current_stream(input_context.device)
    cupy_stream = cupy.cuda.Stream.from_external(_StreamHandle(torch_stream.cuda_stream))
    # Other arguments, such as weights, may be CuPy arrays that are still being computed.
    cupy_stream.wait_event(cupy.cuda.get_current_stream().record())
    return cupy_stream


class _StreamHandle:
    """An adapter to the CUDA stream protocol, which older PyTorch versions do not implement."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def _import_cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise BackendError(
            "GPU support requires CuPy, which cannot be imported: in xpcluster's checkout, run "
            '`pip install ".[cuda13]"`, or ".[cuda12]" if nvidia-smi shows CUDA 12'
        ) from error


def _count_gpus(runtime: Any) -> int:
    try:
        n_gpus = int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            raise BackendError(
                "there is no NVIDIA driver, or it is too old for this CuPy: install or update it"
            ) from error
        if error.status != _NO_DEVICE:
            raise BackendError(f"CUDA initialization failed: {error}") from error
        n_gpus = 0
    if not n_gpus:
        raise BackendError("no CUDA device was detected: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return n_gpus
