"""Validation and layout conversion of large inputs, in one multithreaded pass each.

NumPy would use one thread and several passes.
"""

from functools import partial

import numpy as np

from xpcluster.arrays.context import HOST, Array, ArrayContext, DType
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out
from xpcluster.kernels.jit.simd import WIDTH
from xpcluster.kernels.portable import layout as portable

#: For fewer elements, loading the compiled kernel takes more time than the kernel saves.
_MIN_KERNEL_ELEMENTS = 2**17
#: The estimated work per element, from which `threads.split_rows` sizes the tasks.
_WORK_PER_READ, _WORK_PER_COPY = 8, 32
_TILE_ROWS, _TILE_COLUMNS = 256, 8


def compute_max_abs(context: ArrayContext, x: Array) -> float:
    """Return the maximum absolute value in `x`, or infinity if any value is not finite."""
    c_order_view = x.T if x.flags.f_contiguous else x
    if (
        x.size < _MIN_KERNEL_ELEMENTS
        or not (c_order_view.flags.c_contiguous and x.flags.aligned)
        or x.dtype.char not in "fd"
    ):
        return portable.compute_max_abs(context, x)
    ranges = threads.split_rows(x.size, _WORK_PER_READ, WIDTH)
    return float(
        max(threads.run_ranges(partial(_compute_max_abs, c_order_view.reshape(-1)), ranges))
    )


def convert_to_c_order(context: ArrayContext, x: Array, dtype: DType) -> Array:
    """Return the (n_rows, n_features) `x` as a C-contiguous array of `dtype`."""
    if x.size < _MIN_KERNEL_ELEMENTS or (x.dtype == dtype and x.flags.c_contiguous):
        return HOST.make_contiguous(x, dtype)
    out = np.empty(x.shape, dtype)
    row_ranges = threads.split_rows(len(x), _WORK_PER_COPY * x.shape[1], _TILE_ROWS)
    if x.flags.f_contiguous and x.flags.aligned and x.dtype == dtype:
        threads.run_ranges(partial(_transpose_columns, x.T, out), row_ranges)
    else:
        threads.run_ranges(
            lambda start, stop: np.copyto(out[start:stop], x[start:stop], "unsafe"), row_ranges
        )
    return out


@Kernel
def _compute_max_abs(values: In, start: int, stop: int) -> float:
    max_abs = nonfinite_flags = simd.full(values, 0)
    for index in range(start, stop, WIDTH):
        vector = simd.load(values, index, max_abs)
        max_abs = simd.maximum(simd.abs(vector), max_abs)
        nonfinite_flags += vector - vector  # NaN for a value that is not finite, else 0.
    return float(-simd.reduce_min(0 - max_abs)) if simd.reduce_sum(nonfinite_flags) == 0 else np.inf


@Kernel
def _transpose_columns(columns: In, out: Out, start: int, stop: int) -> None:
    """Copy ``columns.T[start:stop]`` to ``out[start:stop]``, in cache-sized tiles."""
    for first_row in range(start, stop, _TILE_ROWS):
        for first_column in range(0, columns.shape[0], _TILE_COLUMNS):
            column_stop = min(first_column + _TILE_COLUMNS, columns.shape[0])
            for row in range(np.uint64(first_row), np.uint64(min(first_row + _TILE_ROWS, stop))):
                for column in range(np.uint64(first_column), np.uint64(column_stop)):
                    out[row, column] = columns[column, row]
