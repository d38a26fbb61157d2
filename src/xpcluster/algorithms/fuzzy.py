"""Fuzzy c-means: validation, initialization, and the selection of the exponent m."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from xpcluster.algorithms.convergence import StoppingCriteria, check_stopping_criteria
from xpcluster.algorithms.fits import CenterFit, map_over_blocks
from xpcluster.algorithms.fuzzy_steps import (
    FuzzyParameters,
    FuzzyRun,
    promote_dtype_for_exponent,
    run_fuzzy_cmeans,
)
from xpcluster.algorithms.gustafson_kessel import create_identity_factors, whiten_dataset
from xpcluster.algorithms.kmeans import fit_kmeans_centers
from xpcluster.algorithms.lloyd import LloydState
from xpcluster.algorithms.seeding import check_init, check_k, initialize_centers
from xpcluster.arrays.context import HOST, Array, get_context
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import Seed, check_count, check_non_negative, create_generator
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.dataset.array_dataset import ArrayDataset, replace_rows
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.factory import create_fit_dataset, create_query_dataset
from xpcluster.exceptions import ParameterValueError, emit_warning, warn_if_too_few_clusters
from xpcluster.preprocessing.geometry import check_center_metric
from xpcluster.progress import ProgressCallback, track_progress

METRICS = ("euclidean", "cosine", "mahalanobis", "gustafson-kessel")
#: The exponents that ``m="auto"`` tries, in order.
_AUTO_EXPONENTS = (2.0, 1.7, 1.5, 1.3, 1.2, 1.1)


@dataclass(frozen=True, eq=False, repr=False)
class FuzzyFit(CenterFit):
    """The result of `fuzzy_cmeans`.

    Attributes
    ----------
    labels : array of shape (n,)
        The index of each row's nearest center, which is also its cluster of highest membership.
    centers : array of shape (k, d)
    objective : float
        The weighted sum of ``membership ** m`` times squared distance.
    m : float
        The exponent that was used.
    partition_coefficient : float
        Between 1 / k, if all memberships are equal, and 1, if they are all 0 or 1.
    xie_beni : float
        The mean objective divided by the minimum squared distance between two centers.
        Lower is better.
    metric : str
    norms : array of shape (k, d, d), or None
        For Gustafson-Kessel, the matrices ``A`` in each distance ``(x - c) @ A @ (x - c)``.
    n_iter : int
    converged : bool
    history : tuple of float
        The objective after each iteration.
    """

    __module__ = "xpcluster"

    objective: float
    m: float
    partition_coefficient: float
    xie_beni: float

    @property
    @release_memory_on_error
    def norms(self) -> Array | None:
        factors = self._geometry.norm_factors
        if factors is None:
            return None
        with use_compute_context(self.centers):
            return get_context(self.centers).transfer(factors @ factors.mT, self.centers.dtype)

    @map_over_blocks
    @release_memory_on_error
    def memberships(self, Y: Any) -> Array:
        """Return the (n, k) memberships of the rows of `Y` in the clusters. Each row sums to 1."""
        with use_compute_context(Y):
            dataset, centers = create_query_dataset(Y, self.centers, self._geometry)
            if not dataset.n_rows:
                return dataset.scaling.export_floats(np.empty((0, centers.shape[0])))
            return dataset.scaling.export_floats(dataset.compute_memberships(centers, self.m))

    def _compute_objective(self, dataset: ArrayDataset, centers: Array) -> float:
        return dataset.scaling.unscale_objective(
            float(dataset.compute_fuzzy_stats(centers, self.m).objective)
        )

    def __repr__(self) -> str:
        return self._format_repr(f"m={self.m:g}, objective={self.objective:.6g}")


@release_memory_on_error
def fuzzy_cmeans(
    X: Any,
    k: int,
    *,
    m: float | Literal["auto"] = "auto",
    weights: Any = None,
    metric: str = "euclidean",
    metric_params: dict[str, Any] | None = None,
    init: Any = "auto",
    n_init: int = 1,
    max_iter: int = 300,
    tol: float = 1e-4,
    rng: Seed = 0,
    progress: bool | ProgressCallback = False,
) -> FuzzyFit:
    """Fit k centers by fuzzy c-means, which gives each row a membership in every cluster.

    Parameters
    ----------
    X : array_like of shape (n, d)
    k : int
    m : float or "auto"
        The fuzziness exponent, above 1. Larger values give softer memberships. ``"auto"`` selects
        the first of 2, 1.7, 1.5, 1.3, 1.2 and 1.1 at which no centers coincide.
    init : {"auto", "k-means++", "k-means||", "random", "random-partition"} or array_like
        ``"auto"`` starts from a k-means fit.
    metric : {"euclidean", "cosine", "mahalanobis", "gustafson-kessel"}
        ``"gustafson-kessel"`` fits a separate ellipsoidal norm for each cluster.
    weights, metric_params, n_init, max_iter, tol, rng, progress
        See `kmeans`.

    Returns
    -------
    FuzzyFit

    Examples
    --------
    >>> fit = xc.fuzzy_cmeans([[0], [0], [8], [8]], 2, init=[[0], [8]])
    >>> fit.memberships([[0], [2], [4]]).round(2).tolist()
    [[1.0, 0.0], [0.9, 0.1], [0.5, 0.5]]
    """
    metric = check_center_metric(metric, metric_params, METRICS)
    exponents = _check_m(m)
    criteria, generator = check_stopping_criteria(max_iter, tol), create_generator(rng)
    n_init = check_count("n_init", n_init)
    with use_compute_context(X), track_progress(progress) as report_progress:
        dataset = create_fit_dataset(X, weights, metric, metric_params)
        k = check_k(dataset, k)
        init = check_init(dataset, k, init)
        promoted_dataset = promote_dtype_for_exponent(dataset, k, exponents[0])
        initializations = [
            initial._replace(centers=initial.centers.astype(promoted_dataset.host_dtype))
            for _ in range(n_init if isinstance(init, str) else 1)
            for initial in _generate_initial_parameters(
                dataset, k, init, generator, report_progress
            )
        ]
        best_run = _find_best_run(
            promoted_dataset, initializations, exponents, criteria, report_progress
        )
        centers = dataset.round_centers(best_run.result.centers)
        warn_if_too_few_clusters(k, centers.shape[0], dataset.row_noun)
        dataset_with_norms = dataset.attach_norm_factors(best_run.norm_factors)
        labels = None
        if dataset.needs_labels:
            returned_centers = dataset.round_trip_centers(centers)
            labels = dataset_with_norms.export_labels(
                dataset_with_norms.find_nearest(returned_centers)[0]
            )
        return FuzzyFit(
            labels=labels,
            centers=dataset.scaling.export_centers(centers),
            objective=best_run.result.history[-1],
            m=best_run.m,
            partition_coefficient=best_run.partition_coefficient,
            xie_beni=_compute_xie_beni(dataset_with_norms, centers, best_run.result.objective),
            converged=best_run.result.converged,
            history=best_run.result.history,
            _geometry=replace(dataset.scaling.geometry, norm_factors=best_run.norm_factors),
        )


def _check_m(m: Any) -> Sequence[float]:
    """Return the exponents to try."""
    if isinstance(m, str):
        if m != "auto":
            raise ParameterValueError("m", f"must be 'auto' or a number above 1, got {m!r}")
        return _AUTO_EXPONENTS
    if check_non_negative("m", m) <= 1:
        raise ParameterValueError("m", f"must be above 1, got {m}; for hard clusters, use kmeans")
    return (float(m),)


def _compute_xie_beni(dataset: Dataset, centers: Array, objective: float) -> float:
    k, min_squared_distance = len(centers), math.inf
    if k == 1:
        return math.nan
    for chunk in HOST.split_rows(k, k):
        tile = replace_rows(dataset, centers[chunk]).compute_distances(centers)
        is_off_diagonal = np.arange(k)[chunk, None] != np.arange(k)
        min_squared_distance = float(tile.min(initial=min_squared_distance, where=is_off_diagonal))
    return (
        objective / dataset.total_weight / min_squared_distance
        if min_squared_distance
        else math.inf
    )


def _generate_initial_parameters(
    dataset: Dataset,
    k: int,
    init: str | Array,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> Iterator[FuzzyParameters]:
    """Yield one initialization, or two for Gustafson-Kessel with ``init="auto"``."""
    centers = _initialize_distinct_centers(dataset, k, init, rng, report_progress)
    if not dataset.scaling.geometry.spec.has_norm_factors:
        yield FuzzyParameters(centers)
        return
    yield FuzzyParameters(centers, create_identity_factors(centers.shape[0], dataset.n_features))
    if isinstance(init, str) and init == "auto":
        # k-means fails to separate parallel elongated clusters unless the data is whitened.
        whitened_dataset, global_norm_factor = whiten_dataset(dataset)
        whitened_centers = _initialize_distinct_centers(
            whitened_dataset, k, init, rng, report_progress
        )
        n_clusters = whitened_centers.shape[0]
        anchors = np.tile(dataset.get_max_weight_row(), (n_clusters, 1))
        means, _ = dataset.compute_means(
            whitened_dataset.find_nearest(whitened_centers)[0], anchors
        )
        yield FuzzyParameters(
            dataset.round_centers(means), np.repeat(global_norm_factor, n_clusters, axis=0)
        )


def _initialize_distinct_centers(
    dataset: Dataset,
    k: int,
    init: str | Array,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> Array:
    if isinstance(init, str) and init == "auto":
        return fit_kmeans_centers(dataset, k, rng, report_progress)
    centers = initialize_centers(dataset, k, init, rng, report_progress)
    # An empty cluster is harmless here, but equal centers would never separate.
    are_centers_distinct = _has_k_distinct_rows(replace_rows(dataset, centers), k, centers)
    subsets = [dataset]
    if isinstance(dataset, ArrayDataset):  # The first rows usually include k distinct ones.
        subsets.insert(0, dataset.slice_rows(slice(0, min(16 * k, dataset.n_rows))))
    if are_centers_distinct and any(_has_k_distinct_rows(subset, k, centers) for subset in subsets):
        return centers
    return LloydState(dataset, centers).centers


def _has_k_distinct_rows(dataset: Dataset, k: int, centers: Array) -> bool:
    # `LloydState` drops an empty cluster only if every row already equals another center.
    return dataset.total_weight > 0 and LloydState(dataset, centers).centers.shape[0] == k


def _find_best_run(
    dataset: Dataset,
    initializations: list[FuzzyParameters],
    exponents: Sequence[float],
    criteria: StoppingCriteria,
    report_progress: ProgressCallback,
) -> FuzzyRun:
    """Return the best run at the first of `exponents` that gives no coincident centers.

    If there is no such exponent, warn and return the best run at the last exponent.
    """
    if distinct_run := _find_run_with_distinct_centers(
        dataset, initializations, exponents[:-1], criteria, report_progress
    ):
        return distinct_run
    runs = (
        run_fuzzy_cmeans(dataset, initial, exponents[-1], criteria, report_progress)
        for initial in initializations
    )
    best = min(runs, key=lambda run: (run.has_coincident_centers, run.result.objective))
    if best.has_coincident_centers:
        lower_exponents = [m for m in _AUTO_EXPONENTS if m < best.m]
        distinct_run = _find_run_with_distinct_centers(
            dataset, initializations, lower_exponents, criteria, report_progress
        )
        hint = (
            f"m={distinct_run.m:g} keeps them apart"
            if distinct_run
            else "decrease k, or use kmeans"
        )
        emit_warning(f"some centers coincide at m={best.m:g}; {hint}")
    return best


def _find_run_with_distinct_centers(
    dataset: Dataset,
    initializations: list[FuzzyParameters],
    exponents: Sequence[float],
    criteria: StoppingCriteria,
    report_progress: ProgressCallback,
) -> FuzzyRun | None:
    """Return the best run without coincident centers, at the first exponent with such a run."""
    for m in exponents:
        runs = (
            run_fuzzy_cmeans(dataset, initial, m, criteria, report_progress, stop_on_collapse=True)
            for initial in initializations
        )
        if distinct_runs := [run for run in runs if not run.has_coincident_centers]:
            return min(distinct_runs, key=lambda run: run.result.objective)
    return None
