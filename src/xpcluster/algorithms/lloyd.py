"""Lloyd's algorithm: alternately assign rows to centers, and move centers to cluster means."""

import numpy as np

from xpcluster.algorithms.convergence import RunResult, StoppingCriteria
from xpcluster.arrays.context import HOST, Array
from xpcluster.dataset.array_dataset import replace_rows
from xpcluster.dataset.base import Dataset
from xpcluster.kernels.contracts import LloydStats
from xpcluster.progress import Progress, ProgressCallback

#: A decrease of the objective below this fraction is rounding error.
_FIXED_POINT_RTOL = 1e-9


class LloydState:
    """Centers and the assignment of rows to them. Empty clusters are relocated or dropped."""

    #: (k, d).
    centers: Array
    stats: LloydStats
    #: Whether the last update relocated or dropped an empty cluster.
    had_empty_cluster: bool

    def __init__(self, dataset: Dataset, centers: Array) -> None:
        self._dataset = dataset
        self._assignment = dataset.create_assignment(centers.shape[0])
        self._set_centers(
            _snap_near_duplicates(dataset, centers) if dataset.distance_tolerance else centers
        )

    @property
    def labels(self) -> Array:
        return self._assignment.labels

    @property
    def objective(self) -> float:
        return self.stats.objective

    def move_to_means(self, *, exact: bool = False) -> None:
        """Run one iteration. With `exact`, recompute the means to remove accumulated rounding."""
        means = self._assignment.compute_exact_means() if exact else self.stats.means
        self._set_centers(self._dataset.round_centers(means))

    def _set_centers(self, centers: Array) -> None:
        stats, self.had_empty_cluster = self._assignment.update(centers), False
        while stats.min_mass <= 0:
            centers = relocate_empty_clusters(self._dataset, centers, stats.masses)
            self._assignment = self._dataset.create_assignment(centers.shape[0])
            stats, self.had_empty_cluster = self._assignment.update(centers), True
        self.centers, self.stats = centers, stats


def run_lloyd(
    dataset: Dataset, centers: Array, criteria: StoppingCriteria, report_progress: ProgressCallback
) -> tuple[RunResult, Array]:
    """Iterate from the (k, d) `centers` until convergence. Return the result and per-row labels.

    The labels and the objective correspond to the returned centers.
    """
    state = LloydState(dataset, centers)
    history: list[float] = []
    converged = False
    while not converged and len(history) < criteria.max_iter:
        stats = state.stats
        converged = _is_fixed_point(stats) or (
            criteria.is_decrease_negligible(stats.objective_decrease, stats.objective)
            and stats.shift <= criteria.tol * _compute_variance(dataset, stats)
        )
        state.move_to_means(exact=converged or len(history) + 1 == criteria.max_iter)
        converged = converged and not state.had_empty_cluster
        history.append(dataset.scaling.unscale_objective(state.objective))
        report_progress(Progress("k-means", len(history), objective=history[-1]))
    converged = converged or _is_fixed_point(state.stats)
    return RunResult(state.centers, state.objective, tuple(history), converged), state.labels


def _compute_variance(dataset: Dataset, stats: LloydStats) -> float:
    """Return `dataset.variance`, if possible from `stats` and without a pass over the rows."""
    if not dataset.template_block.is_euclidean or dataset.template_block.on_sphere:
        return dataset.variance
    # Total sum of squares = within-cluster sum (about the means) + between-cluster sum.
    masses, means = stats.masses, stats.means.astype(np.float64)
    offsets = means - means[masses.argmax()]
    offsets -= (masses[:, None] * offsets).sum(axis=0) / masses.sum()
    between_sum_of_squares = float((masses[:, None] * offsets * offsets).sum())
    return (
        (stats.objective - stats.objective_decrease + between_sum_of_squares)
        / float(masses.sum())
        / dataset.n_features
    )


def _is_fixed_point(stats: LloydStats) -> bool:
    # Unchanged labels are insufficient: a mean summed relative to a distant center is imprecise.
    return (
        not stats.n_reassigned and stats.objective_decrease <= _FIXED_POINT_RTOL * stats.objective
    )


def _snap_near_duplicates(dataset: Dataset, centers: Array) -> Array:
    """Replace each center by the first center that equals it up to rounding.

    The later copy of an exact duplicate gets no rows, so it is relocated as an empty cluster.
    """
    k, first_indices = len(centers), []
    for chunk in HOST.split_rows(k, k):
        distances = replace_rows(dataset, centers[chunk]).compute_distances(centers)
        first_indices.append((distances <= dataset.distance_tolerance).argmax(axis=1))
    return centers[np.concatenate(first_indices)]


def relocate_empty_clusters(dataset: Dataset, centers: Array, masses: Array) -> Array:
    """Return `centers`, with each one of zero mass moved to the row farthest from all centers.

    Such a center is dropped if every row already equals a center. `centers` is (k, d) and `masses`
    is (k,).
    """
    centers, is_kept = centers.copy(), masses > 0
    empty_clusters = np.flatnonzero(~is_kept)
    farthest_rows = dataset.find_farthest_rows(centers[is_kept], len(empty_clusters))
    for cluster, row in zip(empty_clusters, farthest_rows, strict=False):
        centers[cluster], is_kept[cluster] = row[0], True
    return centers[is_kept]
