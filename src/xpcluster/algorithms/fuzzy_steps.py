"""The fuzzy c-means iteration for a fixed exponent m."""

import math
from typing import NamedTuple

import numpy as np

from xpcluster.algorithms.convergence import RunResult, StoppingCriteria
from xpcluster.algorithms.gustafson_kessel import (
    are_norms_similar,
    create_identity_factors,
    fit_norm_factors,
)
from xpcluster.algorithms.lloyd import relocate_empty_clusters
from xpcluster.arrays.context import HOST, Array
from xpcluster.dataset.array_dataset import replace_rows
from xpcluster.dataset.base import Dataset
from xpcluster.exceptions import ParameterValueError
from xpcluster.progress import Progress, ProgressCallback

#: Two centers coincide once their distance is below this fraction of their initial distance.
_COINCIDENCE_RATIO = 0.1
#: Centers initialized far from the data can coincide and then separate. Coincident centers count
#: as collapsed only after their distance has decreased in this many consecutive iterations.
_N_ITERATIONS_TO_COLLAPSE = 5
#: With Gustafson-Kessel norms, the objective's measured decrease must also be within its tolerance
#: divided by this factor.
_NORM_TOL_DIVISOR = 100


class FuzzyParameters(NamedTuple):
    #: (k, d).
    centers: Array
    #: (k, d, d), for Gustafson-Kessel only: see `fit_norm_factors`.
    norm_factors: Array | None = None
    #: (d,), for Gustafson-Kessel only: the scales under which the condition number is limited.
    feature_scales: Array | None = None


class FuzzyRun(NamedTuple):
    result: RunResult
    norm_factors: Array | None
    m: float
    partition_coefficient: float
    has_coincident_centers: bool


class _Step(NamedTuple):
    """The statistics of the `current` parameters, and the `updated` parameters they give."""

    current: FuzzyParameters
    updated: FuzzyParameters
    objective: float
    #: The sum of ``weight * membership ** 2`` over all rows and clusters.
    squared_membership_sum: float
    #: The sum of the centers' squared displacements.
    shift: float
    #: `shift` with each term weighted by cluster mass; infinity if a cluster was relocated.
    objective_decrease: float
    #: The variance of the updated centers, averaged over the features.
    center_variance: float
    #: Whether any displacement exceeds rounding error.
    has_moved: bool
    #: The minimum squared distance between coincident centers, or None if none coincide.
    min_coincident_distance: float | None


def promote_dtype_for_exponent(dataset: Dataset, k: int, m: float) -> Dataset:
    """Return `dataset`, in a wider dtype if ``membership ** m`` (about ``k ** -m``) needs one."""
    for candidate_dataset in dataset, dataset.to_widest_float():
        max_log2_range = (
            -math.log2(float(dataset.xp.finfo(candidate_dataset.dtype).smallest_normal)) / 2
        )
        if m * math.log2(k) <= max_log2_range:
            return candidate_dataset
    max_m = int(max_log2_range / math.log2(k))
    raise ParameterValueError("m", f"must be at most {max_m} for k={k}, got {m:g}")


def run_fuzzy_cmeans(
    dataset: Dataset,
    initial: FuzzyParameters,
    m: float,
    criteria: StoppingCriteria,
    report_progress: ProgressCallback,
    *,
    stop_on_collapse: bool = False,
) -> FuzzyRun:
    """Iterate until convergence or, with `stop_on_collapse`, until two centers collapse."""
    step = _compute_step(dataset, initial, m, initial.centers)
    history: list[float] = []
    converged, n_approaching_steps = False, 0
    while (
        not converged
        and len(history) < criteria.max_iter
        and (n_approaching_steps < _N_ITERATIONS_TO_COLLAPSE or not stop_on_collapse)
    ):
        # Centers that are close together separate slowly, so the shift's tolerance is relative to
        # the centers' variance if that is smaller than the data's.
        converged = not step.has_moved or (
            criteria.is_decrease_negligible(step.objective_decrease, step.objective)
            and step.shift <= criteria.tol * min(dataset.variance, step.center_variance)
        )
        previous, step = step, _compute_step(dataset, step.updated, m, initial.centers)
        if initial.norm_factors is not None:  # Norms can still change around stationary centers.
            decrease = previous.objective - step.objective
            converged &= decrease <= 0 or criteria.is_decrease_negligible(
                _NORM_TOL_DIVISOR * decrease, step.objective
            )
        is_approaching = (
            previous.min_coincident_distance
            and step.min_coincident_distance is not None
            and step.min_coincident_distance < previous.min_coincident_distance
        )
        n_approaching_steps = n_approaching_steps + 1 if is_approaching else 0
        history.append(dataset.scaling.unscale_objective(step.objective))
        report_progress(Progress("fuzzy c-means", len(history), objective=history[-1]))
    return FuzzyRun(
        RunResult(step.current.centers, step.objective, tuple(history), converged),
        step.current.norm_factors,
        m,
        partition_coefficient=step.squared_membership_sum / dataset.total_weight,
        has_coincident_centers=step.min_coincident_distance is not None,
    )


def _compute_step(
    dataset: Dataset, current: FuzzyParameters, m: float, initial_centers: Array
) -> _Step:
    centers = current.centers
    stats = dataset.attach_norm_factors(current.norm_factors).compute_fuzzy_stats(centers, m)
    masses = stats.sums[:, -1]
    means = dataset.round_centers(dataset.compute_centers(stats.sums, centers))
    norm_factors, feature_scales = None, None
    if current.norm_factors is not None:
        norm_factors, feature_scales = fit_norm_factors(stats, current.feature_scales)
    displacements = (means - centers).astype(np.float64)
    squared_shifts = (displacements * displacements).sum(axis=1)
    center_variance = float(means.var(axis=0, dtype=np.float64).mean())
    eps = float(np.finfo(dataset.scaling.host_dtype).eps)
    has_moved = bool((abs(displacements) > eps * (abs(centers) + np.sqrt(center_variance))).any())
    objective_decrease = float((masses * squared_shifts).sum())
    pair_distance = _compute_coincident_distance(dataset, current, initial_centers)
    # Initial centers may lie far outside the data, so `pair_distance` must also be small relative
    # to the data's squared diameter, which is about ``4 * n_features * variance``.
    has_coincident_centers = (
        pair_distance < math.inf
        and pair_distance < _COINCIDENCE_RATIO**2 * 4 * dataset.n_features * dataset.variance
    )
    if masses.min() <= 0:  # With m near 1, all memberships in a distant cluster underflow.
        means = relocate_empty_clusters(dataset, means, masses)
        has_moved, objective_decrease = True, math.inf
        if norm_factors is not None:
            norm_factors = create_identity_factors(means.shape[0], dataset.n_features)
    return _Step(
        current,
        FuzzyParameters(means, norm_factors, feature_scales),
        float(stats.objective),
        float(stats.squared_membership_sum),
        float(squared_shifts.sum()),
        objective_decrease,
        center_variance,
        has_moved=has_moved,
        min_coincident_distance=pair_distance if has_coincident_centers else None,
    )


def _compute_coincident_distance(
    dataset: Dataset, parameters: FuzzyParameters, initial_centers: Array
) -> float:
    """Return the minimum squared distance between coincident centers, or infinity."""
    centers, norm_factors = parameters.centers, parameters.norm_factors
    k, min_distance = len(centers), math.inf
    center_dataset, initial_center_dataset = (
        replace_rows(dataset, centers),
        replace_rows(dataset, initial_centers[:k, :]),
    )
    for chunk in HOST.split_rows(k, k):
        distances = center_dataset.compute_distances(centers[chunk, :])
        initial_distances = initial_center_dataset.compute_distances(initial_centers[chunk, :])
        is_coincident = distances < _COINCIDENCE_RATIO**2 * initial_distances
        if norm_factors is not None:  # Equal centers with different norms are distinct clusters.
            is_coincident &= are_norms_similar(norm_factors, norm_factors[chunk])
        min_distance = float(distances.min(initial=min_distance, where=is_coincident))
    return min_distance
