"""Several accelerated Lloyd runs on a small dataset, parallelized over runs instead of rows.

In the name `run_lloyd_batch`, "batch" is the set of runs. Elsewhere it is a SIMD batch.
"""

from functools import partial

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.lloyd import MAX_STEPS, accelerated_center, stopping_rule
from xpcluster.formulas.metrics import squared_difference
from xpcluster.kernels.contracts import LloydBatch, RowBlock
from xpcluster.kernels.cpu.batches import (
    find_nearest_center,
    get_kernel_weights,
    load_batch,
    load_weights,
    make_batch_scratch,
    split_block,
    split_scratch,
)
from xpcluster.kernels.cpu.gemm_filter import is_gemm_filter_faster
from xpcluster.kernels.cpu.lloyd import (
    MAX_LABEL_GROUPS,
    add_cluster_costs,
    add_row,
    compute_means,
    pop_label_group,
    reassign_rows,
)
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import (
    In,
    Kernel,
    Out,
    Scratch,
    compile_for_simd,
    compile_inline,
)
from xpcluster.kernels.jit.simd import WIDTH

#: With fewer distances per step, a run is shorter than a thread's wake-up, so runs are serial.
_MIN_DISTANCES_FOR_PARALLEL_RUNS = 2**14
#: Larger than `lloyd.REANCHOR_RATIO`, because initial sums are partly computed in the rows' dtype.
_REANCHOR_RATIO = 2.0**-16

_squared_difference = compile_for_simd(squared_difference)
_should_stop = compile_for_simd(stopping_rule)
_compute_next_center = compile_for_simd(accelerated_center)


def run_lloyd_batch(
    block: RowBlock, initial_centers: Array, rtol: float, target_objective: float
) -> LloydBatch | None:
    """Run Lloyd's algorithm once from each of the (n_runs, k, n_features) `initial_centers`.

    See `formulas.lloyd` for `rtol` and `target_objective`.
    Return None if the metric is unsupported, or if separate Lloyd steps are faster because they
    use the GEMM filter or more than `n_runs` parallel tasks.
    """
    (n_runs, k, n_features), n_rows = initial_centers.shape, len(block.data)
    has_more_tasks_than_runs = len(split_block(block, k)) > n_runs
    if not block.is_euclidean or block.on_sphere or has_more_tasks_than_runs:
        return None
    if is_gemm_filter_faster(block, k):
        return None
    results = LloydBatch.allocate(initial_centers)
    scratch = (
        Scratch(n_rows, np.int32),
        Scratch((2 * k + 1) * (n_features + 1), np.float64),
        Scratch(k * n_features, block.dtype),
        make_batch_scratch(block, 3),
    )
    inputs = block.data, get_kernel_weights(block), rtol, target_objective
    runs_per_task = 1 if n_rows * k >= _MIN_DISTANCES_FOR_PARALLEL_RUNS else n_runs
    threads.run_ranges(
        partial(_run_lloyd_batch, *inputs, *results, *scratch),
        [(run, run + runs_per_task) for run in range(0, n_runs, runs_per_task)],
    )
    return results


@compile_inline
def _assign_all_rows(
    data: In, weights: In, centers: In, anchors: Out, labels: Out, scratch: Out, sums: Out
) -> None:
    """Move the anchors to `centers`, and recompute `labels` and `sums` from all rows."""
    (k, n_features), (batch, buffer) = centers.shape, split_scratch(data, scratch)
    for center_index in range(k):
        for feature in range(n_features):
            anchors[center_index, feature] = centers[center_index, feature]
    sums[:] = 0
    for first_row in range(0, data.shape[0], WIDTH):
        load_batch(data, first_row, batch)
        label, min_distance = find_nearest_center(batch, centers, _squared_difference)
        weight = load_weights(weights, first_row, data.shape[0])
        sums[k, 0] += simd.reduce_sum(weight * min_distance)
        simd.store(labels, first_row, label)
        simd.store_row(buffer, 0, label)
        simd.store_row(buffer, 1, weight)
        pending_mask = simd.mask_to_bits(weight > 0)
        for _ in range(MAX_LABEL_GROUPS):
            if pending_mask:
                cluster, group_weight, pending_mask = pop_label_group(buffer, weight, pending_mask)
                for feature in range(n_features):
                    offset = simd.load_row(batch, feature) - centers[cluster, feature]
                    sums[cluster, feature] += simd.reduce_sum(group_weight * offset)
                sums[cluster, n_features] += simd.reduce_sum(group_weight)
        while pending_mask:
            lane = simd.find_lowest_bit(pending_mask)
            pending_mask &= pending_mask - 1
            row_label = np.int64(buffer[0, lane])
            add_row(data, first_row + lane, buffer[1, lane], row_label, anchors, sums)


@Kernel
def _run_lloyd_batch(
    data: In,
    weights: In,
    rtol: float,
    target_objective: float,
    centers_per_run: Out,
    objectives: Out,
    masses: Out,
    cluster_costs: Out,
    labels: Out,
    float64_scratch: Out,
    means_scratch: Out,
    batch_scratch: Out,
    start: int,
    stop: int,
) -> None:
    """Iterate the runs ``start:stop`` until each stops, updating `centers_per_run` in place.

    As in `lloyd.Assignment`, the sums are updated incrementally, and are recomputed when a mass or
    the objective falls below `_REANCHOR_RATIO` times its reference value.
    """
    n_rows, (_, k, n_features) = data.shape[0], centers_per_run.shape
    sums = float64_scratch[: (k + 1) * (n_features + 1)].reshape(k + 1, n_features + 1)
    anchors = float64_scratch[sums.size : sums.size + k * n_features].reshape(k, n_features)
    means = means_scratch.reshape(k, n_features)
    for run in range(start, stop):
        centers, step, needs_reanchor = centers_per_run[run], 0, True
        reference_mass = reference_objective = 0.0
        while True:
            if needs_reanchor:
                _assign_all_rows(data, weights, centers, anchors, labels, batch_scratch, sums)
            else:
                reassign_rows(
                    data, weights, centers, anchors, labels, batch_scratch, sums, 0, n_rows
                )
            objective = sums[k, 0]
            min_mass, _, objective_decrease = compute_means(sums, anchors, centers, means)
            if needs_reanchor:
                reference_mass, reference_objective, needs_reanchor = 0.0, objective, False
                for center_index in range(k):
                    reference_mass = max(reference_mass, sums[center_index, n_features])
            elif (
                min_mass < _REANCHOR_RATIO * reference_mass
                or objective < _REANCHOR_RATIO * reference_objective
            ):
                needs_reanchor = True
                continue
            if step == MAX_STEPS or _should_stop(
                objective, objective_decrease, rtol, target_objective
            ):
                break
            for center_index in range(k):
                for feature in range(n_features):
                    mean = means[center_index, feature]
                    centers[center_index, feature] = _compute_next_center(
                        centers[center_index, feature], mean, step
                    )
            step += 1
        objectives[run] = objective
        for center_index in range(k):
            masses[run, center_index] = sums[center_index, n_features]
        if objective < target_objective:
            add_cluster_costs(
                data,
                weights,
                centers,
                _squared_difference,
                batch_scratch,
                cluster_costs[run],
                0,
                n_rows,
            )
