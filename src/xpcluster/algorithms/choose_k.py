"""Selection of the number of clusters."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpcluster.algorithms.fits import Fit
from xpcluster.algorithms.fuzzy import FuzzyFit
from xpcluster.algorithms.fuzzy_steps import promote_dtype_for_exponent
from xpcluster.algorithms.kmeans import KMeansFit
from xpcluster.algorithms.kshape import KShapeFit
from xpcluster.algorithms.mixture import MixtureFit, get_effective_row_count, get_gaussians
from xpcluster.algorithms.registry import METHODS, MethodSpec, check_method
from xpcluster.algorithms.sampling import draw_by_weight
from xpcluster.algorithms.scores import ClusterDispersion, compute_mean_silhouette, encode_labels
from xpcluster.algorithms.seeding import check_k
from xpcluster.arrays.dispatch import use_compute_context
from xpcluster.arrays.options import Seed, check_count, create_generator
from xpcluster.arrays.out_of_memory import release_memory_on_error
from xpcluster.arrays.validation import as_matrix
from xpcluster.dataset.array_dataset import ArrayDataset
from xpcluster.dataset.base import Dataset
from xpcluster.dataset.factory import create_in_memory_fit_dataset, prepare_dataset
from xpcluster.exceptions import (
    ParameterTypeError,
    ParameterValueError,
    TooFewClustersWarning,
    emit_warning,
)
from xpcluster.pairwise.base import Distances
from xpcluster.pairwise.factory import create_dataset_distances, prepare_distances
from xpcluster.picklable import Picklable
from xpcluster.progress import Progress, ProgressCallback, track_progress


class _AutoSampling(NamedTuple):
    """``silhouette_sample="auto"`` samples `sample_size` rows if n exceeds `max_exact_rows`."""

    max_exact_rows: int
    sample_size: int


#: The scores that can select k: 1 if higher is better, and -1 if lower is better.
_SCORE_SIGNS = {
    "silhouette": 1,
    "calinski_harabasz": 1,
    "davies_bouldin": -1,
    "xie_beni": -1,
    "bic": -1,
    "aic": -1,
}
_INFORMATION_CRITERIA = ("bic", "aic")
#: Components that collapse onto a few rows inflate the likelihood. A mixture is rejected if such
#: components contain more than this fraction of the rows.
_MAX_UNDERDETERMINED_FRACTION = 0.05
_DEFAULT_AUTO_SAMPLING = _AutoSampling(max_exact_rows=10_000, sample_size=2_000)
#: The shape-based distance of k-Shape is much more expensive than a distance between rows.
_SERIES_AUTO_SAMPLING = _AutoSampling(max_exact_rows=500, sample_size=200)


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Picklable):
    """The result of `choose_k`. Print it for a table of the scores.

    Attributes
    ----------
    k : int
    fit : KMeansFit, FuzzyFit, MixtureFit or KShapeFit
        The fit for the selected k.
    scores : dict
        ``scores[name][k]``. A score that compares clusters is NaN for k = 1 and k = n.
    by : str
        The score that selected k.
    silhouette_sample : int or None
        The number of sampled rows in the mean silhouette, or None if all rows were used.
    """

    __module__ = "xpcluster"

    k: int
    fit: Any
    scores: dict[str, dict[int, float]]
    by: str
    silhouette_sample: int | None

    def __repr__(self) -> str:
        sample_field = f", silhouette_sample={self.silhouette_sample}" * bool(
            self.silhouette_sample
        )
        return f"Choice(k={self.k}, by={self.by!r}{sample_field})"

    def __str__(self) -> str:
        widths = {name: max(len(name), 11) + 2 for name in self.scores}
        lines = ["    k" + "".join(name.rjust(width) for name, width in widths.items())]
        for k in self.scores[self.by]:
            cells = (f"{self.scores[name][k]:{width}.5g}" for name, width in widths.items())
            lines.append(f"{'*' * (k == self.k):1}{k:4}{''.join(cells)}")
        extremum = "highest" if _SCORE_SIGNS[self.by] > 0 else "lowest"
        if not math.isnan(self.scores[self.by][self.k]):
            lines.append(f"k = {self.k} has the {extremum} {self.by}.")
        if self.silhouette_sample:
            lines.append(f"The silhouette is that of a sample of {self.silhouette_sample:,} rows.")
        return "\n".join(lines)


@release_memory_on_error
def choose_k(
    X: Any,
    ks: Iterable[int],
    *,
    method: str = "kmeans",
    by: str | None = None,
    silhouette_sample: int | str | None = "auto",
    weights: Any = None,
    rng: Seed = 0,
    progress: bool | ProgressCallback = False,
    **method_options: Any,
) -> Choice:
    """Fit each candidate number of clusters, and select the fit with the best score.

    Parameters
    ----------
    X : array_like of shape (n, d)
    ks : iterable of int
        The candidate numbers of clusters.
    method : {"kmeans", "fuzzy", "gmm", "kshape"}
    by : {"silhouette", "calinski_harabasz", "davies_bouldin", "xie_beni", "bic", "aic"}, optional
        The score that selects k: by default the BIC for mixtures, and otherwise the silhouette.
        ``"xie_beni"`` requires ``method="fuzzy"``; ``"bic"`` and ``"aic"`` require
        ``method="gmm"``. Ties go to the smaller k.
    silhouette_sample : int, None or "auto"
        The number of rows to average the silhouette over; each is compared with all rows.
        None uses all rows. ``"auto"`` samples 2,000 rows if there are more than 10,000, or for
        k-Shape, 200 if there are more than 500.
    weights, rng, progress
        See `kmeans`.
    **method_options
        Passed to the method's fit function. The scores also use the ``metric`` option.

    Returns
    -------
    Choice

    Examples
    --------
    >>> xc.choose_k([[0], [1], [10], [11], [20], [21]], range(2, 5))
    Choice(k=3, by='silhouette')
    """
    spec, metric = check_method(method, method_options, "choose_k", METHODS)
    by = _check_selection_score(by, spec)
    uses_information_criterion = by in _INFORMATION_CRITERIA
    with use_compute_context(X), track_progress(progress) as report_progress:
        X = as_matrix(X, "X")
        if spec.is_time_series_method:
            dataset = prepare_dataset(X, weights)
            distances = prepare_distances(X, None, metric, None)
            fit_clusters = partial(spec.fit, X, weights=weights)
            auto_sampling, row_noun = _SERIES_AUTO_SAMPLING, "shape"
        else:
            dataset = create_in_memory_fit_dataset(
                X, weights, metric, method_options.get("metric_params")
            )
            distances = create_dataset_distances(dataset)
            fit_clusters = partial(spec.fit, dataset)
            auto_sampling, row_noun = _DEFAULT_AUTO_SAMPLING, "row"
        ks = _check_ks(dataset, ks)
        sample_size = _check_sample_size(silhouette_sample, dataset.n_rows, auto_sampling)
        if spec.has_fuzzy_exponent and isinstance(m := method_options.get("m"), int | float):
            # Called only to raise early if m is too large for the largest k.
            promote_dtype_for_exponent(dataset, ks[-1], m)
        scorer = _Scorer(dataset, distances, weights, sample_size, create_generator(rng))
        scores: dict[str, dict[int, float]] = {}
        best_fit, best_score = None, -math.inf
        for step, k in enumerate(ks, 1):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TooFewClustersWarning)  # Reported below.
                fit = fit_clusters(k, rng=rng, **method_options)
            if (n_clusters := fit.centers.shape[0]) < k:
                _report_too_few_clusters(k, n_clusters, row_noun, is_fatal=best_fit is None)
                break
            for name, score in scorer.compute_scores(fit, spec.scores).items():
                scores.setdefault(name, {})[k] = score
            signed_score = _SCORE_SIGNS[by] * scores[by][k]
            if uses_information_criterion and _is_underdetermined(fit):
                scores["bic"][k] = scores["aic"][k] = math.nan
                signed_score = -math.inf
            if signed_score > best_score or (best_fit is None and not math.isnan(signed_score)):
                best_fit, best_score = fit, signed_score
            report_progress(Progress("choosing k", step, len(ks)))
    if best_fit is None:
        raise ParameterValueError(
            "ks", f"must include a k with at least 2 clusters and fewer than the rows, got {ks}"
        )
    if best_score == -math.inf and uses_information_criterion:
        emit_warning(
            f"there are too few rows to estimate the covariances for any k in ks={ks}: "
            "use a covariance type with fewer parameters"
        )
    return Choice(best_fit.centers.shape[0], best_fit, scores, by, sample_size)


def _check_selection_score(by: Any, spec: MethodSpec) -> str:
    if by is None:
        return spec.default_score
    choices = [name for name in spec.scores if name in _SCORE_SIGNS]
    if not isinstance(by, str) or by not in choices:
        raise ParameterValueError(
            "by",
            f"must be one of {', '.join(map(repr, choices))} for method={spec.name!r}, got {by!r}",
        )
    return by


def _check_ks(dataset: Dataset, ks: Any) -> list[int]:
    if not isinstance(ks, Iterable) or isinstance(ks, str):
        raise ParameterTypeError(
            "ks", f"must be an iterable of integers, such as range(2, 9), got {ks!r}"
        )
    sorted_ks = sorted({check_k(dataset, k) for k in ks})
    if not sorted_ks or sorted_ks[-1] < 2:
        raise ParameterValueError("ks", f"must include a value of at least 2, got {ks!r}")
    return sorted_ks


def _check_sample_size(
    silhouette_sample: Any, n_rows: int, auto_sampling: _AutoSampling
) -> int | None:
    """Return the silhouette's sample size, or None to use all rows."""
    if isinstance(silhouette_sample, str) and silhouette_sample == "auto":
        return auto_sampling.sample_size if n_rows > auto_sampling.max_exact_rows else None
    uses_all_rows = (
        silhouette_sample is None or check_count("silhouette_sample", silhouette_sample) >= n_rows
    )
    return None if uses_all_rows else silhouette_sample


def _report_too_few_clusters(k: int, n_clusters: int, row_noun: str, *, is_fatal: bool) -> None:
    if is_fatal:
        raise ParameterValueError(
            "k", f"must be at most the number of distinct {row_noun}s, {n_clusters}, got {k}"
        )
    emit_warning(
        f"the number of distinct {row_noun}s is only {n_clusters}, "
        f"so k = {k} and above were skipped"
    )


def _is_underdetermined(fit: MixtureFit) -> bool:
    fraction = get_gaussians(fit).get_underdetermined_fraction(get_effective_row_count(fit))
    return fraction > _MAX_UNDERDETERMINED_FRACTION


def _get_fit_scores(fit: Fit) -> dict[str, float]:
    """Return the scores that the method computed during the fit."""
    if isinstance(fit, MixtureFit):
        return {"bic": fit.bic, "aic": fit.aic, "log_likelihood": fit.log_likelihood}
    if isinstance(fit, FuzzyFit):
        return {
            "xie_beni": fit.xie_beni,
            "partition_coefficient": fit.partition_coefficient,
            "objective": fit.objective,
        }
    assert isinstance(fit, KMeansFit | KShapeFit)
    return {"inertia": fit.inertia}


class _Scorer:
    """Scores every fit on the same sample, so that sampling noise favors no value of k."""

    def __init__(
        self,
        dataset: ArrayDataset,
        distances: Distances,
        weights: Any,
        sample_size: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._dataset, self._distances, self._weights = dataset, distances, weights
        self._sample_indices = None
        if sample_size:
            self._sample_indices = dataset.context.transfer(
                draw_by_weight(dataset, sample_size, rng), dataset.context.index_dtype
            )
            self._distances = distances.take_submatrix(None, self._sample_indices)

    def compute_scores(self, fit: Fit, score_names: tuple[str, ...]) -> dict[str, float]:
        """Return the scores in `score_names`. A score that is undefined for `fit.labels` is NaN."""
        dataset, scores = self._dataset, _get_fit_scores(fit)
        labels = dataset.context.transfer(fit.labels)
        positive_weight_labels = labels[dataset.weights > 0]
        has_fewer_clusters_than_rows = fit.centers.shape[0] < positive_weight_labels.shape[0]
        if has_fewer_clusters_than_rows and bool(
            dataset.xp.any(positive_weight_labels != positive_weight_labels[:1])
        ):
            encoded_labels = encode_labels(dataset.context, dataset.n_rows, labels, self._weights)
            scores["silhouette"] = compute_mean_silhouette(
                self._distances, encoded_labels, self._sample_indices
            )
            if "davies_bouldin" in score_names:
                dispersion = ClusterDispersion(dataset.to_euclidean(), encoded_labels)
                scores["calinski_harabasz"] = dispersion.compute_calinski_harabasz()
                scores["davies_bouldin"] = dispersion.compute_davies_bouldin()
        return {name: scores.get(name, math.nan) for name in score_names}
