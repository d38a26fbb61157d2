"""The coordinates of a dendrogram's lines and leaves."""

from typing import NamedTuple

import numpy as np

from xpcluster.algorithms.hierarchy import Tree
from xpcluster.arrays.context import Array, to_numpy
from xpcluster.kernels.host.trees import compute_leaf_offsets


class DendrogramLayout(NamedTuple):
    #: Shape (n_lines, 3, 2): the (position, height) vertices from each node to its parent.
    lines: Array
    #: Shape (n_lines,): the cluster label of each line, or -1 above the cut.
    line_labels: Array
    #: Shape (n_leaves,), in drawing order: the index of the first row in each leaf.
    leaf_row_indices: Array
    #: Shape (n_leaves,): the number of rows in each leaf, which exceeds 1 only in a truncated tree.
    leaf_sizes: Array
    #: The height at which to draw the cut, or None to draw no cut.
    cut_height: float | None


def compute_dendrogram_layout(
    tree: Tree, k: int | None, height: float | None, n_leaves: int
) -> DendrogramLayout:
    """Return the layout of the last ``n_leaves - 1`` merges, labeled by ``tree.cut(k, height)``."""
    linkage_matrix, n = tree.matrix, len(tree.matrix) + 1
    is_cut = k is not None or height is not None
    labels = to_numpy(tree.cut(k, height=height)) if is_cut else np.full(n, -1)
    leaf_order, node_offsets = to_numpy(tree.leaf_order), compute_leaf_offsets(linkage_matrix)
    node_sizes = np.concatenate([np.ones(n, int), linkage_matrix[:, 3].astype(int)])
    # Clusters are contiguous in leaf order, so a node is within one cluster if its first and last
    # rows have the same label.
    first_labels = labels[leaf_order[node_offsets]]
    last_labels = labels[leaf_order[node_offsets + node_sizes - 1]]
    node_labels = np.where(first_labels == last_labels, first_labels, -1)

    first_drawn_merge = n - n_leaves
    children = linkage_matrix[first_drawn_merge:, :2].astype(int)
    leaf_nodes = (
        children[children < n + first_drawn_merge] if n_leaves > 1 else np.array([2 * n - 2])
    )
    leaf_nodes = leaf_nodes[node_offsets[leaf_nodes].argsort()]
    positions, heights = np.zeros((2, 2 * n - 1))
    positions[leaf_nodes] = np.arange(n_leaves)
    heights[n + first_drawn_merge :] = linkage_matrix[first_drawn_merge:, 2]
    for node, (left, right) in enumerate(children.tolist(), n + first_drawn_merge):
        positions[node] = (positions[left] + positions[right]) / 2
    nodes, parents = children.ravel(), np.arange(n + first_drawn_merge, 2 * n - 1).repeat(2)
    vertex_nodes = (nodes, nodes), (nodes, parents), (parents, parents)
    lines = np.stack(
        [
            np.stack([positions[position_nodes], heights[height_nodes]], axis=1)
            for position_nodes, height_nodes in vertex_nodes
        ],
        axis=1,
    )
    if k is not None and 1 < k < n:
        max_below_cut = linkage_matrix[: n - k, 2].max()
        min_above_cut = linkage_matrix[n - k :, 2].min()
        # If the merge heights have an inversion, there may be no height that gives k clusters.
        height = (
            float(max_below_cut + min_above_cut) / 2 if max_below_cut <= min_above_cut else None
        )
    leaf_row_indices = leaf_order[node_offsets[leaf_nodes]]
    return DendrogramLayout(
        lines, node_labels[nodes], leaf_row_indices, node_sizes[leaf_nodes], height
    )
