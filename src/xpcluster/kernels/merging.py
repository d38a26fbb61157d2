"""The interfaces of the primitives for hierarchical clustering.

Points and matrices stay on their device, in its widest float dtype. Arrays with one value per
cluster are on the host. `formulas.linkage` defines costs and sizes.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.linkage import LinkageMethod
from xpcluster.formulas.metrics import Formula


def compute_merged_sizes(
    sizes: Array, unmerged: Array, a: Array, b: Array, method: LinkageMethod
) -> Array:
    """Return the (len(unmerged) + len(a),) cluster sizes after `ActiveClusters.merge_pairs`."""
    return np.concatenate([sizes[unmerged], (sizes[a] + sizes[b]) * method.size_factor])


class NeighborSearch(Protocol):
    """A nearest-neighbor search among n points, which it may reorder.

    cost(i, j) = distance(i, j) / (cost_divisors[i] + cost_divisors[j]). A component is a set of
    points that are already in one cluster, and so are not candidates for each other.
    """

    #: (n,): the caller's index of each point, or None if the points are not reordered.
    order: Array | None

    def find_nearest(
        self, rows: Array, component_ids: Array, cost_divisors: Array, upper_bounds: Array
    ) -> tuple[Array, Array]:
        """Return the lowest-cost point in another component, and the cost, for each query point.

        `rows` holds the query points' indices. `component_ids` and `cost_divisors` are (n,), and
        `upper_bounds` is (n_components,). The caller needs only the minimum cost of each component
        c, and only if it is below ``upper_bounds[c]``. For a point that cannot attain that minimum,
        the search may return the point's own index, and a lower bound instead of the cost.
        """


#: (merge_algorithm, loop_state, neighbor_costs, merged_pairs, merge_costs, start, stop).
#: See `formulas.merge_algorithms`.
MergeLoop: TypeAlias = Callable[[Formula, Array, Array, Array, Array, int, int], Any]


class ActiveClusters(Protocol):
    """The clusters that remain during agglomeration, indexed from 0."""

    #: Up to this many clusters, merging one pair at a time is faster than merging in rounds,
    #: each of which calls `find_nearest` and then `merge_pairs` on all mutual nearest neighbors.
    max_sequential_clusters: int

    def find_nearest(self) -> tuple[Array, Array]:
        """Return each cluster's nearest other cluster and the cost, each (n_clusters,)."""

    def merge_pairs(self, unmerged: Array, a: Array, b: Array, costs: Array) -> None:
        """Merge each `a[i]` with `b[i]`, and reindex: `unmerged` first, then the new clusters."""

    def create_merge_loop(self) -> MergeLoop:
        """Return the loop for all remaining merges, which does not reindex the clusters."""
