"""The potentials of k-means++."""

from functools import cache
from typing import Any

from cupyx import jit

from xpcluster.arrays.context import Array
from xpcluster.kernels.cuda.compiler import (
    THREADS_PER_BLOCK,
    get_block_range,
    get_thread_index,
    rawkernel,
)
from xpcluster.kernels.cuda.intrinsics import allocate_local
from xpcluster.kernels.cuda.planning import KernelSpec, plan_launch
from xpcluster.kernels.cuda.reduction import build_sum_functions
from xpcluster.kernels.cuda.rows import build_row_functions, load_parameters
from xpcluster.kernels.portable import seeding as portable


class Seeding(portable.Seeding):
    """A `contracts.Seeding` that sums each bucket in one thread block."""

    def _compute_bucket_sums(self, candidates: Array) -> Array:
        plan = plan_launch(self._block, candidates, n_sums=len(candidates))
        if not plan or plan.spec.n_copies < THREADS_PER_BLOCK:
            return super()._compute_bucket_sums(candidates)
        kernel = _build_potential_kernel(plan.spec)
        return plan.compute_block_sums(
            kernel, (self.row_potentials,), self.row_potentials.shape[1]
        ).T

    def add_seed(self, candidate_index: int) -> None:
        if plan := plan_launch(
            self._block, self._candidates[candidate_index : candidate_index + 1, :]
        ):
            plan.run_kernel(_build_update_kernel(plan.spec), self.row_potentials)
        else:
            super().add_seed(candidate_index)


@cache
def _build_potential_kernel(spec: KernelSpec) -> Any:
    """Return the kernel that sums each candidate's potentials, with one bucket per thread block.

    Each thread needs its own accumulators: ``spec.n_copies == THREADS_PER_BLOCK``.
    """
    row_functions, (float_type, n_features, n_copies, _) = build_row_functions(spec), spec
    sum_functions = build_sum_functions(float_type, n_copies, 1)

    @rawkernel
    def sum_potentials(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        row_potentials: Any,
        out: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        candidates = jit.shared_memory(float_type, None, 16)
        row_values = allocate_local(float_type, n_features)
        sums = load_parameters(parameters, k * n_features, candidates)
        sum_functions.clear_sums(sums, k)
        start, stop = get_block_range(n_rows, rows_per_block)
        for row in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
            weight, potential = (
                row_functions.load_row(data, weights, row, stop, row_values),
                row_potentials[row],
            )
            for candidate in range(k):
                candidate_potential = weight * row_functions.compute_distance(
                    row_values, candidates + candidate * n_features
                )
                sums[candidate * THREADS_PER_BLOCK + get_thread_index()] += min(
                    candidate_potential, potential
                )
        sum_functions.store_block_sums(sums, k, out)

    return sum_potentials


@cache
def _build_update_kernel(spec: KernelSpec) -> Any:
    row_functions, (float_type, n_features, _, _) = build_row_functions(spec), spec

    @rawkernel
    def update_potentials(
        data: Any,
        weights: Any,
        parameters: Any,
        k: Any,
        row_potentials: Any,
        n_rows: Any,
        rows_per_block: Any,
    ) -> None:
        seed = jit.shared_memory(float_type, None, 16)
        row_values = allocate_local(float_type, n_features)
        load_parameters(parameters, k * n_features, seed)
        start, stop = get_block_range(n_rows, rows_per_block)
        for row in range(start + get_thread_index(), stop, THREADS_PER_BLOCK):
            weight = row_functions.load_row(data, weights, row, stop, row_values)
            row_potentials[row] = min(
                weight * row_functions.compute_distance(row_values, seed), row_potentials[row]
            )

    return update_potentials
