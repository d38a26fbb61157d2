"""The two algorithms that merge clusters one pair at a time.

Like the other formulas, each loop is written once: Python runs it on a backend's arrays, and Numba
compiles it with the CPU kernels. It accesses the opaque `clusters` through two callbacks::

    find_nearest_cluster(clusters, i)
        Return (j, cost) for the nearest j != i with creation_step[j] <= creation_step[i].
    merge_clusters(clusters, update_rule, i, j, cost, step)
        Merge j into i with the linkage formula `update_rule`, and set creation_step[i] = step.

Every creation_step is initially 0. A call of a loop performs the merges ``start:stop``, and records
them in `merged_pairs` (n - 1, 2) and `merge_costs` (n - 1,). The state between calls is in the
integer array `loop_state` (N_STATE_ROWS, n) and in `neighbor_costs` (n,).
"""

import math
from typing import Any

N_STATE_ROWS = 3
#: The rows of `loop_state` in `nearest_neighbor_chain`.
PREDECESSORS, CHAIN_ENDS = 0, 1
#: The entries of ``loop_state[CHAIN_ENDS]``: the last and the first cluster of the chain.
CHAIN_TIP, CHAIN_START = 0, 1
#: The rows of `loop_state` in `closest_pair_first`.
NEAREST_NEIGHBORS, TOURNAMENT_WINNERS, LAST_MERGE_STEPS = 0, 1, 2
#: The entry of `loop_state` that refers to no cluster.
NO_CLUSTER = -1


def nearest_neighbor_chain(xp: Any) -> Any:
    """Return the loop that follows nearest neighbors until it reaches a mutual pair to merge.

    It requires a reducible method, emits the merges unsorted, and takes at most three searches per
    merge on any input. ``loop_state[PREDECESSORS, i]`` is the cluster before i in the chain, and
    ``neighbor_costs[i]`` is the cost between i and that predecessor.
    """

    def run_merges(
        clusters: Any,
        find_nearest_cluster: Any,
        merge_clusters: Any,
        update_rule: Any,
        loop_state: Any,
        neighbor_costs: Any,
        merged_pairs: Any,
        merge_costs: Any,
        start: int,
        stop: int,
    ) -> None:
        predecessors, chain_ends = loop_state[PREDECESSORS], loop_state[CHAIN_ENDS]
        tip = chain_ends[CHAIN_TIP]
        while start < stop:
            neighbor, cost = find_nearest_cluster(clusters, tip)
            previous = predecessors[tip]
            # Rounding can make costs slightly asymmetric, so `neighbor` may be in the chain.
            is_outside_chain = (
                predecessors[neighbor] == NO_CLUSTER and neighbor != chain_ends[CHAIN_START]
            )
            if previous == NO_CLUSTER or (cost < neighbor_costs[tip] and is_outside_chain):
                if previous == NO_CLUSTER:
                    chain_ends[CHAIN_START] = tip
                predecessors[neighbor], neighbor_costs[neighbor], tip = tip, cost, neighbor
                continue
            merge_clusters(clusters, update_rule, previous, tip, neighbor_costs[tip], 0)
            merged_pairs[start, 0], merged_pairs[start, 1] = previous, tip
            merge_costs[start] = neighbor_costs[tip]
            start += 1
            tip = previous if predecessors[previous] == NO_CLUSTER else predecessors[previous]
            predecessors[previous] = NO_CLUSTER
        chain_ends[CHAIN_TIP] = tip

    return run_merges


def closest_pair_first(xp: Any) -> Any:
    """Return the loop that always merges the closest pair. It supports every method.

    ``loop_state[NEAREST_NEIGHBORS]`` and `neighbor_costs` cache each cluster's last search result.
    A cluster searches only the clusters that are not newer than itself, so the cost of each pair is
    at least the cached cost of its newer cluster. ``min(neighbor_costs)`` is therefore a lower
    bound on all costs, and is exact if that cached neighbor has not merged since the search. No
    cluster caches a newer one, so repeated merges into one cluster cause no repeated searches.

    ``loop_state[TOURNAMENT_WINNERS]`` is a tournament tree for ``argmin(neighbor_costs)``, with its
    root at index 1 and cluster i as the leaf n + i. ``loop_state[LAST_MERGE_STEPS, i]`` is the
    number, from 1, of the last merge that involved cluster i, or 0 if there was none.
    """

    def run_merges(
        clusters: Any,
        find_nearest_cluster: Any,
        merge_clusters: Any,
        update_rule: Any,
        loop_state: Any,
        neighbor_costs: Any,
        merged_pairs: Any,
        merge_costs: Any,
        start: int,
        stop: int,
    ) -> None:
        n, nearest_neighbors = neighbor_costs.size, loop_state[NEAREST_NEIGHBORS]
        winners, last_merge_steps = loop_state[TOURNAMENT_WINNERS], loop_state[LAST_MERGE_STEPS]

        def update_winner(node: int) -> None:
            left, right = 2 * node, 2 * node + 1
            left_winner = left - n if left >= n else winners[left]
            right_winner = right - n if right >= n else winners[right]
            # On equal costs, prefer the newer cluster. The older one's cached neighbor is more
            # likely to have merged, which would force another search.
            left_wins = neighbor_costs[left_winner] < neighbor_costs[right_winner] or (
                neighbor_costs[left_winner] == neighbor_costs[right_winner]
                and last_merge_steps[left_winner] >= last_merge_steps[right_winner]
            )
            winners[node] = left_winner if left_wins else right_winner

        def set_neighbor_cost(cluster: int, cost: float) -> None:
            neighbor_costs[cluster], node = cost, (cluster + n) // 2
            while node:
                update_winner(node)
                node //= 2

        for node in range(n - 1 if not start else 0, 0, -1):  # The first call builds the tree.
            update_winner(node)
        while start < stop:
            min_cost_cluster = winners[1]
            neighbor = nearest_neighbors[min_cost_cluster]
            if last_merge_steps[neighbor] <= last_merge_steps[min_cost_cluster]:
                merge_clusters(
                    clusters,
                    update_rule,
                    min_cost_cluster,
                    neighbor,
                    neighbor_costs[min_cost_cluster],
                    start + 1,
                )
                merged_pairs[start, 0], merged_pairs[start, 1] = min_cost_cluster, neighbor
                merge_costs[start] = neighbor_costs[min_cost_cluster]
                start += 1
                last_merge_steps[min_cost_cluster] = last_merge_steps[neighbor] = start
                set_neighbor_cost(neighbor, math.inf)
            if start < n - 1:
                nearest_neighbors[min_cost_cluster], cost = find_nearest_cluster(
                    clusters, min_cost_cluster
                )
                set_neighbor_cost(min_cost_cluster, cost)

    return run_merges
