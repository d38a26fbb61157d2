"""The interface to `cupyx.jit`, which compiles a kernel on first launch and caches it on disk."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from threading import Lock
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cupyx import jit
from cupyx.jit import _compile, _cuda_types

from xpcluster.arrays.context import ArrayContext
from xpcluster.formulas.metrics import Formula
from xpcluster.kernels.cuda.intrinsics import divide

THREADS_PER_BLOCK = 128

_compilation_lock = Lock()

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*is experimental", FutureWarning)
    # cupyx.jit warns about any decorator whose name lacks "rawkernel".
    rawkernel: Callable[[Callable[..., None]], Any] = jit.rawkernel()
    device_rawkernel: Callable[[Callable[..., Any]], Any] = jit.rawkernel(device=True)


@device_rawkernel
def _select_value(condition: Any, result: Any, alternative: Any) -> Any:
    """Implement `xp.where` for scalars. The returned value has the type of `result`."""
    if not condition:
        result = alternative  # Assignment casts the type, whereas `a if c else b` does not.
    return result


_NAMESPACE = SimpleNamespace(
    abs=cupy.fabs,
    divide=divide,
    exp=cupy.exp,
    floor=cupy.floor,
    log=cupy.log,
    pow=cupy.power,
    sqrt=cupy.sqrt,
    where=_select_value,
)


@cache
def compile_for_cuda(formula: Formula) -> Any:
    """Return a formula as a device function that kernels can call."""
    return device_rawkernel(formula(_NAMESPACE))


@device_rawkernel
def get_thread_index() -> Any:
    """Return this thread's index within its block, as a signed integer."""
    return np.int32(jit.threadIdx.x)


@device_rawkernel
def get_block_range(n_rows: Any, rows_per_block: Any) -> Any:
    """Return the 64-bit (start, stop) of the rows that this thread block processes."""
    start = np.int64(jit.blockIdx.x) * rows_per_block
    return start, min(start + rows_per_block, n_rows)


def launch_kernel(
    kernel: Any,
    context: ArrayContext,
    n_rows: int,
    rows_per_block: int,
    args: Sequence[Any],
    shared_bytes: int = 0,
) -> None:
    """Launch ``kernel(*args, n_rows, rows_per_block)`` on the current stream, to cover all rows.

    Arrays are passed flattened. Output arrays must be in C order, so that flattening gives a view.
    """
    flat_args = [arg if isinstance(arg, np.generic) else _flatten(context, arg) for arg in args]
    n_blocks = -(-n_rows // rows_per_block)
    launch_grid(
        kernel, n_blocks, (*flat_args, np.int64(n_rows), np.int64(rows_per_block)), shared_bytes
    )


def launch_grid(kernel: Any, n_blocks: int, args: tuple[Any, ...], shared_bytes: int) -> None:
    """Launch a 1-d grid. The CUDA emulator in the tests replaces this function."""
    argument_types = tuple([(arg.dtype, not isinstance(arg, np.generic)) for arg in args])
    function = _load_function(kernel, argument_types, cupy.cuda.get_device_id())
    function((n_blocks,), (THREADS_PER_BLOCK,), args, shared_bytes)


@cache
def transpile_kernel(kernel: Any, argument_types: tuple[tuple[Any, bool], ...]) -> tuple[Any, Any]:
    """Return the generated source and its parameter types. Each type is (dtype, is_array)."""
    types = tuple(
        _cuda_types.CArray(dtype, 1, True, False) if is_array else _cuda_types.Scalar(dtype)
        for dtype, is_array in argument_types
    )
    function, attributes = kernel._func, ['extern "C"', "__global__"]  # noqa: SLF001
    return _compile.transpile(function, attributes, "cuda", types, _cuda_types.void), types


@cache
def _load_function(kernel: Any, argument_types: tuple[tuple[Any, bool], ...], _: int) -> Any:
    """Compile and load `kernel`. The last argument, the GPU's index, is only a cache key."""
    # Calling the kernel object instead would format every argument's C++ type on each launch.
    with _compilation_lock:  # The transpiler is not thread-safe.
        source, _ = transpile_kernel(kernel, argument_types)
        module = cupy._core.core.compile_with_cache(source.code, source.options)  # noqa: SLF001
        return module.get_function(source.func_name)


def _flatten(context: ArrayContext, array: Any) -> Any:
    array = context.xp.ascontiguousarray(array)
    return array if array.ndim == 1 else context.xp.reshape(array, (-1,))
