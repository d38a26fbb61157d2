"""Distance matrices. The cases share one process, because there are many."""

from itertools import product
from time import perf_counter

import numpy as np

import xpcluster as xc
from benchmarks.measure import measure_median_seconds
from benchmarks.suites import Suite, Target

N_ROWS = 5000
METRICS = (
    *("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski"),
    *("cosine", "correlation", "mahalanobis", "hamming", "jaccard"),
)
BOOLEAN_METRICS = ("hamming", "jaccard")
#: scikit-learn delegates the other metrics to SciPy.
SKLEARN_METRICS = ("euclidean", "manhattan", "cosine")
#: The metrics that reduce to a matrix product.
MATMUL_METRICS = ("euclidean", "sqeuclidean", "cosine", "correlation", "mahalanobis")
#: SciPy's time is linear in the row count. If all rows would take over twice this long, the time
#: is extrapolated from a subset.
SCIPY_BUDGET_SECONDS = 1.5


def measure_scipy(X, Y, metric, options):
    """Return SciPy's time for all rows, and its distances for the leading rows that it computed."""
    from scipy.spatial.distance import cdist

    scipy_metric = "cityblock" if metric == "manhattan" else metric
    for n_rows in 1, 4, 16, 64, 256, 1024, N_ROWS:
        start = perf_counter()
        expected = cdist(X[:n_rows], Y, scipy_metric, **options)
        seconds = perf_counter() - start
        extrapolated_seconds = seconds * N_ROWS / n_rows
        if 4 * seconds > SCIPY_BUDGET_SECONDS and extrapolated_seconds > 2 * SCIPY_BUDGET_SECONDS:
            return extrapolated_seconds, expected
    return min(seconds, measure_median_seconds(cdist, X, Y, scipy_metric, **options)), expected


def measure_case(metric, n_features, dtype):
    """Return the seconds for xpcluster, for the faster peer, and for the lower bound.

    The lower bound is the time to fill the output, or that of the matrix product if it is longer.
    """
    from sklearn.metrics import pairwise_distances

    X, Y = np.random.default_rng(0).normal(size=(2, N_ROWS, n_features)).astype(dtype)
    lower_bound = measure_median_seconds(np.full, (N_ROWS, N_ROWS), 1, dtype)
    if metric in MATMUL_METRICS:
        lower_bound = max(lower_bound, measure_median_seconds(np.matmul, X, Y.T))
    options = {"p": 3} if metric == "minkowski" else {}
    if metric == "mahalanobis":
        options["VI"] = np.linalg.inv(np.cov(np.vstack([X, Y]).T))
    if metric in BOOLEAN_METRICS:
        X, Y = X > 0.5, Y > 0.5
    peer_seconds, expected = measure_scipy(X, Y, metric, options)
    if metric in SKLEARN_METRICS:
        sklearn_seconds = measure_median_seconds(pairwise_distances, X, Y, metric=metric)
        peer_seconds = min(peer_seconds, sklearn_seconds)
    actual = xc.pairwise_distances(X, Y, metric=metric, **options)
    np.testing.assert_allclose(actual[: len(expected)], expected, rtol=1e-4, atol=1e-12)
    seconds = measure_median_seconds(xc.pairwise_distances, X, Y, metric=metric, **options)
    return seconds, peer_seconds, lower_bound


def _evaluate_targets(_):
    header = f"{'seconds':>9}{'peer':>9}{'bound':>9}{'speedup':>8}{'/ bound':>9}"
    print(f"\n{N_ROWS} x {N_ROWS}{'':<25}{header}")
    targets = []
    for metric, n_features, dtype in product(METRICS, (3, 64, 768), ("float32", "float64")):
        is_boolean = metric in BOOLEAN_METRICS
        if is_boolean and dtype == "float64":
            continue
        title = f"{metric}, {n_features} {'boolean' if is_boolean else dtype}"
        seconds, peer_seconds, lower_bound = measure_case(metric, n_features, dtype)
        speedup, bound_ratio = peer_seconds / seconds, seconds / lower_bound
        print(
            f"  {title:<34}{seconds:9.4f}{peer_seconds:9.4f}{lower_bound:9.4f}"
            f"{speedup:8.1f}{bound_ratio:9.2f}",
            flush=True,
        )
        min_speedup = 10 if is_boolean else 4 if title == "manhattan, 64 float32" else 2
        if min_speedup == 2 and speedup < min_speedup:
            target = Target(
                f"{title}: time relative to the lower bound", bound_ratio, max_value=1.3
            )
        else:
            target = Target(
                f"{title}: speedup over the faster peer", speedup, min_value=min_speedup
            )
        targets.append(target)
    return targets


SUITE = Suite([], _evaluate_targets)
