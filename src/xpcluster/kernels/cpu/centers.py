"""Brute-force nearest neighbor search among points or cluster centers, packed as panels.

cost(i, j) = squared_distance(i, j) / (cost_divisors[i] + cost_divisors[j]); see
`formulas.linkage.cost_divisor`. A panel holds transposed points, one per SIMD lane, and a
microtile holds the distances from `MICROTILE_ROWS` rows to one panel; see `panels`.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpcluster.arrays.context import Array, ArrayContext
from xpcluster.formulas.linkage import WARD, LinkageMethod, cost_divisor, merged_center
from xpcluster.formulas.metrics import MetricFormula, make_accumulator, squared_difference
from xpcluster.kernels.cpu.pairs import pack_panels
from xpcluster.kernels.cpu.panels import MICROTILE_ROWS, compute_microtile
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import (
    UNBOUND,
    In,
    Kernel,
    Out,
    Scratch,
    compile_for_simd,
    compile_inline,
)
from xpcluster.kernels.merging import MergeLoop

#: The number of rows that are compared with one panel while the panel is in the cache.
_CHUNK_ROWS = 8 * MICROTILE_ROWS

#: Set by `Kernel.bind_formulas`, from `formulas.merge_algorithms`, `.linkage` and `.metrics`.
merge_algorithm = update_rule = term = accumulate = UNBOUND
_squared_difference = compile_for_simd(squared_difference)
_cost_divisor = compile_for_simd(cost_divisor)


class PanelSearch:
    """A `NeighborSearch` that compares each query with all of `points`, (n, d)."""

    #: This search does not permute the points.
    order = None

    def __init__(self, points: Array, metric: MetricFormula) -> None:
        self._points, self._panels = points, pack_panels(points)
        self._kernel = _search_panels.bind_formulas(
            term=metric.term,
            accumulate=make_accumulator(metric.uses_max, uses_power=False, is_weighted=False),
        )

    def find_nearest(
        self, rows: Array, component_ids: Array, cost_divisors: Array, upper_bounds: Array
    ) -> tuple[Array, Array]:
        nearest_neighbors, costs = rows.copy(), np.full(len(rows), np.inf)
        padded_row_indices = np.concatenate([rows, rows[-1:].repeat(MICROTILE_ROWS)]).astype(
            np.uint64
        )
        microtile = Scratch(MICROTILE_ROWS * self._panels.shape[2], np.float64)
        kernel = partial(
            self._kernel,
            self._points,
            self._panels,
            padded_row_indices,
            component_ids,
            cost_divisors,
            microtile,
        )
        threads.run_ranges(
            partial(kernel, nearest_neighbors, costs),
            threads.split_rows(len(rows), 2 * self._points.size, MICROTILE_ROWS),
        )
        return nearest_neighbors, costs


class _CenterMergeState(NamedTuple):
    """The active clusters, one per slot. After a merge, the last cluster fills the freed slot."""

    #: (n_panels, d, panel width): the centers.
    panels: Array
    # The next four fields have the shape (n,), and are indexed by slot.
    sizes: Array
    cost_divisors: Array
    #: The merge step that created the cluster, or 0 for an initial cluster.
    creation_steps: Array
    slot_to_cluster: Array
    #: (n,), indexed by cluster.
    cluster_to_slot: Array
    #: (1,): the number of slots in use. It is an array so that the kernel can update it.
    n_active: Array
    #: (1,): the step of the last merge.
    last_step: Array
    #: (d,): a contiguous copy of the query cluster's center.
    query_center: Array
    #: The size of a merged cluster is ``(size_a + size_b) * size_factor``.
    size_factor: float
    is_ward: bool


def create_center_merge_loop(
    context: ArrayContext, centers: Array, sizes: Array, method: LinkageMethod
) -> MergeLoop:
    """Return the compiled merge loop for `centers`, (n, d). It updates `sizes`, (n,), in place."""
    n, is_ward = len(centers), method is WARD
    state = _CenterMergeState(
        panels=pack_panels(centers),
        sizes=sizes,
        cost_divisors=cost_divisor(np)(sizes, is_ward),
        creation_steps=np.zeros(n),
        slot_to_cluster=np.arange(n),
        cluster_to_slot=np.arange(n),
        n_active=np.array([n]),
        last_step=np.zeros(1),
        query_center=np.empty(centers.shape[1]),
        size_factor=method.size_factor,
        is_ward=is_ward,
    )
    return lambda merge_algorithm, *args: _run_center_merges.bind_formulas(
        merge_algorithm=merge_algorithm, update_rule=merged_center
    )(state, *args)


@compile_inline
def update_nearest(
    squared_distances: Any,
    start: int,
    stop: int,
    query_component: Any,
    query_divisor: float,
    component_ids: In,
    cost_divisors: In,
    neighbor: int,
    min_cost: float,
) -> Any:
    """Return `neighbor` and `min_cost`, updated with one SIMD vector of candidate points.

    Lane i of `squared_distances` is from the query to point ``start + i``. A point is ignored if
    its index is at least `stop`, or if its `component_ids` entry is `query_component`.
    `component_ids` and `cost_divisors` have the shape (n,).
    """
    divisors = simd.load(cost_divisors, start, squared_distances) + query_divisor
    if simd.mask_to_bits(squared_distances < min_cost * divisors):
        lane_costs = simd.where(
            simd.load(component_ids, start, squared_distances) == query_component,
            np.inf,
            squared_distances / divisors,
        )
        lane_costs = simd.where(
            simd.get_lane_indices(squared_distances) < stop - start, lane_costs, np.inf
        )
        min_lane_cost = simd.reduce_min(lane_costs)
        if min_lane_cost < min_cost:
            return start + simd.find_lowest_bit(
                simd.mask_to_bits(lane_costs == min_lane_cost)
            ), min_lane_cost
    return neighbor, min_cost


@Kernel
def _search_panels(
    points: In,
    panels: In,
    query_indices: In,
    component_ids: In,
    cost_divisors: In,
    microtile: Out,
    nearest_neighbors: Out,
    costs: Out,
    start: int,
    stop: int,
) -> None:
    """Fill ``nearest_neighbors[i]`` and ``costs[i]`` for the point ``query_indices[i]``."""
    zeros, width = simd.make_short_zero_vector(panels), panels.shape[2]
    for chunk_start in range(start, stop, _CHUNK_ROWS):
        for panel_index in range(panels.shape[0]):
            for microtile_start in range(
                chunk_start, min(chunk_start + _CHUNK_ROWS, stop), MICROTILE_ROWS
            ):
                compute_microtile(
                    points,
                    query_indices[microtile_start:],
                    panels[panel_index],
                    term,
                    accumulate,
                    accumulate,
                    points[0],  # The weights and the power p, which `accumulate` does not read.
                    1,
                    microtile,
                )
                for i in range(microtile_start, min(microtile_start + MICROTILE_ROWS, stop)):
                    distances = simd.load_unchecked(microtile, (i - microtile_start) * width, zeros)
                    point, unsigned_i = query_indices[np.uint64(i)], np.uint64(i)
                    nearest_neighbors[unsigned_i], costs[unsigned_i] = update_nearest(
                        distances,
                        panel_index * width,
                        component_ids.size,
                        component_ids[point],
                        cost_divisors[point],
                        component_ids,
                        cost_divisors,
                        nearest_neighbors[unsigned_i],
                        costs[unsigned_i],
                    )


@compile_inline
def _get_center_index_tuple(state: Any, slot: int) -> Any:
    """Return the index tuple that selects the center of `slot` from `state.panels`."""
    width = simd.get_width(simd.make_short_zero_vector(state.panels))
    return slot // width, slice(None), slot % width


@compile_inline
def _find_nearest_cluster(state: Any, cluster: int) -> Any:
    """Return the nearest cluster created no later than `cluster`, and the cost between the two."""
    slot, n_active, query_center = (
        state.cluster_to_slot[cluster],
        state.n_active[0],
        state.query_center,
    )
    for feature, value in enumerate(state.panels[_get_center_index_tuple(state, slot)]):
        query_center[feature] = value
    creation_step = state.creation_steps[slot]
    has_newer_clusters = creation_step < state.last_step[0]
    zeros, neighbor_slot, min_cost = simd.make_short_zero_vector(query_center), np.int64(0), np.inf
    for first_slot in range(0, n_active, simd.get_width(zeros)):
        distances = zeros
        for feature in range(query_center.size):
            coordinates = simd.load_unchecked(
                state.panels,
                first_slot * query_center.size + feature * simd.get_width(zeros),
                zeros,
            )
            distances += _squared_difference(query_center[np.uint64(feature)], coordinates)
        if has_newer_clusters:
            distances = simd.where(
                simd.load(state.creation_steps, first_slot, zeros) > creation_step,
                np.inf,
                distances,
            )
        # Each cluster is a separate component, so that only `cluster` itself is excluded.
        neighbor_slot, min_cost = update_nearest(
            distances,
            first_slot,
            n_active,
            cluster,
            state.cost_divisors[slot],
            state.slot_to_cluster,
            state.cost_divisors,
            neighbor_slot,
            min_cost,
        )
    return state.slot_to_cluster[neighbor_slot], min_cost


@compile_inline
def _merge_clusters(state: Any, update_rule: Any, a: int, b: int, cost: float, step: int) -> None:
    """Merge cluster `b` into `a`, and move the last active cluster into the slot of `b`."""
    slot_a, slot_b = state.cluster_to_slot[a], state.cluster_to_slot[b]
    last_slot, sizes = state.n_active[0] - 1, state.sizes
    center_a = state.panels[_get_center_index_tuple(state, slot_a)]
    center_b = state.panels[_get_center_index_tuple(state, slot_b)]
    for feature in range(center_a.size):
        center_a[feature] = update_rule(
            center_a[feature], center_b[feature], sizes[slot_a], sizes[slot_b]
        )
    sizes[slot_a] = (sizes[slot_a] + sizes[slot_b]) * state.size_factor
    state.cost_divisors[slot_a] = _cost_divisor(sizes[slot_a], state.is_ward)
    state.creation_steps[slot_a] = state.last_step[0] = step
    state.creation_steps[slot_b] = state.creation_steps[last_slot]
    for feature, value in enumerate(state.panels[_get_center_index_tuple(state, last_slot)]):
        center_b[feature] = value
    sizes[slot_b], state.cost_divisors[slot_b] = sizes[last_slot], state.cost_divisors[last_slot]
    state.slot_to_cluster[slot_b] = state.slot_to_cluster[last_slot]
    state.cluster_to_slot[state.slot_to_cluster[last_slot]], state.n_active[0] = slot_b, last_slot


@Kernel
def _run_center_merges(
    state: Any,
    loop_state: Out,
    neighbor_costs: Out,
    merged_pairs: Out,
    merge_costs: Out,
    start: int,
    stop: int,
) -> None:
    merge_algorithm(
        state,
        _find_nearest_cluster,
        _merge_clusters,
        update_rule,
        loop_state,
        neighbor_costs,
        merged_pairs,
        merge_costs,
        start,
        stop,
    )
