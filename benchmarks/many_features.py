"""k-means with many features and centers, and the silhouette score."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import xpcluster as xc
from benchmarks.implementations import (
    prepare_faiss_iterations,
    prepare_sklearn_fit,
    prepare_sklearn_iterations,
    prepare_xpcluster_fit,
    prepare_xpcluster_iterations,
)
from benchmarks.measure import Job
from benchmarks.suites import (
    Suite,
    Target,
    compute_excess_error_percent,
    compute_inertia,
    compute_speedup,
    create_speedup_suite,
    generate_gaussian_rows,
    get_peak_megabytes,
    get_reported_error,
    load_photo,
)

DTYPES = ("float32", "float64")
#: (n_patches, patch_size, k).
PATCH_SETS = [(500_000, 3, 32), (200_000, 8, 256)]


def sample_patches(n_patches, patch_size, dtype):
    """Return shuffled random patches of three photographs, as (n_patches, 3 * patch_size**2)."""
    rng, n_per_photo, patches = np.random.default_rng(0), -(-n_patches // 3), []
    for name in "dandelion", "dragonfly", "mountains":
        windows = sliding_window_view(load_photo(name), (patch_size, patch_size, 3))[:, :, 0]
        rows, columns = (rng.integers(size, size=n_per_photo) for size in windows.shape[:2])
        patches.append(windows[rows, columns].reshape(n_per_photo, -1))
    return rng.permutation(np.concatenate(patches))[:n_patches].astype(dtype)


def _create_patch_jobs(title_prefix, create_implementations):
    return [
        Job(
            f"{title_prefix}, {n_patches:,} x {3 * patch_size**2} {dtype}, k = {k}",
            partial(sample_patches, n_patches, patch_size, dtype),
            create_implementations(k),
            compute_inertia,
        )
        for n_patches, patch_size, k in PATCH_SETS
        for dtype in DTYPES
    ]


def _create_patch_iteration_suite():
    def create_implementations(k):
        options = {"k": k, "n_iter": 50}
        prepare_sklearn = partial(prepare_sklearn_iterations, **options)
        return {
            "xpcluster": partial(prepare_xpcluster_iterations, **options),
            "scikit-learn": prepare_sklearn,
            "scikit-learn, elkan": partial(prepare_sklearn, algorithm="elkan"),
            "scikit-learn-intelex": partial(prepare_sklearn, use_intelex=True),
            "faiss": partial(prepare_faiss_iterations, **options),
        }

    jobs = _create_patch_jobs("50 iterations", create_implementations)
    return create_speedup_suite(jobs, min_speedup=2)


def _create_patch_fit_suite():
    jobs = _create_patch_jobs(
        "kmeans",
        lambda k: {
            "xpcluster": partial(prepare_xpcluster_fit, k=k),
            "xpcluster, refine=False": partial(prepare_xpcluster_fit, k=k, refine=False),
            "scikit-learn": partial(prepare_sklearn_fit, k=k),
        },
    )

    def evaluate_targets(results):
        for job, result in zip(jobs, results, strict=True):
            speedup = compute_speedup(
                result, "scikit-learn", implementation="xpcluster, refine=False"
            )
            yield Target(
                f"{job.title}, refine=False: speedup over scikit-learn", speedup, min_value=4
            )
            speedup = compute_speedup(result, "scikit-learn")
            yield Target(f"{job.title}: speedup over scikit-learn", speedup, min_value=1)
            excess_error = compute_excess_error_percent(result)
            yield Target(f"{job.title}: % more error", excess_error, max_value=0)

    return Suite(jobs, evaluate_targets)


def _create_gaussian_noise_suite():
    implementations = {
        "xpcluster": partial(prepare_xpcluster_iterations, k=256, n_iter=20),
        "scikit-learn": partial(prepare_sklearn_iterations, k=256, n_iter=20),
    }
    jobs = [
        Job(
            f"20 iterations, 50,000 x 768 Gaussian {dtype}, k = 256",
            partial(generate_gaussian_rows, 50_000, 768, dtype),
            implementations,
            compute_inertia,
        )
        for dtype in DTYPES
    ]
    return create_speedup_suite(jobs, min_speedup=1)


def prepare_xpcluster_silhouette(X):
    labels = _label_octants(X)
    return lambda seed: xc.silhouette(X, labels)


def prepare_sklearn_silhouette(X):
    from sklearn.metrics import silhouette_score

    labels = _label_octants(X)
    return lambda seed: silhouette_score(X, labels)


def _label_octants(X):
    return (X > 0) @ [1, 2, 4]


def _create_silhouette_suite():
    jobs = [
        Job(
            f"silhouette, 20,000 x 3 {dtype}",
            partial(generate_gaussian_rows, 20_000, 3, dtype),
            {"xpcluster": prepare_xpcluster_silhouette, "scikit-learn": prepare_sklearn_silhouette},
            get_reported_error,
        )
        for dtype in DTYPES
    ]

    def evaluate_targets(results):
        yield from create_speedup_suite(jobs, min_speedup=8).evaluate_targets(results)
        yield Target("peak MB", get_peak_megabytes(*results), max_value=100)

    return Suite(jobs, evaluate_targets)


SUITES = {
    "patch-steps": _create_patch_iteration_suite(),
    "patch-fits": _create_patch_fit_suite(),
    "structureless": _create_gaussian_noise_suite(),
    "silhouette": _create_silhouette_suite(),
}
