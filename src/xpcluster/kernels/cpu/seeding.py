"""Candidate potentials for k-means++ seeding.

A seed is a row that was selected as an initial center. A row's potential is its weight times its
distance to the nearest seed, which is squared for the Euclidean metric. A candidate's potential is
the sum of the row potentials after adding that candidate as a seed.

A bucket is a run of `bucket_size` consecutive rows. Potentials are summed per bucket, so that the
next draw can select a bucket first, and then a row within it.
"""

from functools import partial
from typing import Any

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.kernels.contracts import RowBlock
from xpcluster.kernels.cpu.batches import (
    compute_center_distance,
    estimate_distance_cost,
    get_kernel_weights,
    load_batch,
    load_weights,
    make_batch_scratch,
    split_block,
    split_scratch,
)
from xpcluster.kernels.cpu.distances import compute_distances, find_nearest
from xpcluster.kernels.cpu.panels import compute_squared_distance, prefetch_row
from xpcluster.kernels.jit import simd, threads
from xpcluster.kernels.jit.compiler import UNBOUND, In, Kernel, Out, Scratch
from xpcluster.kernels.jit.simd import WIDTH
from xpcluster.kernels.portable import seeding as portable

#: Below this `estimate_distance_cost`, computing every distance is faster than pruning.
_MIN_COST_FOR_PRUNING = 52
#: With fewer seeds, almost no row can be pruned.
_MIN_SEEDS_FOR_PRUNING = 8
#: If d(candidate, seed) > 2 d(row, seed), then d(row, candidate) > d(row, seed). For squared
#: distances the factor is 2 ** 2, plus a margin for rounding.
_PRUNING_FACTOR = 4.01
#: The number of rows by which a prefetch runs ahead of the loop.
_PREFETCH_DISTANCE = 6
#: The work per row-to-candidate distance, relative to one distance in a Lloyd step.
_WORK_PER_CANDIDATE = 4

#: Set by `Kernel.bind_formulas` to the metric's per-feature term, such as ``(a - b) ** 2``.
term = UNBOUND


def create_seeding(block: RowBlock, row_potentials: Array) -> portable.Seeding:
    """Return the k-means++ state for the initial (n_buckets, bucket_size) `row_potentials`."""
    uses_pruning = block.is_euclidean and estimate_distance_cost(block) >= _MIN_COST_FOR_PRUNING
    return (_PrunedSeeding if uses_pruning else _BatchedSeeding)(block, row_potentials)


class _BatchedSeeding(portable.Seeding):
    """Seeding that computes the distance from every row to every candidate."""

    def _compute_bucket_sums(self, candidates: Array, *, update_in_place: bool = False) -> Array:
        block, row_potentials = self._block, self.row_potentials
        sums = np.zeros((len(candidates), len(row_potentials)))
        scratch = make_batch_scratch(block)
        args = (
            block.data,
            get_kernel_weights(block),
            candidates,
            row_potentials,
            sums,
            update_in_place,
        )
        kernel = partial(_compute_potentials.bind_formulas(term=block.term), *args, scratch)
        threads.run_ranges(
            kernel, split_block(block, len(candidates), multiple=row_potentials.shape[1])
        )
        return sums

    def _compute_updated_potentials(self, seed: Array) -> Array:
        self._compute_bucket_sums(seed, update_in_place=True)
        return self.row_potentials


class _PrunedSeeding(_BatchedSeeding):
    """Seeding that skips rows by the triangle inequality.

    Each row stores the index of its nearest seed and its squared distance to that seed. Bit c of
    ``_is_nearer_bits[row]`` is set if candidate c of the last `compute_potentials` call is
    nearer to the row than that seed.
    """

    def __init__(self, block: RowBlock, row_potentials: Array) -> None:
        super().__init__(block, row_potentials)
        self._seeds = np.empty((0, block.data.shape[1]), block.dtype)

    def _compute_bucket_sums(self, candidates: Array, *, update_in_place: bool = False) -> Array:
        if len(self._seeds) < _MIN_SEEDS_FOR_PRUNING:
            return super()._compute_bucket_sums(candidates, update_in_place=update_in_place)
        seed_candidate_distances = compute_distances(
            self._block._replace(data=self._seeds), candidates
        )
        sums = np.zeros((len(candidates), len(self.row_potentials)))
        active_indices = Scratch(self.row_potentials.shape[1], np.uint64)
        args = seed_candidate_distances, seed_candidate_distances.min(axis=1), active_indices, sums
        self._run_kernel(_compute_pruned_potentials, candidates, *args)
        return sums

    def add_seed(self, candidate_index: int) -> None:
        if len(self._seeds) < _MIN_SEEDS_FOR_PRUNING:
            super().add_seed(candidate_index)
        else:
            self._run_kernel(_add_seed, self._candidates, candidate_index, len(self._seeds))
        self._seeds = np.concatenate(
            [self._seeds, self._candidates[candidate_index : candidate_index + 1]]
        )
        if len(self._seeds) == _MIN_SEEDS_FOR_PRUNING:
            nearest_seeds, self._min_distances = find_nearest(self._block, self._seeds)
            self._nearest_seeds = nearest_seeds.view(np.uint32)
            self._is_nearer_bits = np.zeros(len(nearest_seeds), np.uint32)

    def _run_kernel(self, kernel: Kernel, candidates: Array, *args: Any) -> None:
        block = self._block
        state = (
            self.row_potentials,
            self._nearest_seeds,
            self._min_distances,
            self._is_nearer_bits,
        )
        task = partial(kernel, block.data, get_kernel_weights(block), *state, candidates, *args)
        work_in_distances = _WORK_PER_CANDIDATE * len(candidates)
        threads.run_ranges(
            task, split_block(block, work_in_distances, multiple=self.row_potentials.shape[1])
        )


@Kernel
def _compute_potentials(
    data: In,
    weights: In,
    candidates: In,
    row_potentials: Out,
    sums: Out,
    update_in_place: bool,
    scratch: Out,
    start: int,
    stop: int,
) -> None:
    """Add the row potentials for each candidate to the (n_candidates, n_buckets) `sums`.

    If `update_in_place`, write them to `row_potentials` instead.
    """
    batch, _ = split_scratch(data, scratch)
    for first_row in range(start, stop, WIDTH):
        load_batch(data, first_row, batch)
        weight = load_weights(weights, first_row, data.shape[0])
        potential, bucket = (
            simd.load(row_potentials, first_row, candidates),
            first_row // row_potentials.shape[1],
        )
        for candidate_index in range(candidates.shape[0]):
            updated_potential = simd.minimum(
                weight * compute_center_distance(batch, candidates, candidate_index, term),
                potential,
            )
            if update_in_place:
                simd.store(row_potentials, first_row, updated_potential)
            else:
                sums[candidate_index, bucket] += simd.reduce_sum(updated_potential)


@Kernel
def _compute_pruned_potentials(
    data: In,
    weights: In,
    row_potentials: In,
    nearest_seeds: In,
    min_distances: In,
    is_nearer_bits: Out,
    candidates: In,
    seed_candidate_distances: In,
    min_seed_candidate_distances: In,
    active_indices: Out,
    sums: Out,
    start: int,
    stop: int,
) -> None:
    """Fill the (n_candidates, n_buckets) `sums` and `is_nearer_bits` for rows ``start:stop``.

    `seed_candidate_distances` is (n_seeds, n_candidates), and `min_seed_candidate_distances` holds
    its minimum per seed. All distances are squared. A row is active if it cannot be pruned.
    """
    flat_potentials, bucket_size = row_potentials.reshape(-1), row_potentials.shape[1]
    for first_row in range(start, stop, bucket_size):
        n_active, pruned_potential_sum = 0, 0.0
        for row in range(np.uint64(first_row), np.uint64(min(first_row + bucket_size, stop))):
            is_active = (
                min_seed_candidate_distances[nearest_seeds[row]]
                < _PRUNING_FACTOR * min_distances[row]
            )
            active_indices[np.uint64(n_active)], is_nearer_bits[row] = row, 0
            n_active += is_active
            pruned_potential_sum += flat_potentials[row] * (not is_active)
        bucket_sums = sums[:, first_row // bucket_size]
        bucket_sums[:] = pruned_potential_sum
        for i in range(n_active):
            prefetch_row(data, active_indices[min(i + _PREFETCH_DISTANCE, n_active - 1)])
            row = active_indices[i]
            weight = weights[row] if weights.size else 1.0
            for candidate_index in range(candidates.shape[0]):
                potential = np.float64(flat_potentials[row])
                if (
                    seed_candidate_distances[nearest_seeds[row], candidate_index]
                    < _PRUNING_FACTOR * min_distances[row]
                ):
                    distance = compute_squared_distance(data, row, candidates, candidate_index)
                    is_nearer_bits[row] |= (
                        np.int64(distance < min_distances[row]) << candidate_index
                    )
                    potential = min(potential, row_potentials.dtype.type(weight * distance))
                bucket_sums[candidate_index] += potential


@Kernel
def _add_seed(
    data: In,
    weights: In,
    row_potentials: Out,
    nearest_seeds: Out,
    min_distances: Out,
    is_nearer_bits: In,
    candidates: In,
    candidate_index: int,
    seed_index: int,
    start: int,
    stop: int,
) -> None:
    flat_potentials = row_potentials.reshape(-1)
    for row in range(np.uint64(start), np.uint64(stop)):
        if is_nearer_bits[row] >> candidate_index & 1:
            distance = compute_squared_distance(data, row, candidates, candidate_index)
            nearest_seeds[row], min_distances[row] = seed_index, distance
            weight = weights[row] if weights.size else 1.0
            flat_potentials[row] = min(flat_potentials[row], weight * distance)
