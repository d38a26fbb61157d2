"""k-Shape (Paparrizos and Gravano, SIGMOD 2015): shift-invariant clustering of time series."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xpcluster.algorithms.convergence import StoppingCriteria, check_stopping_criteria
from xpcluster.algorithms.fits import Fit, map_over_blocks
from xpcluster.algorithms.seeding import check_init_shape, check_k_against_rows
from xpcluster.arrays.context import Array, ArrayContext, DType, get_context, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import Seed, check_choice, check_count, create_generator
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import (
    as_matrix,
    as_weights,
    check_columns,
    check_finite_range,
    get_result_dtype,
)
from xpcluster.exceptions import warn_if_too_few_clusters
from xpcluster.kernels import select_primitives
from xpcluster.pairwise.shape_based import SeriesSpectra, normalize_series
from xpcluster.progress import Progress, ProgressCallback, track_progress

#: The number of power iterations between two convergence checks.
_POWER_ITERATIONS_PER_CHECK = 4
_MAX_CONVERGENCE_CHECKS = 25
_POWER_ITERATION_ATOL = 1e-5
_MAX_SHAPE_BASED_DISTANCE = 2.0


@dataclass(frozen=True, eq=False, repr=False)
class KShapeFit(Fit):
    """The result of `kshape`.

    Attributes
    ----------
    labels : array of shape (n,)
        The index of each series' nearest center.
    centers : array of shape (k, length)
        With mean 0 and standard deviation 1; or all 0, for a cluster of constant series.
    inertia : float
        The weighted sum of the shape-based distances from the series to their centers.
    n_iter : int
    converged : bool
    history : tuple of float
        The inertia after each iteration.
    """

    __module__ = "xpcluster"

    inertia: float

    @map_over_blocks
    @release_memory_on_error
    def predict(self, Y: Any) -> Array:
        """Return the index of the nearest center for each series in `Y`."""
        with use_compute_context(Y) as context:
            Y = as_matrix(Y, "Y")
            check_columns(Y, "Y", self.centers)
            input_context = get_context(Y)
            if not Y.shape[0]:
                return input_context.transfer([], input_context.index_dtype)
            labels, _, _ = _prepare_series(context, Y, "Y").find_nearest(
                _prepare_series(context, self.centers, "centers")
            )
            return input_context.transfer(labels, input_context.index_dtype)

    def __repr__(self) -> str:
        return self._format_repr(f"inertia={self.inertia:.6g}")


@release_memory_on_error
def kshape(
    X: Any,
    k: int,
    *,
    weights: Any = None,
    init: Any = "k-means++",
    n_init: int = 1,
    max_iter: int = 100,
    tol: float = 1e-4,
    rng: Seed = 0,
    progress: bool | ProgressCallback = False,
) -> KShapeFit:
    """Partition time series into k clusters by shape, ignoring offset, amplitude and time shift.

    Parameters
    ----------
    X : array_like of shape (n, length)
        One series per row. The series are z-normalized internally.
    k : int
        The number of clusters. If there are fewer distinct shapes, each becomes a cluster, and a
        `ClusterWarning` is issued.
    init : {"k-means++", "random"} or array_like of shape (k, length)
        Series selected by greedy k-means++, k random series, or the initial centers.
    tol : float
        Stop once no label changes and an iteration reduces the inertia by less than this fraction.
    weights, n_init, max_iter, rng, progress
        See `kmeans`.

    Returns
    -------
    KShapeFit

    Examples
    --------
    >>> X = [[0, 5, 0, 0, 0, 0], [7, 7, 7, 9, 7, 7], [1, 2, 3, 4, 5, 6], [0, 2, 4, 6, 8, 9]]
    >>> xc.kshape(X, 2, init=[X[0], X[2]]).labels.tolist()
    [0, 0, 1, 1]
    """
    n_init, criteria = check_count("n_init", n_init), check_stopping_criteria(max_iter, tol)
    generator = create_generator(rng)
    with (
        use_compute_context(X) as context,
        track_progress(progress) as report_progress,
        context.use_exact_matmul(),
    ):
        X = as_matrix(X, "X")
        input_context, (n_series, length) = get_context(X), X.shape
        k = check_k_against_rows(n_series, k)
        if weights is None:
            weights = np.ones(n_series)
        else:
            weights = to_numpy(as_weights(weights, n_series, context)[0]).astype(np.float64)
        solver = _KShapeSolver(
            _prepare_series(context, X, "X"), weights, get_result_dtype(X, context)
        )
        if isinstance(init, str):
            check_choice("init", init, ("auto", "k-means++", "random"))
            initializations = (
                solver.initialize_centers(k, generator, by_distance=init != "random")
                for _ in range(n_init)
            )
        else:
            init = check_init_shape(init, k, length)
            initializations = (
                centers for centers in [_prepare_series(context, init, "init").values]
            )
        runs = (
            solver.run_iterations(centers, criteria, report_progress) for centers in initializations
        )
        partition, history, converged = min(runs, key=lambda run: run.partition.inertia)
        warn_if_too_few_clusters(k, partition.centers.shape[0], "shape")
        return KShapeFit(
            labels=input_context.transfer(partition.labels, input_context.index_dtype),
            centers=input_context.transfer(partition.centers),
            converged=converged,
            history=tuple(history),
            inertia=partition.inertia,
        )


def _prepare_series(context: ArrayContext, series: Array, name: str) -> SeriesSpectra:
    series = context.transfer(series, get_result_dtype(series, context))
    check_finite_range(series, name)
    return SeriesSpectra(context, normalize_series(context, series))


class _Partition(NamedTuple):
    #: (k, length), z-normalized and rounded to the result dtype.
    centers: Array
    #: (n,), on the host: the index of each series' nearest center.
    labels: Array
    #: (n,), on the host: the time shift that aligns each series to its center.
    lags: Array
    inertia: float


class _Run(NamedTuple):
    partition: _Partition
    #: The inertia after each iteration.
    history: list[float]
    converged: bool


class _KShapeSolver:
    """Runs k-Shape. The series stay on their device; labels and distances are on the host."""

    def __init__(self, series: SeriesSpectra, weights: Array, result_dtype: DType) -> None:
        self._series, self._weights, self._result_dtype = series, weights, result_dtype
        self._context, self._xp = series.context, series.context.xp
        self._relative_weights = weights / weights.max()
        # An upper bound on the distance between a series and its rounding to `result_dtype`.
        self._distance_tolerance = (8 * float(self._xp.finfo(result_dtype).eps)) ** 2

    def initialize_centers(self, k: int, rng: np.random.Generator, *, by_distance: bool) -> Array:
        """Draw up to k series of distinct shapes, by k-means++ if `by_distance`, else by weight."""
        min_distances = np.full(self._series.n_series, _MAX_SHAPE_BASED_DISTANCE)
        center_indices: list[int] = []
        while len(center_indices) < k:
            sampling_weights = self._compute_sampling_weights(
                min_distances, by_distance=by_distance
            )
            if not sampling_weights.any():
                break
            n_candidates = 2 + int(math.log(k)) if by_distance and center_indices else 1
            candidate_indices = rng.choice(
                len(sampling_weights), n_candidates, p=sampling_weights / sampling_weights.sum()
            )
            trial_distances = [
                np.minimum(min_distances, self._compute_distances(i)) for i in candidate_indices
            ]
            best_trial = int(
                np.argmin([trial @ self._relative_weights for trial in trial_distances])
            )
            center_indices.append(int(candidate_indices[best_trial]))
            min_distances = trial_distances[best_trial]
        return self._take_series(center_indices)

    def run_iterations(
        self, centers: Array, criteria: StoppingCriteria, report_progress: ProgressCallback
    ) -> _Run:
        """Alternate shape extraction and assignment, starting from the (k, length) `centers`.

        Shape extraction maximizes squared correlations, so an iteration can increase the inertia.
        Such an iteration is discarded.
        """
        current, history, converged = self._assign_series(centers), list[float](), False
        while not converged and len(history) < criteria.max_iter:
            updated = self._assign_series(self._extract_shapes(current))
            decrease = current.inertia - updated.inertia
            are_labels_stable = not ((updated.labels != current.labels) & (self._weights > 0)).any()
            # Multiplying by `are_labels_stable` makes the tolerance 0 while labels still change.
            converged = decrease <= criteria.tol * current.inertia * are_labels_stable
            # The initial centers are individual series, so the first iteration is always kept.
            if decrease >= 0 or not history:
                current, converged = updated, converged and (decrease >= 0 or are_labels_stable)
            history.append(current.inertia)
            report_progress(Progress("k-Shape", len(history), objective=current.inertia))
        return _Run(current, history, converged)

    def _compute_sampling_weights(self, distances: Array, *, by_distance: bool = True) -> Array:
        """Return unnormalized draw probabilities: 0 for a series that duplicates a center."""
        is_distinct = distances > self._distance_tolerance
        return self._relative_weights * is_distinct * (distances if by_distance else 1)

    def _take_series(self, indices: Any) -> Array:
        return self._xp.take(
            self._series.values, self._context.transfer(indices, self._context.index_dtype), axis=0
        )

    def _compute_distances(self, index: int) -> Array:
        """Return the distances from all series to the series at `index`, on the host."""
        return to_numpy(
            self._series.find_nearest(SeriesSpectra(self._context, self._take_series([index])))[1]
        )

    def _assign_series(self, normalized_centers: Array) -> _Partition:
        """Assign each series to the nearest of `normalized_centers`, which have a norm of 1.

        If a cluster is empty, its center is replaced by the series with the largest distance. If
        every series duplicates a center, the empty cluster is dropped.
        """
        context, xp = self._context, self._xp
        while True:
            centers = context.transfer(
                normalized_centers * math.sqrt(self._series.length), self._result_dtype
            )
            center_spectra = SeriesSpectra(context, normalize_series(context, centers))
            labels, distances, lags = map(to_numpy, self._series.find_nearest(center_spectra))
            cluster_weights = np.bincount(labels, self._relative_weights, center_spectra.n_series)
            if cluster_weights.all():
                return _Partition(centers, labels, lags, float(distances @ self._weights))
            center_rows = [normalized_centers[i : i + 1, :] for i in range(center_spectra.n_series)]
            empty_index = int(cluster_weights.argmin())
            distances = distances * (self._compute_sampling_weights(distances) > 0)
            if distances.any():
                center_rows[empty_index] = self._take_series([int(distances.argmax())])
            else:
                del center_rows[empty_index]
            normalized_centers = xp.concat(center_rows)

    def _extract_shapes(self, partition: _Partition) -> Array:
        """Return each cluster's new center: the first principal axis of its aligned series."""
        context, xp, k = self._context, self._xp, partition.centers.shape[0]

        def extract_shape(cluster_slice: slice) -> Array:
            member_indices = np.flatnonzero(
                (partition.labels == cluster_slice.start) & (self._weights > 0)
            )
            device_indices = context.transfer(member_indices, context.index_dtype)
            lags = context.transfer(partition.lags[member_indices], context.index_dtype)
            weights = self._relative_weights[member_indices]
            weights = context.transfer(weights / weights.max(), context.widest_float)
            return _find_principal_axis(
                context, self._series.align_series(device_indices, lags), weights
            )

        cluster_slices = [slice(cluster, cluster + 1) for cluster in range(k)]
        return xp.stack(select_primitives(context).map_slices(extract_shape, cluster_slices))


def _find_principal_axis(context: ArrayContext, rows: Array, weights: Array) -> Array:
    """Return the unit principal axis. Power iteration starts at the mean, which sets the sign."""
    xp = context.xp

    def normalize_vector(vector: Array) -> Array:
        norm = xp.sqrt(vector @ vector)
        return vector / xp.where(norm > 0, norm, 1.0)

    principal_axis = normalize_vector(weights @ rows)
    for _ in range(_MAX_CONVERGENCE_CHECKS):
        for _ in range(_POWER_ITERATIONS_PER_CHECK):
            previous = principal_axis
            principal_axis = normalize_vector((weights * (rows @ principal_axis)) @ rows)
        if float(xp.max(xp.abs(principal_axis - previous))) <= _POWER_ITERATION_ATOL:
            break
    return principal_axis
