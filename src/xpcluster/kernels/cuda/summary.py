"""The two reductions of many rows to a bounded summary: importance sampling and color cells.

Threads append (sort key, weight, features) records through an atomic counter, in nondeterministic
order. The host sorts the records, so the result is deterministic.
"""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, ArrayContext, to_numpy
from xpcluster.formulas import sampling
from xpcluster.formulas.color_keys import KEY_BITS
from xpcluster.kernels.contracts import ColorCells, RowBlock, SamplingPlan
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    compile_for_cuda,
    device_rawkernel,
    get_block_range,
    get_thread_index,
    launch_kernel,
    rawkernel,
)
from xpcluster.kernels.cuda.intrinsics import allocate_local
from xpcluster.kernels.cuda.planning import KernelSpec, choose_rows_per_block, plan_launch
from xpcluster.kernels.cuda.rows import build_row_functions, load_parameters
from xpcluster.kernels.portable import PORTABLE

#: The buffer capacity relative to the expected sample size. The actual size varies by about its
#: square root, so an overflow, which needs a second launch, is rare.
_CAPACITY_FACTOR = 1.1
#: The level of the boundary between two adjacent keys is the bit length of their XOR.
_N_BOUNDARY_LEVELS = KEY_BITS + 1

_compute_uniform = compile_for_cuda(sampling.row_uniform)
_compute_probability = compile_for_cuda(sampling.inclusion_probability)


def sample_rows(
    block: RowBlock, sampling_plan: SamplingPlan, start_row: int
) -> tuple[Array, Array]:
    if not (plan := plan_launch(block, sampling_plan.centers)):
        return PORTABLE.sample_rows(block, sampling_plan, start_row)
    context, uniforms, record_size = block.context, sampling_plan.uniforms, block.data.shape[1] + 2
    sampling_tables = (
        sampling_plan.cluster_rates,
        uniforms.offset_uniforms,
        uniforms.bucket_uniforms,
    )
    args = (
        context.transfer(np.concatenate(sampling_tables), block.dtype),
        block.host_dtype(sampling_plan.distance_scale),
        np.int32(len(uniforms.offset_uniforms).bit_length() - 1),
        np.int64(start_row),
    )
    capacity, records = int(_CAPACITY_FACTOR * sampling_plan.expected_size), None
    while records is None:
        buffer = _allocate_records(context, capacity, record_size)
        plan.run_kernel(_build_sample_kernel(plan.spec), *args, buffer)
        records, capacity = _fetch_records(buffer, record_size)
    return records[:, 2:].astype(block.host_dtype), records[:, 1].astype(block.host_dtype)


def merge_color_cells(block: RowBlock, keys: Array, max_cell_boundaries: int) -> ColorCells:
    context, (n_rows, n_features) = block.context, block.data.shape
    level_counts = context.xp.zeros(
        _N_BOUNDARY_LEVELS, dtype=context.xp.int32, device=context.device
    )
    rows_per_block = choose_rows_per_block(n_rows)
    launch_kernel(_count_levels, context, n_rows, rows_per_block, (keys, level_counts))
    # n_boundaries[b] counts the boundaries between cells if the b lowest key bits are dropped.
    # They are the boundaries between adjacent keys whose level exceeds b.
    n_boundaries = np.append(to_numpy(level_counts)[::-1].cumsum()[::-1][1:], 0)
    n_dropped_bits = int(np.argmax(n_boundaries <= max_cell_boundaries))
    buffer = _allocate_records(context, int(n_boundaries[n_dropped_bits]) + 1, n_features + 2)
    args = block.data, block.weights, keys, np.int32(n_dropped_bits), buffer
    launch_kernel(_build_cell_kernel(n_features), context, n_rows, THREADS_PER_BLOCK, args)
    records, _ = _fetch_records(buffer, n_features + 2)
    return ColorCells(records[:, 0].astype(np.int32), records[:, 2:], records[:, 1])


def _allocate_records(context: ArrayContext, capacity: int, record_size: int) -> Array:
    """Return a buffer that holds the record count, followed by the records."""
    size = 1 + capacity * record_size
    return context.xp.zeros(size, dtype=context.widest_float, device=context.device)


def _fetch_records(buffer: Array, record_size: int) -> tuple[Array, int]:
    """Return the records sorted by their first column (None after an overflow) and their count."""
    values = to_numpy(buffer)
    n_records, records = int(values[0]), values[1:].reshape(-1, record_size)
    if n_records > len(records):
        return None, n_records
    return records.take(records[:n_records, 0].argsort(), axis=0), n_records


@device_rawkernel
def _append_record(buffer: Any, sort_key: Any, weight: Any, values: Any, n_features: Any) -> None:
    record_start = 1 + np.int64(jit.atomic_add(buffer, 0, 1)) * (n_features + 2)
    if record_start < buffer.size:
        buffer[record_start], buffer[record_start + 1] = np.float64(sort_key), np.float64(weight)
        for feature in range(n_features):
            buffer[record_start + 2 + feature] = np.float64(values[feature])


@cache
def _build_sample_kernel(spec: KernelSpec) -> Any:
    row_functions, (float_type, n_features, _, _) = build_row_functions(spec), spec

    @rawkernel
    def sample_rows(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        sampling_tables: Any,
        distance_scale: Any,
        bucket_bits: Any,
        first_global_row: Any,
        buffer: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        """`sampling_tables` holds the cluster rates, offset uniforms and bucket uniforms."""
        centers = jit.shared_memory(float_type, None, 16)
        row_values, bucket_size = allocate_local(float_type, n_features), 1 << bucket_bits
        load_parameters(parameters, k * n_features, centers)
        start, stop = get_block_range(n_rows, rows_per_block)
        for row in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
            weight = row_functions.load_row(data, weights, row, stop, row_values)
            global_row = first_global_row + row
            label, distance, _second_distance = row_functions.find_two_nearest(
                row_values, centers, k
            )
            probability = _compute_probability(
                weight, sampling_tables[label], distance, distance_scale
            )
            bucket_uniform = sampling_tables[k + bucket_size + (global_row >> bucket_bits)]
            offset_uniform = sampling_tables[k + (global_row & (bucket_size - 1))]
            if _compute_uniform(bucket_uniform, offset_uniform) < probability:
                _append_record(buffer, row, weight / probability, row_values, n_features)

    return sample_rows


@rawkernel
def _count_levels(keys: Any, level_counts: Any, n_rows: Any, rows_per_block: Any) -> None:
    """Add the histogram of the boundary levels of adjacent `keys` to `level_counts`."""
    block_counts = jit.shared_memory(np.int32, _N_BOUNDARY_LEVELS)
    if get_thread_index() < _N_BOUNDARY_LEVELS:
        block_counts[get_thread_index()] = 0
    jit.syncthreads()
    start, stop = get_block_range(n_rows, rows_per_block)
    for row in range(max(start, 1) + get_thread_index(), stop, THREADS_PER_BLOCK):
        changed_bits, level = keys[row] ^ keys[row - 1], np.int32(0)
        while changed_bits >> level:
            level += 1
        jit.atomic_add(block_counts, level, 1)
    jit.syncthreads()
    if get_thread_index() < _N_BOUNDARY_LEVELS:
        jit.atomic_add(level_counts, get_thread_index(), block_counts[get_thread_index()])


@cache
def _build_cell_kernel(n_features: int) -> Any:
    @rawkernel
    def merge_cells(
        data: Any,
        weights: Any,
        keys: Any,
        n_dropped_bits: Any,
        buffer: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        """Each thread has one row. If that row starts a cell, the thread averages the cell."""
        cell_mean = allocate_local(np.float64, n_features)
        start, stop = get_block_range(n_rows, rows_per_block)
        first_row = start + get_thread_index()
        if first_row >= stop or (
            first_row > 0
            and keys[first_row] >> n_dropped_bits == keys[first_row - 1] >> n_dropped_bits
        ):
            return
        row, mass = first_row, np.float64(0)
        for feature in jit.range(n_features, unroll=True):
            cell_mean[feature] = 0
        while row < n_rows and keys[row] >> n_dropped_bits == keys[first_row] >> n_dropped_bits:
            weight = np.float64(weights[row])
            for feature in jit.range(n_features, unroll=True):
                cell_mean[feature] += weight * np.float64(data[row * n_features + feature])
            mass += weight
            row += 1
        for feature in jit.range(n_features, unroll=True):
            cell_mean[feature] /= mass
        _append_record(buffer, keys[first_row], mass, cell_mean, n_features)

    return merge_cells
