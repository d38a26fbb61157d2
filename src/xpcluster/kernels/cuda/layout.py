"""The maximum absolute value of an array, in one launch."""

import math
from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, ArrayContext, to_numpy
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    get_block_range,
    get_thread_index,
    launch_kernel,
    rawkernel,
)
from xpcluster.kernels.portable import layout as portable

#: The maximum grid size. Each thread block writes one partial maximum, which the host reduces.
_MAX_BLOCKS = 2048
#: A negative sentinel that replaces a partial maximum if a value is NaN or infinite.
_NOT_FINITE = np.float64(-1)


def compute_max_abs(context: ArrayContext, x: Array) -> float:
    """Return the maximum absolute value of `x`: 0 if it is empty, infinity if it is not finite."""
    xp, n_values = context.xp, math.prod(x.shape)
    if not n_values or x.dtype not in (xp.float32, xp.float64):
        return portable.compute_max_abs(context, x)
    values_per_block = -(-n_values // (_MAX_BLOCKS * THREADS_PER_BLOCK)) * THREADS_PER_BLOCK
    block_maxima = xp.empty(
        -(-n_values // values_per_block), dtype=context.widest_float, device=context.device
    )
    launch_kernel(_find_max_abs, context, n_values, values_per_block, (x, block_maxima))
    block_maxima = to_numpy(block_maxima)
    return math.inf if block_maxima.min() == _NOT_FINITE else float(block_maxima.max())


@rawkernel
def _find_max_abs(values: Any, block_maxima: Any, n_values: Any, values_per_block: Any) -> None:
    thread_maxima = jit.shared_memory(np.float64, THREADS_PER_BLOCK)
    start, stop = get_block_range(n_values, values_per_block)
    max_abs = max(values[start], -values[start])
    nan_accumulator = max_abs - max_abs  # NaN once any value is not finite
    for index in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
        value = values[index]
        max_abs = max(max_abs, max(value, -value))
        nan_accumulator += value - value
    thread_maxima[get_thread_index()] = np.float64(max_abs) if nan_accumulator == 0 else _NOT_FINITE
    jit.syncthreads()
    if get_thread_index() == 0:
        min_entry, max_entry = thread_maxima[0], thread_maxima[0]
        for thread in range(1, THREADS_PER_BLOCK):
            min_entry, max_entry = (
                min(min_entry, thread_maxima[thread]),
                max(max_entry, thread_maxima[thread]),
            )
        block_maxima[jit.blockIdx.x] = min_entry if min_entry == _NOT_FINITE else max_entry
