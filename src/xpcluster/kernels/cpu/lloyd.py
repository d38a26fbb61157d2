"""Lloyd steps and per-cluster statistics for hard labels."""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.metrics import squared_difference
from xpcluster.kernels.contracts import LloydStats, RowBlock
from xpcluster.kernels.cpu.batches import (
    find_nearest_center,
    find_two_nearest,
    get_kernel_weights,
    load_batch,
    load_weights,
    make_batch_scratch,
    split_block,
    split_scratch,
)
from xpcluster.kernels.cpu.gemm_filter import (
    bind_gemm_filter,
    build_gemm_filter,
    compute_cluster_costs_filtered,
    is_gemm_filter_faster,
)
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import (
    UNBOUND,
    In,
    Kernel,
    Out,
    compile_for_simd,
    compile_inline,
)
from xpcluster.kernels.jit.simd import WIDTH
from xpcluster.kernels.portable.lloyd import build_lloyd_stats
from xpcluster.kernels.portable.sums import compute_centers_from_sums

#: The sums are recomputed, before their rounding error becomes significant, when a cluster's mass
#: or the objective falls below this fraction of its reference value in `Assignment`.
REANCHOR_RATIO = 2.0**-24
#: A scalar pass over the rows takes as long as batched distances to this many centers.
_SCALAR_PASS_COST = 16
#: A label group is the lanes of a batch that share a label. Up to this many groups are summed with
#: SIMD reductions, and the remaining rows one by one. A batch of sorted colors has few groups.
MAX_LABEL_GROUPS = 4

#: Set by `Kernel.bind_formulas` to the metric's per-feature term, such as ``(a - b) ** 2``.
term = UNBOUND
_squared_difference = compile_for_simd(squared_difference)


class Assignment:
    """Row labels and per-cluster sums, updated only for the rows that change label.

    The sums accumulate ``row - anchor``. Anchors are float64 copies of an earlier step's centers.
    """

    def __init__(self, block: RowBlock) -> None:
        self._block, self._weights = block, get_kernel_weights(block)
        self._anchors: Array = None
        # The maximum cluster mass and the objective when the anchors were last set.
        self._reference_mass = self._reference_objective = 0.0
        self.labels = np.full(len(block.data), -1, np.int32)

    def update(self, centers: Array) -> LloydStats:
        """Assign each row to the nearest of the (k, n_features) `centers`; return statistics."""
        is_first_step = self._anchors is None
        if is_first_step:
            self._initialize_state(centers)
        deltas = self._reassign_rows(centers)
        objective_or_delta, n_reassigned = deltas[-1, :2].tolist()
        self._centers = centers
        self._sums += deltas[:-1]
        self._objective = self._compute_objective(objective_or_delta)
        stats = self._build_stats(n_reassigned)
        if is_first_step:
            self._record_reference_values()
        elif (
            stats.min_mass < REANCHOR_RATIO * self._reference_mass
            or stats.objective < REANCHOR_RATIO * self._reference_objective
        ):
            self._reset_anchors()
            return self._build_stats(n_reassigned)
        return stats

    def compute_exact_means(self) -> Array:
        """Return the (k, n_features) means without the rounding error of incremental updates."""
        self._reset_anchors()
        return self._build_stats(0).means

    def _initialize_state(self, centers: Array) -> None:
        self._centers, self._anchors = centers, centers.astype(np.float64)
        self._sums = np.zeros((len(centers), centers.shape[1] + 1))
        self._row_ranges = split_block(self._block, len(centers))

    def _reassign_rows(self, centers: Array) -> Array:
        """Update the labels, and return a (k + 1, n_features + 1) array.

        ``result[:k]`` holds the changes to the sums, ``result[k, 0]`` the argument for
        `_compute_objective`, and ``result[k, 1]`` the number of rows that changed label.
        """
        state = self._anchors, self.labels, make_batch_scratch(self._block, 3)
        kernel = partial(_reassign_rows_kernel, self._block.data, self._weights, centers, *state)
        return threads.sum_ranges(
            kernel, (len(centers) + 1, centers.shape[1] + 1), self._row_ranges
        )

    def _compute_objective(self, objective_or_delta: float) -> float:
        """Return the objective. Only a subclass that skips rows receives a delta instead."""
        return objective_or_delta

    def _reset_anchors(self) -> None:
        """Move the anchors to the current centers, and recompute the sums from all rows."""
        self._anchors = self._centers.astype(np.float64)
        self._sums = sum_by_label(self._block, self.labels, self._anchors)
        self._record_reference_values()

    def _record_reference_values(self) -> None:
        self._reference_mass = float(self._sums[:, -1].max())
        self._reference_objective = self._objective

    def _build_stats(self, n_reassigned: float) -> LloydStats:
        block, centers, masses = self._block, self._centers, self._sums[:, -1]
        if block.on_sphere:
            means = compute_centers_from_sums(block, self._sums, self._anchors, centers)
            return build_lloyd_stats(means, masses, centers, self._objective, n_reassigned)
        means = np.empty_like(centers)
        min_mass, squared_shift, objective_decrease = _compute_means_kernel(
            self._sums, self._anchors, centers, means
        )
        return LloydStats(
            means,
            masses,
            self._objective,
            n_reassigned,
            min_mass,
            squared_shift,
            objective_decrease,
        )


def sum_by_label(block: RowBlock, labels: Array, anchors: Array) -> Array:
    """Return the (k, n_features + 1) sums per label of ``weight * (row - anchor)`` and weight."""
    anchors = np.asarray(anchors, np.float64)
    kernel = partial(_sum_by_label, block.data, get_kernel_weights(block), labels, anchors)
    shape = len(anchors), anchors.shape[1] + 1
    return threads.sum_ranges(kernel, shape, split_block(block, _SCALAR_PASS_COST))


def compute_cluster_costs(block: RowBlock, centers: Array) -> Array:
    """Return the (k, 2) error and removal cost of each cluster.

    The error is the cluster's share of the objective. The removal cost is the increase in the
    objective if the cluster's rows moved to their second-nearest centers.
    """
    inputs, k = (block.data, get_kernel_weights(block)), len(centers)
    if is_gemm_filter_faster(block, k):
        kernel = bind_gemm_filter(
            compute_cluster_costs_filtered, build_gemm_filter(centers), *inputs
        )
    else:
        metric_kernel = _compute_cluster_costs.bind_formulas(term=block.term)
        kernel = partial(metric_kernel, *inputs, centers, make_batch_scratch(block, 3))
    return threads.sum_ranges(kernel, (k, 2), split_block(block, k))


@compile_inline
def add_row(data: In, row: Any, weight: float, label: Any, anchors: In, sums: Out) -> None:
    """Add ``weight * (data[row] - anchors[label])`` and `weight` to ``sums[label]``."""
    row, label, n_features = np.uint64(row), np.uint64(label), data.shape[1]
    if n_features <= 4:  # A constant trip count is unrolled, which matters for so few features.
        for feature in range(4):
            if feature < n_features:
                sums[label, feature] += weight * (data[row, feature] - anchors[label, feature])
    else:
        for feature in range(np.uint64(n_features)):
            sums[label, feature] += weight * (data[row, feature] - anchors[label, feature])
    sums[label, np.uint64(n_features)] += weight


@compile_inline
def reassign_rows(
    data: In,
    weights: In,
    centers: In,
    anchors: In,
    labels: Out,
    scratch: Out,
    sums: Out,
    start: int,
    stop: int,
) -> None:
    """Relabel rows ``start:stop``, and fill `sums` as `Assignment._reassign_rows` describes."""
    batch, buffer = split_scratch(data, scratch)
    objective, n_reassigned = 0.0, 0
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        label, min_distance = find_nearest_center(batch, centers, _squared_difference)
        weight = load_weights(weights, first_row, data.shape[0])
        objective += simd.reduce_sum(weight * min_distance)
        old_label = simd.load(labels, first_row, centers)
        changed_mask = simd.mask_to_bits(label != old_label)
        if not changed_mask:
            continue
        simd.store(labels, first_row, label)
        simd.store_row(buffer, 0, old_label)
        simd.store_row(buffer, 1, label)
        simd.store_row(buffer, 2, weight)
        changed_mask &= simd.mask_to_bits(weight > 0)
        while changed_mask:
            lane = simd.find_lowest_bit(changed_mask)
            changed_mask &= changed_mask - 1
            n_reassigned += 1
            from_label, to_label = np.int64(buffer[0, lane]), np.int64(buffer[1, lane])
            if from_label >= 0:
                add_row(data, first_row + lane, -buffer[2, lane], from_label, anchors, sums)
            add_row(data, first_row + lane, buffer[2, lane], to_label, anchors, sums)
    sums[-1, 0], sums[-1, 1] = objective, n_reassigned


@compile_inline
def compute_means(sums: In, anchors: In, centers: In, means: Out) -> tuple[float, float, float]:
    """Fill `means`, and return `min_mass`, `shift` and `objective_decrease` of `LloydStats`."""
    min_mass, squared_shift, objective_decrease = np.inf, 0.0, 0.0
    for label in range(centers.shape[0]):
        mass = sums[label, -1]
        min_mass = min(min_mass, mass)
        for feature in range(centers.shape[1]):
            offset = sums[label, feature] / mass if mass > 0 else 0.0
            means[label, feature] = anchors[label, feature] + offset
            difference = np.float64(means[label, feature] - centers[label, feature])
            squared_shift += difference * difference
            objective_decrease += mass * difference * difference
    return min_mass, squared_shift, objective_decrease


@Kernel
def _sum_by_label(
    data: In, weights: In, labels: In, anchors: In, sums: Out, start: int, stop: int
) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        add_row(data, row, weights[row] if weights.size else 1.0, labels[row], anchors, sums)


@Kernel
def _compute_cluster_costs(
    data: In, weights: In, centers: In, scratch: Out, costs: Out, start: int, stop: int
) -> None:
    add_cluster_costs(data, weights, centers, term, scratch, costs, start, stop)


@compile_inline
def pop_label_group(buffer: In, weight: Any, pending_mask: int) -> Any:
    """Select the lanes with the same label as the lowest lane in the bit mask `pending_mask`.

    ``buffer[0]`` holds the labels. Return the selected label, `weight` with 0 in the unselected
    lanes, and `pending_mask` without the selected lanes.
    """
    label = buffer[0, simd.find_lowest_bit(pending_mask)]
    is_member = simd.load_row(buffer, 0) == label
    pending_mask &= ~simd.mask_to_bits(is_member)
    return np.uint64(np.int64(label)), simd.where(is_member, weight, 0), pending_mask


@compile_inline
def add_cluster_costs(
    data: In, weights: In, centers: In, term: Any, scratch: Out, costs: Out, start: int, stop: int
) -> None:
    """Add the errors and removal costs of rows ``start:stop`` to the (k, 2) `costs`."""
    batch, buffer = split_scratch(data, scratch)
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        label, min_distance, second_distance = find_two_nearest(batch, centers, term)
        weight = load_weights(weights, first_row, data.shape[0])
        removal_cost = simd.where(second_distance < np.inf, second_distance - min_distance, 0)
        simd.store_row(buffer, 0, label)
        simd.store_row(buffer, 1, weight * min_distance)
        simd.store_row(buffer, 2, weight * removal_cost)
        pending_mask = simd.mask_to_bits(weight > 0)
        for _ in range(MAX_LABEL_GROUPS):
            if pending_mask:
                cluster, group_weight, pending_mask = pop_label_group(buffer, weight, pending_mask)
                costs[cluster, 0] += simd.reduce_sum(group_weight * min_distance)
                costs[cluster, 1] += simd.reduce_sum(group_weight * removal_cost)
        while pending_mask:
            lane = simd.find_lowest_bit(pending_mask)
            pending_mask &= pending_mask - 1
            cluster = np.uint64(np.int64(buffer[0, lane]))
            costs[cluster, 0] += buffer[1, lane]
            costs[cluster, 1] += buffer[2, lane]


_reassign_rows_kernel = Kernel(reassign_rows)
# On small inputs, the ten equivalent NumPy calls would take as long as the Lloyd step.
_compute_means_kernel = Kernel(compute_means)
