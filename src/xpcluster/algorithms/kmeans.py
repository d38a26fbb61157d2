"""k-means: validation, the choice among initializations, and the result class."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpcluster.algorithms.convergence import StoppingCriteria, check_stopping_criteria
from xpcluster.algorithms.fits import CenterFit
from xpcluster.algorithms.lloyd import run_lloyd
from xpcluster.algorithms.refine import refine_centers
from xpcluster.algorithms.seeding import check_init, check_k, initialize_centers
from xpcluster.algorithms.summary import summarize_dataset
from xpcluster.arrays.context import Array
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import Seed, check_count, create_generator
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.factory import create_fit_dataset
from xpcluster.exceptions import ParameterTypeError, warn_if_too_few_clusters
from xpcluster.preprocessing.geometry import check_center_metric
from xpcluster.progress import ProgressCallback, track_progress

METRICS = ("euclidean", "cosine", "manhattan", "mahalanobis")


@dataclass(frozen=True, eq=False, repr=False)
class KMeansFit(CenterFit):
    """The result of `kmeans`.

    Attributes
    ----------
    labels : array of shape (n,)
        The index of each row's nearest center.
    centers : array of shape (k, d)
    inertia : float
        The weighted sum of the distances from the rows to their centers. Euclidean and
        Mahalanobis distances are squared.
    metric : str
    n_iter : int
    converged : bool
    history : tuple of float
        The inertia after each iteration of the final run over all rows.
    """

    __module__ = "xpcluster"

    inertia: float

    def __repr__(self) -> str:
        return self._format_repr(f"inertia={self.inertia:.6g}")


@release_memory_on_error
def kmeans(
    X: Any,
    k: int,
    *,
    weights: Any = None,
    metric: str = "euclidean",
    metric_params: dict[str, Any] | None = None,
    init: Any = "auto",
    n_init: int = 1,
    refine: bool | None = None,
    max_iter: int = 300,
    tol: float = 1e-4,
    rng: Seed = 0,
    progress: bool | ProgressCallback = False,
) -> KMeansFit:
    """Partition rows into k clusters, minimizing the sum of squared distances to their means.

    Parameters
    ----------
    X : array_like of shape (n, d)
        Results have the same array type and device. For a Dask array, the labels are lazy and
        the centers are a NumPy array.
    k : int
        The number of clusters. If there are fewer distinct rows, each becomes a cluster, and a
        `ClusterWarning` is issued.
    weights : array_like of shape (n,), optional
        Weight 3 counts as three copies of a row. A row of weight 0 is labeled, but does not
        affect the fit.
    metric : {"euclidean", "cosine", "manhattan", "mahalanobis"}
        ``"cosine"`` gives centers of unit length, and ``"manhattan"`` gives medians.
    metric_params : dict, optional
        ``{"VI": matrix}`` for Mahalanobis. The default is the inverse covariance of the rows.
    init : {"auto", "k-means++", "k-means||", "random", "random-partition"} or array_like
        The initialization method, or the (k, d) initial centers. ``"auto"`` is k-means++. For a
        Dask array with ``refine=False``, k-means|| replaces k-means++.
    n_init : int
        The number of initializations. The run with the lowest inertia is returned.
    refine : bool, optional
        Whether to search for a better local optimum than Lloyd's algorithm finds alone.
        The default is True for k-means++ and k-means||, and False otherwise.
    max_iter : int
        The maximum number of iterations in the final run.
    tol : float
        Stop once the centers' squared shifts sum to less than this fraction of the variance.
        With 0, iterate until no label changes.
    rng : int, numpy.random.Generator or None
    progress : bool or callable
        True shows a progress bar. A callable receives a `Progress` after each step.

    Returns
    -------
    KMeansFit

    Examples
    --------
    >>> fit = xc.kmeans([[0], [1], [10], [11]], 2)
    >>> sorted(fit.centers[:, 0].tolist()), fit.inertia
    ([0.5, 10.5], 1.0)
    """
    metric = check_center_metric(metric, metric_params, METRICS)
    if refine not in (None, True, False):
        raise ParameterTypeError("refine", f"must be True, False or None, got {refine!r}")
    criteria, generator = check_stopping_criteria(max_iter, tol), create_generator(rng)
    n_init = check_count("n_init", n_init)
    with use_compute_context(X), track_progress(progress) as report_progress:
        dataset = create_fit_dataset(X, weights, metric, metric_params)
        k = check_k(dataset, k)
        init = check_init(dataset, k, init)
        if refine is None:
            refine = isinstance(init, str) and init in ("auto", "k-means++", "k-means||")
        initialize = _initialize_refined_centers if refine else initialize_centers
        initializations = (
            initialize(dataset, k, init, generator, report_progress)
            for _ in range(n_init if isinstance(init, str) or refine else 1)
        )
        runs = (
            run_lloyd(dataset, centers, criteria, report_progress) for centers in initializations
        )
        best_run, labels = min(runs, key=lambda run: run[0].objective)
        warn_if_too_few_clusters(k, best_run.centers.shape[0], dataset.row_noun)
        history = best_run.history
        if dataset.scaling.geometry.transforms_rows:
            labels, distances = dataset.find_nearest(dataset.round_trip_centers(best_run.centers))
            history = (*history[:-1], dataset.compute_objective(distances))
        return KMeansFit(
            labels=dataset.export_labels(labels) if dataset.needs_labels else None,
            centers=dataset.scaling.export_centers(best_run.centers),
            inertia=history[-1],
            converged=best_run.converged,
            history=history,
            _geometry=dataset.scaling.geometry,
        )


def fit_kmeans_centers(
    dataset: Dataset, k: int, rng: np.random.Generator, report_progress: ProgressCallback
) -> Array:
    """Return the (at most k, d) centers of a default k-means fit, to initialize another method."""
    centers = _initialize_refined_centers(dataset, k, "auto", rng, report_progress)
    return run_lloyd(dataset, centers, StoppingCriteria(), report_progress)[0].centers


def _initialize_refined_centers(
    dataset: Dataset,
    k: int,
    init: str | Array,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> Array:
    """Return centers near a good local optimum, fitted to a summary if `dataset` is large."""
    summary = summarize_dataset(dataset, k, rng, report_progress)
    centers = initialize_centers(summary, k, init, rng, report_progress)
    n_original_rows = dataset.n_pixels or dataset.n_rows
    centers = refine_centers(summary, centers, n_original_rows, rng, report_progress)
    # A summary may have fewer than k distinct rows. Pad with copies of the first center, which
    # `LloydState` relocates.
    return np.concatenate(
        [centers, centers[:1].repeat(min(k, dataset.n_rows) - len(centers), axis=0)]
    )
