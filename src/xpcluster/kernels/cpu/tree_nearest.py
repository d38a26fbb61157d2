"""Nearest neighbor search for large, low-dimensional inputs, with a k-d tree on each operand."""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import DistanceProblem
from xpcluster.kernels.cpu.kdtree import NODE_STACK, build_tree, expand_node, get_leaf_batches
from xpcluster.kernels.cpu.tree_metrics import (
    compute_box_distances,
    compute_point_distances,
    prepare_metric,
)
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import UNBOUND, In, Kernel, Out, Scratch

_LEAF_SIZE = 16
#: Trees are faster than brute force if len(x) >= _MIN_ROWS and
#: len(y) >= _MIN_ROWS * _MIN_ROWS_FACTOR_PER_FEATURE**n_features.
_MIN_ROWS, _MIN_ROWS_FACTOR_PER_FEATURE = 2000, 1.5
#: For sizing tasks, the work per query leaf is ``_WORK_PER_LEAF * 2**n_features``.
_WORK_PER_LEAF = 2**15

#: Set by `Kernel.bind_formulas` to the metric's formulas: see `formulas.metrics`.
term = accumulate = finalize = UNBOUND


def find_nearest_in_tree(problem: DistanceProblem) -> tuple[Array, Array] | None:
    """Return the nearest row of `problem.y` and its distance for each of the n rows of `problem.x`.

    Both results have the shape (n,). Return None if trees are slower or do not support the metric.
    """
    (n_queries, n_features), n_y_rows = problem.x.data.shape, len(problem.y.data)
    if (
        n_queries < _MIN_ROWS
        or n_y_rows < _MIN_ROWS * _MIN_ROWS_FACTOR_PER_FEATURE ** min(n_features, 99)
        or not problem.supports_kdtree
    ):
        return None
    (query_tree, query_order), (y_tree, y_order) = (
        build_tree(operand.data.astype(np.float64, copy=False), _LEAF_SIZE)
        for operand in (problem.x, problem.y)
    )
    params, formulas = prepare_metric(problem)
    outputs = np.empty(n_queries, np.int64), np.empty(n_queries)
    scratch = NODE_STACK, Scratch(2 * simd.SHORT_WIDTH, np.float64)
    kernel = partial(
        _find_nearest.bind_formulas(**formulas),
        query_tree,
        query_order,
        y_tree,
        y_order,
        params,
        *scratch,
        *outputs,
    )
    threads.run_ranges(
        kernel, threads.split_rows(1 << query_tree.depth, _WORK_PER_LEAF << n_features, 1)
    )
    return outputs


@Kernel
def _find_nearest(
    query_tree: Any,
    query_order: In,
    y_tree: Any,
    y_order: In,
    params: Any,
    stack: Out,
    lane_buffer: Out,
    nearest_indices: Out,
    min_distances: Out,
    start: int,
    stop: int,
) -> None:
    """Search `y_tree` for each batch of the leaves ``start:stop`` of `query_tree`."""
    columns, zeros = query_tree.columns, simd.make_short_zero_vector(query_tree.columns)
    for leaf in range((1 << query_tree.depth) + start, (1 << query_tree.depth) + stop):
        batch_starts, leaf_stop = get_leaf_batches(query_tree, leaf)
        for batch_start in batch_starts:
            is_valid = simd.get_lane_indices(zeros) < leaf_stop - batch_start
            best_indices, best_distances = (
                simd.full(zeros, np.inf),
                simd.where(is_valid, simd.full(zeros, np.inf), -1),
            )
            stack[0], stack_size = 1, 1
            while stack_size:
                stack_size -= 1
                node = stack[np.uint64(stack_size)]
                lower_bounds = compute_box_distances(
                    columns, batch_start, y_tree, node, params, term, accumulate, finalize
                )
                if not simd.mask_to_bits(lower_bounds <= best_distances):
                    continue
                point_start, point_stop, stack_size = expand_node(y_tree, node, stack, stack_size)
                if point_start == point_stop:  # An internal node: visit the nearer child first.
                    left_bounds = compute_box_distances(
                        columns, batch_start, y_tree, 2 * node, params, term, accumulate, finalize
                    )
                    right_bounds = compute_box_distances(
                        columns,
                        batch_start,
                        y_tree,
                        2 * node + 1,
                        params,
                        term,
                        accumulate,
                        finalize,
                    )
                    if simd.reduce_sum(simd.where(is_valid, left_bounds - right_bounds, 0)) < 0:
                        stack[stack_size - 2], stack[stack_size - 1] = 2 * node + 1, 2 * node
                for point in range(point_start, point_stop):
                    distances = compute_point_distances(
                        columns, batch_start, y_tree, point, params, term, accumulate, finalize
                    )
                    y_row = y_order[np.uint64(point)]
                    best_indices = simd.where(
                        distances == best_distances, simd.minimum(best_indices, y_row), best_indices
                    )
                    best_indices = simd.where(distances < best_distances, y_row, best_indices)
                    best_distances = simd.minimum(distances, best_distances)
            simd.store_unchecked(lane_buffer, 0, best_indices)
            simd.store_unchecked(lane_buffer, simd.get_width(zeros), best_distances)
            for lane in range(min(simd.get_width(zeros), leaf_stop - batch_start)):
                row = query_order[batch_start + lane]
                nearest_indices[row], min_distances[row] = (
                    lane_buffer[lane],
                    lane_buffer[simd.get_width(zeros) + lane],
                )
