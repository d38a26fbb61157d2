"""Yinyang k-means: Lloyd steps that skip the rows and center groups that cannot change a label.

Each row stores an upper bound on the distance to its assigned center and, per group of centers, a
lower bound on the distances to the other centers. When centers move, the triangle inequality
loosens both bounds. A row is active, and may change label, if ``upper_bound >= min(lower_bounds)``.
The number of groups is capped, so memory does not grow with k. `gemm_filter` defines panels, slots
and workspace entries.
"""

from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.cpu import lloyd
from xpcluster.kernels.cpu.bounded_lloyd import BoundedAssignment, append_masked_rows, move_row
from xpcluster.kernels.cpu.gemm_filter import (
    bind_gemm_filter,
    build_gemm_filter,
    compute_lower_bounds,
    find_min_lower_bound,
    is_gemm_filter_faster,
    load_entry,
    pop_nearest_center,
)
from xpcluster.kernels.cpu.hamerly import HamerlyAssignment, is_hamerly_faster
from xpcluster.kernels.cpu.panels import compute_squared_distance, prefetch_row
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, Scratch, compile_inline
from xpcluster.kernels.jit.simd import SHORT_WIDTH, WIDTH

#: The maximum number of groups is n_features, clipped to this range.
_MIN_GROUP_LIMIT, _MAX_GROUP_LIMIT = 4, 32
#: The number of rows whose bounds are updated together.
_CHUNK_ROWS = 2048
#: The number of active rows by which a prefetch runs ahead of the loop.
_PREFETCH_DISTANCE = 6


def create_assignment(block: RowBlock, k: int) -> lloyd.Assignment:
    """Return the fastest of the Yinyang, Hamerly and plain Lloyd assignments for `k` centers."""
    if is_gemm_filter_faster(block, k):
        return YinyangAssignment(block)
    return HamerlyAssignment(block) if is_hamerly_faster(block, k) else lloyd.Assignment(block)


class YinyangAssignment(BoundedAssignment):
    """An assignment that keeps Yinyang bounds, and passes active rows to the GEMM filter."""

    def _initialize_state(self, centers: Array) -> None:
        super()._initialize_state(centers)
        k, n_features = centers.shape
        n_panels = -(-k // SHORT_WIDTH)
        max_groups = min(max(n_features, _MIN_GROUP_LIMIT), _MAX_GROUP_LIMIT)
        self._panels_per_group = -(-n_panels // max_groups)
        self._center_order = _compute_center_order(centers, self._panels_per_group * SHORT_WIDTH)
        # Per batch of rows: one vector of lower bounds per group, and then the upper bounds.
        shape = -(-len(self.labels) // WIDTH), -(-n_panels // self._panels_per_group) + 1, WIDTH
        self._bounds = np.zeros(shape, centers.dtype)
        self._anchor_sse = 0.0

    def _reassign_rows(self, centers: Array) -> Array:
        gemm_filter = build_gemm_filter(centers, self._center_order, self._panels_per_group)
        center_shifts = self._compute_center_shifts(centers, gemm_filter.rtol)
        group_starts = np.arange(0, len(centers), self._panels_per_group * SHORT_WIDTH)
        max_group_shifts = np.maximum.reduceat(center_shifts[self._center_order], group_starts)
        state = self._block.data, self._weights, self._anchors, self.labels, self._bounds
        active_indices = Scratch(_CHUNK_ROWS, np.int64)
        kernel = bind_gemm_filter(
            _run_yinyang_step, gemm_filter, *state, center_shifts, max_group_shifts, active_indices
        )
        return threads.sum_ranges(
            kernel, (len(centers) + 1, centers.shape[1] + 1), self._row_ranges
        )


def _compute_center_order(centers: Array, group_size: int) -> Array:
    """Return a (k,) permutation in which each run of `group_size` centers is spatially compact."""

    def bisect_centers(indices: Array) -> list[Array]:
        if len(indices) <= group_size:
            return [indices]
        points = centers[indices] - centers[indices].mean(axis=0)
        points /= np.abs(points).max() or 1
        projection = points[:, np.einsum("ij,ij->j", points, points).argmax()]
        for _ in range(2):  # Power iteration toward the first principal axis.
            projection = np.einsum("ij,j->i", points, np.einsum("i,ij->j", projection, points))
        indices = indices[projection.argsort(kind="stable")]
        split_index = -(-len(indices) // group_size) // 2 * group_size
        return bisect_centers(indices[:split_index]) + bisect_centers(indices[split_index:])

    return np.concatenate(bisect_centers(np.arange(len(centers))))


@compile_inline
def _loosen_bounds(
    labels: In,
    bounds: Out,
    center_shifts: In,
    max_group_shifts: In,
    start: int,
    stop: int,
    active_indices: Out,
) -> int:
    """Loosen the bounds of rows ``start:stop``, list the active rows, and return their count."""
    n_groups, n_active = max_group_shifts.size, 0
    rtol = 2 * np.finfo(bounds.dtype).eps
    for first_row in range(start, stop, WIDTH):
        batch_bounds, n_rows = bounds[first_row // WIDTH], min(WIDTH, stop - first_row)
        for lane in range(np.uint64(n_rows)):
            batch_bounds[n_groups, lane] += center_shifts[labels[np.uint64(first_row) + lane]]
        upper_bound = simd.load_row(batch_bounds, n_groups) * (1 + rtol)
        simd.store_row(batch_bounds, n_groups, upper_bound)
        min_lower_bound = simd.full(batch_bounds, np.inf)
        for group in range(n_groups):
            lower_bound = (simd.load_row(batch_bounds, group) - max_group_shifts[group]) * (
                1 - rtol
            )
            simd.store_row(batch_bounds, group, lower_bound)
            min_lower_bound = simd.minimum(lower_bound, min_lower_bound)
        active_mask = simd.mask_to_bits(min_lower_bound <= upper_bound) & simd.mask_to_bits(
            simd.get_lane_indices(batch_bounds) < n_rows
        )
        n_active = append_masked_rows(active_mask, first_row, active_indices, n_active)
    return n_active


@compile_inline
def _get_bounds_index_tuple(row: int) -> Any:
    """Return the index tuple that selects the (n_groups + 1,) bounds of `row`."""
    return np.uint64(row) // np.uint64(WIDTH), slice(None), np.uint64(row) % np.uint64(WIDTH)


@Kernel
def _run_yinyang_step(
    data: In,
    weights: In,
    anchors: In,
    labels: Out,
    bounds: Out,
    center_shifts: In,
    max_group_shifts: In,
    active_indices: Out,
    gemm_filter: Any,
    workspace: Any,
    deltas: Out,
    start: int,
    stop: int,
) -> None:
    """Relabel rows ``start:stop``: alternately fill `workspace` with active rows and process it."""
    n_groups, n_active, n_consumed = max_group_shifts.size, 0, 0
    while start < stop or n_consumed < n_active:
        n_entries = 0
        while n_entries < workspace.row_indices.size and (start < stop or n_consumed < n_active):
            if n_consumed == n_active:
                chunk_stop = min(start + _CHUNK_ROWS, stop)
                n_active = _loosen_bounds(
                    labels,
                    bounds,
                    center_shifts,
                    max_group_shifts,
                    start,
                    chunk_stop,
                    active_indices,
                )
                start, n_consumed = chunk_stop, 0
                continue
            prefetch_row(data, active_indices[min(n_consumed + _PREFETCH_DISTANCE, n_active - 1)])
            row, n_consumed = active_indices[n_consumed], n_consumed + 1
            row_bounds = bounds[_get_bounds_index_tuple(row)]
            squared_distance = np.inf
            if labels[row] >= 0:
                squared_distance = compute_squared_distance(
                    data, row, gemm_filter.centers, labels[row]
                )
            row_bounds[n_groups] = np.sqrt(squared_distance) * (1 + gemm_filter.rtol)
            group_mask = 0
            for group in range(n_groups):
                is_candidate = row_bounds[group] <= row_bounds[n_groups]
                group_mask |= np.int64(is_candidate) << group  # type: ignore[assignment]
            if group_mask:
                workspace.assigned_distances[n_entries] = squared_distance
                load_entry(data, row, group_mask, gemm_filter, workspace, n_entries)
                n_entries += 1
        compute_lower_bounds(gemm_filter, workspace, n_entries)
        for entry in range(n_entries):
            row = workspace.row_indices[entry]
            old_label, row_bounds = np.int64(labels[row]), bounds[_get_bounds_index_tuple(row)]
            new_label = _relabel_entry(data, gemm_filter, workspace, entry, old_label, row_bounds)
            move_row(data, weights, row, new_label, anchors, labels, deltas)


@compile_inline
def _relabel_entry(
    data: In, gemm_filter: Any, workspace: Any, entry: int, old_label: int, row_bounds: Out
) -> Any:
    """Return the new label of `entry`, and tighten `row_bounds` for the groups in its mask."""
    old_squared_distance, group_mask = (
        workspace.assigned_distances[entry],
        workspace.group_masks[entry],
    )
    new_label, squared_distance = pop_nearest_center(
        data, gemm_filter, workspace, entry, old_label, old_squared_distance
    )
    while group_mask:
        squared_lower_bound = find_min_lower_bound(
            gemm_filter, workspace.lower_bounds[entry], group_mask & -group_mask
        )
        row_bounds[simd.find_lowest_bit(group_mask)] = (
            np.sqrt(max(squared_lower_bound, 0.0)) / gemm_filter.scale
        )
        group_mask &= group_mask - 1
    if new_label != old_label:
        row_bounds[-1] = np.sqrt(squared_distance) * (1 + gemm_filter.rtol)
        if old_label >= 0:
            old_group = gemm_filter.center_to_slot[old_label] // (
                gemm_filter.panels_per_group * SHORT_WIDTH
            )
            row_bounds[old_group] = min(
                row_bounds[old_group], np.sqrt(old_squared_distance) * (1 - gemm_filter.rtol)
            )
    return new_label
