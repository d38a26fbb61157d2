"""Nearest-center search for many centers or many features.

A float32 matrix product (GEMM), minus its rounding error bound, gives a lower bound on each squared
distance. Only centers whose lower bound is below the best distance so far are evaluated directly,
from coordinate differences, and only those direct distances determine the result.

The product works in scaled coordinates, ``(x - origin) * scale``, in which every coordinate of
every center has a magnitude of at most 1.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import HOST, Array
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.cpu.batches import estimate_distance_cost
from xpcluster.kernels.cpu.panels import (
    MICROTILE_ROWS,
    allocate_aligned,
    compute_squared_distance,
    multiply_microtile,
)
from xpcluster.kernels.jit import simd
from xpcluster.kernels.jit.compiler import In, Kernel, Out, compile_inline
from xpcluster.kernels.jit.simd import SHORT_WIDTH
from xpcluster.kernels.portable.products import choose_origin, compute_rounding_bound

#: A `FilterWorkspace` holds about `_TARGET_WORKSPACE_FLOATS` float32 values, and at most
#: ``_MAX_WORKSPACE_MICROTILES * MICROTILE_ROWS`` rows.
_TARGET_WORKSPACE_FLOATS, _MAX_WORKSPACE_MICROTILES = 2**16, 32
#: Up to this many centers, direct distances are faster than the product with a full panel.
_MAX_CENTERS_WITHOUT_FILTER = 4
#: Subtracted from each lower bound, to cover float32 underflow in the product.
_UNDERFLOW_MARGIN = 1e-30
#: A scaled row with a larger squared norm could overflow float32, so it bypasses the filter.
_MAX_SQUARED_NORM = 1e30
_FIRST_GROUP_MASK = 0b1


def is_gemm_filter_faster(block: RowBlock, k: int) -> bool:
    """Return whether the GEMM filter is faster than direct distances for `k` centers.

    The row count is ignored, so that `predict` and the fit select the same kernel.
    """
    distance_cost = estimate_distance_cost(block)
    # Direct distances are faster if there are few centers and a batch fits in the cache.
    is_batch_kernel_faster = k <= 16 and distance_cost <= 400
    return (
        block.is_euclidean
        and distance_cost >= 20
        and distance_cost * (k + 12) >= 3200
        and not is_batch_kernel_faster
    )


class GemmFilter(NamedTuple):
    """Centers packed for the matrix product.

    A slot is a center's position in the packed order. A panel is `SHORT_WIDTH` consecutive slots,
    one per SIMD lane. A group is `panels_per_group` consecutive panels, which share one lower bound
    in `yinyang`.
    """

    #: (k, n_features), in the original order and coordinates.
    centers: Array
    #: (n_slots,) center indices, with -1 for padding.
    slot_to_center: Array
    #: (k,) slot indices.
    center_to_slot: Array
    panels_per_group: int
    #: (n_features,): the point that is subtracted from rows and centers before scaling.
    origin: Array
    #: A power of two, so that scaling is exact.
    scale: float
    #: (n_panels, n_features, SHORT_WIDTH): the scaled centers times -2.
    panels: Array
    #: (n_slots,) lower bounds on the squared norms of the scaled centers; infinite for padding.
    squared_norms: Array
    #: The product's relative error bound, doubled to cover the rounding of direct distances too.
    rtol: float


class FilterWorkspace(NamedTuple):
    """Buffers for the rows that are filtered together. An entry is one buffered row."""

    #: (capacity,) the index of each entry's row in the data.
    row_indices: Array
    #: (capacity,) bit masks of the groups that may contain the entry's nearest center.
    group_masks: Array
    #: (capacity,) squared distances to the assigned centers; infinite for an unlabeled row.
    assigned_distances: Array
    #: (capacity, n_features padded to a multiple of SHORT_WIDTH).
    scaled_rows: Array
    #: (capacity,) lower bounds on the squared norms of `scaled_rows`.
    squared_norms: Array
    #: (capacity, n_slots) lower bounds on the squared distances, in scaled coordinates.
    lower_bounds: Array
    #: The indices of the entries to multiply with the current group's panels.
    queue: Array
    #: (MICROTILE_ROWS * SHORT_WIDTH,) products of one microtile.
    microtile: Array


def build_gemm_filter(
    centers: Array, order: Array | None = None, panels_per_group: int | None = None
) -> GemmFilter:
    """Pack the (k, n_features) `centers` into slots in the given (k,) `order`.

    By default the centers keep their order and form one group.
    """
    k, n_features = centers.shape
    n_panels = -(-k // SHORT_WIDTH)
    slot_to_center = np.full(n_panels * SHORT_WIDTH, -1, np.int32)
    center_to_slot = np.empty(k, np.int32)
    slot_to_center[:k] = np.arange(k) if order is None else order
    center_to_slot[slot_to_center[:k]] = np.arange(k)
    origin = choose_origin(HOST, centers).copy()
    offsets = centers - origin
    max_log2_scale = np.finfo(centers.dtype).maxexp // 2 - 12
    scale = 2.0 ** -max(math.frexp(np.abs(offsets).max())[1], -max_log2_scale)
    gemm_filter = GemmFilter(
        centers.copy(),
        slot_to_center,
        center_to_slot,
        panels_per_group or n_panels,
        origin,
        scale,
        allocate_aligned((n_panels, n_features, SHORT_WIDTH), np.float32),
        np.empty(len(slot_to_center), np.float32),
        2 * compute_rounding_bound(HOST, np.float32, n_features),
    )
    _pack_centers(offsets, gemm_filter)
    return gemm_filter


def bind_gemm_filter(kernel: Kernel, gemm_filter: GemmFilter, *args: Any) -> Callable[..., None]:
    """Return a function that calls ``kernel(*args, gemm_filter, workspace, *range_args)``.

    Each call allocates a new workspace, so that calls can run concurrently.
    """
    return lambda *range_args: kernel(
        *args, gemm_filter, _allocate_workspace(gemm_filter), *range_args
    )


def _allocate_workspace(gemm_filter: GemmFilter) -> FilterWorkspace:
    n_slots = len(gemm_filter.slot_to_center)
    n_padded_features = -(-len(gemm_filter.origin) // SHORT_WIDTH) * SHORT_WIDTH
    n_microtiles = _TARGET_WORKSPACE_FLOATS // MICROTILE_ROWS // (n_padded_features + n_slots)
    capacity = MICROTILE_ROWS * min(max(n_microtiles, 1), _MAX_WORKSPACE_MICROTILES)
    return FilterWorkspace(
        row_indices=np.empty(capacity, np.int64),
        group_masks=np.empty(capacity, np.int64),
        assigned_distances=np.empty(capacity),
        scaled_rows=np.empty((capacity, n_padded_features), np.float32),
        squared_norms=np.empty(capacity, np.float32),
        lower_bounds=np.empty((capacity, n_slots), np.float32),
        queue=np.empty(capacity + MICROTILE_ROWS, np.uint64),
        microtile=np.empty(MICROTILE_ROWS * SHORT_WIDTH, np.float32),
    )


@Kernel
def _pack_centers(offsets_from_origin: In, gemm_filter: Any) -> None:
    for slot in range(gemm_filter.slot_to_center.size):
        center_index, squared_norm = gemm_filter.slot_to_center[slot], 0.0
        packed_center = gemm_filter.panels[slot // SHORT_WIDTH, :, slot % SHORT_WIDTH]
        for feature in range(np.uint64(offsets_from_origin.shape[1])):
            value = (
                offsets_from_origin[np.uint64(center_index), feature] * gemm_filter.scale
                if center_index >= 0
                else 0.0
            )
            packed_center[feature] = -2 * value
            squared_norm += value * value
        gemm_filter.squared_norms[slot] = (
            (1 - gemm_filter.rtol) * squared_norm - _UNDERFLOW_MARGIN
            if center_index >= 0
            else np.inf
        )


@compile_inline
def load_entry(
    data: In, row: int, group_mask: int, gemm_filter: Any, workspace: Any, entry: int
) -> None:
    """Store ``data[row]`` as `entry`, to be filtered against the groups in `group_mask`."""
    workspace.row_indices[entry], workspace.group_masks[entry] = row, group_mask
    if gemm_filter.centers.shape[0] <= _MAX_CENTERS_WITHOUT_FILTER:
        return
    n_features, scaled_row = data.shape[1], workspace.scaled_rows[entry]
    sums_of_squares = zeros = simd.make_zeros_with_width(
        simd.make_short_zero_vector(scaled_row), gemm_filter.origin
    )
    for feature in range(0, n_features, SHORT_WIDTH):
        values = simd.load(data, row * n_features + feature, zeros)
        offset = values - simd.load(gemm_filter.origin, feature, zeros)
        offset = simd.where(
            simd.get_lane_indices(zeros) < n_features - feature, offset * gemm_filter.scale, 0
        )
        simd.store_unchecked(scaled_row, feature, offset)
        sums_of_squares += offset * offset
    squared_norm = simd.reduce_sum(sums_of_squares)
    workspace.squared_norms[entry] = (1 - gemm_filter.rtol) * squared_norm
    if not squared_norm < _MAX_SQUARED_NORM:
        # Negative lower bounds force direct distances to all centers.
        scaled_row[:] = 0
        workspace.squared_norms[entry] = -_MAX_SQUARED_NORM


@compile_inline
def _load_rows_and_compute_bounds(
    data: In, start: int, stop: int, gemm_filter: Any, workspace: Any
) -> int:
    """Load rows from `start` until `stop` or a full workspace, and compute their lower bounds.

    Return the number of rows loaded. `gemm_filter` must have a single group.
    """
    n_entries = min(workspace.row_indices.size, stop - start)
    for entry in range(n_entries):
        load_entry(data, start + entry, _FIRST_GROUP_MASK, gemm_filter, workspace, entry)
    compute_lower_bounds(gemm_filter, workspace, n_entries)
    return int(n_entries)


@compile_inline
def _get_panel_range(gemm_filter: Any, group: int) -> Any:
    start = group * gemm_filter.panels_per_group
    return range(start, min(start + gemm_filter.panels_per_group, gemm_filter.panels.shape[0]))


@compile_inline
def compute_lower_bounds(gemm_filter: Any, workspace: Any, n_entries: int) -> None:
    """Fill ``workspace.lower_bounds[:n_entries]`` for the groups in each entry's mask."""
    queue, n_slots = workspace.queue, gemm_filter.slot_to_center.size
    zeros = simd.make_short_zero_vector(workspace.lower_bounds)
    if gemm_filter.centers.shape[0] <= _MAX_CENTERS_WITHOUT_FILTER:
        workspace.lower_bounds[:n_entries, : gemm_filter.centers.shape[0]] = 0
        workspace.lower_bounds[:n_entries, gemm_filter.centers.shape[0] :] = np.inf
        return
    for group in range(-(-gemm_filter.panels.shape[0] // gemm_filter.panels_per_group)):
        n_queued = 0
        for entry in range(n_entries):
            queue[np.uint64(n_queued)] = entry
            n_queued += (workspace.group_masks[entry] >> group) & 1
        queue[n_queued : n_queued + MICROTILE_ROWS] = queue[0]  # Pad the last microtile.
        for panel in _get_panel_range(gemm_filter, group):
            center_squared_norms = simd.load_unchecked(
                gemm_filter.squared_norms, panel * SHORT_WIDTH, zeros
            )
            for queue_index in range(0, n_queued, MICROTILE_ROWS):
                multiply_microtile(
                    workspace.scaled_rows,
                    queue[queue_index:],
                    gemm_filter.panels[panel],
                    workspace.microtile,
                )
                for i in range(MICROTILE_ROWS):
                    entry = queue[np.uint64(queue_index + i)]
                    partial_bounds = (
                        simd.load_unchecked(workspace.microtile, i * SHORT_WIDTH, zeros)
                        + center_squared_norms
                    )
                    flat_index = np.int64(entry) * n_slots + panel * SHORT_WIDTH
                    simd.store_unchecked(
                        workspace.lower_bounds,
                        flat_index,
                        partial_bounds + workspace.squared_norms[entry],
                    )


@compile_inline
def find_min_lower_bound(gemm_filter: Any, lower_bounds: In, group_mask: int) -> Any:
    """Return the minimum of one entry's (n_slots,) `lower_bounds` over the masked groups."""
    minima = simd.full(simd.make_short_zero_vector(lower_bounds), np.inf)
    while group_mask:
        for panel in _get_panel_range(gemm_filter, simd.find_lowest_bit(group_mask)):
            minima = simd.minimum(
                simd.load_unchecked(lower_bounds, panel * SHORT_WIDTH, minima), minima
            )
        group_mask &= group_mask - 1
    return simd.reduce_min(minima)


@compile_inline
def pop_nearest_center(
    data: In, gemm_filter: Any, workspace: Any, entry: int, label: Any, min_distance: float
) -> Any:
    """Return the index of the center nearest to `entry`, and the squared distance to it.

    The candidates are the centers in the entry's groups, and center `label` (-1 for none) at
    `min_distance`. The returned center's lower bound is set to infinity, so a second call returns
    the second-nearest center.
    """
    row, lower_bounds = workspace.row_indices[entry], workspace.lower_bounds[entry]
    squared_scale = gemm_filter.scale**2
    if label >= 0:
        lower_bounds[gemm_filter.center_to_slot[label]] = np.inf
    threshold = find_min_lower_bound(gemm_filter, lower_bounds, workspace.group_masks[entry])
    if threshold > min_distance * squared_scale:
        return label, min_distance
    # The first pass evaluates the center with the minimum lower bound. The second pass evaluates
    # any other center whose bound is at most the best distance so far; usually there is none.
    for _ in range(2):
        group_mask = workspace.group_masks[entry]
        while group_mask:
            for panel in _get_panel_range(gemm_filter, simd.find_lowest_bit(group_mask)):
                panel_bounds = simd.load_unchecked(
                    lower_bounds, panel * SHORT_WIDTH, simd.make_short_zero_vector(lower_bounds)
                )
                candidate_mask = simd.mask_to_bits(
                    panel_bounds <= min(threshold, _MAX_SQUARED_NORM)
                )
                while candidate_mask:
                    slot = np.uint64(panel * SHORT_WIDTH + simd.find_lowest_bit(candidate_mask))
                    candidate_mask &= candidate_mask - 1
                    candidate = np.int64(gemm_filter.slot_to_center[slot])
                    if candidate < 0 or candidate == label:
                        continue
                    distance = compute_squared_distance(data, row, gemm_filter.centers, candidate)
                    lower_bounds[slot] = min(
                        distance * squared_scale * (1 - gemm_filter.rtol), _MAX_SQUARED_NORM
                    )
                    if distance < min_distance or (distance == min_distance and candidate < label):
                        label, min_distance = candidate, distance
            group_mask &= group_mask - 1
        threshold = min_distance * squared_scale
    if label >= 0:
        lower_bounds[gemm_filter.center_to_slot[label]] = np.inf
    return label, min_distance


@Kernel
def find_nearest_filtered(
    data: In, labels: Out, distances: Out, gemm_filter: Any, workspace: Any, start: int, stop: int
) -> None:
    """Fill ``start:stop`` of the (n_rows,) `labels` and squared `distances`."""
    for first_row in range(start, stop, workspace.row_indices.size):
        for entry in range(
            _load_rows_and_compute_bounds(data, first_row, stop, gemm_filter, workspace)
        ):
            nearest = pop_nearest_center(data, gemm_filter, workspace, entry, np.int64(-1), np.inf)
            labels[first_row + entry], distances[first_row + entry] = nearest


@Kernel
def compute_cluster_costs_filtered(
    data: In, weights: In, gemm_filter: Any, workspace: Any, costs: Out, start: int, stop: int
) -> None:
    """Add rows ``start:stop`` to the (k, 2) `costs`; see `lloyd.compute_cluster_costs`."""
    for first_row in range(start, stop, workspace.row_indices.size):
        for entry in range(
            _load_rows_and_compute_bounds(data, first_row, stop, gemm_filter, workspace)
        ):
            weight = weights[first_row + entry] if weights.size else 1.0
            nearest_label, previous_distance = np.int64(-1), 0.0
            # The nearest center gives the error, and the second-nearest gives the removal cost.
            for neighbor_rank in range(min(2, gemm_filter.centers.shape[0])):
                center_index, distance = pop_nearest_center(
                    data, gemm_filter, workspace, entry, np.int64(-1), np.inf
                )
                nearest_label = nearest_label if neighbor_rank else center_index
                costs[nearest_label, neighbor_rank] += weight * (distance - previous_distance)
                previous_distance = distance
