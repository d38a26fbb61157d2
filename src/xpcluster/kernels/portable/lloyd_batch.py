"""Several accelerated Lloyd runs on the same rows, as a Python loop over runs and steps."""

from collections.abc import Callable

import numpy as np

from xpcluster.arrays.context import Array
from xpcluster.formulas.lloyd import MAX_STEPS, accelerated_center, stopping_rule
from xpcluster.kernels.contracts import Assignment, LloydBatch

_should_stop, _compute_accelerated_centers = stopping_rule(np), accelerated_center(np)


def run_lloyd_batch(
    create_assignment: Callable[[int], Assignment],
    compute_cluster_costs: Callable[[Array], Array],
    round_centers: Callable[[Array], Array],
    initial_centers: Array,
    rtol: float,
    target_objective: float,
) -> LloydBatch:
    """Implement `Primitives.run_lloyd_batch` for any metric or backend, using dataset callbacks."""
    results = LloydBatch.allocate(initial_centers)
    for run, centers in enumerate(initial_centers):
        assignment = create_assignment(len(centers))
        stats = assignment.update(centers)
        for step in range(MAX_STEPS):
            if _should_stop(stats.objective, stats.objective_decrease, rtol, target_objective):
                break
            centers = round_centers(_compute_accelerated_centers(centers, stats.means, step))
            stats = assignment.update(centers)
        results.centers[run], results.masses[run] = centers, stats.masses
        results.objectives[run] = stats.objective
        if stats.objective < target_objective:
            results.costs[run] = compute_cluster_costs(centers)
    return results
