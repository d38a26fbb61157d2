"""Hierarchical clustering of Gaussian rows. The error column holds the sum of the merge heights."""

from functools import partial

import xpcluster as xc
from benchmarks.measure import Job
from benchmarks.suites import (
    Suite,
    Target,
    compute_speedup,
    create_speedup_suite,
    generate_gaussian_rows,
    get_peak_megabytes,
    get_reported_error,
)

METHODS = "single", "complete", "average", "weighted", "centroid", "median", "ward"
#: The methods that `fastcluster.linkage_vector` supports. They need no distance matrix.
VECTOR_METHODS = "single", "centroid", "median", "ward"


def prepare_xpcluster_linkage(X, *, method):
    return lambda seed: xc.linkage(X, method).matrix[:, 2].sum()


def prepare_fastcluster_linkage(X, *, method):
    from fastcluster import linkage

    return lambda seed: linkage(X, method)[:, 2].sum()


def prepare_fastcluster_linkage_vector(X, *, method):
    from fastcluster import linkage_vector

    return lambda seed: linkage_vector(X, method)[:, 2].sum()


def prepare_scipy_linkage(X, *, method):
    from scipy.cluster.hierarchy import linkage

    return lambda seed: linkage(X, method)[:, 2].sum()


def prepare_quitefastmst_linkage(X, *, method):
    from quitefastmst import mst_euclid

    assert method == "single"
    return lambda seed: mst_euclid(X)[0].sum()


IMPLEMENTATIONS = {
    "xpcluster": prepare_xpcluster_linkage,
    "fastcluster.linkage": prepare_fastcluster_linkage,
    "fastcluster.linkage_vector": prepare_fastcluster_linkage_vector,
    "SciPy": prepare_scipy_linkage,
    "quitefastmst": prepare_quitefastmst_linkage,
}


def _create_job(method, n_rows, n_features, peers):
    return Job(
        f"{method} linkage, {n_rows:,} x {n_features}",
        partial(generate_gaussian_rows, n_rows, n_features, "float64"),
        {name: partial(IMPLEMENTATIONS[name], method=method) for name in ("xpcluster", *peers)},
        get_reported_error,
    )


def _create_medium_suite():
    jobs = []
    for shape in (10_000, 32), (20_000, 3):
        for method in METHODS:
            peers = ["fastcluster.linkage"]
            if method in VECTOR_METHODS:
                peers.append("fastcluster.linkage_vector")
            jobs.append(_create_job(method, *shape, peers))
    return create_speedup_suite(jobs, min_speedup=2)


def _create_large_suite():
    jobs = [
        _create_job("ward", 100_000, 3, ["fastcluster.linkage_vector"]),
        _create_job("single", 1_000_000, 3, ["quitefastmst"]),
    ]

    def evaluate_targets(results):
        ward, single = results
        ward_speedup = compute_speedup(ward, "fastcluster.linkage_vector")
        single_speedup = compute_speedup(single, "quitefastmst")
        return [
            Target("Ward, speedup over fastcluster", ward_speedup, min_value=10),
            Target("Ward, peak MB", get_peak_megabytes(ward), max_value=200),
            Target("single, speedup over quitefastmst", single_speedup, min_value=1),
        ]

    return Suite(jobs, evaluate_targets)


def _create_small_suite():
    def evaluate_targets(results):
        for method, result in zip(METHODS, results, strict=True):
            extra_seconds = result["xpcluster"].seconds - result["SciPy"].seconds
            yield Target(f"{method}: ms more than SciPy", 1e3 * extra_seconds, max_value=1)

    return Suite([_create_job(method, 200, 10, ["SciPy"]) for method in METHODS], evaluate_targets)


SUITES = {
    "linkage": _create_medium_suite(),
    "large-linkage": _create_large_suite(),
    "small-linkage": _create_small_suite(),
}
