"""Tiles of a pairwise distance matrix, with the column operand packed into panels.

The matrix has one row per point of `problem.x`, and one column per point of `problem.y`.
A tile is a rectangular part of the matrix. A panel holds transposed points, one per SIMD lane,
and a microtile is the result for `MICROTILE_ROWS` rows and one panel; see `panels`. The
``*_set_sizes`` arguments are `Operand.set_sizes`, which only the Jaccard distance uses.
"""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.metrics import make_accumulator
from xpcluster.kernels.contracts import DistanceProblem
from xpcluster.kernels.cpu.panels import (
    MICROTILE_ROWS,
    allocate_aligned,
    compute_microtile,
    compute_squared_distance,
    get_panel_width,
    multiply_microtile,
)
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import UNBOUND, In, Kernel, Out, Scratch, compile_inline
from xpcluster.kernels.portable.products import compute_recheck_threshold

#: The work of `finalize` and of a term raised to the power p, relative to a term without a power.
_WORK_PER_FINALIZE, _WORK_PER_POWER = 24, 64
#: The maximum size of the chunk of rows that is compared with a panel while the panel is cached.
_MAX_CHUNK_BYTES = 2**19

#: Set by `Kernel.bind_formulas` to the metric's formulas: see `panels.compute_microtile`.
term = accumulate = combine = finalize = UNBOUND


class DistanceTiler:
    """A `TileFunction` for `problem`. The columns are packed once, on construction."""

    def __init__(self, problem: DistanceProblem) -> None:
        x, y, metric = problem.x, problem.y, problem.metric
        column_points = y.centered if problem.uses_gemm else y.data
        panels = pack_panels(column_points)
        _, n_features, width = panels.shape
        # With few features, writing the output dominates, and is fastest a few rows at a time.
        microtiles_per_chunk = max(
            1, min(n_features // 12, _MAX_CHUNK_BYTES // (MICROTILE_ROWS * column_points[0].nbytes))
        )
        args = (
            panels,
            x.set_sizes,
            y.set_sizes,
            problem.p,
            problem.inverse_scale,
            MICROTILE_ROWS * microtiles_per_chunk,
        )
        microtile = Scratch(MICROTILE_ROWS * width, column_points.dtype)
        if problem.uses_gemm:
            threshold = compute_recheck_threshold(problem.context, problem.dtype, n_features)
            gemm_args = x.squared_norms, y.squared_norms, threshold, x.data, y.data
            kernel = _compute_gemm_tile.bind_formulas(finalize=metric.finalize)
            self._kernel = partial(kernel, x.centered, *args, *gemm_args, microtile)
        else:
            is_weighted = problem.weights is not None
            weights = problem.weights if is_weighted else column_points[0]  # Unread if unweighted.
            kernel = _compute_direct_tile.bind_formulas(
                term=metric.term,
                accumulate=make_accumulator(metric.uses_max, metric.uses_power, is_weighted),
                combine=make_accumulator(metric.uses_max, uses_power=False, is_weighted=False),
                finalize=metric.finalize,
            )
            self._kernel = partial(kernel, x.data, *args, weights, microtile)
        self._dtype = problem.dtype
        self._work_per_pair = (
            n_features * (_WORK_PER_POWER if metric.uses_power else 1) + _WORK_PER_FINALIZE
        )

    def __call__(self, row_slice: slice, column_slice: slice) -> Array:
        """Return ``distances[row_slice, column_slice]`` as a new array."""
        out = np.empty(
            (row_slice.stop - row_slice.start, column_slice.stop - column_slice.start), self._dtype
        )
        ranges = threads.split_rows(
            out.shape[0], out.shape[1] * self._work_per_pair, MICROTILE_ROWS
        )
        threads.run_ranges(partial(self._kernel, out, row_slice.start, column_slice.start), ranges)
        return out


def pack_panels(column_points: Array) -> Array:
    """Return (n_columns, n_features) `column_points` as (n_panels, n_features, width) panels.

    The last panel is padded with copies of the last column.
    """
    (n_columns, n_features), width = column_points.shape, get_panel_width(column_points.dtype)
    panels = allocate_aligned((-(-n_columns // width), n_features, width), column_points.dtype)
    threads.run_ranges(
        partial(_pack_panels, column_points, panels),
        threads.split_rows(n_columns, 32 * n_features, width),
    )
    return panels


@Kernel
def _pack_panels(column_points: In, panels: Out, start: int, stop: int) -> None:
    width = panels.shape[2]
    for first_column in range(start, stop, width):
        panel = panels[first_column // width]
        for feature in range(np.uint64(column_points.shape[1])):
            for lane in range(np.uint64(width)):
                column = min(np.uint64(first_column) + lane, np.uint64(column_points.shape[0] - 1))
                panel[feature, lane] = column_points[column, feature]


@compile_inline
def _get_microtile_row_indices(start: int, stop: int) -> Any:
    """Return `MICROTILE_ROWS` consecutive row indices from `start`, clipped to ``stop - 1``."""
    row, last_row = np.uint64(start), np.uint64(stop - 1)
    return (
        row,
        min(row + np.uint64(1), last_row),
        min(row + np.uint64(2), last_row),
        min(row + np.uint64(3), last_row),
        min(row + np.uint64(4), last_row),
        min(row + np.uint64(5), last_row),
    )


@Kernel
def _compute_direct_tile(
    row_points: In,
    panels: In,
    row_set_sizes: In,
    column_set_sizes: In,
    p: float,
    inverse_scale: float,
    rows_per_chunk: int,
    feature_weights: In,
    microtile: Out,
    out: Out,
    row_offset: int,
    column_offset: int,
    start: int,
    stop: int,
) -> None:
    """Fill ``out[start:stop]`` from per-feature terms.

    ``out[0, 0]`` is entry (`row_offset`, `column_offset`) of the full distance matrix.
    """
    zeros = simd.make_short_zero_vector(panels)
    width = simd.get_width(zeros)
    for chunk_start in range(start, stop, rows_per_chunk):
        for column in range(0, out.shape[1], width):
            panel = panels[(column_offset + column) // width]
            set_sizes = simd.load(column_set_sizes, column_offset + column, zeros)
            for first_row in range(
                chunk_start, min(chunk_start + rows_per_chunk, stop), MICROTILE_ROWS
            ):
                row_indices = _get_microtile_row_indices(row_offset + first_row, row_offset + stop)
                compute_microtile(
                    row_points,
                    row_indices,
                    panel,
                    term,
                    accumulate,
                    combine,
                    feature_weights,
                    p,
                    microtile,
                )
                for row in range(first_row, min(first_row + MICROTILE_ROWS, stop)):
                    reduced_terms = simd.load_unchecked(microtile, (row - first_row) * width, zeros)
                    distances = finalize(
                        reduced_terms,
                        set_sizes + row_set_sizes[np.uint64(row_offset + row)],
                        p,
                        inverse_scale,
                    )
                    simd.store(out[np.uint64(row)], column, distances)


@Kernel
def _compute_gemm_tile(
    centered_row_points: In,
    panels: In,
    row_set_sizes: In,
    column_set_sizes: In,
    p: float,
    inverse_scale: float,
    rows_per_chunk: int,
    row_squared_norms: In,
    column_squared_norms: In,
    recheck_threshold: float,
    row_points: In,
    column_points: In,
    microtile: Out,
    out: Out,
    row_offset: int,
    column_offset: int,
    start: int,
    stop: int,
) -> None:
    """Fill ``out[start:stop]`` from ``|x|² - 2 x·y + |y|²``.

    Cancellation makes small results inaccurate, so values up to
    ``recheck_threshold * (|x|² + |y|²)`` are recomputed from coordinate differences.
    """
    zeros = simd.make_short_zero_vector(panels)
    width = simd.get_width(zeros)
    for chunk_start in range(start, stop, rows_per_chunk):
        for column in range(column_offset, column_offset + out.shape[1], width):
            panel = panels[column // width]
            set_sizes = simd.load(column_set_sizes, column, zeros)
            squared_norms = simd.load(column_squared_norms, column, zeros)
            valid_mask = simd.mask_to_bits(
                simd.get_lane_indices(zeros) < column_offset + out.shape[1] - column
            )
            for first_row in range(
                chunk_start, min(chunk_start + rows_per_chunk, stop), MICROTILE_ROWS
            ):
                row_indices = _get_microtile_row_indices(row_offset + first_row, row_offset + stop)
                multiply_microtile(centered_row_points, row_indices, panel, microtile)
                for row in range(
                    row_offset + first_row, row_offset + min(first_row + MICROTILE_ROWS, stop)
                ):
                    squared_norm_sum = squared_norms + row_squared_norms[np.uint64(row)]
                    squared_distances = squared_norm_sum - 2 * simd.load_unchecked(
                        microtile, (row - row_offset - first_row) * width, zeros
                    )
                    recheck_mask = (
                        simd.mask_to_bits(squared_distances <= recheck_threshold * squared_norm_sum)
                        & valid_mask
                    )
                    while recheck_mask:
                        lane = simd.find_lowest_bit(recheck_mask)
                        recheck_mask &= recheck_mask - 1
                        direct_squared_distance = compute_squared_distance(
                            row_points, row, column_points, column + lane
                        )
                        squared_distances = simd.where(
                            simd.get_lane_indices(zeros) == lane,
                            direct_squared_distance,
                            squared_distances,
                        )
                    distances = finalize(
                        squared_distances,
                        set_sizes + row_set_sizes[np.uint64(row)],
                        p,
                        inverse_scale,
                    )
                    simd.store(out[np.uint64(row - row_offset)], column - column_offset, distances)
