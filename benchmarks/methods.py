"""Gaussian mixtures, k-Shape and DBSCAN."""

from functools import partial

import numpy as np

import xpcluster as xc
from benchmarks.measure import Job
from benchmarks.suites import (
    DATA_DIRECTORY,
    Suite,
    Target,
    compute_speedup,
    get_peak_megabytes,
    get_reported_error,
)

N_COMPONENTS, N_ITER = 8, 20


def generate_overlapping_blobs(n_rows, n_features):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(n_rows, n_features))
    centers = 3 / n_features**0.5 * rng.normal(size=(N_COMPONENTS, n_features))
    return noise + centers[rng.integers(N_COMPONENTS, size=n_rows)]


def prepare_xpcluster_mixture(X):
    options = {
        "init": X[:N_COMPONENTS],
        "init_covariances": _create_identity_covariances(X),
        "init_proportions": np.ones(N_COMPONENTS),
        "reg_covar": 1e-6,
        "max_iter": N_ITER,
        "tol": 0,
    }
    return lambda seed: -xc.gaussian_mixture(X, N_COMPONENTS, **options).log_likelihood / len(X)


def prepare_sklearn_mixture(X):
    from sklearn.mixture import GaussianMixture

    options = {
        "means_init": X[:N_COMPONENTS],
        "precisions_init": _create_identity_covariances(X),
        "weights_init": np.ones(N_COMPONENTS) / N_COMPONENTS,
        "max_iter": N_ITER,
        "tol": 0,
    }
    return lambda seed: -GaussianMixture(N_COMPONENTS, **options).fit(X).lower_bound_


def _create_identity_covariances(X):
    return np.tile(np.eye(X.shape[1]), (N_COMPONENTS, 1, 1))


def _create_mixture_suite():
    min_speedup_by_shape = {(500_000, 3): 20, (100_000, 32): 2}
    jobs = [
        Job(
            f"mixture, {n_rows:,} x {n_features}, k = {N_COMPONENTS}, {N_ITER} iterations",
            partial(generate_overlapping_blobs, n_rows, n_features),
            {"xpcluster": prepare_xpcluster_mixture, "scikit-learn": prepare_sklearn_mixture},
            get_reported_error,
        )
        for n_rows, n_features in min_speedup_by_shape
    ]

    def evaluate_targets(results):
        for job, result, min_speedup in zip(
            jobs, results, min_speedup_by_shape.values(), strict=True
        ):
            speedup = compute_speedup(result, "scikit-learn")
            yield Target(f"{job.title}: speedup over scikit-learn", speedup, min_value=min_speedup)

    return Suite(jobs, evaluate_targets)


def _standardize_series(X):
    return (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)


def generate_random_walks():
    return _standardize_series(np.random.default_rng(0).normal(size=(1000, 128)).cumsum(axis=1))


def prepare_xpcluster_kshape(X):
    return lambda seed: xc.kshape(X, 4, init=X[:4]).n_iter


def prepare_tslearn_kshape(X):
    from tslearn.clustering import KShape

    KShape(2, max_iter=1).fit(X[:9])  # tslearn compiles on first use.
    return lambda seed: KShape(4, init=X[:4, :, None]).fit(X).n_iter_


def _compute_mean_ari(estimator_class, X, true_labels):
    """Return the mean adjusted Rand index over ten seeds."""
    from sklearn.metrics import adjusted_rand_score

    fits = (estimator_class(len(set(true_labels)), random_state=seed).fit(X) for seed in range(10))
    return np.mean([adjusted_rand_score(true_labels, fit.labels_) for fit in fits])


def _evaluate_kshape_targets(results):
    from tslearn.clustering import KShape

    seconds, peer_seconds = (
        measurement.seconds / measurement.errors[0] for measurement in results[0].values()
    )
    description = f"{1e3 * seconds:.1f} ms per iteration, speedup over tslearn"
    yield Target(description, peer_seconds / seconds, min_value=15)
    gun_point = np.loadtxt(DATA_DIRECTORY / "series/GunPoint_TRAIN.txt")
    trace = np.load(DATA_DIRECTORY / "series/Trace.npz")
    labeled_series = {
        "GunPoint": (gun_point[:, 1:], gun_point[:, 0]),
        "Trace": (trace["X_train"][..., 0], trace["y_train"]),
    }
    for name, (X, true_labels) in labeled_series.items():
        X = _standardize_series(X)
        ari = _compute_mean_ari(xc.KShape, X, true_labels)
        peer_ari = _compute_mean_ari(KShape, X, true_labels)
        description = f"{name}: mean ARI {ari:.3f}, difference from tslearn"
        yield Target(description, ari - peer_ari, min_value=-0.02)


def _create_kshape_suite():
    job = Job(
        "k-Shape, 1,000 x 128, k = 4 (error = n_iter)",
        generate_random_walks,
        {"xpcluster": prepare_xpcluster_kshape, "tslearn": prepare_tslearn_kshape},
        get_reported_error,
    )
    return Suite([job], _evaluate_kshape_targets)


def load_birch1():
    return np.loadtxt(DATA_DIRECTORY / "points/birch1.data.gz")


def generate_unit_square_points():
    return np.random.default_rng(0).random((200_000, 2))


def prepare_xpcluster_dbscan(X, *, eps):
    return lambda seed: xc.dbscan(X, eps, min_samples=30).core.sum()


def prepare_sklearn_dbscan(X, *, eps):
    from sklearn.cluster import DBSCAN

    return lambda seed: len(DBSCAN(eps, min_samples=30, n_jobs=-1).fit(X).core_sample_indices_)


def prepare_dbscan_package(X, *, eps):
    from dbscan import DBSCAN

    return lambda seed: DBSCAN(X, eps, 30)[1].sum()


def _create_dbscan_suite():
    implementations = {
        "xpcluster": prepare_xpcluster_dbscan,
        "dbscan": prepare_dbscan_package,
        "scikit-learn": prepare_sklearn_dbscan,
    }
    sparse_job = Job(
        "DBSCAN on birch1 (error = number of core rows)",
        load_birch1,
        {name: partial(prepare, eps=8000) for name, prepare in implementations.items()},
        get_reported_error,
    )
    dense_job = Job(
        "DBSCAN, 200,000 x 2, 10,000 neighbors per row",
        generate_unit_square_points,
        {name: partial(implementations[name], eps=0.134) for name in ("xpcluster", "dbscan")},
        get_reported_error,
    )

    def evaluate_targets(results):
        sparse, dense = results
        return [
            Target(
                "speedup over scikit-learn", compute_speedup(sparse, "scikit-learn"), min_value=8
            ),
            Target(
                "speedup over the dbscan package", compute_speedup(sparse, "dbscan"), min_value=1
            ),
            Target("dense, peak MB", get_peak_megabytes(dense), max_value=200),
        ]

    return Suite([sparse_job, dense_job], evaluate_targets)


SUITES = {
    "mixture": _create_mixture_suite(),
    "kshape": _create_kshape_suite(),
    "dbscan": _create_dbscan_suite(),
}
