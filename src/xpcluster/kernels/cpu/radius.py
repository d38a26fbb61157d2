"""Fixed-radius neighbor queries for DBSCAN, with a k-d tree.

A batch is a run of consecutive points of one leaf, one per SIMD lane. A batch traverses the tree as
a unit: upward from its leaf, and down into each node within the radius of any of its points.
A variable named ``*_bits`` has one bit per point of the batch. A kernel processes the leaves
``start:stop``. A set is a union-find set of connected core points.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.arrays.settings import get_thread_count
from xpcluster.kernels.contracts import DistanceProblem
from xpcluster.kernels.cpu.kdtree import (
    NODE_STACK,
    build_tree,
    expand_node,
    get_leaf_batches,
    get_leaf_range,
)
from xpcluster.kernels.cpu.tree_metrics import (
    compute_box_distances,
    compute_point_distances,
    prepare_metric,
)
from xpcluster.kernels.host.union_find import find_root, union_pairs, union_roots
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import UNBOUND, In, Kernel, Out, Scratch, compile_inline

#: `_MAX_UNION_FINDS` limits the threads of `connect_core_rows`, each of which has a union-find.
_LEAF_SIZE, _MAX_FEATURES, _MAX_UNION_FINDS = 16, 32, 8
#: For sizing tasks, the work per leaf is ``2**14 * 2**n_features``, capped at that of brute force.
_MIN_WORK_PER_LEAF, _WORK_FACTOR_PER_FEATURE = 2**14, 2
_RANGES_PER_PROGRESS_REPORT = 64
#: If all core points of a node are known to be in one set, the node's representative is a point of
#: that set. Otherwise the representative is `_UNKNOWN`, or `_NO_CORE` if there is no core point.
_UNKNOWN, _NO_CORE = -1, -2

#: Set by `Kernel.bind_formulas` to the metric's formulas: see `formulas.metrics`.
term = accumulate = finalize = UNBOUND


def create_neighborhoods(
    problem: DistanceProblem,
    coordinates: Array,
    radius: float,
    report_fraction: Callable[[float], object],
) -> "TreeNeighborhoods | None":
    """Return the neighborhoods of the n rows of `problem.x`, or None if a tree is unsuitable.

    `coordinates`, (n, d), only breaks ties: of equidistant core points, the lexicographically least
    is the nearest. `report_fraction` receives the completed fraction of each pass over the leaves.
    """
    if problem.x.data.shape[1] > _MAX_FEATURES or not problem.supports_kdtree:
        return None
    return TreeNeighborhoods(problem, coordinates, radius, report_fraction)


class TreeNeighborhoods:
    """The `Neighborhoods` protocol on a k-d tree. Arrays have the shape (n,), in tree order."""

    def __init__(
        self,
        problem: DistanceProblem,
        coordinates: Array,
        radius: float,
        report_fraction: Callable[[float], object],
    ) -> None:
        points = problem.x.data
        self._tree, self.order = build_tree(points, _LEAF_SIZE)
        self._radius, (self._params, self._formulas) = radius, prepare_metric(problem)
        self._coordinates, self._report_fraction = coordinates, report_fraction
        work_per_leaf = min(
            _MIN_WORK_PER_LEAF * _WORK_FACTOR_PER_FEATURE ** points.shape[1],
            4 * _LEAF_SIZE * points.size,
        )
        self._leaf_ranges = threads.split_rows(
            1 << self._tree.depth, max(work_per_leaf, _MIN_WORK_PER_LEAF), 1
        )

    def find_core_rows(self, weights: Array, weight_threshold: float) -> Array:
        weight_sums = np.empty(len(weights))
        self._run_pass(
            partial(
                self._bind_kernel(_sum_neighbor_weights), weights, weight_threshold, weight_sums
            )
        )
        return weight_sums >= weight_threshold

    def connect_core_rows(self, is_core: Array) -> Array:
        # Each thread has a private union-find. The merged sets do not depend on the scheduling.
        n_threads = min(get_thread_count(), _MAX_UNION_FINDS, len(self._leaf_ranges))
        free_union_finds = [
            (self._create_representatives(is_core), np.full(len(is_core), -1))
            for _ in range(n_threads)
        ]
        kernel, core_flags = self._bind_kernel(_connect_neighbors), is_core.view(np.uint8)

        def connect_range(start: int, stop: int) -> None:
            union_find = free_union_finds.pop()
            kernel(*union_find, core_flags, Scratch(simd.SHORT_WIDTH, np.float64), start, stop)
            free_union_finds.append(union_find)

        self._run_pass(connect_range, n_threads)
        parents, *other_parents = (parents for _, parents in free_union_finds)
        for thread_parents in other_parents:
            union_pairs(parents, np.arange(len(is_core)), thread_parents)
        return parents

    def find_nearest_core(self, is_core: Array) -> Array:
        nearest_core = np.empty(len(is_core), np.int64)
        kernel = partial(
            self._bind_kernel(_find_nearest_core),
            self._create_representatives(is_core),
            is_core.view(np.uint8),
            np.ascontiguousarray(self._coordinates, np.float64),
            self.order,
            Scratch(simd.SHORT_WIDTH, np.float64),
            nearest_core,
        )
        self._run_pass(kernel)
        return nearest_core

    def _bind_kernel(self, kernel: Kernel) -> Callable[..., None]:
        """Bind the metric's formulas, and the four leading arguments that all kernels take."""
        return partial(
            kernel.bind_formulas(**self._formulas),
            self._tree,
            self._params,
            self._radius,
            NODE_STACK,
        )

    def _create_representatives(self, is_core: Array) -> Array:
        representatives = np.empty(len(self._tree.boxes), np.int64)
        _initialize_representatives(self._tree, is_core.view(np.uint8), representatives)
        return representatives

    def _run_pass(self, task: Callable[[int, int], None], *max_threads: int) -> None:
        for start in range(0, len(self._leaf_ranges), _RANGES_PER_PROGRESS_REPORT):
            ranges = self._leaf_ranges[start : start + _RANGES_PER_PROGRESS_REPORT]
            threads.run_ranges(task, ranges, *max_threads)
            self._report_fraction((start + len(ranges)) / len(self._leaf_ranges))


@Kernel
def _initialize_representatives(tree: Any, is_core: In, representatives: Out) -> None:
    """Set each node's representative to `_UNKNOWN` if it has a core point, else `_NO_CORE`."""
    n_leaves = 1 << tree.depth
    for node in range(2 * n_leaves - 1, 0, -1):
        representatives[node] = _NO_CORE
        if node < n_leaves:
            representatives[node] = max(representatives[2 * node], representatives[2 * node + 1])
        else:
            for point in range(*get_leaf_range(tree, node)):
                representatives[node] = _UNKNOWN if is_core[point] else representatives[node]


@compile_inline
def _initialize_stack(tree: Any, leaf: int, stack: Out, only_left_siblings: bool) -> int:
    """Push the sibling of each node on the path to `leaf`, then `leaf`. Return the stack size."""
    stack_size = 0
    for height in range(tree.depth - 1, -1, -1):
        stack[np.uint64(stack_size)] = (leaf >> height) ^ 1
        stack_size += (leaf >> height) & 1 if only_left_siblings else 1
    stack[np.uint64(stack_size)] = leaf
    return stack_size + 1


@Kernel
def _sum_neighbor_weights(
    tree: Any,
    params: Any,
    radius: float,
    stack: Out,
    weights: In,
    weight_threshold: float,
    weight_sums: Out,
    start: int,
    stop: int,
) -> None:
    """Sum the weights within `radius`. A batch stops once all its sums reach `weight_threshold`."""
    zeros = simd.make_short_zero_vector(tree.columns)
    for leaf in range((1 << tree.depth) + start, (1 << tree.depth) + stop):
        batch_starts, leaf_stop = get_leaf_batches(tree, leaf)
        for batch_start in batch_starts:
            batch_weight_sums = simd.where(
                simd.get_lane_indices(zeros) < leaf_stop - batch_start, zeros, np.inf
            )
            stack_size = _initialize_stack(tree, leaf, stack, False)
            while stack_size and simd.mask_to_bits(batch_weight_sums < weight_threshold):
                stack_size -= 1
                node = stack[np.uint64(stack_size)]
                lower_bounds = compute_box_distances(
                    tree.columns, batch_start, tree, node, params, term, accumulate, finalize
                )
                within_radius_bits = simd.mask_to_bits(lower_bounds <= radius)
                if not within_radius_bits & simd.mask_to_bits(batch_weight_sums < weight_threshold):
                    continue
                point_start, point_stop, stack_size = expand_node(tree, node, stack, stack_size)
                for point in range(point_start, point_stop):
                    distances = compute_point_distances(
                        tree.columns, batch_start, tree, point, params, term, accumulate, finalize
                    )
                    batch_weight_sums = simd.where(
                        distances <= radius,
                        batch_weight_sums + weights[np.uint64(point)],
                        batch_weight_sums,
                    )
            simd.store(weight_sums[:leaf_stop], batch_start, batch_weight_sums)


@compile_inline
def _find_representative(
    tree: Any, node: int, representatives: Out, parents: Out, is_core: In
) -> int:
    """Return the representative of `node`, `_UNKNOWN` or `_NO_CORE`, and cache the result."""
    if representatives[node] != _UNKNOWN:
        return int(representatives[node])
    if node >> tree.depth:
        representative = _NO_CORE
        for point in range(*get_leaf_range(tree, node)):
            if is_core[np.uint64(point)]:
                if representative >= 0 and find_root(parents, point) != representative:
                    return _UNKNOWN
                representative = find_root(parents, point)
    else:
        left, right = representatives[2 * node], representatives[2 * node + 1]
        if left == _UNKNOWN or right == _UNKNOWN:
            return _UNKNOWN
        if min(left, right) >= 0 and find_root(parents, left) != find_root(parents, right):
            return _UNKNOWN
        representative = max(left, right)
    representatives[node] = representative
    return representative


@Kernel
def _connect_neighbors(
    tree: Any,
    params: Any,
    radius: float,
    stack: Out,
    representatives: Out,
    parents: Out,
    is_core: In,
    lane_buffer: Out,
    start: int,
    stop: int,
) -> None:
    """Merge the sets of core points that are within `radius` of each other.

    By symmetry, a batch visits only its leaf and the nodes to the left of that leaf. A point skips
    a node whose core points are already in the point's set.
    """
    zeros = simd.make_short_zero_vector(tree.columns)
    for leaf in range((1 << tree.depth) + start, (1 << tree.depth) + stop):
        batch_starts, leaf_stop = get_leaf_batches(tree, leaf)
        for batch_start in batch_starts:
            core_bits = 0
            for lane in range(min(simd.get_width(zeros), leaf_stop - batch_start)):
                core_bits |= np.int64(is_core[batch_start + lane]) << lane  # type: ignore[assignment]
                lane_buffer[lane] = find_root(parents, batch_start + lane)
            roots = simd.load_unchecked(lane_buffer, 0, zeros)
            stack_size = _initialize_stack(tree, leaf, stack, True) if core_bits else 0
            while stack_size:
                stack_size -= 1
                node = stack[np.uint64(stack_size)]
                lower_bounds = compute_box_distances(
                    tree.columns, batch_start, tree, node, params, term, accumulate, finalize
                )
                active_bits = simd.mask_to_bits(lower_bounds <= radius) & core_bits
                representative = (
                    _find_representative(tree, node, representatives, parents, is_core)
                    if active_bits
                    else _NO_CORE
                )
                if representative >= 0:
                    active_bits &= simd.mask_to_bits(roots != find_root(parents, representative))
                if representative == _NO_CORE or not active_bits:
                    continue
                point_start, point_stop, stack_size = expand_node(tree, node, stack, stack_size)
                for point in range(point_start, point_stop):
                    distances = compute_point_distances(
                        tree.columns, batch_start, tree, point, params, term, accumulate, finalize
                    )
                    neighbor_bits = (
                        simd.mask_to_bits(distances <= radius)
                        & active_bits * is_core[np.uint64(point)]
                    )
                    root = find_root(parents, point) if neighbor_bits else 0
                    neighbor_bits &= simd.mask_to_bits(roots != root)
                    while neighbor_bits:
                        lane_root = find_root(
                            parents, batch_start + simd.find_lowest_bit(neighbor_bits)
                        )
                        root, child_root = min(lane_root, root), max(lane_root, root)
                        union_roots(parents, child_root, root)
                        roots = simd.where(roots == child_root, root, roots)
                        neighbor_bits &= simd.mask_to_bits(roots != root)


@compile_inline
def _is_lexicographically_less(coordinates: In, row_a: int, row_b: int) -> bool:
    for feature in range(coordinates.shape[1]):
        if coordinates[row_a, feature] != coordinates[row_b, feature]:
            return bool(coordinates[row_a, feature] < coordinates[row_b, feature])
    return False


@Kernel
def _find_nearest_core(
    tree: Any,
    params: Any,
    radius: float,
    stack: Out,
    representatives: In,
    is_core: In,
    coordinates: In,
    order: In,
    lane_buffer: Out,
    nearest_core: Out,
    start: int,
    stop: int,
) -> None:
    """Fill `nearest_core` with each point's nearest core point within `radius`, or -1 for none.

    A core point is its own nearest core point.
    """
    zeros = simd.make_short_zero_vector(tree.columns)
    for leaf in range((1 << tree.depth) + start, (1 << tree.depth) + stop):
        batch_starts, leaf_stop = get_leaf_batches(tree, leaf)
        for batch_start in batch_starts:
            core_flags, lane_indices = (
                simd.load(is_core, batch_start, zeros),
                simd.get_lane_indices(zeros),
            )
            non_core_bits = simd.mask_to_bits(core_flags == 0) & simd.mask_to_bits(
                lane_indices < leaf_stop - batch_start
            )
            nearest_points = simd.where(core_flags == 0, -1, lane_indices + batch_start)
            min_distances = simd.where(core_flags == 0, simd.full(zeros, radius), -1)
            stack_size = _initialize_stack(tree, leaf, stack, False) if non_core_bits else 0
            while stack_size:
                stack_size -= 1
                node = stack[np.uint64(stack_size)]
                if representatives[node] == _NO_CORE:
                    continue
                lower_bounds = compute_box_distances(
                    tree.columns, batch_start, tree, node, params, term, accumulate, finalize
                )
                if not simd.mask_to_bits(lower_bounds <= radius) & non_core_bits:
                    continue
                point_start, point_stop, stack_size = expand_node(tree, node, stack, stack_size)
                for point in range(point_start, point_stop):
                    distances = compute_point_distances(
                        tree.columns, batch_start, tree, point, params, term, accumulate, finalize
                    )
                    # NaN fails every comparison below, which excludes a non-core point.
                    distances += 0.0 if is_core[np.uint64(point)] else np.nan
                    nearest_points = simd.where(distances < min_distances, point, nearest_points)
                    tie_bits = simd.mask_to_bits(distances == min_distances) & non_core_bits
                    min_distances = simd.minimum(distances, min_distances)
                    while tie_bits:
                        lane = simd.find_lowest_bit(tie_bits)
                        tie_bits &= tie_bits - 1
                        simd.store_unchecked(lane_buffer, 0, nearest_points)
                        nearest_point = np.int64(lane_buffer[lane])
                        if nearest_point < 0 or _is_lexicographically_less(
                            coordinates, order[point], order[nearest_point]
                        ):
                            nearest_points = simd.where(lane_indices == lane, point, nearest_points)
            simd.store(nearest_core[:leaf_stop], batch_start, nearest_points)
