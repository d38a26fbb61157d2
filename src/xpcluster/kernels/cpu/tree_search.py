"""Find each point's nearest neighbor in another component with a k-d tree, for few features.

`kernels.merging.NeighborSearch` defines components, costs and cost divisors.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.metrics import MetricFormula, squared_difference
from xpcluster.kernels.cpu.centers import PanelSearch, update_nearest
from xpcluster.kernels.cpu.kdtree import build_tree, get_leaf_range
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import (
    In,
    Kernel,
    Out,
    Scratch,
    compile_for_simd,
    compile_inline,
)
from xpcluster.kernels.merging import NeighborSearch

_LEAF_SIZE = 32
#: The estimated work per query, from which `threads.split_rows` sizes the tasks.
_WORK_PER_QUERY = 2**13
#: The number of entries in a kernel call's direct-mapped cache of (component, minimum cost).
_BOUND_CACHE_SIZE = 1024
#: Marks a node whose points are in several components, or an empty cache entry.
_NO_COMPONENT = -1
#: Exceeds the depth of any tree.
_STACK_SIZE = 64
#: The tree is faster than brute force above ``_MIN_TREE_POINTS * 2**n_features`` points.
_MIN_TREE_POINTS = 150

_squared_difference = compile_for_simd(squared_difference)


def create_point_search(points: Array, metric: MetricFormula) -> NeighborSearch:
    """Return a tree search or a brute-force search among `points`, (n, d), whichever is faster."""
    n_points, n_features = points.shape
    # Each additional feature roughly doubles the number of nodes that a query visits.
    min_points = _MIN_TREE_POINTS * 2 ** min(n_features, 40)
    use_tree = metric.term is squared_difference and n_points > min_points
    return TreeSearch(points) if use_tree else PanelSearch(points, metric)


class _AnnotatedTree(NamedTuple):
    # The first four fields are those of `kdtree.KDTree`.
    columns: Array
    n_points: int
    depth: int
    boxes: Array
    #: (n_nodes,): the component of all of a node's points, or `_NO_COMPONENT` if they differ.
    node_components: Array
    #: (n_nodes,): the maximum cost divisor of a node's points.
    max_divisors: Array


class TreeSearch:
    """A `NeighborSearch` among `points`, (n, d), by squared Euclidean distance."""

    order: Array | None

    def __init__(self, points: Array) -> None:
        tree, self.order = build_tree(points, _LEAF_SIZE)
        n_nodes = len(tree.boxes)
        self._tree = _AnnotatedTree(*tree, np.empty(n_nodes, np.int32), np.empty(n_nodes))

    def find_nearest(
        self, rows: Array, component_ids: Array, cost_divisors: Array, upper_bounds: Array
    ) -> tuple[Array, Array]:
        _annotate_nodes(self._tree, component_ids, cost_divisors)
        outputs = np.empty(len(rows), np.int64), np.empty(len(rows))
        scratch = (
            Scratch(_STACK_SIZE, np.int64),
            Scratch(_STACK_SIZE, np.float64),
            Scratch(2 * _BOUND_CACHE_SIZE, np.float64),
        )
        kernel = partial(
            _search_tree,
            self._tree,
            rows,
            component_ids,
            cost_divisors,
            upper_bounds,
            *scratch,
            *outputs,
        )
        threads.run_ranges(kernel, threads.split_rows(len(rows), _WORK_PER_QUERY, 1))
        return outputs


@Kernel
def _annotate_nodes(tree: Any, component_ids: In, cost_divisors: In) -> None:
    """Fill `node_components` and `max_divisors` bottom-up. A leaf's children are its points."""
    n_leaves = 1 << tree.depth
    for node in range(2 * n_leaves - 1, 0, -1):
        start, stop, child_components, child_divisors = (
            2 * node,
            2 * node + 2,
            tree.node_components,
            tree.max_divisors,
        )
        if node >= n_leaves:
            start, stop = get_leaf_range(tree, node)
            child_components, child_divisors = component_ids, cost_divisors
        component, max_divisor, is_mixed = child_components[start], 0.0, False
        for child in range(np.uint64(start), np.uint64(stop)):
            is_mixed |= child_components[child] != component
            max_divisor = max(max_divisor, child_divisors[child])
        tree.node_components[node], tree.max_divisors[node] = (
            _NO_COMPONENT if is_mixed else component,
            max_divisor,
        )


@compile_inline
def _compute_lower_bound(
    tree: Any, node: int, query_point: Any, component: int, cost_divisor: float
) -> float:
    """Return a lower bound on the query's cost to the points of `node` outside `component`."""
    unsigned_node, squared_distance = np.uint64(node), 0.0
    if tree.node_components[unsigned_node] == component:
        return np.inf
    for feature in range(np.uint64(tree.columns.shape[0])):
        value = tree.columns[feature, query_point]
        distance_to_box = max(
            tree.boxes[unsigned_node, feature, 0] - value,
            value - tree.boxes[unsigned_node, feature, 1],
            0.0,
        )
        squared_distance += distance_to_box * distance_to_box
    return float(squared_distance / (cost_divisor + tree.max_divisors[unsigned_node]))


@compile_inline
def _scan_leaf(
    tree: Any,
    leaf: int,
    query_point: Any,
    component_ids: In,
    cost_divisors: In,
    neighbor: int,
    min_cost: float,
) -> Any:
    """Return `neighbor` and `min_cost` for `query_point`, updated with the points of `leaf`."""
    columns, zeros = tree.columns, simd.make_short_zero_vector(tree.columns)
    start, stop = get_leaf_range(tree, leaf)
    for batch_start in range(start, stop, simd.get_width(zeros)):
        squared_distances = zeros
        for feature in range(columns.shape[0]):
            values = simd.load_unchecked(columns, feature * columns.shape[1] + batch_start, zeros)
            squared_distances += _squared_difference(
                columns[np.uint64(feature), query_point], values
            )
        neighbor, min_cost = update_nearest(
            squared_distances,
            batch_start,
            stop,
            component_ids[query_point],
            cost_divisors[query_point],
            component_ids,
            cost_divisors,
            neighbor,
            min_cost,
        )
    return neighbor, min_cost


@Kernel
def _search_tree(
    tree: Any,
    point_indices: In,
    component_ids: In,
    cost_divisors: In,
    upper_bounds: In,
    stack: Out,
    stack_lower_bounds: Out,
    upper_bound_cache: Out,
    nearest_neighbors: Out,
    costs: Out,
    start: int,
    stop: int,
) -> None:
    """Ascend from each query's leaf, and search each sibling subtree that may lower the cost."""
    n_leaves = 1 << tree.depth
    upper_bound_cache[:] = _NO_COMPONENT
    for query_index in range(np.uint64(start), np.uint64(stop)):
        query_point = np.uint64(point_indices[query_index])
        component, cost_divisor = component_ids[query_point], cost_divisors[query_point]
        cache_index = np.uint64(2 * (component % _BOUND_CACHE_SIZE))
        upper_bound = (
            upper_bound_cache[cache_index + np.uint64(1)]
            if upper_bound_cache[cache_index] == component
            else upper_bounds[np.uint64(component)]
        )
        neighbor, min_cost, min_pruned_bound = point_indices[query_index], np.inf, np.inf
        # `ancestor` starts at the leaf that contains the query point.
        ancestor = (
            n_leaves + (((point_indices[query_index] + 1) << tree.depth) - 1) // tree.n_points
        )
        stack[0], stack_lower_bounds[0], stack_size = (
            ancestor,
            0.0 if tree.node_components[ancestor] != component else np.inf,
            1,
        )
        while stack_size or ancestor > 1:
            if stack_size:
                stack_size -= 1
                node, lower_bound = (
                    stack[np.uint64(stack_size)],
                    stack_lower_bounds[np.uint64(stack_size)],
                )
            else:
                node, ancestor = ancestor ^ 1, ancestor >> 1
                lower_bound = _compute_lower_bound(tree, node, query_point, component, cost_divisor)
            if lower_bound >= min(min_cost, upper_bound):
                min_pruned_bound = min(min_pruned_bound, lower_bound)
            elif node >= n_leaves:
                neighbor, min_cost = _scan_leaf(
                    tree, node, query_point, component_ids, cost_divisors, neighbor, min_cost
                )
            else:  # Push the farther child first, so that the nearer one is visited first.
                left_bound = _compute_lower_bound(
                    tree, 2 * node, query_point, component, cost_divisor
                )
                right_bound = _compute_lower_bound(
                    tree, 2 * node + 1, query_point, component, cost_divisor
                )
                far_stack_index, near_stack_index = np.uint64(stack_size), np.uint64(stack_size + 1)
                stack[far_stack_index], stack_lower_bounds[far_stack_index] = (
                    2 * node + (right_bound >= left_bound),
                    max(left_bound, right_bound),
                )
                stack[near_stack_index], stack_lower_bounds[near_stack_index] = (
                    2 * node + (right_bound < left_bound),
                    min(left_bound, right_bound),
                )
                stack_size += 2
        # If a pruned node may hold a cheaper neighbor, report the query itself and a lower bound.
        nearest_neighbors[query_index], costs[query_index] = (
            (neighbor, min_cost)
            if min_cost <= min_pruned_bound
            else (point_indices[query_index], min_pruned_bound)
        )
        if min_cost < upper_bound:
            upper_bound_cache[cache_index], upper_bound_cache[cache_index + np.uint64(1)] = (
                component,
                min_cost,
            )
