"""The kernels of fuzzy c-means and Gaussian mixtures, where every row contributes to every center.

A row's "center weight" is its weight in the sums of one center. A step loads a tile of
`THREADS_PER_BLOCK` rows into shared memory, and processes it in two phases. First, each thread
computes the normalizer of one row's center weights. Then each thread accumulates one center's sums
over a subset of the tile's rows, in registers. If shared memory suffices, the (k, table_stride)
`weight_table` passes the center weights between the phases. Otherwise `table_stride` is 0, and the
second phase recomputes them.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from xpcluster.arrays.context import Array, to_numpy
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    device_rawkernel,
    get_block_range,
    get_thread_index,
    rawkernel,
)
from xpcluster.kernels.cuda.intrinsics import allocate_local
from xpcluster.kernels.cuda.planning import KernelSpec, floor_to_power_of_two, plan_launch
from xpcluster.kernels.cuda.reduction import build_sum_functions, reduce_grid
from xpcluster.kernels.cuda.rows import build_row_functions, load_parameters

#: Rows in shared memory are padded to a multiple of this many floats, to allow 16-byte loads.
_ALIGNMENT = 4
#: The maximum padding of a `weight_table` row, which avoids bank conflicts in the second phase.
_MAX_TABLE_PADDING = 16
#: With more sums per center, unrolling a loop that recomputes scores would spill registers.
_MAX_SUMS_FOR_UNROLLING = 24


class SoftRule(NamedTuple):
    """The device functions that define fuzzy c-means or a Gaussian mixture.

    `m` is the fuzzifier, and `exponent` is ``1 / (m - 1)``. Gaussian mixtures ignore both.
    """

    #: (row values, one center's parameters) -> a score, which is lower for a better match.
    compute_score: Any
    #: (minimum score, score, exponent) -> (membership, center weight), both unnormalized.
    compute_center_weight: Any
    #: (minimum score, sum of unnormalized memberships, m) -> the factor that normalizes the row's
    #: center weights, and the row's term of the objective.
    compute_row_normalizer: Any
    #: The number of parameters per center. The first `n_features` are the center's coordinates.
    n_parameters: int
    #: The second moments that a step sums: "none", "diagonal", or the "lower" triangle.
    moment_layout: str = "none"

    @property
    def center_stride(self) -> int:
        """The number of floats per center in shared memory, including padding."""
        return _round_up_to_alignment(self.n_parameters)

    def count_sums_per_center(self, n_features: int) -> int:
        """Return the number of sums per center: the offsets, the mass, and the second moments."""
        n_moments = {"none": 0, "diagonal": n_features, "lower": n_features * (n_features + 1) // 2}
        return n_features + 1 + n_moments[self.moment_layout]


def compute_soft_sums(
    block: RowBlock, parameters: Array, rule: SoftRule, m: float = 2.0
) -> tuple[Array, float, float] | None:
    """Return the host (k, sums_per_center) sums, the objective and the squared membership sum.

    The result is None if the problem does not fit in shared memory.
    """
    k, n_features = len(parameters), block.data.shape[1]
    parameters, n_sums = _pad_parameters(parameters), k * rule.count_sums_per_center(n_features) + 2
    max_copies = floor_to_power_of_two(max(THREADS_PER_BLOCK // k, 1))
    n_static_floats = (_round_up_to_alignment(n_features + 1) + 1) * THREADS_PER_BLOCK
    for table_size in k * (THREADS_PER_BLOCK + _MAX_TABLE_PADDING), 0:
        options = {
            "max_copies": max_copies,
            "n_static_floats": n_static_floats,
            "n_dynamic_floats": table_size,
        }
        if plan := plan_launch(block, parameters, n_sums, **options):
            kernel = _build_step_kernel(plan.spec, rule, bool(table_size))
            sums = to_numpy(plan.compute_sums(kernel, *_get_m_and_exponent(block, m)))
            return sums[:-2].reshape(-1, k).T, float(sums[-2]), float(sums[-1])
    return None


def score_rows(
    block: RowBlock, parameters: Array, rule: SoftRule, m: float = 2.0, *, return_memberships: bool
) -> tuple[Array, Array, Array] | None:
    """Return (n,) labels, (n,) objective terms and (n, k) memberships.

    If `return_memberships`, the labels and objective terms are empty, and otherwise the memberships
    are. The result is None if `plan_launch` returns None.
    """
    if not (plan := plan_launch(block, _pad_parameters(parameters))):
        return None
    xp, device, n_rows = block.context.xp, block.context.device, block.data.shape[0]
    n_labels = 0 if return_memberships else n_rows
    outputs = (
        xp.empty(n_labels, dtype=xp.int32, device=device),
        xp.empty(n_labels, dtype=block.dtype, device=device),
        xp.empty((n_rows - n_labels, len(parameters)), dtype=block.dtype, device=device),
    )
    plan.run_kernel(_build_score_kernel(plan.spec, rule), *_get_m_and_exponent(block, m), *outputs)
    return outputs


def _round_up_to_alignment(n_values: int) -> int:
    return -(-n_values // _ALIGNMENT) * _ALIGNMENT


def _pad_parameters(parameters: Array) -> Array:
    padded = np.zeros(
        (len(parameters), _round_up_to_alignment(parameters.shape[1])), parameters.dtype
    )
    padded[:, : parameters.shape[1]] = parameters
    return padded


def _get_m_and_exponent(block: RowBlock, m: float) -> tuple[Any, Any]:
    return block.host_dtype(m), block.host_dtype(1 / (m - 1))


@cache
def _build_membership_sum(float_type: Any, rule: SoftRule, table_stride: int) -> Any:
    """Return the first phase's device function. It fills `weight_table` if `table_stride` > 0."""
    center_stride, max_float = rule.center_stride, np.finfo(float_type).max

    @device_rawkernel
    def sum_memberships(
        row_values: Any, centers: Any, k: Any, exponent: Any, weight_table: Any
    ) -> Any:
        """Return the label, the minimum score, and the sums of memberships and their squares."""
        label, min_score = 0, max_float
        for center in range(k):
            score = rule.compute_score(row_values, centers + center * center_stride)
            label = center if score < min_score else label
            min_score = min(score, min_score)
            if table_stride:
                weight_table[center * table_stride] = score
        membership_sum, squared_membership_sum = float_type(0), float_type(0)
        for center in range(k):
            if table_stride:
                score = weight_table[center * table_stride]
            else:
                score = rule.compute_score(row_values, centers + center * center_stride)
            membership, center_weight = rule.compute_center_weight(min_score, score, exponent)
            membership_sum += membership
            squared_membership_sum += membership * membership
            if table_stride:
                weight_table[center * table_stride] = center_weight
        return label, min_score, membership_sum, squared_membership_sum

    return sum_memberships


@cache
def _build_tile_accumulator(spec: KernelSpec, rule: SoftRule, table_stride: int) -> Any:
    """Return the second phase's device function.

    A row of `tile` holds a row's features, followed by its weight times its normalizer.
    """
    float_type, n_features, n_copies, _ = spec
    center_stride, tile_stride = rule.center_stride, _round_up_to_alignment(n_features + 1)
    sums_per_center = rule.count_sums_per_center(n_features)
    is_diagonal, is_lower_triangle = rule.moment_layout == "diagonal", rule.moment_layout == "lower"
    unroll_factor = 4 if table_stride or sums_per_center <= _MAX_SUMS_FOR_UNROLLING else 1

    @device_rawkernel
    def accumulate_tile(
        tile: Any,
        min_scores: Any,
        weight_table: Any,
        centers: Any,
        k: Any,
        exponent: Any,
        sums: Any,
    ) -> None:
        totals = allocate_local(float_type, sums_per_center)
        offsets = allocate_local(float_type, n_features)
        copy_index = get_thread_index() & (n_copies - 1)
        for center in range(get_thread_index() // n_copies, k, THREADS_PER_BLOCK // n_copies):
            for sum_index in jit.range(sums_per_center, unroll=True):
                totals[sum_index] = 0
            for step in jit.range(THREADS_PER_BLOCK // n_copies, unroll=unroll_factor):
                row = step * n_copies + copy_index
                row_values = tile + row * tile_stride
                if table_stride:
                    weight = weight_table[center * table_stride + row]
                else:
                    score = rule.compute_score(row_values, centers + center * center_stride)
                    _membership, weight = rule.compute_center_weight(
                        min_scores[row], score, exponent
                    )
                weight *= row_values[n_features]
                totals[n_features] += weight
                for i in jit.range(n_features, unroll=True):
                    offsets[i] = row_values[i] - centers[center * center_stride + i]
                    totals[i] += weight * offsets[i]
                    if is_diagonal:
                        totals[n_features + 1 + i] += weight * offsets[i] * offsets[i]
                    if is_lower_triangle:
                        for j in jit.range(n_features, unroll=True):
                            if j <= i:
                                moment_index = n_features + 1 + ((i * (i + 1)) >> 1) + j
                                totals[moment_index] += weight * offsets[i] * offsets[j]
            for sum_index in jit.range(sums_per_center, unroll=True):
                sums[(sum_index * k + center) * n_copies + copy_index] += totals[sum_index]

    return accumulate_tile


@cache
def _build_step_kernel(spec: KernelSpec, rule: SoftRule, has_table: bool) -> Any:
    row_functions, (float_type, n_features, n_copies, _) = build_row_functions(spec), spec
    center_stride, tile_stride = rule.center_stride, _round_up_to_alignment(n_features + 1)
    table_stride = (THREADS_PER_BLOCK + n_copies % 32) * has_table
    sums_per_center, sum_functions = (
        rule.count_sums_per_center(n_features),
        build_sum_functions(float_type, n_copies, 2),
    )
    sum_memberships = _build_membership_sum(float_type, rule, table_stride)
    accumulate_tile = _build_tile_accumulator(spec, rule, table_stride)

    @rawkernel
    def run_soft_step(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        m: Any,
        exponent: Any,
        out: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        """Write the (sums_per_center, k) sums to the first row of `out`.

        Two scalar sums follow them: the objective, and the squared membership sum.
        """
        tile = jit.shared_memory(float_type, THREADS_PER_BLOCK * tile_stride, 16)
        min_scores = jit.shared_memory(float_type, THREADS_PER_BLOCK)
        centers, n_sums = jit.shared_memory(float_type, None, 16), k * sums_per_center + 2
        row_values, scalar_totals = (
            allocate_local(float_type, n_features),
            allocate_local(float_type, 2),
        )
        weight_table, thread = (
            load_parameters(parameters, k * center_stride, centers),
            get_thread_index(),
        )
        sums = weight_table + k * table_stride
        sum_functions.clear_sums(sums, n_sums)
        scalar_totals[0], scalar_totals[1] = float_type(0), float_type(0)
        start, stop = get_block_range(n_rows, rows_per_block)
        for start_row in range(start, stop, THREADS_PER_BLOCK):
            weight = row_functions.load_row(data, weights, start_row + thread, stop, row_values)
            _label, min_score, membership_sum, squared_membership_sum = sum_memberships(
                row_values, centers, k, exponent, weight_table + thread
            )
            normalizer, objective_term = rule.compute_row_normalizer(min_score, membership_sum, m)
            scalar_totals[0] += weight * objective_term
            scalar_totals[1] += weight * squared_membership_sum / (membership_sum * membership_sum)
            for feature in jit.range(n_features, unroll=True):
                tile[thread * tile_stride + feature] = row_values[feature]
            tile[thread * tile_stride + n_features], min_scores[thread] = (
                weight * normalizer,
                min_score,
            )
            jit.syncthreads()
            accumulate_tile(tile, min_scores, weight_table, centers, k, exponent, sums)
            jit.syncthreads()
        sum_functions.add_values(sums, n_sums - 2, scalar_totals)
        sum_functions.store_block_sums(sums, n_sums, out)
        reduce_grid(out, n_sums, parameters)

    return run_soft_step


@cache
def _build_score_kernel(spec: KernelSpec, rule: SoftRule) -> Any:
    row_functions, (float_type, n_features, _, _) = build_row_functions(spec), spec
    center_stride, sum_memberships = rule.center_stride, _build_membership_sum(float_type, rule, 0)

    @rawkernel
    def score_rows(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        m: Any,
        exponent: Any,
        labels: Any,
        objective_terms: Any,
        memberships: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        centers = jit.shared_memory(float_type, None, 16)
        row_values = allocate_local(float_type, n_features)
        load_parameters(parameters, k * center_stride, centers)
        start, stop = get_block_range(n_rows, rows_per_block)
        for row in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
            row_functions.load_row(data, weights, row, stop, row_values)
            label, min_score, membership_sum, _squared_membership_sum = sum_memberships(
                row_values, centers, k, exponent, centers
            )
            if labels.size > 0:
                labels[row] = label
                _normalizer, objective_terms[row] = rule.compute_row_normalizer(
                    min_score, membership_sum, m
                )
            else:
                for center in range(k):
                    score = rule.compute_score(row_values, centers + center * center_stride)
                    membership, _weight = rule.compute_center_weight(min_score, score, exponent)
                    memberships[row * k + center] = membership / membership_sum

    return score_rows
