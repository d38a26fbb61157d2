"""Types and helpers that all suites share, and the suites for photographs and few features."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np
from PIL import Image

import xpcluster as xc
from benchmarks.implementations import (
    compute_memberships,
    prepare_faiss_fit,
    prepare_faiss_iterations,
    prepare_fcmeans_iterations,
    prepare_skfuzzy_iterations,
    prepare_sklearn_fit,
    prepare_sklearn_iterations,
    prepare_xpcluster_fit,
    prepare_xpcluster_iterations,
    prepare_xpcluster_segment,
)
from benchmarks.measure import Job

PROJECT_ROOT = Path(__file__).parent.parent
DATA_DIRECTORY = Path(
    os.environ.get("XPCLUSTER_TEST_DATA", PROJECT_ROOT.parent / "shared" / "data")
)

#: name -> (k, the inertia that Lloyd's algorithm reaches from the ground-truth centers).
POINT_SETS = {
    "s1": (15, 8.91765001e12),
    "s3": (15, 1.68896025e13),
    "a1": (20, 1.21462575e10),
    "a3": (50, 2.89374151e10),
    "unbalance": (8, 2.14492063e11),
    "d31": (31, 3393.31633),
    "birch1": (100, 9.27728583e13),
}


class Target(NamedTuple):
    """A measured value, and the range in which it meets its performance target."""

    description: str
    value: float
    min_value: float = -np.inf
    max_value: float = np.inf


class Suite(NamedTuple):
    jobs: list[Job]
    #: results -> Targets, where `results` holds one {implementation name: Measurement} per job.
    #: A suite without jobs takes its measurements in this function.
    evaluate_targets: Callable = lambda results: []


def load_photo(name):
    """Return a photograph from the data directory as (H, W, 3) uint8."""
    return np.asarray(Image.open(DATA_DIRECTORY / "photos" / f"{name}.jpg"))


def generate_uniform_rows():
    return np.random.default_rng(0).random((2_000_000, 3), dtype=np.float32)


def generate_gaussian_rows(n_rows, n_features, dtype):
    return np.random.default_rng(0).normal(size=(n_rows, n_features)).astype(dtype)


def compute_inertia(data, output):
    """Return the float64 inertia of `output`, (labels, centers), on rows or on an image."""
    labels, centers = output[0].reshape(-1), output[1].astype(np.float64)
    rows, chunk_size = data.reshape(len(labels), -1), 2**16
    chunks = (slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size))
    return sum(float(np.square(rows[chunk] - centers[labels[chunk]]).sum()) for chunk in chunks)


def get_reported_error(data, output):
    """Return `output` unchanged, for implementations that return their error as a scalar."""
    return output


def compute_fuzzy_objective(X, output, *, m):
    from scipy.spatial.distance import cdist

    centers = output[1]
    return float((compute_memberships(X, centers, m) ** m * cdist(X, centers, "sqeuclidean")).sum())


def compute_speedup(result, *peers, implementation="xpcluster"):
    """Return the speedup over the fastest of `peers`, or NaN if any of them did not run."""
    if not all(result[peer] for peer in peers):
        return np.nan
    return min(result[peer].seconds for peer in peers) / result[implementation].seconds


def compute_excess_error_percent(result):
    """Return the percentage by which xpcluster's error exceeds scikit-learn's at seed 0."""
    return 100 * (result["xpcluster"].errors[0] / result["scikit-learn"].errors[0] - 1)


def get_peak_megabytes(*results):
    """Return xpcluster's maximum peak memory over `results`, or 0 if it was not measured."""
    return max(result["xpcluster"].peak_megabytes or 0 for result in results)


def create_speedup_suite(jobs, min_speedup):
    """Return a suite in which each job's target is `min_speedup` over its fastest peer."""

    def evaluate_targets(results):
        for job, result in zip(jobs, results, strict=True):
            speedup = compute_speedup(result, *list(job.implementations)[1:])
            yield Target(
                f"{job.title}: speedup over the fastest peer", speedup, min_value=min_speedup
            )

    return Suite(jobs, evaluate_targets)


def _create_segment_job(name, k):
    implementations = {
        "xpcluster": partial(prepare_xpcluster_segment, k=k),
        "xpcluster, portable": partial(prepare_xpcluster_segment, k=k, kernels="portable"),
        "scikit-learn": partial(prepare_sklearn_fit, k=k),
        "faiss": partial(prepare_faiss_fit, k=k),
    }
    title = f"segment {name}.jpg, k = {k}"
    return Job(title, partial(load_photo, name), implementations, compute_inertia)


def _evaluate_photo_targets(results):
    def compute_mean_speedup(peer, **options):
        return geometric_mean(compute_speedup(result, peer, **options) for result in results)

    max_excess_error = max(map(compute_excess_error_percent, results))
    portable_speedup = compute_mean_speedup("scikit-learn", implementation="xpcluster, portable")
    return [
        Target("speedup over scikit-learn", compute_mean_speedup("scikit-learn"), min_value=200),
        Target("speedup over faiss", compute_mean_speedup("faiss"), min_value=10),
        Target("% more error than scikit-learn, at worst", max_excess_error, max_value=0.1),
        Target("peak MB, labels included", get_peak_megabytes(*results), max_value=150),
        Target("portable, speedup over scikit-learn", portable_speedup, min_value=5),
    ]


def _create_lloyd_suite():
    options = {"k": 16, "n_iter": 20}
    implementations = {
        "xpcluster": partial(prepare_xpcluster_iterations, **options),
        "scikit-learn": partial(prepare_sklearn_iterations, **options),
        "scikit-learn-intelex": partial(prepare_sklearn_iterations, use_intelex=True, **options),
        "faiss": partial(prepare_faiss_iterations, **options),
    }
    title = "kmeans 2M x 3, k = 16, 20 iterations"
    job = Job(title, generate_uniform_rows, implementations, compute_inertia)
    return create_speedup_suite([job], min_speedup=6)


def _create_fuzzy_suite():
    min_speedup_by_m = {2.0: 100, 1.5: 25}

    def create_job(m):
        options = {"k": 16, "n_iter": 20, "m": m}
        implementations = {
            "xpcluster": partial(
                prepare_xpcluster_iterations, fit_function=xc.fuzzy_cmeans, **options
            ),
            "fuzzy-c-means": partial(prepare_fcmeans_iterations, **options),
            "scikit-fuzzy": partial(prepare_skfuzzy_iterations, **options),
        }
        title = f"fuzzy_cmeans 2M x 3, k = 16, 20 iterations, m = {m:g}"
        return Job(
            title, generate_uniform_rows, implementations, partial(compute_fuzzy_objective, m=m)
        )

    def evaluate_targets(results):
        for (m, min_speedup), result in zip(min_speedup_by_m.items(), results, strict=True):
            speedup = compute_speedup(result, "fuzzy-c-means", "scikit-fuzzy")
            yield Target(
                f"speedup over the faster peer at m = {m:g}", speedup, min_value=min_speedup
            )

    return Suite([create_job(m) for m in min_speedup_by_m], evaluate_targets)


def _create_point_set_suite():
    def create_job(name, k):
        implementations = {
            "xpcluster": partial(prepare_xpcluster_fit, k=k),
            "scikit-learn": partial(prepare_sklearn_fit, k=k, n_init=10),
        }
        load_input = partial(np.loadtxt, DATA_DIRECTORY / "points" / f"{name}.data.gz")
        title = f"kmeans {name}, k = {k}"
        return Job(title, load_input, implementations, compute_inertia, min_runs=20)

    def evaluate_targets(results):
        for (name, (_, reference_inertia)), result in zip(POINT_SETS.items(), results, strict=True):
            inertias = result["xpcluster"].errors
            n_successes = sum(inertia <= 1.01 * reference_inertia for inertia in inertias)
            speedup = compute_speedup(result, "scikit-learn")
            yield Target(f"{name}: seeds out of 20 within 1%", n_successes, min_value=19)
            yield Target(f"{name}: speedup over scikit-learn", speedup, min_value=3)

    return Suite([create_job(name, k) for name, (k, _) in POINT_SETS.items()], evaluate_targets)


def _evaluate_command_targets(_):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "xpcluster", "segment", "-k", "6"]
        command += [PROJECT_ROOT / "examples/data/dandelion.jpg", "-o", Path(directory, "out.png")]
        # The cache starts empty, so the first run includes compilation.
        environment = {**os.environ, "NUMBA_CACHE_DIR": directory}
        durations = []
        for _ in range(6):
            start = perf_counter()
            subprocess.run(command, env=environment, check=True, capture_output=True)
            durations.append(perf_counter() - start)
    return [
        Target("seconds for the first run", durations[0], max_value=15),
        Target("seconds for a later run", median(durations[1:]), max_value=3),
    ]


SUITES = {
    "photos": Suite(
        [_create_segment_job(name, 16) for name in ("dandelion", "dragonfly", "mountains")],
        _evaluate_photo_targets,
    ),
    "more-photos": Suite(
        [
            _create_segment_job("artwork", 16),
            *(_create_segment_job("mountains", k) for k in (4, 64, 256)),
        ]
    ),
    "lloyd": _create_lloyd_suite(),
    "fuzzy": _create_fuzzy_suite(),
    "points": _create_point_set_suite(),
    "command": Suite([], _evaluate_command_targets),
}
