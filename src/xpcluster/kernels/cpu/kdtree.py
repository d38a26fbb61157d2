"""A balanced k-d tree.

Node 1 is the root, and node i has the children 2i and 2i + 1. The nodes of a level divide the
points evenly, so their point ranges are computed, not stored. A batch is a range of consecutive
points of one leaf, with one point in each lane of a SIMD vector.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import In, Kernel, Out, Scratch, compile_inline

#: A node is split on the feature with the largest range in a sample of this many of its points.
_SPLIT_SAMPLE_SIZE = 16
#: The estimated work per point of a split, from which `threads.split_rows` sizes the tasks.
_SPLIT_WORK_PER_POINT = 2**8
#: The stack of nodes that a traversal has yet to visit.
NODE_STACK = Scratch(128, np.int64)


class KDTree(NamedTuple):
    #: (d, n_points + SHORT_WIDTH): the points in tree order, zero-padded for unchecked loads.
    columns: Array
    n_points: int
    #: The level of the leaves, where the root has level 0. The first leaf is node ``2**depth``.
    depth: int
    #: (n_nodes, d, 2): each node's bounding box, as the minimum and maximum of each feature.
    boxes: Array


def build_tree(points: Array, leaf_size: int) -> tuple[KDTree, Array]:
    """Return the tree of `points`, (n, d), and the (n,) indices that sort them into tree order."""
    n, n_features = points.shape
    depth = (-(-n // leaf_size) - 1).bit_length()
    order, split_values = np.arange(n), np.empty(n)
    for level in range(depth):
        ranges = threads.split_rows(2**level, _SPLIT_WORK_PER_POINT * (n >> level), 1)
        threads.run_ranges(partial(_split_nodes, points, order, split_values, level), ranges)
    columns = np.zeros((n_features, n + simd.SHORT_WIDTH))
    tree = KDTree(columns, n, depth, np.empty((2 ** (depth + 1), n_features, 2)))
    _fill_columns_and_boxes(points, order, tree)
    return tree, order


@compile_inline
def get_leaf_range(tree: Any, leaf: int) -> Any:
    """Return the (start, stop) point indices of the leaf node `leaf`."""
    return _get_node_range(leaf - (1 << tree.depth), tree.depth, tree.n_points)


@compile_inline
def get_leaf_batches(tree: Any, leaf: int) -> Any:
    """Return a `range` over the first point of each batch in `leaf`, and the leaf's stop index."""
    start, stop = get_leaf_range(tree, leaf)
    return range(start, stop, simd.get_width(simd.make_short_zero_vector(tree.columns))), stop


@compile_inline
def expand_node(tree: Any, node: int, stack: Out, stack_size: int) -> Any:
    """Return the start and stop of the points to scan at `node`, and the new `stack_size`.

    For an internal node, push its children onto `stack` and return an empty range.
    """
    if node >> tree.depth:
        start, stop = get_leaf_range(tree, node)
        return start, stop, stack_size
    stack[np.uint64(stack_size)], stack[np.uint64(stack_size + 1)] = 2 * node, 2 * node + 1
    return 0, 0, stack_size + 2


@compile_inline
def _get_node_range(index_in_level: int, level: int, n_points: int) -> Any:
    return (index_in_level * n_points) >> level, ((index_in_level + 1) * n_points) >> level


@compile_inline
def _partition_values(
    order: Out, split_values: Out, start: int, stop: int, pivot: float, includes_pivot: bool
) -> int:
    """Partition ``start:stop`` of `split_values` and `order`, and return the boundary index.

    Values below `pivot` precede the boundary, as do values equal to `pivot` if `includes_pivot`.
    The loop is branchless.
    """
    boundary = np.uint64(start)
    for i in range(np.uint64(start), np.uint64(stop)):
        value = split_values[i]
        split_values[i], split_values[boundary] = split_values[boundary], value
        order[i], order[boundary] = order[boundary], order[i]
        boundary += np.uint64((value < pivot) | (includes_pivot & (value == pivot)))
    return int(np.int64(boundary))


@Kernel
def _split_nodes(
    points: In, order: Out, split_values: Out, level: int, start: int, stop: int
) -> None:
    """Partition `order` about the median within each of the nodes `start` to `stop` of `level`."""
    for index_in_level in range(start, stop):
        left, right = _get_node_range(index_in_level, level, order.size)
        median_index = _get_node_range(2 * index_in_level, level + 1, order.size)[1]
        split_feature, max_range = 0, 0.0
        for feature in range(points.shape[1]):
            low, high = np.inf, -np.inf
            for sample_index in range(_SPLIT_SAMPLE_SIZE):
                value = points[
                    order[left + sample_index * (right - left - 1) // (_SPLIT_SAMPLE_SIZE - 1)],
                    feature,
                ]
                low, high = min(low, value), max(high, value)
            if high - low > max_range:
                split_feature, max_range = feature, high - low
        for i in range(np.uint64(left), np.uint64(right)):
            split_values[i] = points[np.uint64(order[i]), np.uint64(split_feature)]
        # Quickselect with a median-of-three pivot, sampled by a linear congruential generator.
        random_state = index_in_level
        while left < median_index < right:
            random_state = (random_state * 1103515245 + 12345) % 2**31
            a, b, c = (
                split_values[left + random_state % (right - left)],
                split_values[median_index],
                split_values[right - 1 - random_state % (right - left)],
            )
            pivot = max(min(a, b), min(max(a, b), c))
            boundary = _partition_values(order, split_values, left, right, pivot, False)
            if boundary == left:
                boundary = _partition_values(order, split_values, left, right, pivot, True)
                left = min(boundary, median_index)
            elif boundary <= median_index:
                left = boundary
            else:
                right = boundary


@Kernel
def _fill_columns_and_boxes(points: In, order: In, tree: Any) -> None:
    n_leaves, boxes = 1 << tree.depth, tree.boxes
    for node in range(2 * n_leaves - 1, 0, -1):
        for feature in range(points.shape[1]):
            low, high = np.inf, -np.inf
            if node < n_leaves:
                low = min(boxes[2 * node, feature, 0], boxes[2 * node + 1, feature, 0])
                high = max(boxes[2 * node, feature, 1], boxes[2 * node + 1, feature, 1])
            else:
                for point in range(*get_leaf_range(tree, node)):
                    tree.columns[feature, point] = value = points[order[point], feature]
                    low, high = min(low, value), max(high, value)
            boxes[node, feature, 0], boxes[node, feature, 1] = low, high
