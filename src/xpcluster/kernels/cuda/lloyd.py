"""Nearest centers, and the statistics of a hard partition."""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, get_numpy_dtype, to_numpy
from xpcluster.kernels.contracts import LabeledRows, RowBlock
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    get_block_range,
    get_thread_index,
    rawkernel,
)
from xpcluster.kernels.cuda.intrinsics import allocate_local
from xpcluster.kernels.cuda.planning import KernelSpec, LaunchPlan, plan_launch
from xpcluster.kernels.cuda.reduction import build_sum_functions, reduce_grid
from xpcluster.kernels.cuda.rows import build_row_functions, load_parameters
from xpcluster.kernels.portable import PORTABLE
from xpcluster.kernels.portable import lloyd as portable


def find_nearest(block: RowBlock, centers: Array) -> tuple[Array, Array]:
    if not (plan := plan_launch(block, centers)):
        return PORTABLE.find_nearest(block, centers)
    xp, device, n_rows = block.context.xp, block.context.device, block.data.shape[0]
    labels = xp.empty(n_rows, dtype=xp.int32, device=device)
    distances = xp.empty(n_rows, dtype=block.dtype, device=device)
    plan.run_kernel(_build_nearest_kernel(plan.spec), labels, distances)
    return labels, distances


class Assignment(portable.Assignment):
    """A `contracts.Assignment` whose `update` is one upload, one launch and one download."""

    def _reassign_rows(self, centers: Array) -> tuple[Array, float, float]:
        if not (plan := _plan_step(self._block, centers)):
            return super()._reassign_rows(centers)
        has_old_labels = not isinstance(self.labels, int)
        if not has_old_labels:
            self.labels = _allocate_labels(self._block, len(centers))
        return _run_step(plan, self.labels, has_old_labels)


def label_rows(block: RowBlock, centers: Array, needs_sums: bool) -> LabeledRows:
    if not (plan := _plan_step(block, centers)):
        return portable.label_rows(block, centers, needs_sums, find_nearest, sum_by_label)
    labels = _allocate_labels(block, len(centers))
    sums, objective, _ = _run_step(plan, labels, has_old_labels=False)
    return LabeledRows(labels, sums, objective)


def sum_by_label(block: RowBlock, labels: Array, anchors: Array) -> Array:
    k, n_features = anchors.shape
    if not (plan := plan_launch(block, anchors, k * (n_features + 1))):
        return PORTABLE.sum_by_label(block, labels, anchors)
    return block.context.xp.reshape(
        plan.compute_sums(_build_sum_kernel(plan.spec), labels), (k, -1)
    )


def compute_cluster_costs(block: RowBlock, centers: Array) -> Array:
    if not (plan := plan_launch(block, centers, 2 * len(centers))):
        return PORTABLE.compute_cluster_costs(block, centers)
    return block.context.xp.reshape(plan.compute_sums(_build_cost_kernel(plan.spec)), (-1, 2))


def _allocate_labels(block: RowBlock, k: int) -> Array:
    xp = block.context.xp
    dtype = xp.uint8 if k <= 256 else xp.int32  # uint8 saves a fifth of a step's memory traffic.
    return xp.empty(block.data.shape[0], dtype=dtype, device=block.context.device)


def _plan_step(block: RowBlock, centers: Array) -> LaunchPlan | None:
    return plan_launch(block, centers, len(centers) * (centers.shape[1] + 1) + 2)


def _run_step(plan: LaunchPlan, labels: Array, has_old_labels: bool) -> tuple[Array, float, float]:
    """Update `labels`. Return the host (k, d + 1) sums, the objective and `n_reassigned`."""
    label_type: Any = get_numpy_dtype(labels.dtype).type
    kernel = _build_step_kernel(plan.spec, label_type)
    sums = to_numpy(plan.compute_sums(kernel, labels, np.int32(has_old_labels)))
    return sums[:-2].reshape(len(plan.parameters), -1), float(sums[-2]), float(sums[-1])


@cache
def _build_nearest_kernel(spec: KernelSpec) -> Any:
    row_functions, (float_type, n_features, _, _) = build_row_functions(spec), spec

    @rawkernel
    def find_nearest(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        labels: Any,
        distances: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        centers = jit.shared_memory(float_type, None, 16)
        row_values = allocate_local(float_type, n_features)
        load_parameters(parameters, k * n_features, centers)
        start, stop = get_block_range(n_rows, rows_per_block)
        for row in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
            row_functions.load_row(data, weights, row, stop, row_values)
            labels[row], distances[row], _second_distance = row_functions.find_two_nearest(
                row_values, centers, k
            )

    return find_nearest


@cache
def _build_step_kernel(spec: KernelSpec, label_type: Any) -> Any:
    row_functions, (float_type, n_features, n_copies, _) = build_row_functions(spec), spec
    sums_per_cluster, max_float = n_features + 1, np.finfo(float_type).max
    cluster_sum_functions = build_sum_functions(float_type, n_copies, sums_per_cluster)
    scalar_sum_functions = build_sum_functions(float_type, n_copies, 2)
    # A thread processes several rows at once, to reuse each loaded center and hide memory latency.
    n_unrolled_rows = 4 if n_features <= 8 else 2

    @rawkernel
    def run_lloyd_step(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        labels: Any,
        has_old_labels: Any,
        out: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        """Update `labels`, and write the (k, d + 1) sums by label to the first row of `out`.

        Two scalar sums follow them: the objective, and the number of rows that changed label.
        """
        centers, n_sums = jit.shared_memory(float_type, None, 16), k * sums_per_cluster + 2
        row_values = allocate_local(float_type, n_unrolled_rows * n_features)
        row_weights = allocate_local(float_type, n_unrolled_rows)
        min_distances = allocate_local(float_type, n_unrolled_rows)
        new_labels = allocate_local(np.int32, n_unrolled_rows)
        old_labels = allocate_local(np.int32, n_unrolled_rows)
        weighted_offsets, scalar_totals = (
            allocate_local(float_type, sums_per_cluster),
            allocate_local(float_type, 2),
        )
        sums = load_parameters(parameters, k * n_features, centers)
        cluster_sum_functions.clear_sums(sums, n_sums)
        scalar_totals[0], scalar_totals[1] = float_type(0), float_type(0)
        start, stop = get_block_range(n_rows, rows_per_block)
        for start_row in range(start, stop, n_unrolled_rows * THREADS_PER_BLOCK):
            for i in jit.range(n_unrolled_rows, unroll=True):
                row = start_row + (i * THREADS_PER_BLOCK + get_thread_index())
                row_weights[i] = row_functions.load_row(
                    data, weights, row, stop, row_values + i * n_features
                )
                min_distances[i], new_labels[i], old_labels[i] = max_float, 0, -1
                if has_old_labels and row < stop:
                    old_labels[i] = np.int32(labels[row])
            for center in range(k):
                for i in jit.range(n_unrolled_rows, unroll=True):
                    distance = row_functions.compute_distance(
                        row_values + i * n_features, centers + center * n_features
                    )
                    new_labels[i] = center if distance < min_distances[i] else new_labels[i]
                    min_distances[i] = min(distance, min_distances[i])
            for i in jit.range(n_unrolled_rows, unroll=True):
                row = start_row + (i * THREADS_PER_BLOCK + get_thread_index())
                label, weight = new_labels[i], row_weights[i]
                scalar_totals[0] += weight * min_distances[i]
                if label != old_labels[i] and row < stop:
                    labels[row] = label_type(label)
                    scalar_totals[1] += float_type(weight > 0)
                row_functions.compute_weighted_offsets(
                    row_values + i * n_features,
                    weight,
                    centers + label * n_features,
                    weighted_offsets,
                )
                cluster_sum_functions.add_values(sums, label * sums_per_cluster, weighted_offsets)
        scalar_sum_functions.add_values(sums, n_sums - 2, scalar_totals)
        cluster_sum_functions.store_block_sums(sums, n_sums, out)
        reduce_grid(out, n_sums, parameters)

    return run_lloyd_step


@cache
def _build_sum_kernel(spec: KernelSpec) -> Any:
    row_functions, (float_type, n_features, n_copies, _) = build_row_functions(spec), spec
    sums_per_cluster = n_features + 1
    sum_functions = build_sum_functions(float_type, n_copies, sums_per_cluster)

    @rawkernel
    def sum_by_label(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        labels: Any,
        out: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        anchors = jit.shared_memory(float_type, None, 16)
        row_values = allocate_local(float_type, n_features)
        weighted_offsets = allocate_local(float_type, sums_per_cluster)
        sums = load_parameters(parameters, k * n_features, anchors)
        sum_functions.clear_sums(sums, k * sums_per_cluster)
        start, stop = get_block_range(n_rows, rows_per_block)
        for start_row in range(start, stop, THREADS_PER_BLOCK):
            row = start_row + get_thread_index()
            weight = row_functions.load_row(data, weights, row, stop, row_values)
            label = np.int32(labels[min(row, stop - 1)])
            row_functions.compute_weighted_offsets(
                row_values, weight, anchors + label * n_features, weighted_offsets
            )
            sum_functions.add_values(sums, label * sums_per_cluster, weighted_offsets)
        sum_functions.store_block_sums(sums, k * sums_per_cluster, out)
        reduce_grid(out, k * sums_per_cluster, parameters)

    return sum_by_label


@cache
def _build_cost_kernel(spec: KernelSpec) -> Any:
    row_functions, (float_type, n_features, n_copies, _) = build_row_functions(spec), spec
    sum_functions = build_sum_functions(float_type, n_copies, 2)

    @rawkernel
    def compute_cluster_costs(
        data: Any, weights: Any, parameters: Any, k: Any, out: Any, n_rows: Any, rows_per_block: Any
    ) -> None:
        centers = jit.shared_memory(float_type, None, 16)
        row_values, row_costs = (
            allocate_local(float_type, n_features),
            allocate_local(float_type, 2),
        )
        sums = load_parameters(parameters, k * n_features, centers)
        sum_functions.clear_sums(sums, 2 * k)
        start, stop = get_block_range(n_rows, rows_per_block)
        for start_row in range(start, stop, THREADS_PER_BLOCK):
            weight = row_functions.load_row(
                data, weights, start_row + get_thread_index(), stop, row_values
            )
            label, min_distance, second_distance = row_functions.find_two_nearest(
                row_values, centers, k
            )
            row_costs[0], row_costs[1] = (
                weight * min_distance,
                weight * (second_distance - min_distance),
            )
            sum_functions.add_values(sums, 2 * label, row_costs)
        sum_functions.store_block_sums(sums, 2 * k, out)
        reduce_grid(out, 2 * k, parameters)

    return compute_cluster_costs
