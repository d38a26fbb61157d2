"""Local search for a better k-means optimum: breathing k-means (Fritzke, arXiv 2006.15666).

Each trial splits the clusters with the largest errors, and then removes the same number of centers
with the lowest utility. A center's utility is the increase in the objective if it is removed.
Trials that fail to improve the objective reduce the number of splits. A refinement cycle runs
several trials from the same centers, and keeps the best.
"""

import math
from itertools import count

import numpy as np

from xpcluster.algorithms.lloyd import LloydState
from xpcluster.arrays.context import Array
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.kernels.contracts import LloydBatch
from xpcluster.progress import Progress, ProgressCallback

_MAX_SPLITS = 5
#: The upper limit on the number of failed trials after which a trial splits one cluster fewer.
_MAX_FAILURES_PER_SPLIT_COUNT = 6
#: Below that limit, each split count allows ``ceil(sqrt(n_rows / this))`` failed trials.
_ROWS_FOR_ONE_FAILURE = 2**18
#: Above this value of ``n_rows * n_features * k``, each cycle runs one trial: a Lloyd step already
#: uses several threads, and a cycle discards every trial except its best.
_MAX_BATCHED_WORK = 2**22
#: A trial fails unless it reduces the objective by this fraction.
_TRIAL_RTOL = 1e-3
#: Lloyd's relative tolerance on the objective, while a trial has more than k centers.
_COARSE_LLOYD_RTOL = 5e-3
#: Lloyd's relative tolerance on the objective, with k centers.
_FINE_LLOYD_RTOL = 2e-5
#: The offset of a new center from the split cluster's center, relative to that cluster's radius.
_SPLIT_OFFSET = 0.05
#: Errors are multiplied by ``uniform ** _NOISE_EXPONENT`` to randomize which clusters are split.
_NOISE_EXPONENT = 0.3


def refine_centers(
    dataset: ArrayDataset,
    centers: Array,
    n_original_rows: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> Array:
    """Return improved (k, d) `centers`. A cluster may be empty; `LloydState` repairs that.

    `n_original_rows` is the number of rows that `dataset` summarizes. Larger values allow more
    trials.
    """
    best_run = dataset.run_lloyd_batch(centers[None], _FINE_LLOYD_RTOL)
    if best_run.masses.min() <= 0 or dataset.distance_tolerance:  # There may be duplicate centers.
        best_run = dataset.run_lloyd_batch(
            LloydState(dataset, centers).centers[None], _FINE_LLOYD_RTOL
        )
    k = best_run.centers.shape[1]
    failures_per_split_count = min(
        math.ceil(math.sqrt(n_original_rows / _ROWS_FOR_ONE_FAILURE)), _MAX_FAILURES_PER_SPLIT_COUNT
    )
    n_trials = failures_per_split_count if dataset.n_rows * centers.size <= _MAX_BATCHED_WORK else 1
    n_failures_left = failures_per_split_count * min(_MAX_SPLITS, k) if k > 1 else 0
    cycle_counter = count(1)
    while n_failures_left > 0 and (objective := float(best_run.objectives[0])):
        n_splits = math.ceil(n_failures_left / failures_per_split_count)
        trial_centers = _add_centers(dataset, best_run, n_trials, n_splits, rng)
        trial_centers = _remove_centers(
            dataset, dataset.run_lloyd_batch(trial_centers, _COARSE_LLOYD_RTOL), k
        )
        trials = dataset.run_lloyd_batch(trial_centers, _FINE_LLOYD_RTOL, objective)
        n_failures_left -= int((trials.objectives >= objective * (1 - _TRIAL_RTOL)).sum())
        if trials.objectives[best_trial := trials.objectives.argmin()] < objective:
            best_run = LloydBatch(*(field[best_trial : best_trial + 1] for field in trials))
        report_progress(Progress("refining", next(cycle_counter)))
    return best_run.centers[0]


def _add_centers(
    dataset: ArrayDataset,
    best_run: LloydBatch,
    n_trials: int,
    n_splits: int,
    rng: np.random.Generator,
) -> Array:
    """Return (n_trials, k + n_splits, d): all centers, plus perturbed copies of high-error ones."""
    centers, masses = best_run.centers[0], best_run.masses[0]
    cluster_errors = best_run.costs[0, :, 0]
    k, n_features = centers.shape
    random_factors = rng.random((n_trials, k)) ** _NOISE_EXPONENT
    split_indices = (-cluster_errors * random_factors).argsort(stable=True)[:, :n_splits]
    errors_per_feature = cluster_errors / np.where(masses > 0, masses, 1) / n_features
    radii = errors_per_feature[split_indices] ** (1 / dataset.scaling.geometry.distance_exponent)
    offsets = _SPLIT_OFFSET * rng.standard_normal((n_trials, n_splits, n_features))
    new_centers = (centers[split_indices] + radii[..., None] * offsets).reshape(-1, n_features)
    trial_centers = np.empty((n_trials, k + n_splits, n_features), centers.dtype)
    trial_centers[:, :k], trial_centers[:, k:] = (
        centers,
        dataset.round_centers(new_centers).reshape(offsets.shape),
    )
    return trial_centers


def _remove_centers(dataset: ArrayDataset, trials: LloydBatch, k: int) -> Array:
    """Return (n_trials, k, d) centers, after removing each trial's centers of lowest utility."""
    centers, (n_trials, n_centers, _) = trials.centers, trials.centers.shape
    n_excess, compute_term = n_centers - k, dataset.scaling.geometry.term(np)
    # ``costs[..., 1]`` is each center's utility.
    candidate_indices = trials.costs[..., 1].argsort(stable=True)[:, : 2 * n_excess]
    # With the features first, NumPy's inner loops run over the centers.
    centers_by_feature = np.ascontiguousarray(centers.transpose(2, 0, 1))
    candidates_by_feature = centers_by_feature[:, np.arange(n_trials)[:, None], candidate_indices]
    distances = compute_term(candidates_by_feature[..., None], centers_by_feature[:, :, None]).sum(
        axis=0
    )
    neighbor_indices = distances.argsort(stable=True)[..., : n_excess + 1]
    is_kept = np.ones((n_trials, n_centers), bool)
    for trial, index_lists in enumerate(
        zip(candidate_indices.tolist(), neighbor_indices.tolist(), strict=True)
    ):
        is_kept[trial, _select_removed_centers(*index_lists, n_excess)] = False
    return centers[is_kept].reshape(n_trials, k, -1)


def _select_removed_centers(
    candidate_indices: list[int], neighbor_indices: list[list[int]], n_excess: int
) -> list[int]:
    """Return the indices of `n_excess` centers to remove.

    `candidate_indices` ascend in utility. ``neighbor_indices[i]`` lists the centers nearest to
    candidate i, in ascending distance.

    Two adjacent centers both have a low utility, so a removed center's nearest neighbor is kept.
    """
    removed: list[int] = []
    protected: set[int] = set()
    for index, neighbors in zip(candidate_indices, neighbor_indices, strict=True):
        if index not in protected:
            removed.append(index)
            if len(removed) == n_excess:
                break
            protected.add(next(neighbor for neighbor in neighbors if neighbor not in removed))
    return removed
