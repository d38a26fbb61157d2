"""Tiles of a distance matrix, from differences. The matrix-product path uses cuBLAS instead.

Each thread computes one column of four rows. `y` is stored transposed, so that a warp's reads of
`y` and writes of the result are coalesced. All threads of a warp read the same values of `x`.
"""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array
from xpcluster.formulas.metrics import MetricFormula, make_accumulator
from xpcluster.kernels.contracts import DistanceProblem
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    get_thread_index,
    launch_kernel,
    rawkernel,
)
from xpcluster.kernels.cuda.intrinsics import allocate_local
from xpcluster.kernels.portable import pairs as portable
from xpcluster.kernels.portable.products import SUMMATION_BLOCK_SIZE

_ROWS_PER_THREAD = 4


class Tiler(portable.Tiler):
    """A `TileFunction` that computes each tile in one kernel launch."""

    def __init__(self, problem: DistanceProblem) -> None:
        super().__init__(problem)
        if not problem.uses_gemm:
            self._y_transposed = problem.context.make_contiguous(problem.y.data.T)

    def __call__(self, row_slice: slice, column_slice: slice) -> Array:
        problem, context = self._problem, self._problem.context
        if problem.uses_gemm:
            return super().__call__(row_slice, column_slice)
        xp, x, y = context.xp, problem.x, problem.y
        height, width = row_slice.stop - row_slice.start, column_slice.stop - column_slice.start
        tile = xp.empty((height, width), dtype=problem.dtype, device=context.device)
        float_type, result_type = (
            np.float32 if array.dtype == xp.float32 else np.float64 for array in (x.data, tile)
        )
        is_weighted = problem.weights is not None
        arrays = (
            x.data[row_slice, :],
            self._y_transposed,
            x.set_sizes[row_slice],
            y.set_sizes[column_slice],
            # Without weights, pass any (d,) array: only its size affects the result.
            problem.weights if is_weighted else x.data[0, :],
            tile,
        )
        scalars = (
            float_type(problem.p),
            float_type(problem.inverse_scale),
            np.int64(y.data.shape[0]),
            np.int64(column_slice.start),
        )
        n_blocks = -(-height // _ROWS_PER_THREAD) * -(-width // THREADS_PER_BLOCK)
        kernel = _build_tile_kernel(problem.metric, is_weighted, float_type, result_type)
        launch_kernel(kernel, context, n_blocks, 1, (*arrays, *scalars))
        return tile


@cache
def _build_tile_kernel(
    metric: MetricFormula, is_weighted: bool, float_type: Any, result_type: Any
) -> Any:
    compute_term, finalize = compile_for_cuda(metric.term), compile_for_cuda(metric.finalize)
    add_term = compile_for_cuda(make_accumulator(metric.uses_max, metric.uses_power, is_weighted))
    # This accumulator ignores its last two arguments, the weight and the exponent.
    add_subtotal = compile_for_cuda(make_accumulator(metric.uses_max, False, False))

    @rawkernel
    def compute_tile(
        x: Any,
        y_transposed: Any,
        x_set_sizes: Any,
        y_set_sizes: Any,
        weights: Any,
        tile: Any,
        p: Any,
        inverse_scale: Any,
        n_y_points: Any,
        column_start: Any,
        _n_rows: Any,
        _rows_per_block: Any,
    ) -> None:
        height, width, n_features = x_set_sizes.size, y_set_sizes.size, weights.size
        blocks_per_row_group = (width + THREADS_PER_BLOCK - 1) // THREADS_PER_BLOCK
        row_indices = allocate_local(np.int64, _ROWS_PER_THREAD)
        totals = allocate_local(float_type, _ROWS_PER_THREAD)
        subtotals = allocate_local(float_type, _ROWS_PER_THREAD)
        row_group = np.int64(jit.blockIdx.x) // blocks_per_row_group
        block_in_row_group = np.int64(jit.blockIdx.x) - row_group * blocks_per_row_group
        column = block_in_row_group * THREADS_PER_BLOCK + get_thread_index()
        if column < width:
            first_row = row_group * _ROWS_PER_THREAD
            for i in jit.range(_ROWS_PER_THREAD, unroll=True):
                # Indices past the end repeat the last row.
                row_indices[i], totals[i] = min(first_row + i, height - 1), float_type(0)
            for feature_start in range(np.int64(0), n_features, SUMMATION_BLOCK_SIZE):
                for i in jit.range(_ROWS_PER_THREAD, unroll=True):
                    subtotals[i] = float_type(0)
                for feature in range(
                    feature_start, min(feature_start + SUMMATION_BLOCK_SIZE, n_features)
                ):
                    y_value = y_transposed[feature * n_y_points + column_start + column]
                    weight = weights[feature]
                    for i in jit.range(_ROWS_PER_THREAD, unroll=True):
                        term_value = compute_term(x[row_indices[i] * n_features + feature], y_value)
                        subtotals[i] = add_term(subtotals[i], term_value, weight, p)
                for i in jit.range(_ROWS_PER_THREAD, unroll=True):
                    totals[i] = add_subtotal(totals[i], subtotals[i], p, p)
            y_set_size = y_set_sizes[column]
            for i in jit.range(_ROWS_PER_THREAD, unroll=True):
                distance = finalize(
                    totals[i], x_set_sizes[row_indices[i]] + y_set_size, p, inverse_scale
                )
                tile[row_indices[i] * width + column] = result_type(distance)

    return compute_tile
