"""Build, cut and traverse the merge trees of hierarchical clustering, without recursion."""

from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.host.union_find import find_root, union_roots
from xpcluster.kernels.jit.compiler import In, Kernel, Out, Scratch

#: The entries of `partners` for a cluster in no pair, and for the second cluster of a pair.
_UNPAIRED, _SECOND_OF_PAIR = -1, -2


def find_mutual_pairs(
    nearest_neighbors: Array, neighbor_costs: Array
) -> tuple[Array, Array, Array]:
    """Find disjoint pairs of mutual nearest neighbors.

    A cluster and its nearest neighbor also count as mutual if their `neighbor_costs` are equal.
    Both arguments have the shape (n,), with one entry per cluster. Return the unpaired clusters,
    (n - 2 * n_pairs,), and the first and the second cluster of each pair, both (n_pairs,).
    """
    partners = np.full(len(nearest_neighbors), _UNPAIRED)
    _match_mutual_neighbors(nearest_neighbors, neighbor_costs, partners)
    (first_clusters,) = np.nonzero(partners >= 0)
    return np.flatnonzero(partners == _UNPAIRED), first_clusters, partners[first_clusters]


class BoruvkaForest:
    """The state of Borůvka's minimum spanning tree algorithm on n rows.

    `component_ids`, (n,), holds each row's connected component. The caller sets `nearest_neighbors`
    and `neighbor_costs`, both (n,), to each row's nearest row in another component and the cost of
    that edge. `edges`, (n - 1, 2), and `edge_costs`, (n - 1,), receive the edges of the tree.
    """

    def __init__(self, n_rows: int) -> None:
        self.component_ids, self.n_components = np.arange(n_rows, dtype=np.int32), n_rows
        self.nearest_neighbors, self.neighbor_costs = np.arange(n_rows), np.zeros(n_rows)
        self.edges, self.edge_costs = np.empty((n_rows - 1, 2), np.int64), np.empty(n_rows - 1)

    def list_pending_rows(self) -> tuple[Array, Array]:
        """Return the pending rows' indices, and (n_components,) upper bounds for their search.

        A component's upper bound is the cost of its cheapest known outgoing edge. A row is pending
        if it may have a cheaper outgoing edge.
        """
        _, upper_bounds = self._find_cheapest_edges()
        row_indices = np.empty(len(self.component_ids), np.int64)
        n_pending = _list_pending_rows(
            self.component_ids, self.neighbor_costs, upper_bounds, row_indices
        )
        return row_indices[:n_pending], upper_bounds

    def merge_components(self) -> None:
        """Merge each component with another along its cheapest outgoing edge."""
        n_edges = len(self.component_ids) - self.n_components
        parents = np.full(self.n_components, -1, np.int32)
        new_edges = self.edges[n_edges:], self.edge_costs[n_edges:]
        self.n_components = _merge_components(
            self.component_ids,
            self.nearest_neighbors,
            *self._find_cheapest_edges(),
            parents,
            Scratch(self.n_components, np.int32),
            *new_edges,
        )

    def _find_cheapest_edges(self) -> tuple[Array, Array]:
        """Return the source row and the cost of each component's cheapest known outgoing edge."""
        source_rows, min_costs = (
            np.zeros(self.n_components, np.int64),
            np.full(self.n_components, np.inf),
        )
        _find_min_outgoing_edges(
            self.component_ids, self.nearest_neighbors, self.neighbor_costs, source_rows, min_costs
        )
        return source_rows, min_costs


def build_linkage_matrix(pairs: Array, heights: Array) -> Array:
    """Return SciPy's (n - 1, 4) linkage matrix for merges at `heights`, (n - 1,).

    `pairs`, (n - 1, 2), identifies each merged cluster by any one of its rows.
    """
    matrix, n = np.empty((len(pairs), 4)), len(pairs) + 1
    matrix[:, 2] = heights
    _fill_linkage_matrix(pairs, np.full(n, -1, np.int32), np.arange(n, dtype=np.int32), matrix)
    return matrix


def cut_tree(matrix: Array, n_merges: int, height: float) -> Array:
    """Return the (n,) labels after the first `n_merges` merges of an (n - 1, 4) linkage matrix.

    A merge is skipped if it, or any merge in its subtree, is above `height`. Clusters are numbered
    in the order of their first rows.
    """
    n = len(matrix) + 1
    labels = np.empty(n, np.int64)
    _cut_tree(matrix[:n_merges], height, np.arange(n + n_merges), np.full(n + n_merges, -1), labels)
    return labels


def compute_leaf_offsets(matrix: Array) -> Array:
    """Return the position of each node's first leaf in the dendrogram's leaf order.

    `matrix` is an (n - 1, 4) linkage matrix. The result, (2 * n - 1,), is indexed by node: the
    n leaves, and then the n - 1 merges.
    """
    offsets = np.zeros(2 * len(matrix) + 1, np.int64)
    _fill_leaf_offsets(matrix, offsets)
    return offsets


@Kernel
def _match_mutual_neighbors(nearest_neighbors: In, neighbor_costs: In, partners: Out) -> None:
    for a in range(nearest_neighbors.size):
        b = nearest_neighbors[a]
        if partners[a] == partners[b] == _UNPAIRED and (
            nearest_neighbors[b] == a or neighbor_costs[a] == neighbor_costs[b]
        ):
            partners[a], partners[b] = b, _SECOND_OF_PAIR


@Kernel
def _find_min_outgoing_edges(
    component_ids: In, nearest_neighbors: In, neighbor_costs: In, source_rows: Out, min_costs: Out
) -> None:
    for row in range(np.uint64(component_ids.size)):
        component = np.uint64(component_ids[row])
        if (neighbor_costs[row] < min_costs[component]) & (
            component_ids[np.uint64(nearest_neighbors[row])] != component_ids[row]
        ):
            source_rows[component], min_costs[component] = row, neighbor_costs[row]


@Kernel
def _list_pending_rows(
    component_ids: In, neighbor_costs: In, upper_bounds: In, row_indices: Out
) -> Any:
    n_pending = 0
    for row in range(np.uint64(component_ids.size)):
        row_indices[np.uint64(n_pending)] = row
        n_pending += neighbor_costs[row] < upper_bounds[np.uint64(component_ids[row])]
    return n_pending


@Kernel
def _merge_components(
    component_ids: Out,
    nearest_neighbors: In,
    source_rows: In,
    min_costs: In,
    parents: Out,
    new_component_ids: Out,
    edges: Out,
    edge_costs: Out,
) -> int:
    """Add each component's cheapest edge unless it closes a cycle. Return the component count."""
    n_edges = n_components = 0
    for component in range(parents.size):
        row = source_rows[component]
        source_root, target_root = (
            find_root(parents, component),
            find_root(parents, component_ids[nearest_neighbors[row]]),
        )
        if source_root != target_root:
            union_roots(parents, max(source_root, target_root), min(source_root, target_root))
            edges[n_edges, 0], edges[n_edges, 1] = row, nearest_neighbors[row]
            edge_costs[n_edges] = min_costs[component]
            n_edges += 1
    for component in range(parents.size):
        new_component_ids[component] = (
            n_components
            if parents[component] < 0
            else new_component_ids[find_root(parents, component)]
        )
        n_components += parents[component] < 0
    for i in range(np.uint64(component_ids.size)):
        component_ids[i] = new_component_ids[np.uint64(component_ids[i])]
    return n_components


@Kernel
def _fill_linkage_matrix(pairs: In, parents: Out, root_to_node_id: Out, matrix: Out) -> None:
    for merge in range(pairs.shape[0]):
        root_a, root_b = find_root(parents, pairs[merge, 0]), find_root(parents, pairs[merge, 1])
        larger_root, smaller_root = (
            (root_a, root_b) if parents[root_a] < parents[root_b] else (root_b, root_a)
        )
        matrix[merge, 0], matrix[merge, 1] = (
            min(root_to_node_id[root_a], root_to_node_id[root_b]),
            max(root_to_node_id[root_a], root_to_node_id[root_b]),
        )
        union_roots(parents, smaller_root, larger_root)
        matrix[merge, 3], root_to_node_id[larger_root] = -parents[larger_root], parents.size + merge


@Kernel
def _cut_tree(matrix: In, height: float, roots: Out, root_labels: Out, labels: Out) -> None:
    """Fill `labels`. `roots` receives the root node of each node's cluster, or -1 above the cut."""
    n, n_clusters = labels.size, 0
    for merge in range(matrix.shape[0]):
        left_child, right_child = int(matrix[merge, 0]), int(matrix[merge, 1])
        if matrix[merge, 2] > height or roots[left_child] < 0 or roots[right_child] < 0:
            roots[n + merge] = -1
    for merge in range(matrix.shape[0] - 1, -1, -1):
        if roots[n + merge] >= 0:
            roots[int(matrix[merge, 0])] = roots[int(matrix[merge, 1])] = roots[n + merge]
    for row in range(n):
        if root_labels[roots[row]] < 0:
            root_labels[roots[row]], n_clusters = n_clusters, n_clusters + 1
        labels[row] = root_labels[roots[row]]


@Kernel
def _fill_leaf_offsets(matrix: In, offsets: Out) -> None:
    n = matrix.shape[0] + 1
    for merge in range(n - 2, -1, -1):
        left_child, right_child = int(matrix[merge, 0]), int(matrix[merge, 1])
        offsets[left_child] = offsets[n + merge]
        offsets[right_child] = offsets[left_child] + (
            1 if left_child < n else int(matrix[left_child - n, 3])
        )
