"""Summaries (coresets): small weighted datasets that approximate large ones.

A summary is used only to initialize and refine centers. The final run always uses all rows.
"""

import numpy as np

from xpcluster.algorithms.sampling import draw_row_uniforms
from xpcluster.algorithms.seeding import draw_plusplus_indices
from xpcluster.arrays.context import HOST, Array
from xpcluster.dataset.array_dataset import ArrayDataset, replace_rows
from xpcluster.dataset.base import Dataset
from xpcluster.formulas.color_keys import KEY_CHANNELS
from xpcluster.kernels.contracts import ColorCells, SamplingPlan
from xpcluster.progress import ProgressCallback

#: Colors are summarized by bins. A bin averages its rows, so fewer bins than samples suffice.
_MIN_BINS, _BINS_PER_CENTER = 4096, 64
#: Up to this k, ``_MIN_BINS // 2`` bins reach equally good optima on photographs.
_MAX_K_FOR_HALF_BINS = 8
#: Rows other than colors are summarized by an importance sample.
_MIN_SAMPLE_SIZE, _SAMPLED_ROWS_PER_CENTER = 16384, 256
#: A summary saves time only if it is this many times smaller than the dataset.
_MIN_REDUCTION_FACTOR = 4
#: Colors are first merged into at most about this many color cells per bin.
_CELLS_PER_BIN = 5
#: The pilot sample provides the first rough centers. It is this many times smaller than a summary.
_SUMMARY_TO_PILOT_RATIO = 8
#: A row is an outlier if its distance to the rough centers exceeds this multiple of the mean. If
#: outliers contribute most of the error, the rough centers have missed a distant group of rows.
_OUTLIER_FACTOR = 50
#: Up to this value of ``n_rows * n_features * k``, a Lloyd step is about as fast on the host as on
#: a device, where kernel launches and transfers dominate the time.
_MAX_HOST_WORK = 2**24


def summarize_dataset(
    dataset: Dataset, k: int, rng: np.random.Generator, report_progress: ProgressCallback
) -> ArrayDataset:
    """Return a summary for fitting k centers. A small in-memory `dataset` is its own summary.

    The summary is on the host, unless it is large enough to be faster on the dataset's device.
    """
    if dataset.color_keys is None:
        summary_size = max(_MIN_SAMPLE_SIZE, _SAMPLED_ROWS_PER_CENTER * k)
    else:
        summary_size = max(
            _MIN_BINS if k > _MAX_K_FOR_HALF_BINS else _MIN_BINS // 2, _BINS_PER_CENTER * k
        )
    if not isinstance(dataset, ArrayDataset):
        return _draw_importance_sample(dataset, k, summary_size, rng, report_progress)
    if dataset.n_rows <= _MIN_REDUCTION_FACTOR * summary_size:
        summary = dataset
    elif dataset.color_keys is None:
        summary = _draw_importance_sample(dataset, k, summary_size, rng, report_progress)
    else:
        means, masses = _bin_color_cells(
            dataset.merge_color_cells(_CELLS_PER_BIN * summary_size), summary_size
        )
        summary = replace_rows(dataset, dataset.round_centers(means), masses)
    is_faster_on_host = summary.n_rows * summary.n_features * k <= _MAX_HOST_WORK
    return summary.move_to(HOST if is_faster_on_host else dataset.context)


def _bin_color_cells(cells: ColorCells, n_bins: int) -> tuple[Array, Array]:
    """Return the means and masses of about `n_bins` bins, which are finer where weight is dense.

    Keys that differ only in their lowest b bits form a box in color space, whose error is
    proportional to its weight times its squared side length. The boxes with the largest errors
    are bisected.
    """
    keys, means, masses = cells
    # Each pair of consecutive keys defines one box: the smallest box that contains both keys.
    log2_volumes = np.frexp(keys[1:] ^ keys[:-1])[1]
    volumes = np.int32(1) << log2_volumes
    box_start_keys = keys[1:] & -volumes
    cumulative_masses = np.cumulative_sum(masses, dtype=np.float64, include_initial=True)
    box_masses = (
        cumulative_masses[keys.searchsorted(box_start_keys + volumes)]
        - cumulative_masses[keys.searchsorted(box_start_keys)]
    )
    box_errors = box_masses * np.exp2(log2_volumes * (2 / KEY_CHANNELS))
    n_unsplit = max(len(box_errors) - n_bins, 0)
    is_split = box_errors >= np.partition(box_errors, n_unsplit)[n_unsplit]
    bin_indices = np.cumulative_sum(is_split, include_initial=True)
    bin_masses = np.bincount(bin_indices, masses)
    sums = [np.bincount(bin_indices, column * masses) for column in means.T]
    return np.stack(sums, axis=1) / bin_masses[:, None], bin_masses


def _draw_importance_sample(
    dataset: Dataset, k: int, size: int, rng: np.random.Generator, report_progress: ProgressCallback
) -> ArrayDataset:
    """Return a weighted sample of about `size` rows that keeps distant groups, however small.

    Rows are drawn by their distance from rough centers, which k-means++ picks from a pilot sample.
    A very distant group that those centers miss receives nearly all of the distance-based draws, so
    less distant groups can go unsampled. Sampling then repeats, with this sample as the pilot.
    """
    if dataset.is_weighted or not isinstance(dataset, ArrayDataset):
        sample, _ = _sample_by_cluster_and_distance(
            dataset, dataset.get_max_weight_row(), size // _SUMMARY_TO_PILOT_RATIO, rng
        )
    else:
        pilot_indices = rng.integers(dataset.n_rows, size=size // _SUMMARY_TO_PILOT_RATIO)
        sample = replace_rows(dataset, dataset.take_rows(pilot_indices))
    previous_objective = np.inf
    while True:
        indices = draw_plusplus_indices(sample, k, rng, report_progress, greedy=False)
        rough_centers = sample.take_rows(indices)
        sample, objective = _sample_by_cluster_and_distance(dataset, rough_centers, size, rng)
        if not 0 < objective < previous_objective / 2 or not _has_distant_group(
            sample, rough_centers
        ):
            return sample
        previous_objective = objective


def _sample_by_cluster_and_distance(
    dataset: Dataset, centers: Array, size: int, rng: np.random.Generator
) -> tuple[ArrayDataset, float]:
    """Return a weighted sample of about `size` rows, and the objective of `centers` on `dataset`.

    Half of the draws are divided equally among the clusters, and half are drawn by distance.
    """
    sums, objective = dataset.sum_by_nearest(centers)
    masses, finfo = sums[:, -1], np.finfo(dataset.host_dtype)
    cluster_rates = size / 2 / len(centers) / np.where(masses > 0, masses, 1)
    distance_scale = min(max(2 * objective / size, float(finfo.smallest_normal)), float(finfo.max))
    uniforms = draw_row_uniforms(dataset, rng)
    rows, weights = dataset.sample_rows(
        SamplingPlan(centers, cluster_rates, distance_scale, uniforms, size)
    )
    return replace_rows(dataset, rows, weights), objective


def _has_distant_group(sample: ArrayDataset, centers: Array) -> bool:
    """Return whether outliers contribute more than half of the objective of `centers`."""
    distances, weights = sample.find_nearest(centers)[1], sample.weights
    errors = distances * weights.astype(np.float64)
    is_outlier = distances > _OUTLIER_FACTOR * errors.sum() / sample.total_weight
    return bool(errors[is_outlier].sum() > errors.sum() / 2)
