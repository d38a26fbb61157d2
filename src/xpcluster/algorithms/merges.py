"""Algorithms that find the sequence of merges of a cluster hierarchy.

The cost of a merge is the linkage distance between its two clusters, possibly squared or scaled.
"""

from typing import NamedTuple

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.merge_algorithms import (
    CHAIN_ENDS,
    CHAIN_TIP,
    N_STATE_ROWS,
    NEAREST_NEIGHBORS,
    NO_CLUSTER,
    closest_pair_first,
    nearest_neighbor_chain,
)
from xpcluster.formulas.metrics import Formula
from xpcluster.kernels.host.trees import BoruvkaForest, find_mutual_pairs
from xpcluster.kernels.merging import ActiveClusters, NeighborSearch
from xpcluster.progress import Progress, ProgressCallback

#: Merging in rounds stops once a round has fewer than one merge per this many clusters. Otherwise
#: data with one mutual pair per round would take cubic time: for example, points on a line with
#: increasing spacing, or points that all have the same nearest neighbor.
_MAX_CLUSTERS_PER_MERGE = 50
#: The approximate number of cluster comparisons between two progress reports.
_COMPARISONS_PER_REPORT = 2**22


class Merges(NamedTuple):
    #: (n - 1, 2): the two clusters of each merge, each given as the index of any one of its rows.
    pairs: Array
    #: (n - 1,): the cost of each merge.
    costs: Array

    def sort_by_cost(self, *, stable: bool = True) -> "Merges":
        order = self.costs.argsort(stable=stable)
        return Merges(self.pairs.take(order, axis=0), self.costs[order])


def find_spanning_tree(
    search: NeighborSearch, n_rows: int, report_progress: ProgressCallback
) -> Merges:
    """Return the single-linkage merges: the minimum spanning tree, by Borůvka's algorithm."""
    # The search divides distance(i, j) by cost_divisors[i] + cost_divisors[j], which is 1 here.
    forest, cost_divisors = BoruvkaForest(n_rows), np.full(n_rows, 0.5)
    while forest.n_components > 1:  # Each round at least halves the number of components.
        row_indices, upper_bounds = forest.list_pending_rows()
        if len(row_indices):
            forest.nearest_neighbors[row_indices], forest.neighbor_costs[row_indices] = (
                search.find_nearest(row_indices, forest.component_ids, cost_divisors, upper_bounds)
            )
        forest.merge_components()
        report_progress(Progress("merging", n_rows - forest.n_components, n_rows - 1))
    pairs = forest.edges if search.order is None else search.order[forest.edges]
    # The order of equal-cost edges is arbitrary, so the sort need not be stable.
    return Merges(pairs, forest.edge_costs).sort_by_cost(stable=False)


def find_reducible_merges(
    clusters: ActiveClusters, n_rows: int, report_progress: ProgressCallback
) -> Merges:
    """Return the merges of a reducible linkage method, sorted by cost.

    Under a reducible method, mutual nearest neighbors always merge eventually, so each round merges
    all such pairs. The nearest-neighbor chain algorithm merges the clusters that remain.
    """
    # `representatives[c]` is the index of any one row of the active cluster c.
    merges, representatives = _allocate_merges(n_rows), np.arange(n_rows)
    while (n_clusters := len(representatives)) > clusters.max_sequential_clusters:
        nearest_neighbors, neighbor_costs = clusters.find_nearest()
        unpaired_clusters, first_clusters, second_clusters = find_mutual_pairs(
            nearest_neighbors, neighbor_costs
        )
        if len(first_clusters) * _MAX_CLUSTERS_PER_MERGE < n_clusters:
            break
        round_slice = slice(n_rows - n_clusters, n_rows - n_clusters + len(first_clusters))
        merges.pairs[round_slice, 0] = representatives[first_clusters]
        merges.pairs[round_slice, 1] = representatives[second_clusters]
        merges.costs[round_slice] = neighbor_costs[first_clusters]
        clusters.merge_pairs(
            unpaired_clusters, first_clusters, second_clusters, neighbor_costs[first_clusters]
        )
        representatives = representatives[np.concatenate([unpaired_clusters, first_clusters])]
        report_progress(Progress("merging", round_slice.stop, n_rows - 1))
    loop_state = np.full((N_STATE_ROWS, n_clusters), NO_CLUSTER)
    loop_state[CHAIN_ENDS, CHAIN_TIP] = 0  # The chain starts at cluster 0.
    remaining_merges = Merges(
        merges.pairs[n_rows - n_clusters :], merges.costs[n_rows - n_clusters :]
    )
    neighbor_costs = np.zeros(n_clusters)
    _run_merge_loop(
        clusters,
        nearest_neighbor_chain,
        loop_state,
        neighbor_costs,
        remaining_merges,
        n_rows,
        report_progress,
    )
    remaining_merges.pairs[:] = representatives[remaining_merges.pairs]
    return merges.sort_by_cost()


def find_greedy_merges(
    clusters: ActiveClusters, n_rows: int, report_progress: ProgressCallback
) -> Merges:
    """Return the merges in closest-pair-first order, for methods that are not reducible."""
    merges, loop_state = _allocate_merges(n_rows), np.zeros((N_STATE_ROWS, n_rows), np.int64)
    loop_state[NEAREST_NEIGHBORS], neighbor_costs = clusters.find_nearest()
    _run_merge_loop(
        clusters, closest_pair_first, loop_state, neighbor_costs, merges, n_rows, report_progress
    )
    return merges


def _allocate_merges(n_rows: int) -> Merges:
    return Merges(np.empty((n_rows - 1, 2), np.int64), np.empty(n_rows - 1))


def _run_merge_loop(
    clusters: ActiveClusters,
    merge_algorithm: Formula,
    loop_state: Array,
    neighbor_costs: Array,
    out: Merges,
    n_rows: int,
    report_progress: ProgressCallback,
) -> None:
    """Fill `out` one merge at a time. `formulas.merge_algorithms` describes the state arrays."""
    n_merges, merge_loop = len(out.costs), clusters.create_merge_loop()
    merges_per_report = max(_COMPARISONS_PER_REPORT // len(neighbor_costs), 1)
    for start in range(0, n_merges, merges_per_report):
        stop = min(start + merges_per_report, n_merges)
        merge_loop(merge_algorithm, loop_state, neighbor_costs, out.pairs, out.costs, start, stop)
        report_progress(Progress("merging", n_rows - 1 - n_merges + stop, n_rows - 1))
