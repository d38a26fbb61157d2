"""Initialization of centers: k-means++, k-means|| and random methods."""

import math
from itertools import count
from typing import Any

import numpy as np

from xpcluster.algorithms.sampling import (
    draw_by_mass,
    draw_by_weight,
    draw_row_uniforms,
    draw_without_replacement,
    pad_to_buckets,
)
from xpcluster.arrays.context import HOST, Array, to_numpy
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.lazy import is_lazy
from xpcluster.arrays.options import Seed, check_choice, check_count, create_generator
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_matrix, check_finite_range
from xpcluster.dataset.array_dataset import ArrayDataset, replace_rows
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.factory import prepare_dataset
from xpcluster.exceptions import ParameterValueError, warn_if_too_few_clusters
from xpcluster.kernels.portable.summary import compute_uniforms
from xpcluster.progress import Progress, ProgressCallback, ignore_progress

_INIT_METHODS = ("auto", "k-means++", "k-means||", "random", "random-partition")
#: k-means|| runs at least this many rounds, unless no rows are left to draw.
_MIN_ROUNDS = 3
#: Each round of k-means|| draws this many rows in addition to ``2 * k``.
_N_EXTRA_DRAWS = 4


@release_memory_on_error
def kmeans_plusplus(X: Any, k: int, *, weights: Any = None, rng: Seed = 0) -> tuple[Array, Array]:
    """Select k rows as initial centers by greedy k-means++.

    Parameters
    ----------
    X : array_like of shape (n, d)
    k : int
    weights : array_like of shape (n,), optional
        A row of weight 0 is never selected.
    rng : int, numpy.random.Generator or None

    Returns
    -------
    centers : array of shape (k, d)
    indices : array of shape (k,)
        The row indices of the centers in `X`.

    Examples
    --------
    >>> centers, indices = xc.kmeans_plusplus([[0], [0], [9], [9]], 2)
    >>> sorted(centers[:, 0].tolist())
    [0.0, 9.0]
    """
    with use_compute_context(X):
        dataset = prepare_dataset(X, weights)
        k = check_k(dataset, k)
        indices = draw_plusplus_indices(dataset, k, create_generator(rng))
        warn_if_too_few_clusters(k, len(indices), dataset.row_noun)
        centers = dataset.scaling.export_centers(dataset.take_rows(indices))
        return centers, dataset.export_labels(indices)


def check_k(dataset: Dataset, k: Any) -> int:
    """Validate `k`. It may exceed the row count of an image, which then gets fewer clusters."""
    return check_k_against_rows(math.inf if dataset.n_pixels else dataset.n_rows, k)


def check_k_against_rows(n_rows: float, k: Any) -> int:
    """Return `k` as an int, which must be between 1 and `n_rows`."""
    if check_count("k", k) > n_rows:
        raise ParameterValueError(
            "k", f"must be at most the number of rows, n_rows={n_rows}, got {k}"
        )
    return int(k)


def check_init(dataset: Dataset, k: int, init: Any) -> str | Array:
    """Return the name of an initialization method, or (k, d) centers in the dataset's units."""
    if isinstance(init, str):
        return check_choice("init", init, _INIT_METHODS)
    centers = check_init_shape(init, k, dataset.n_features)
    centers = HOST.transfer(centers, np.float64)
    check_finite_range(centers, "init")
    return dataset.transform_centers(centers, "init")


def check_init_shape(init: Any, k: int, n_features: int) -> Array:
    """Return the array-like `init` as an in-memory (k, n_features) array."""
    centers = as_matrix(init.compute() if is_lazy(init) and init.shape[0] <= k else init, "init")
    if tuple(centers.shape) != (k, n_features):
        raise ParameterValueError(
            "init",
            f"must have shape ({k}, {n_features}), one row per center, got {tuple(centers.shape)}",
        )
    return centers


def initialize_centers(
    dataset: Dataset,
    k: int,
    init: str | Array,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> Array:
    """Return (at most k, d) centers. `LloydState` repairs any duplicates and empty clusters."""
    if not isinstance(init, str):
        return init
    k = min(k, dataset.n_rows)
    if init == "random":
        if dataset.is_weighted or dataset.row_index_limit > dataset.n_rows:
            return draw_without_replacement(dataset, k, rng)
        return dataset.take_rows(rng.choice(dataset.n_rows, k, replace=False))
    if init == "random-partition":
        uniforms = draw_row_uniforms(dataset, rng)

        def draw_labels(chunk: ArrayDataset, start: int) -> Array:
            return (
                chunk.xp.astype(compute_uniforms(chunk.block, uniforms, start) * k, chunk.xp.int32)
                % k
            )

        labels = dataset.map_rows(draw_labels)
        anchors = np.tile(dataset.get_max_weight_row(), (k, 1))
        return dataset.round_centers(dataset.compute_means(labels, anchors)[0])
    if init == "k-means||" or not isinstance(dataset, ArrayDataset):
        return draw_kmeans_parallel_centers(dataset, k, rng, report_progress)
    return dataset.take_rows(draw_plusplus_indices(dataset, k, rng, report_progress))


def draw_kmeans_parallel_centers(
    dataset: Dataset, k: int, rng: np.random.Generator, report_progress: ProgressCallback
) -> Array:
    """Return (at most k, d) centers by k-means|| (Bahmani et al., arXiv 1203.6402).

    A few passes over the rows draw candidates, and k-means++ selects among them.
    """
    candidates = dataset.get_max_weight_row()
    for n_rounds in count(1):
        _, distances = dataset.find_nearest(candidates)
        drawn_rows = draw_without_replacement(dataset, 2 * k + _N_EXTRA_DRAWS, rng, distances)
        candidates = np.concatenate([candidates, drawn_rows])
        report_progress(Progress("seeding", n_rounds, max(n_rounds, _MIN_ROUNDS)))
        if n_rounds < _MIN_ROUNDS and drawn_rows.shape[0]:
            continue
        masses = dataset.sum_by_nearest(candidates)[0][:, -1]
        candidate_dataset = replace_rows(dataset, candidates, masses)
        candidates = candidate_dataset.take_rows(draw_plusplus_indices(candidate_dataset, k, rng))
        # Duplicate candidates can leave fewer than k centers, which requires another round.
        if candidates.shape[0] == k or not drawn_rows.shape[0]:
            break
    return candidates


def draw_plusplus_indices(
    dataset: ArrayDataset,
    k: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback = ignore_progress,
    *,
    greedy: bool = True,
) -> list[int]:
    """Return the row indices of k-means++ centers: at most k, and at most one per distinct row.

    Rows are drawn by weight times squared distance. With `greedy`, each step draws several
    candidates and keeps the one that gives the lowest total potential (the k-means objective).
    """
    n_candidates = 2 + int(math.log(k)) if greedy else 1
    initial_potential = float(dataset.xp.finfo(dataset.dtype).max)
    candidate_indices = draw_by_weight(dataset, 1, rng)
    seeding = dataset.create_seeding(pad_to_buckets(dataset, initial_potential))
    center_indices: list[int] = []
    while True:
        bucket_sums = to_numpy(seeding.compute_potentials(dataset.take_rows(candidate_indices)))
        total_potentials = bucket_sums.sum(axis=1, dtype=np.float64)
        best_candidate = int(total_potentials.argmin())
        center_indices.append(int(candidate_indices[best_candidate]))
        report_progress(Progress("seeding", len(center_indices), k))
        if len(center_indices) == k or total_potentials[best_candidate] == 0:
            return center_indices
        seeding.add_seed(best_candidate)
        candidate_indices = draw_by_mass(
            dataset, seeding.row_potentials, bucket_sums[best_candidate], n_candidates, rng
        )
