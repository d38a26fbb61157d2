"""Inner loops for rows with many features.

A panel is an (n_features, width) array of `width` transposed points, where `width` is the number of
lanes in a short (two-register) SIMD vector. A microtile is the (6, width) result for six rows and
one panel. As in a GEMM microkernel, the microtile is accumulated in registers, so that each loaded
value is used at least six times.
"""

from typing import Any

import numpy as np

from xpcluster.arrays.context import Array, DType
from xpcluster.formulas.metrics import make_accumulator, squared_difference
from xpcluster.kernels.jit import simd
from xpcluster.kernels.jit.compiler import In, Out, compile_for_simd, compile_inline
from xpcluster.kernels.portable.products import SUMMATION_BLOCK_SIZE

MICROTILE_ROWS = 6
_CACHE_LINE_BYTES = 64
_squared_difference = compile_for_simd(squared_difference)
_add_term = compile_for_simd(make_accumulator(uses_max=False, uses_power=False, is_weighted=False))


def get_panel_width(dtype: DType) -> int:
    """Return the number of `dtype` lanes in a short SIMD vector."""
    return simd.SHORT_WIDTH * 4 // int(np.dtype(dtype).itemsize)


def allocate_aligned(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an uninitialized array that is aligned to a cache line."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    padding = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[padding : padding + n_bytes].view(dtype).reshape(shape)


@compile_inline
def _multiply_values(a: Any, b: Any) -> Any:
    return a * b


@compile_inline
def multiply_microtile(data: In, row_indices: Any, panel: In, out: Out) -> None:
    """Write the (6, width) product ``data[row_indices[:6]] @ panel`` to the flat `out`."""
    # `_add_term` ignores the `weights` and `p` arguments.
    compute_microtile(
        data, row_indices, panel, _multiply_values, _add_term, _add_term, data[0], 1, out
    )


@compile_inline
def compute_microtile(
    data: In,
    row_indices: Any,
    panel: In,
    term: Any,
    accumulate: Any,
    combine: Any,
    weights: In,
    p: Any,
    out: Out,
) -> None:
    """Write the (6, width) reduction over features of ``term(row, column)`` to the flat `out`.

    The rows are ``data[row_indices[:6]]``, and `panel` is (n_features, width). `accumulate` reduces
    each run of `SUMMATION_BLOCK_SIZE` features, and `combine` merges those partial results.
    `accumulate` receives, and may ignore, the (n_features,) `weights` and the exponent `p`.
    """
    zeros, n_features = simd.make_short_zero_vector(panel), panel.shape[0]
    width = simd.get_width(zeros)
    for feature_start in range(0, n_features, SUMMATION_BLOCK_SIZE):
        acc0 = acc1 = acc2 = acc3 = acc4 = acc5 = zeros
        feature_stop = min(feature_start + SUMMATION_BLOCK_SIZE, n_features)
        for feature in range(np.uint64(feature_start), np.uint64(feature_stop)):
            panel_values = simd.load_unchecked(panel, np.int64(feature) * width, zeros)
            acc0 = accumulate(
                acc0, term(data[row_indices[0], feature], panel_values), weights[feature], p
            )
            acc1 = accumulate(
                acc1, term(data[row_indices[1], feature], panel_values), weights[feature], p
            )
            acc2 = accumulate(
                acc2, term(data[row_indices[2], feature], panel_values), weights[feature], p
            )
            acc3 = accumulate(
                acc3, term(data[row_indices[3], feature], panel_values), weights[feature], p
            )
            acc4 = accumulate(
                acc4, term(data[row_indices[4], feature], panel_values), weights[feature], p
            )
            acc5 = accumulate(
                acc5, term(data[row_indices[5], feature], panel_values), weights[feature], p
            )
        _store_accumulator(out, 0, acc0, feature_start, combine)
        _store_accumulator(out, 1, acc1, feature_start, combine)
        _store_accumulator(out, 2, acc2, feature_start, combine)
        _store_accumulator(out, 3, acc3, feature_start, combine)
        _store_accumulator(out, 4, acc4, feature_start, combine)
        _store_accumulator(out, 5, acc5, feature_start, combine)


@compile_inline
def _store_accumulator(
    out: Out, row: int, accumulator: Any, feature_start: int, combine: Any
) -> None:
    """Store `accumulator` as `row` of `out`, combined with the result for earlier features."""
    offset = row * simd.get_width(accumulator)
    if feature_start:
        accumulator = combine(simd.load_unchecked(out, offset, accumulator), accumulator, 1, 1)
    simd.store_unchecked(out, offset, accumulator)


@compile_inline
def compute_squared_distance(x: In, x_row: Any, y: In, y_row: Any) -> float:
    """Return ``sum((x[x_row] - y[y_row]) ** 2)``, computed in the dtype of `y`."""
    n_features, zeros = x.shape[1], simd.make_short_zero_vector(y)
    x_offset, y_offset = np.int64(x_row) * n_features, np.int64(y_row) * n_features
    width, result = simd.get_width(zeros), 0.0
    n_unrolled_features = n_features - n_features % (2 * width)
    for block_start in range(0, n_unrolled_features, SUMMATION_BLOCK_SIZE * width):
        even_sum = odd_sum = zeros
        block_stop = min(block_start + SUMMATION_BLOCK_SIZE * width, n_unrolled_features)
        for i in range(block_start, block_stop, 2 * width):
            even_sum += _load_squared_differences(x, x_offset + i, y, y_offset + i, zeros)
            odd_sum += _load_squared_differences(
                x, x_offset + i + width, y, y_offset + i + width, zeros
            )
        result += simd.reduce_sum(even_sum + odd_sum)
    if n_unrolled_features == n_features:
        return result
    tail_sum = zeros
    for i in range(n_unrolled_features, n_features, width):
        terms = _squared_difference(
            simd.load(x, x_offset + i, zeros), simd.load(y, y_offset + i, zeros)
        )
        tail_sum += simd.where(simd.get_lane_indices(zeros) < n_features - i, terms, 0)
    return float(result + simd.reduce_sum(tail_sum))


@compile_inline
def _load_squared_differences(x: In, x_offset: int, y: In, y_offset: int, like: Any) -> Any:
    """Return one SIMD vector of squared differences, without bounds checks."""
    return _squared_difference(
        simd.load_unchecked(x, x_offset, like), simd.load_unchecked(y, y_offset, like)
    )


@compile_inline
def prefetch_row(data: In, row: Any) -> None:
    """Prefetch up to 16 cache lines of ``data[row]``. The hardware prefetcher loads the rest."""
    items_per_line = _CACHE_LINE_BYTES // data.itemsize
    for i in range(0, min(data.shape[1] + items_per_line - 1, 16 * items_per_line), items_per_line):
        simd.prefetch(data, np.int64(row) * data.shape[1] + i)
